//! Unix sockets, and the descriptors that peers pass over them.
//!
//! Whoever lets go of a file last runs its release, which can take as long as a peer likes: a socket
//! may linger, and a FUSE file waits for its server. That happens in `close`, in a receive call that
//! discards descriptors, and on closing a socket in which some lie unread.
//!
//! Invariant: no call or drop here lets go of a peer's file, unless it is known to be memory. All else
//! goes to [`closer`](super::closer).

use std::io::IoSliceMut;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
    Shutdown, SocketType, sockopt,
};

use super::closer::close_in_background;
use super::process::ForkGeneration;
use super::socket::{FLAGS, MAX_FDS, Stream};
use crate::error::{Error, ErrorContext, Result};

/// The most reads that empty a socket before it is closed. An honest peer leaves at most 64 files
/// unread, each of which ends a read, and a few bytes.
const DRAIN_READS: usize = 128;

/// Only files in memory have seals, and asking for them reaches no file system's code.
fn is_memory_file(fd: impl AsFd) -> bool {
    rustix::fs::fcntl_get_seals(fd).is_ok()
}

/// A descriptor that a peer passed. Dropping it never blocks.
pub(crate) struct PeerFd(Option<OwnedFd>);

impl PeerFd {
    /// Checks that it is a Unix stream socket.
    pub(crate) fn into_socket(mut self) -> Result<UnixSocket> {
        let kind = (sockopt::socket_domain(&self), sockopt::socket_type(&self));
        if kind != (Ok(AddressFamily::UNIX), Ok(SocketType::STREAM)) {
            return Err(Error::protocol("a descriptor that is not a Unix socket"));
        }
        UnixSocket::adopt(self.0.take().expect("open until dropped"))
    }
}

impl AsFd for PeerFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_ref().expect("open until dropped").as_fd()
    }
}

impl Drop for PeerFd {
    fn drop(&mut self) {
        if let Some(fd) = self.0.take().filter(|fd| !is_memory_file(fd)) {
            close_in_background(fd);
        }
    }
}

/// A Unix stream socket to a peer. Dropping it never blocks, and the peer sees the hang-up at once.
/// Read it only with [`Stream::receive`].
pub(crate) struct UnixSocket {
    fd: Option<OwnedFd>,
    fork_generation: ForkGeneration,
}

impl UnixSocket {
    /// Our end of a new pair, and the end to pass to the peer, in which only our own bytes can lie.
    pub(crate) fn pair() -> Result<(Self, OwnedFd)> {
        let pair = net::socketpair(AddressFamily::UNIX, SocketType::STREAM, FLAGS, None);
        let (near, far) = pair.cannot("create a socket")?;
        Ok((Self::adopt(near)?, far))
    }

    /// Reads up to `bytes.len()` bytes, and drops the descriptors that came with them.
    pub(crate) fn receive_bytes(&self, bytes: &mut [u8]) -> Result<usize, Errno> {
        self.receive(bytes, &mut Vec::new())
    }

    /// Ends the connection, and returns whether nothing is left in the socket.
    fn drain(&self) -> bool {
        if !self.fork_generation.is_current() {
            // The connection is the parent's, and so is what lies in it.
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
                // One thread can close the socket with all that is left in it.
                Ok(_) if !fds.iter().all(is_memory_file) => break,
                Ok(_) | Err(Errno::CONNRESET) => {}
                // It was never connected.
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
        // Otherwise a read discards an out-of-band byte, with the descriptors that came with it.
        sockopt::set_socket_oobinline(&socket, true).cannot("set a socket option")?;
        Ok(socket)
    }

    fn receive(&self, bytes: &mut [u8], fds: &mut impl Extend<PeerFd>) -> Result<usize, Errno> {
        // A peek copies the descriptors, so the socket still holds any that do not fit.
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FDS + 1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC | RecvFlags::PEEK;
        let peeked = net::recvmsg(self, &mut [IoSliceMut::new(bytes)], &mut control, flags)?;
        let mut passed = Vec::new();
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(rights) = message {
                passed.extend(rights.map(|fd| PeerFd(Some(fd))));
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
        // A peek that fills its buffer also shows the descriptors of the bytes that come next.
        if taken.flags.contains(ReturnFlags::CTRUNC) {
            fds.extend(passed);
        }
        Ok(taken.bytes)
    }

    fn close_listener(listener: OwnedFd) {
        // Clients that were never accepted may have passed descriptors too.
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
        if let Some(fd) = self.fd.take().filter(|_| !is_empty) {
            close_in_background(fd);
        }
    }
}
