//! A TCP socket during Ringway's handshake, with or without TLS. No call blocks.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::net::{self, Shutdown};

use super::channel::Channel;
use super::tls::{TlsHandshake, TlsSettings};
use crate::error::{Error, Result};
use crate::sys::linux::poll::{READABLE, WRITABLE};
use crate::sys::linux::socket::{self, Stream};

pub(crate) struct TcpStream {
    pub(super) fd: Arc<OwnedFd>,
    tls: Option<TlsHandshake>,
}

impl TcpStream {
    pub(crate) fn plain(fd: Arc<OwnedFd>) -> Self {
        Self { fd, tls: None }
    }

    /// The client's end of a TLS session with `host`, a name or an IP address. `fd` is connected.
    pub(crate) fn tls_client(fd: Arc<OwnedFd>, host: &str, settings: &TlsSettings) -> Result<Self> {
        TlsHandshake::client(fd.clone(), host, settings).map(|tls| Self { fd, tls: Some(tls) })
    }

    /// The listener's end of a TLS session.
    pub(crate) fn tls_server(fd: Arc<OwnedFd>, settings: &TlsSettings) -> Result<Self> {
        TlsHandshake::server(fd.clone(), settings).map(|tls| Self { fd, tls: Some(tls) })
    }

    /// Advances the TLS handshake if there is one, and reads. Returns `None` if the caller must wait for
    /// `interest`, and 0 if the peer has hung up. Only `None` says that no input is buffered.
    pub(crate) fn receive(&self, bytes: &mut [u8]) -> Result<Option<usize>> {
        let result = match &self.tls {
            Some(tls) => tls.receive(bytes)?,
            None => self.fd.receive(bytes, &mut Vec::new()),
        };
        match result {
            Ok(len) => Ok(Some(len)),
            Err(Errno::CONNRESET) => Ok(Some(0)),
            Err(Errno::AGAIN) => Ok(None),
            Err(cause) => Err(Error::os("read the peer's greeting", cause)),
        }
    }

    /// Sends a part of Ringway's handshake, and returns how many bytes were taken. A client may call this
    /// before the TLS handshake has finished.
    pub(crate) fn send(&self, bytes: &[u8]) -> Result<usize, Errno> {
        match &self.tls {
            Some(tls) => tls.send(bytes),
            None => socket::send(&self.fd, bytes),
        }
    }

    /// What to wait for after `receive` has returned `None`.
    pub(crate) fn interest(&self) -> PollFlags {
        let wants_write = self.tls.as_ref().is_some_and(TlsHandshake::wants_write);
        if wants_write { READABLE | WRITABLE } else { READABLE }
    }

    /// Ends the stream after a negative answer, if the peer is still there.
    pub(crate) fn finish(&self) {
        self.channel().close();
        let _ = net::shutdown(&self.fd, Shutdown::Write);
    }

    /// The peer's certificate chain in DER, its own first. It is empty without TLS, and for a client that showed none.
    pub(crate) fn peer_certificates(&self) -> Vec<Vec<u8>> {
        self.tls.as_ref().map(TlsHandshake::peer_certificates).unwrap_or_default()
    }

    /// What carries the connection's bytes after the handshake.
    pub(super) fn channel(&self) -> Arc<dyn Channel> {
        match &self.tls {
            Some(tls) => tls.channel(),
            None => self.fd.clone(),
        }
    }
}

impl AsFd for TcpStream {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}
