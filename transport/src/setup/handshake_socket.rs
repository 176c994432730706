//! What the handshake needs of a stream socket, on shared memory and TCP alike. No call blocks.

use std::io::IoSlice;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::net::{self, Shutdown};

use crate::backend::tcp::TcpStream;
use crate::error::{Error, Result};
use crate::sys::linux::poll::READABLE;
use crate::sys::linux::socket::{self, Stream};
use crate::sys::linux::unix::{PeerFd, UnixSocket};

pub(super) trait HandshakeSocket: AsFd + Send + Sync + 'static {
    /// Reads bytes, and adds the file descriptors that came with them to `fds`. Returns `None` if the caller
    /// must wait for `interest`, and 0 if the peer has hung up.
    fn read(&self, bytes: &mut [u8], fds: &mut Vec<PeerFd>) -> Result<Option<usize>>;
    /// Returns how many bytes were taken.
    fn write(&self, bytes: &[u8], fds: &[BorrowedFd<'_>]) -> Result<usize, Errno>;
    fn interest(&self) -> PollFlags;
    /// Ends the stream, if the peer is still there.
    fn finish(&self);
}

pub(super) fn too_many_fds() -> Error {
    Error::protocol("too many descriptors")
}

impl HandshakeSocket for UnixSocket {
    fn read(&self, bytes: &mut [u8], fds: &mut Vec<PeerFd>) -> Result<Option<usize>> {
        match self.receive(bytes, fds) {
            Ok(len) => Ok(Some(len)),
            Err(Errno::CONNRESET) => Ok(Some(0)),
            Err(Errno::AGAIN) => Ok(None),
            Err(Errno::PROTO) => Err(too_many_fds()),
            Err(cause) => Err(Error::os("read the peer's greeting", cause)),
        }
    }

    fn write(&self, bytes: &[u8], fds: &[BorrowedFd<'_>]) -> Result<usize, Errno> {
        socket::send_with(self, &[IoSlice::new(bytes)], fds)
    }

    fn interest(&self) -> PollFlags {
        READABLE
    }

    fn finish(&self) {
        let _ = net::shutdown(self, Shutdown::Write);
    }
}

impl HandshakeSocket for TcpStream {
    fn read(&self, bytes: &mut [u8], _: &mut Vec<PeerFd>) -> Result<Option<usize>> {
        self.receive(bytes)
    }

    fn write(&self, bytes: &[u8], _: &[BorrowedFd<'_>]) -> Result<usize, Errno> {
        self.send(bytes)
    }

    fn interest(&self) -> PollFlags {
        TcpStream::interest(self)
    }

    fn finish(&self) {
        TcpStream::finish(self);
    }
}
