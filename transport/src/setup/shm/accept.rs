//! Accepting a shared-memory client: mapping its ring, and answering with our own memory files.

use std::sync::{Arc, Weak};

use super::answer::Answer;
use super::common::{make_ring, map_ring};
use crate::address::Address;
use crate::backend::shm::{WORDS_LEN, assemble, lanes};
use crate::backend::{ConnParts, Info};
use crate::config::Config;
use crate::error::Result;
use crate::setup::accept_queue::AcceptQueue;
use crate::setup::incoming::IncomingBackend;
use crate::setup::listener_session::Admitted;
use crate::setup::stream_handshake::{encode_answer, reject};
use crate::sys::linux::mapping::{Mapping, Writers};
use crate::sys::linux::unix::{PeerFd, UnixSocket};
use crate::wire::handshake::Handshake;

pub(super) struct ShmIncoming {
    pub(super) socket: Arc<UnixSocket>,
    pub(super) client_ring: PeerFd,
    /// The listener's address, which both ends of the connection report.
    pub(super) address: Address,
    pub(super) accept_queue: Weak<AcceptQueue>,
}

impl IncomingBackend for ShmIncoming {
    fn accept(
        &mut self,
        client: &Admitted,
        answer: Handshake,
        config: &Config,
    ) -> Result<ConnParts> {
        let request = &client.request;
        let their_ring = map_ring(&self.client_ring, request.params)?;
        let (our_ring, ring_file) = make_ring(answer.params, config)?;
        let (words, words_file) = Mapping::shared(2 * WORDS_LEN, Writers::Both)?;
        let (our_socket, their_socket) = UnixSocket::pair()?;
        let [incoming, outgoing] = lanes(words, [self.socket.clone(), Arc::new(our_socket)]);
        let info =
            Info::new(self.address.clone(), self.address.clone(), answer.params, &request.data);
        let parts =
            assemble(info, answer.params, config, (outgoing, our_ring), (incoming, their_ring))?;
        let answer = Answer {
            socket: self.socket.clone(),
            bytes: encode_answer(client.sign(answer)),
            fds: [ring_file, words_file, their_socket],
        };
        answer.deliver(&self.accept_queue, config.connect_timeout)?;
        Ok(parts)
    }

    fn reject(&mut self, answer: &Handshake) {
        reject(&*self.socket, answer);
    }
}
