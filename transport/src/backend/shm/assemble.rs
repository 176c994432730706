//! Building a connection from the memory and the sockets that the handshake has exchanged.

use std::sync::Arc;

use super::driver::Shm;
use super::lane::{Lane, LaneWords};
use super::recv::ShmRecv;
use super::send::ShmSend;
use crate::address::Backend;
use crate::backend::{AnySendBackend, CommonState, ConnParts, Info};
use crate::config::Config;
use crate::error::Result;
use crate::sys::linux::mapping::Mapping;
use crate::sys::linux::pages::{OwnedPages, Pages, PeerPages, RecvRing, SendRing};
use crate::sys::linux::unix::UnixSocket;
use crate::wire::handshake::Params;

/// Returns the lane from client to listener, then the lane from listener to client.
pub(crate) fn lanes(words: Mapping, [to_listener, to_client]: [Arc<UnixSocket>; 2]) -> [Lane; 2] {
    let [to_listener_words, to_client_words] = LaneWords::split(words);
    [
        Lane { words: to_listener_words, socket: to_listener },
        Lane { words: to_client_words, socket: to_client },
    ]
}

/// Builds one end from each direction's lane and ring.
pub(crate) fn assemble(
    info: Info,
    params: Params,
    config: &Config,
    (outgoing, our_ring): (Lane, Mapping),
    (incoming, peer_ring): (Lane, Mapping),
) -> Result<ConnParts> {
    let common =
        CommonState::new(info.peer_addr.clone(), params, config.pool_for(Backend::Shm), config)?;
    let ring_range = Pages::ring_range(params.ring_size);
    let send_ring = SendRing::new(OwnedPages::new(our_ring).into_part(ring_range.clone()));
    let recv_ring = RecvRing::new(&PeerPages::new(peer_ring).part(ring_range));
    let shm = Shm::new(common.clone(), outgoing, incoming);
    Ok(ConnParts {
        common,
        info,
        send_backend: AnySendBackend::Shm(ShmSend::new(shm.clone())),
        send_ring,
        recv_backend: Box::new(ShmRecv::new(shm.clone())),
        recv_ring,
        is_recv_ring_peer_writable: true,
        driver: shm,
    })
}
