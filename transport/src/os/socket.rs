//! Socket calls that never block and never raise SIGPIPE.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
    SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketFlags, SocketType,
};

use crate::error::{Context, Result};

/// The most that any of our records passes.
pub(crate) const MAX_FDS: usize = 3;

pub(crate) const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
/// Said on every call: a peer that passed us a socket can change its blocking mode.
const SEND: SendFlags = SendFlags::DONTWAIT.union(SendFlags::NOSIGNAL);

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

/// Reads bytes, and adds the descriptors that came with them to `fds`. `MFILE` means that some
/// were lost for lack of room in the process, and `PROTO` that there were too many.
pub(crate) fn receive_with(
    socket: impl AsFd,
    bytes: &mut [u8],
    fds: &mut impl Extend<OwnedFd>,
) -> Result<usize, Errno> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FDS + 1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
    let got = net::recvmsg(socket, &mut [IoSliceMut::new(bytes)], &mut control, flags)?;
    let mut count = 0;
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(passed) = message {
            fds.extend(passed.inspect(|_| count += 1));
        }
    }
    match got.flags.contains(ReturnFlags::CTRUNC) {
        _ if count > MAX_FDS => Err(Errno::PROTO),
        true => Err(Errno::MFILE),
        false => Ok(got.bytes),
    }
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
