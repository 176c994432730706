//! Unix sockets, and the file descriptors that peers pass over them.
//!
//! The thread that drops the last reference to a file runs the kernel's release of it, which can take as
//! long as a peer likes: a socket may linger, and a FUSE file waits for its server. The last reference can
//! go in `close`, in a receive call that discards fds, and on closing a socket that holds unread fds.
//!
//! Invariant: no call or drop here releases a peer's file, unless it is known to be a memory file. All
//! other files go to [`closer`](super::closer).

use std::io::IoSliceMut;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
    Shutdown, SocketType, sockopt,
};

use super::closer::close_in_background;
pub(crate) use super::peer_fd::PeerFd;
use super::peer_fd::is_memory_file;
use super::process::ForkGeneration;
use super::socket::{FLAGS, MAX_FDS, Stream};
use crate::error::{Error, ErrorContext, Result};

/// The most reads that empty a socket before it is closed. An honest peer leaves at most 64 files
/// unread, each of which ends a read, and a few bytes.
const DRAIN_READS: usize = 128;

impl PeerFd {
    /// Fails unless the fd is a Unix stream socket.
    pub(crate) fn into_socket(self) -> Result<UnixSocket> {
        let kind = (sockopt::socket_domain(&self), sockopt::socket_type(&self));
        if kind != (Ok(AddressFamily::UNIX), Ok(SocketType::STREAM)) {
            return Err(Error::protocol("a descriptor that is not a Unix socket"));
        }
        UnixSocket::adopt(self.into_fd())
    }
}

/// A Unix stream socket to a peer. Dropping it never blocks, and the peer sees the hang-up at once.
/// Read it only with [`Stream::receive`].
pub(crate) struct UnixSocket {
    fd: Option<OwnedFd>,
    fork_generation: ForkGeneration,
}

impl UnixSocket {
    /// Our end of a new pair, and the end to pass to the peer. The second is a plain `OwnedFd`: it can
    /// hold only what we send, so closing it never blocks.
    pub(crate) fn pair() -> Result<(Self, OwnedFd)> {
        let pair = net::socketpair(AddressFamily::UNIX, SocketType::STREAM, FLAGS, None);
        let (ours, theirs) = pair.cannot("create a socket")?;
        Ok((Self::adopt(ours)?, theirs))
    }

    /// Reads up to `bytes.len()` bytes, and drops the fds that came with them.
    pub(crate) fn receive_bytes(&self, bytes: &mut [u8]) -> Result<usize, Errno> {
        self.receive(bytes, &mut Vec::new())
    }

    /// Ends the connection, and returns whether nothing is left in the socket.
    fn drain(&self) -> bool {
        if !self.fork_generation.is_current() {
            // The connection is the parent's, and so is the unread data.
            return rustix::io::ioctl_fionread(self) == Ok(0);
        }
        // After this the peer can add nothing.
        if net::shutdown(self, Shutdown::Both).is_err() {
            return false;
        }
        for _ in 0..DRAIN_READS {
            let mut fds = Vec::new();
            match self.receive(&mut [0; 256], &mut fds) {
                Ok(0) => return true,
                // Stop, so that one closer thread takes the socket and all the fds that are left in it.
                Ok(_) if !fds.iter().all(is_memory_file) => break,
                Ok(_) | Err(Errno::CONNRESET) => {}
                // The socket was never connected. It is empty, unless it is a listener.
                Err(Errno::INVAL) => return sockopt::socket_acceptconn(self) == Ok(false),
                Err(_) => break,
            }
        }
        false
    }
}

impl Stream for UnixSocket {
    fn adopt(fd: OwnedFd) -> Result<Self> {
        let socket = Self { fd: Some(fd), fork_generation: ForkGeneration::current() };
        // Otherwise a read discards an out-of-band byte, with the fds that came with it.
        sockopt::set_socket_oobinline(&socket, true).cannot("set a socket option")?;
        Ok(socket)
    }

    fn receive(&self, bytes: &mut [u8], fds: &mut impl Extend<PeerFd>) -> Result<usize, Errno> {
        // A peek copies the fds, so the socket still holds any that do not fit.
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FDS + 1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC | RecvFlags::PEEK;
        let peeked = net::recvmsg(self, &mut [IoSliceMut::new(bytes)], &mut control, flags)?;
        let mut passed = Vec::new();
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(rights) = message {
                passed.extend(rights.map(PeerFd::new));
            }
        }
        if passed.len() > MAX_FDS {
            return Err(Errno::PROTO);
        }
        if peeked.flags.contains(ReturnFlags::CTRUNC) {
            return Err(Errno::MFILE);
        }
        if peeked.bytes == 0 {
            return Ok(0);
        }
        // This discards the socket's own references, which are not the last while we hold ours.
        let bytes = &mut [IoSliceMut::new(&mut bytes[..peeked.bytes])];
        let taken =
            net::recvmsg(self, bytes, &mut RecvAncillaryBuffer::default(), RecvFlags::DONTWAIT)?;
        // A peek that fills its buffer also shows the fds of the bytes that come next. `CTRUNC` says
        // that this read discarded fds, and so that `passed` belongs to these bytes.
        if taken.flags.contains(ReturnFlags::CTRUNC) {
            fds.extend(passed);
        }
        Ok(taken.bytes)
    }

    fn close_listener(listener: OwnedFd) {
        // Clients that were never accepted may have passed fds too.
        loop {
            match net::accept_with(&listener, FLAGS) {
                Ok(client) => drop(Self::adopt(client)),
                Err(Errno::AGAIN | Errno::INVAL) => return,
                Err(_) => return close_in_background(listener),
            }
        }
    }
}

impl AsFd for UnixSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_ref().expect("open until dropped").as_fd()
    }
}

impl Drop for UnixSocket {
    fn drop(&mut self) {
        let is_empty = self.drain();
        if !is_empty && let Some(fd) = self.fd.take() {
            close_in_background(fd);
        }
    }
}
