//! One client of a `SocketAcceptor`, from its first byte to its request.

use std::sync::Arc;

use super::handshake_socket::HandshakeSocket;
use super::incoming::Incoming;
use super::listener_session::{Admitted, ListenerSession, Policy};
use super::stream_handshake::{HandshakeReader, Received, encode_step, send};
use crate::error::{Error, ErrorKind, Result};
use crate::sys::linux::socket::Stream;
use crate::sys::linux::unix::PeerFd;

/// The most file descriptors that a request passes: the client's ring.
const MAX_REQUEST_FDS: usize = 1;

/// The back end's part in taking clients from a listening socket.
pub(super) trait SocketBackend: Send + 'static {
    /// What the listening socket gives.
    type Accepted: Stream;
    type Socket: HandshakeSocket;

    /// Prepares a new client's socket for the handshake.
    fn adopt(&self, accepted: Self::Accepted) -> Result<Self::Socket>;

    /// Checks who the client is, once its first message has arrived. Returns its certificates.
    fn identify(&self, socket: &Self::Socket) -> Result<Vec<Vec<u8>>>;

    /// Checks the back end's own fields of a request, and the file descriptors that came with it.
    fn check_request(
        &self,
        socket: &Arc<Self::Socket>,
        client: Admitted,
        fds: Vec<PeerFd>,
    ) -> Result<Incoming>;
}

pub(super) struct PendingHandshake<B: SocketBackend> {
    pub(super) socket: Arc<B::Socket>,
    reader: HandshakeReader,
    /// Made when the first message has arrived.
    session: Option<ListenerSession>,
}

impl<B: SocketBackend> PendingHandshake<B> {
    pub(super) fn new(socket: B::Socket) -> Self {
        Self {
            socket: Arc::new(socket),
            reader: HandshakeReader::new(MAX_REQUEST_FDS),
            session: None,
        }
    }

    /// Reads what has arrived and answers the steps in it. Returns the request once that is complete.
    pub(super) fn read(&mut self, backend: &B, policy: &Arc<Policy>) -> Result<Option<Incoming>> {
        while let Some(received) = self.reader.receive(&*self.socket)? {
            let session = match &mut self.session {
                Some(session) => session,
                none => none.insert(ListenerSession::new(policy, backend.identify(&self.socket)?)),
            };
            match received {
                Received::Step(payload) => {
                    send(&*self.socket, &encode_step(&session.answer(&payload)?), &[])?
                }
                Received::Message(message) => {
                    let client = session.admit(message.into_request()?)?;
                    return backend
                        .check_request(&self.socket, client, self.reader.take_fds())
                        .map(Some);
                }
            }
        }
        Ok(None)
    }

    /// Whether `error` only says that the client has left after a ping, or for another back end.
    pub(super) fn has_left_in_order(&self, error: &Error) -> bool {
        error.kind() == ErrorKind::Refused
            && self.session.as_ref().is_some_and(ListenerSession::may_be_finished)
    }
}
