//! Building a connection from the memory and the sockets that the handshake has exchanged.

use std::sync::Arc;

use super::lane::{Lane, WORDS_LEN};
use super::recv::ShmRecv;
use super::{Shm, ShmSend};
use crate::address::Backend;
use crate::backend::{AnySendBackend, CommonState, ConnParts, Info};
use crate::config::Config;
use crate::error::Result;
use crate::sys::linux::mapping::Mapping;
use crate::sys::linux::pages::Pages;
use crate::sys::linux::unix::UnixSocket;
use crate::wire::handshake::Params;

/// The lane from client to listener, then the one back.
pub(crate) fn lanes(words: Mapping, [up, down]: [Arc<UnixSocket>; 2]) -> [Lane; 2] {
    let words = Pages::new(words);
    [(0, up), (WORDS_LEN, down)]
        .map(|(start, socket)| Lane { words: words.part(start..start + WORDS_LEN), socket })
}

pub(crate) fn assemble(
    info: Info,
    params: Params,
    config: &Config,
    (outgoing, ours): (Lane, Mapping),
    (incoming, theirs): (Lane, Mapping),
) -> Result<ConnParts> {
    let common =
        CommonState::new(info.peer_addr.clone(), params, config.pool_for(Backend::Shm), config)?;
    let [ours, theirs] = [ours, theirs].map(|ring| Pages::new(ring).ring(params.ring_size));
    let shm = Shm::new(common.clone(), outgoing, incoming);
    Ok(ConnParts {
        common,
        info,
        send_backend: AnySendBackend::Shm(ShmSend::new(shm.clone(), ours.clone())),
        outgoing: ours,
        recv_backend: Box::new(ShmRecv::new(shm.clone(), theirs.clone())),
        incoming: theirs,
        exposed: true,
        driver: shm,
    })
}
