//! A TCP socket during Ringway's handshake, with or without TLS. No call blocks.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, Shutdown};

use super::tls::TlsSettings;
use crate::error::{Error, Result};
use crate::sys::linux::poll::READABLE;
use crate::sys::linux::socket;

pub(crate) struct TcpStream {
    pub(super) fd: Arc<OwnedFd>,
}

impl TcpStream {
    pub(crate) fn plain(fd: Arc<OwnedFd>) -> Self {
        Self { fd }
    }

    /// The client's end of a TLS session with `host`, a name or an IP address. `fd` is connected.
    pub(crate) fn tls_client(
        fd: Arc<OwnedFd>,
        _host: &str,
        settings: &TlsSettings,
    ) -> Result<Self> {
        settings.check_client().map(|()| Self::plain(fd))
    }

    /// The listener's end of a TLS session.
    pub(crate) fn tls_server(fd: Arc<OwnedFd>, settings: &TlsSettings) -> Result<Self> {
        settings.check_server().map(|()| Self::plain(fd))
    }

    pub(crate) fn is_tls(&self) -> bool {
        false
    }

    /// Advances the TLS handshake if there is one, and reads. Returns `None` if the caller must wait for
    /// `interest`, and 0 if the peer has hung up.
    pub(crate) fn receive(&self, bytes: &mut [u8]) -> Result<Option<usize>> {
        match net::recv(&self.fd, bytes, RecvFlags::DONTWAIT) {
            Ok((len, _)) => Ok(Some(len)),
            Err(Errno::CONNRESET) => Ok(Some(0)),
            Err(Errno::AGAIN) => Ok(None),
            Err(cause) => Err(Error::os("read the peer's greeting", cause)),
        }
    }

    /// Sends a part of Ringway's handshake, and returns how many bytes were taken. A client may call this
    /// before the TLS handshake has finished.
    pub(crate) fn send(&self, bytes: &[u8]) -> Result<usize, Errno> {
        socket::send(&self.fd, bytes)
    }

    /// What to wait for after `receive` has returned `None`.
    pub(crate) fn interest(&self) -> PollFlags {
        READABLE
    }

    /// Ends the stream after a negative answer, if the peer is still there.
    pub(crate) fn finish(&self) {
        let _ = net::shutdown(&self.fd, Shutdown::Write);
    }

    /// The peer's certificate chain in DER, its own first. It is empty without TLS, and for a client that showed none.
    pub(crate) fn peer_certificates(&self) -> Vec<Vec<u8>> {
        Vec::new()
    }
}

impl AsFd for TcpStream {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}
