//! A session while the two ends connect: the TLS handshake, and then Ringway's own inside it.
//!
//! Invariant: the only bytes that are ever sent in the clear are a listener's refusal of a client with which
//! it has not begun a TLS handshake.

use std::io::IoSliceMut;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::io::Errno;
use rustix::net::{self, RecvFlags};
use rustls::Connection;

use super::errors::handshake_error;
use super::session::Session;
use super::settings::TlsSettings;
use super::state::FAILED;
use crate::backend::tcp::channel::{Channel, is_temporary};
use crate::error::{Error, ErrorKind, Result};
use crate::sys::linux::socket;
use crate::sys::lock;
use crate::wire::handshake::{Handshake, HandshakeKind};

/// More than any of Ringway's first handshake messages takes.
const MAX_PLAIN_GREETING_LEN: usize = 512;

pub(in crate::backend::tcp) struct TlsHandshake {
    fd: Arc<OwnedFd>,
    session: Arc<Session>,
    is_server: bool,
    /// The peer's first bytes were not those of Ringway without TLS. One thread at a time runs a handshake,
    /// so relaxed accesses are enough.
    is_start_checked: AtomicBool,
}

impl TlsHandshake {
    pub(crate) fn client(fd: Arc<OwnedFd>, host: &str, settings: &TlsSettings) -> Result<Self> {
        Ok(Self::new(fd, settings.new_client(host)?))
    }

    pub(crate) fn server(fd: Arc<OwnedFd>, settings: &TlsSettings) -> Result<Self> {
        Ok(Self::new(fd, settings.new_server()?))
    }

    fn new(fd: Arc<OwnedFd>, connection: Connection) -> Self {
        Self {
            is_server: matches!(connection, Connection::Server(_)),
            session: Arc::new(Session::new(fd.clone(), connection)),
            fd,
            is_start_checked: AtomicBool::new(false),
        }
    }

    /// Advances the TLS handshake, and reads. The outer error is TLS's, and the inner result is a socket's.
    pub(crate) fn receive(&self, bytes: &mut [u8]) -> Result<Result<usize, Errno>> {
        let result = match self.check_start()? {
            Ok(()) => self.session.read(&mut [IoSliceMut::new(bytes)]),
            Err(cause) => Err(cause),
        };
        let mut state = lock(&self.session.state);
        // If the peer has hung up, a read reports that, after the alert that says why.
        let _ = state.flush();
        match &state.failure {
            Some(cause) if result == Err(FAILED) => Err(handshake_error(cause)),
            _ => Ok(result),
        }
    }

    /// Fails if the peer has begun with Ringway's handshake in the clear. The inner error is the socket's, and
    /// means that nothing has arrived.
    fn check_start(&self) -> Result<Result<(), Errno>> {
        if self.is_start_checked.load(Ordering::Relaxed) {
            return Ok(Ok(()));
        }
        let mut start = [0; MAX_PLAIN_GREETING_LEN];
        let len = match net::recv(&self.fd, &mut start, RecvFlags::PEEK) {
            Ok((len, _)) => len,
            Err(cause) => return Ok(Err(cause)),
        };
        // No TLS record starts with the first byte of Ringway's magic.
        if len == 0 || Handshake::expected_len(&start[..len.min(4)]).is_err() {
            self.is_start_checked.store(true, Ordering::Relaxed);
            return Ok(Ok(()));
        }
        // Input that is unread when the socket closes would reset the connection, and might lose the refusal.
        let _ = net::recv(&self.fd, &mut start[..len], RecvFlags::empty());
        Err(self.plain_peer_error(&start[..len]))
    }

    fn plain_peer_error(&self, greeting: &[u8]) -> Error {
        let incompatible = |text| Error::new(ErrorKind::Incompatible, text);
        if self.is_server {
            return incompatible(
                "the listener uses TLS and the client does not; connect to tls://",
            );
        }
        // A listener that is short of resources refuses a client before it has read from it.
        let refusal = as_refusal(greeting).map(Handshake::into_refusal);
        refusal.filter(|refusal| refusal.kind() == ErrorKind::Refused).unwrap_or_else(|| {
            incompatible("the client uses TLS and the listener does not; listen at tls://")
        })
    }

    /// Takes all of `bytes`. What the socket has no room for is written by `receive`, or by the connection.
    pub(crate) fn send(&self, bytes: &[u8]) -> Result<usize, Errno> {
        let mut state = lock(&self.session.state);
        if self.is_server && state.socket.written == 0 && as_refusal(bytes).is_some() {
            return socket::send(&self.fd, bytes);
        }
        state.encrypt(bytes)?;
        match state.flush() {
            Err(cause) if !is_temporary(cause) => Err(cause),
            _ => Ok(bytes.len()),
        }
    }

    pub(crate) fn wants_write(&self) -> bool {
        lock(&self.session.state).connection.wants_write()
    }

    pub(crate) fn peer_certificates(&self) -> Vec<Vec<u8>> {
        let state = lock(&self.session.state);
        let chain = state.connection.peer_certificates().unwrap_or_default();
        chain.iter().map(|certificate| certificate.to_vec()).collect()
    }

    /// The session, with all that it has read ahead or has yet to write.
    pub(in crate::backend::tcp) fn channel(&self) -> Arc<dyn Channel> {
        self.session.clone()
    }
}

fn as_refusal(bytes: &[u8]) -> Option<Handshake> {
    Handshake::decode(bytes).ok().filter(|handshake| handshake.kind == HandshakeKind::Refuse)
}
