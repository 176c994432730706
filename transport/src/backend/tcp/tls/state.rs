//! What the two directions of a session share: the socket, rustls's state, and the first failure.

use std::io::{self, IoSlice, Write};
use std::os::fd::OwnedFd;
use std::sync::Arc;

use rustix::io::Errno;
use rustls::Connection;

use crate::sys::linux::socket;

/// What a read or a write returns once `State::failure` is set.
pub(super) const FAILED: Errno = Errno::PROTO;

pub(super) struct State {
    pub(super) connection: Connection,
    pub(super) socket: SocketWriter,
    pub(super) failure: Option<rustls::Error>,
}

impl State {
    pub(super) fn new(fd: Arc<OwnedFd>, mut connection: Connection) -> Self {
        // `Output` bounds the ciphertext, and a step of the handshake must be taken whole.
        connection.set_buffer_limit(None);
        Self { connection, socket: SocketWriter { fd, written: 0 }, failure: None }
    }

    /// Writes all ciphertext that rustls holds.
    pub(super) fn flush(&mut self) -> Result<(), Errno> {
        while self.connection.wants_write() {
            self.connection
                .write_tls(&mut self.socket)
                .map_err(|cause| Errno::from_io_error(&cause).unwrap_or(Errno::IO))?;
        }
        Ok(())
    }

    /// Has rustls encrypt `plaintext`, or keep it until the TLS handshake has finished.
    pub(super) fn encrypt(&mut self, plaintext: &[u8]) -> Result<(), Errno> {
        self.connection.writer().write_all(plaintext).map_err(|cause| self.fail_with_io(cause))
    }

    /// Records an error of one of rustls's calls that do no I/O of their own.
    #[cold]
    pub(super) fn fail_with_io(&mut self, cause: io::Error) -> Errno {
        let cause = cause.downcast().unwrap_or_else(|cause| {
            // rustls says so when a handshake message is over its limit of 64 KiB.
            match cause.kind() {
                io::ErrorKind::InvalidData => rustls::InvalidMessage::MessageTooLarge.into(),
                _ => rustls::Error::EncryptError,
            }
        });
        self.fail(cause)
    }

    #[cold]
    pub(super) fn fail(&mut self, cause: rustls::Error) -> Errno {
        self.failure.get_or_insert(cause);
        FAILED
    }
}

/// The socket, as rustls writes to it.
pub(super) struct SocketWriter {
    fd: Arc<OwnedFd>,
    /// The bytes that the kernel has taken.
    pub(super) written: u64,
}

impl Write for SocketWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        let len = match parts {
            [only] => socket::send(&self.fd, only),
            _ => socket::send_with(&self.fd, parts, &[]),
        }?;
        self.written += len as u64;
        Ok(len)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
