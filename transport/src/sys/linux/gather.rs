//! Socket writes whose source may be [`Pages`], and reads whose target may be. The kernel, or a copy for
//! TLS, reaches the bytes by raw pointer, so no slice is formed that could alias one of their owner's.

use std::io;
use std::marker::PhantomData;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd};
use std::ptr::null;

use rustix::io::Errno;

use super::pages::Pages;

/// As for `socket::send`: never block, and never raise SIGPIPE.
const SEND_FLAGS: libc::c_long = (libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL) as libc::c_long;

/// The most parts that the kernel takes in one call.
pub(crate) const MAX_PARTS: usize = libc::UIO_MAXIOV as usize;

/// Bytes that stay mapped for `'a`. It is an `IoSlice` that gives no reference to them.
#[repr(transparent)]
pub(crate) struct IoVec<'a> {
    raw: libc::iovec,
    source: PhantomData<&'a [u8]>,
}

impl<'a> IoVec<'a> {
    #[inline]
    pub(crate) fn from_slice(bytes: &'a [u8]) -> Self {
        Self::new(bytes.as_ptr(), bytes.len())
    }

    #[inline]
    pub(crate) fn from_pages(pages: &'a Pages, range: Range<usize>) -> Self {
        Self::new(pages.start_of(&range).as_ptr(), range.end - range.start)
    }

    #[inline]
    fn new(start: *const u8, len: usize) -> Self {
        let raw = libc::iovec { iov_base: start.cast_mut().cast(), iov_len: len };
        Self { raw, source: PhantomData }
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.raw.iov_len
    }

    /// Leaves out the first `count` bytes.
    #[inline]
    pub(crate) fn advance(&mut self, count: usize) {
        self.raw.iov_len = self.len().checked_sub(count).expect("advanced past the end");
        self.raw.iov_base = self.raw.iov_base.wrapping_byte_add(count);
    }

    /// Appends a copy of the bytes in `range` to `to`.
    #[cfg(feature = "tls")]
    pub(crate) fn append_to(&self, range: Range<usize>, to: &mut Vec<u8>) {
        assert!(range.start <= range.end && range.end <= self.len());
        to.reserve(range.len());
        // SAFETY: the source is in bounds and mapped. The target is spare capacity, which no `IoVec` covers,
        // and the copy initializes it. As for the kernel, a racing write changes only which bytes we get.
        unsafe {
            let from = self.raw.iov_base.cast::<u8>().add(range.start);
            from.copy_to_nonoverlapping(to.as_mut_ptr().add(to.len()), range.len());
            to.set_len(to.len() + range.len());
        }
    }
}

/// Bytes that may be written during `'a`.
#[repr(transparent)]
pub(crate) struct IoVecMut<'a>(IoVec<'a>);

impl<'a> IoVecMut<'a> {
    pub(crate) fn from_slice(bytes: &'a mut [u8]) -> Self {
        Self(IoVec::new(bytes.as_mut_ptr(), bytes.len()))
    }

    /// # Safety
    /// The bytes must be writable, and no reference may cover them during `'a`.
    pub(in crate::sys) unsafe fn new(bytes: IoVec<'a>) -> Self {
        Self(bytes)
    }

    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    /// Copies the start of `from` to the first bytes, leaves those out from now on, and returns their count.
    #[cfg(feature = "tls")]
    pub(crate) fn fill_from(&mut self, from: &[u8]) -> usize {
        let len = self.len().min(from.len());
        // SAFETY: the bytes are writable, and no reference covers them, so `from` does not overlap them.
        unsafe { self.0.raw.iov_base.cast::<u8>().copy_from_nonoverlapping(from.as_ptr(), len) };
        self.0.advance(len);
        len
    }
}

/// Reads what has arrived on a non-blocking socket into `parts`, and returns how many bytes that is.
pub(crate) fn receive(socket: impl AsFd, parts: &mut [IoVecMut<'_>]) -> Result<usize, Errno> {
    let fd = libc::c_long::from(socket.as_fd().as_raw_fd());
    // SAFETY: an `IoVecMut` is an `iovec` of bytes that the kernel may write.
    length_or_errno(unsafe { libc::syscall(libc::SYS_readv, fd, parts.as_ptr(), parts.len()) })
}

/// Writes as much of `parts` as the socket takes, and returns how many bytes that is.
///
/// rustix takes only slices, and libc's wrappers are cancellation points, which costs two atomic
/// operations a call. So these are plain system calls.
#[inline]
pub(crate) fn send(socket: impl AsFd, parts: &[IoVec<'_>]) -> Result<usize, Errno> {
    let fd = libc::c_long::from(socket.as_fd().as_raw_fd());
    let sent = if let [only] = parts {
        let libc::iovec { iov_base, iov_len } = only.raw;
        // SAFETY: the kernel only reads the bytes, which are mapped. No address is passed.
        unsafe {
            libc::syscall(libc::SYS_sendto, fd, iov_base, iov_len, SEND_FLAGS, null::<u8>(), 0usize)
        }
    } else {
        // SAFETY: all zeros is a message with no address, no parts and no control data.
        let mut message: libc::msghdr = unsafe { std::mem::zeroed() };
        message.msg_iov = parts.as_ptr().cast_mut().cast();
        message.msg_iovlen = parts.len() as _;
        // SAFETY: an `IoVec` is an `iovec`. The kernel only reads them and their bytes, which are mapped.
        unsafe { libc::syscall(libc::SYS_sendmsg, fd, &raw const message, SEND_FLAGS) }
    };
    length_or_errno(sent)
}

#[inline]
fn length_or_errno(result: libc::c_long) -> Result<usize, Errno> {
    usize::try_from(result)
        .map_err(|_| Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO))
}
