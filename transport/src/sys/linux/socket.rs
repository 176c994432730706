//! Socket calls that never block and never raise SIGPIPE.

use std::io::IoSlice;
use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags,
    SocketFlags, SocketType,
};
use rustix::process::geteuid;

use super::poll::EventFd;
use super::unix::PeerFd;
use crate::error::{Error, ErrorContext, Result};

/// The most that any of our records passes.
pub(crate) const MAX_FDS: usize = 3;

pub(crate) const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
/// Said on every call: a peer that passed us a socket can change its blocking mode.
const SEND: SendFlags = SendFlags::DONTWAIT.union(SendFlags::NOSIGNAL);

/// A stream socket to a peer: an `OwnedFd` for TCP, or a [`UnixSocket`](super::unix::UnixSocket).
pub(crate) trait Stream: AsFd + Send + Sync + Sized + 'static {
    fn adopt(fd: OwnedFd) -> Result<Self>;

    /// Reads bytes, and adds the descriptors that came with them to `fds`. `MFILE` means that the
    /// process has no room for those, and `PROTO` that there are too many. Neither consumes anything,
    /// so the call can be repeated once there is room.
    fn receive(&self, bytes: &mut [u8], fds: &mut impl Extend<PeerFd>) -> Result<usize, Errno>;

    /// Closes a listening socket of this kind that has been shut down.
    fn close_listener(listener: OwnedFd);
}

impl Stream for OwnedFd {
    fn adopt(fd: OwnedFd) -> Result<Self> {
        Ok(fd)
    }

    fn receive(&self, bytes: &mut [u8], _: &mut impl Extend<PeerFd>) -> Result<usize, Errno> {
        net::recv(self, bytes, RecvFlags::DONTWAIT).map(|(len, _)| len)
    }

    fn close_listener(listener: OwnedFd) {
        drop(listener);
    }
}

/// A listening socket for streams of type `S`. Dropping it frees the address and never blocks.
pub(crate) struct Listening<S: Stream> {
    fd: Option<OwnedFd>,
    queue_len: i32,
    /// The user who last called `listen`. Only the accepting thread uses it, so it needs no ordering.
    user: AtomicU32,
    streams: PhantomData<S>,
}

impl<S: Stream> Listening<S> {
    /// `fd` has been bound. The kernel cuts `queue_len` to the sysctl net.core.somaxconn.
    pub(crate) fn new(fd: OwnedFd, queue_len: usize) -> Result<Self> {
        let queue_len = queue_len.try_into().unwrap_or(i32::MAX);
        let user = AtomicU32::new(geteuid().as_raw());
        net::listen(&fd, queue_len).cannot("listen")?;
        Ok(Self { fd: Some(fd), queue_len, user, streams: PhantomData })
    }

    /// Gives `None` if no client waits. After an error the client usually still does.
    pub(crate) fn accept(&self) -> Result<Option<S>> {
        let client = match net::accept_with(self, FLAGS) {
            Ok(client) => S::adopt(client)?,
            Err(Errno::AGAIN | Errno::CONNABORTED) => return Ok(None),
            Err(cause) => return Err(Error::os("accept a connection", cause)),
        };
        // Clients of a Unix socket are told the user who last called `listen`.
        let user = geteuid().as_raw();
        if self.user.swap(user, Ordering::Relaxed) != user {
            net::listen(self, self.queue_len).cannot("listen")?;
        }
        Ok(Some(client))
    }
}

impl<S: Stream> AsFd for Listening<S> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_ref().expect("open until dropped").as_fd()
    }
}

impl<S: Stream> Drop for Listening<S> {
    fn drop(&mut self) {
        let fd = self.fd.take().expect("open until dropped");
        // A forked child may still hold the socket open. This cannot fail on one that listens.
        let _ = net::shutdown(&fd, net::Shutdown::Both);
        S::close_listener(fd);
    }
}

/// In a forked child, lets go of the file behind a descriptor whose owner will never be dropped there.
/// The number stays taken, by `placeholder`.
pub(crate) fn release_inherited(fd: BorrowedFd<'_>, placeholder: &EventFd) {
    // SAFETY: both descriptors are open, and `fd` stays open under the same number.
    unsafe { libc::dup3(placeholder.as_fd().as_raw_fd(), fd.as_raw_fd(), libc::O_CLOEXEC) };
}

pub(crate) fn stream(family: AddressFamily) -> Result<OwnedFd> {
    net::socket_with(family, SocketType::STREAM, FLAGS, None).cannot("create a socket")
}

pub(crate) fn send(socket: impl AsFd, bytes: &[u8]) -> Result<usize, Errno> {
    net::send(socket, bytes, SEND)
}

pub(crate) fn send_with(
    socket: impl AsFd,
    parts: &[IoSlice<'_>],
    fds: &[BorrowedFd<'_>],
) -> Result<usize, Errno> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FDS))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !fds.is_empty() {
        assert!(control.push(SendAncillaryMessage::ScmRights(fds)));
    }
    net::sendmsg(socket, parts, &mut control, SEND)
}

/// The user on the other end of a Unix socket. (rustix's form cannot hold the process id 0 that a
/// peer in another namespace has.)
pub(crate) fn peer_user(socket: impl AsFd) -> Result<u32> {
    let peer: std::io::Result<libc::ucred> = option(socket, libc::SOL_SOCKET, libc::SO_PEERCRED);
    Ok(peer.cannot("identify the peer")?.uid)
}

/// Bytes that the kernel has taken and the peer has not acknowledged.
pub(crate) fn unacknowledged(socket: impl AsFd) -> usize {
    let mut bytes: libc::c_int = 0;
    // SAFETY: this request writes one `int`.
    unsafe { libc::ioctl(socket.as_fd().as_raw_fd(), libc::TIOCOUTQ, &raw mut bytes) };
    bytes.max(0) as usize
}

/// If a retransmission has gone unanswered, for how long the peer has acknowledged nothing. A peer
/// whose window is shut still answers, however rarely it is asked.
pub(crate) fn silence(socket: impl AsFd) -> Option<Duration> {
    let info: libc::tcp_info = option(socket, libc::IPPROTO_TCP, libc::TCP_INFO).ok()?;
    let [silent, asked] = [info.tcpi_last_ack_recv, info.tcpi_last_data_sent]
        .map(|ms| Duration::from_millis(ms.into()));
    let answer_time = 2 * Duration::from_micros(info.tcpi_rtt.into()) + Duration::from_millis(50);
    (info.tcpi_retransmits > 0 && silent > asked && asked > answer_time).then_some(silent)
}

/// `T` is a C struct of integers.
fn option<T: Copy>(socket: impl AsFd, level: libc::c_int, name: libc::c_int) -> std::io::Result<T> {
    let mut value = MaybeUninit::<T>::zeroed();
    let mut len = size_of::<T>() as libc::socklen_t;
    let fd = socket.as_fd().as_raw_fd();
    // SAFETY: the kernel writes at most `len` bytes, and any bytes are a valid `T`.
    unsafe {
        match libc::getsockopt(fd, level, name, value.as_mut_ptr().cast(), &raw mut len) {
            0 => Ok(value.assume_init()),
            _ => Err(std::io::Error::last_os_error()),
        }
    }
}
