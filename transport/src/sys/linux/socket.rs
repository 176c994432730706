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

use super::peer_fd::PeerFd;
use super::poll::EventFd;
use crate::error::{Error, ErrorContext, Result};

/// The most fds that any of our messages passes: a shared-memory listener's answer has three.
pub(crate) const MAX_FDS: usize = 3;

pub(crate) const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
/// Given on every call, because a peer that passed us a socket can change its blocking mode.
const SEND_FLAGS: SendFlags = SendFlags::DONTWAIT.union(SendFlags::NOSIGNAL);

/// A stream socket to a peer: an `OwnedFd` for TCP, or a [`UnixSocket`](super::unix::UnixSocket).
pub(crate) trait Stream: AsFd + Send + Sync + Sized + 'static {
    fn adopt(fd: OwnedFd) -> Result<Self>;

    /// Reads bytes, and adds the fds that came with them to `fds`. `MFILE` means that the
    /// process has no room for those fds, and `PROTO` that there are too many. Neither consumes anything,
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
        // Closing is not enough, since a forked child may still hold the socket open. `shutdown` cannot
        // fail on a listening socket.
        let _ = net::shutdown(&fd, net::Shutdown::Both);
        S::close_listener(fd);
    }
}

/// In a forked child, drops the reference to the file behind an fd whose owner will never be dropped
/// there. The fd's number then refers to `placeholder`.
pub(crate) fn release_inherited(fd: BorrowedFd<'_>, placeholder: &EventFd) {
    // SAFETY: both fds are open, and `fd` stays open under the same number.
    unsafe { libc::dup3(placeholder.as_fd().as_raw_fd(), fd.as_raw_fd(), libc::O_CLOEXEC) };
}

pub(crate) fn stream(family: AddressFamily) -> Result<OwnedFd> {
    net::socket_with(family, SocketType::STREAM, FLAGS, None).cannot("create a socket")
}

pub(crate) fn send(socket: impl AsFd, bytes: &[u8]) -> Result<usize, Errno> {
    net::send(socket, bytes, SEND_FLAGS)
}

/// Sends bytes, and passes up to `MAX_FDS` fds with them.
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
    net::sendmsg(socket, parts, &mut control, SEND_FLAGS)
}

/// The process on the other end of a Unix socket. It uses libc, because rustix's `UCred` cannot hold the
/// process id 0 that a peer in another namespace has.
pub(crate) fn peer_credentials(socket: impl AsFd) -> Result<libc::ucred> {
    // SAFETY: `ucred` is a C struct of integers.
    let peer = unsafe { getsockopt::<libc::ucred>(socket, libc::SOL_SOCKET, libc::SO_PEERCRED) };
    peer.cannot("identify the peer")
}

/// Bytes that the kernel has taken and the peer has not acknowledged.
pub(crate) fn unacknowledged(socket: impl AsFd) -> usize {
    let mut bytes: libc::c_int = 0;
    // SAFETY: this request writes one `int`.
    unsafe { libc::ioctl(socket.as_fd().as_raw_fd(), libc::TIOCOUTQ, &raw mut bytes) };
    bytes.max(0) as usize
}

/// Bytes that the kernel has taken and not yet transmitted.
pub(crate) fn unsent(socket: impl AsFd) -> usize {
    let mut bytes: libc::c_int = 0;
    // SAFETY: this request writes one `int`.
    unsafe { libc::ioctl(socket.as_fd().as_raw_fd(), libc::SIOCOUTQNSD as _, &raw mut bytes) };
    bytes.max(0) as usize
}

/// If a retransmission has gone unanswered, the time since the peer's last acknowledgement. A live peer
/// whose receive window is closed still answers each probe, however rare the probes are.
pub(crate) fn silence(socket: impl AsFd) -> Option<Duration> {
    // SAFETY: `tcp_info` is a C struct of integers.
    let info =
        unsafe { getsockopt::<libc::tcp_info>(socket, libc::IPPROTO_TCP, libc::TCP_INFO) }.ok()?;
    let since_last_ack = Duration::from_millis(info.tcpi_last_ack_recv.into());
    let since_last_send = Duration::from_millis(info.tcpi_last_data_sent.into());
    let ack_time = 2 * Duration::from_micros(info.tcpi_rtt.into()) + Duration::from_millis(50);
    let is_unanswered = since_last_ack > since_last_send && since_last_send > ack_time;
    (info.tcpi_retransmits > 0 && is_unanswered).then_some(since_last_ack)
}

/// # Safety
/// Any bytes must be a valid `T`.
unsafe fn getsockopt<T>(
    socket: impl AsFd,
    level: libc::c_int,
    name: libc::c_int,
) -> std::io::Result<T> {
    let mut value = MaybeUninit::<T>::zeroed();
    let mut len = size_of::<T>() as libc::socklen_t;
    let fd = socket.as_fd().as_raw_fd();
    // SAFETY: the kernel writes at most `len` bytes, and the caller vouches that any are a valid `T`.
    unsafe {
        match libc::getsockopt(fd, level, name, value.as_mut_ptr().cast(), &raw mut len) {
            0 => Ok(value.assume_init()),
            _ => Err(std::io::Error::last_os_error()),
        }
    }
}
