//! Passing the *region sockets* of one-sided access. An end that grants a region's file makes one such socket,
//! and passes the other end of it over its lane. The files then follow on that socket.

use std::io::IoSlice;
use std::os::fd::AsFd;
use std::sync::Arc;

use rustix::io::Errno;

use super::driver::Shm;
use crate::error::{Error, ErrorKind, Result};
use crate::pool::retry_on_fd_shortage;
use crate::sys::linux::socket::{self, Stream};
use crate::sys::linux::unix::{PeerFd, UnixSocket};
use crate::sys::lock;

/// The most reads in search of a file descriptor. An honest peer has sent a few wake-up bytes before it.
const MAX_READS: usize = 16;

pub(crate) struct ShmPort(pub(super) Arc<Shm>);

impl ShmPort {
    /// Makes our region socket, and passes its other end to the peer.
    pub(crate) fn open_region_socket(&self) -> Result<UnixSocket> {
        let (ours, theirs) = retry_on_fd_shortage(UnixSocket::pair)?;
        self.pass(&self.0.outgoing.socket, theirs)?;
        Ok(ours)
    }

    /// Passes `fd` to the peer over `socket`. `ResourceLimit` leaves the connection working.
    pub(crate) fn pass(&self, socket: &UnixSocket, fd: impl AsFd) -> Result<()> {
        match socket::send_with(socket, &[IoSlice::new(&[0])], &[fd.as_fd()]) {
            Ok(_) => Ok(()),
            Err(Errno::PIPE | Errno::CONNRESET) => Err(self.fail_peer_lost()),
            Err(Errno::AGAIN) => {
                let text = "the peer has not yet taken the regions that were granted before";
                Err(Error::new(ErrorKind::ResourceLimit, text))
            }
            Err(cause) => Err(Error::os("pass a region to the peer", cause)),
        }
    }

    /// Takes the region socket that the peer has passed. After `ResourceLimit` the call can be repeated. The
    /// receiving half must not be in a call.
    pub(crate) fn take_region_socket(&self) -> Result<UnixSocket> {
        let early = lock(&self.0.region_socket).take();
        early.map_or_else(|| self.receive(&self.0.incoming.socket), Ok)?.into_socket()
    }

    /// Takes the file descriptor that the peer has passed over `socket`. After `ResourceLimit` the call can be
    /// repeated.
    pub(crate) fn receive(&self, socket: &UnixSocket) -> Result<PeerFd> {
        let missing = || Error::protocol("a grant without its memory");
        let mut fds = Vec::new();
        for _ in 0..MAX_READS {
            retry_on_fd_shortage(|| match socket.receive(&mut [0], &mut fds) {
                Ok(1..) => Ok(()),
                Ok(0) | Err(Errno::CONNRESET) => Err(self.fail_peer_lost()),
                Err(Errno::AGAIN | Errno::PROTO) => Err(missing()),
                Err(cause) => Err(Error::os("receive the peer's region", cause)),
            })?;
            if let Some(fd) = fds.pop() {
                return Ok(fd);
            }
        }
        Err(missing())
    }

    /// Fails the connection because the peer has closed a socket, and returns the connection's fault.
    pub(crate) fn fail_peer_lost(&self) -> Error {
        self.0.fail_peer_lost();
        self.0.common.fault().expect("just recorded").clone()
    }
}
