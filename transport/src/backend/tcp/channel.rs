//! The stream of bytes that a connection's frames travel in: the socket itself, or a TLS session on it.

use std::io::IoSliceMut;
use std::os::fd::OwnedFd;
use std::panic::RefUnwindSafe;

use rustix::io::Errno;
use rustix::net::{self, RecvFlags};

use crate::error::Error;
use crate::sys::linux::gather::{self, IoVec, IoVecMut};
use crate::sys::linux::mapping::Mapping;
use crate::sys::linux::pages::OwnedPages;

/// The longest peek that prefers the heap. It is glibc's first threshold for mapping an allocation.
const MAX_HEAP_PEEK_LEN: usize = 128 << 10;

/// Reads and writes with the results of a non-blocking socket's. All lengths count plaintext.
///
/// Callers wait on the socket: for input after a read has given `AGAIN`, and for room after a write has
/// taken less than all.
pub(super) trait Channel: Send + Sync + RefUnwindSafe {
    /// Returns 0 at the end of the stream.
    fn read(&self, parts: &mut [IoSliceMut<'_>]) -> Result<usize, Errno>;
    /// Like `read`, into memory that no slice may cover.
    fn read_raw(&self, parts: &mut [IoVecMut<'_>]) -> Result<usize, Errno>;
    /// How many bytes have arrived and have not been read.
    fn unread_len(&self) -> usize;
    /// Shows `look` the `len` bytes that `unread_len` has just counted, and leaves them unread. If memory is
    /// short it shows fewer.
    fn peek(&self, len: usize, look: &mut dyn FnMut(&[u8]));
    /// Whether a read has something to report although the socket may not be readable.
    fn has_buffered_input(&self) -> bool {
        false
    }

    /// Returns how many bytes the kernel has taken. The next call must start with the rest.
    fn write(&self, parts: &[IoVec<'_>]) -> Result<usize, Errno>;
    /// Writes what the channel has to send apart from the bytes of `write`. Returns whether some of it
    /// waits for room in the socket.
    fn write_own_output(&self) -> bool {
        false
    }
    /// The bytes that the kernel has taken so far, if they are not just those that `write` has counted.
    fn socket_bytes_written(&self) -> Option<u64> {
        None
    }
    /// Announces an orderly end, if the socket has room for that.
    fn close(&self) {}

    /// Why the channel has failed, if the cause is not the socket's.
    fn failure(&self) -> Option<Error> {
        None
    }
}

impl Channel for OwnedFd {
    fn read(&self, parts: &mut [IoSliceMut<'_>]) -> Result<usize, Errno> {
        match parts {
            [only] => net::recv(self, &mut **only, RecvFlags::empty()).map(|(len, _)| len),
            _ => rustix::io::readv(self, parts),
        }
    }

    fn read_raw(&self, parts: &mut [IoVecMut<'_>]) -> Result<usize, Errno> {
        gather::receive(self, parts)
    }

    fn unread_len(&self) -> usize {
        // It fails only on a listening socket.
        rustix::io::ioctl_fionread(self).unwrap_or(0) as usize
    }

    fn peek(&self, len: usize, look: &mut dyn FnMut(&[u8])) {
        // With no input waiting, a peek would consume the socket's error, which the reader must get.
        if len == 0 {
            return;
        }
        // A mapping goes back to the system at once, whereas the allocator would keep megabytes. But the
        // heap may still have room when nothing more can be mapped.
        if len > MAX_HEAP_PEEK_LEN
            && let Ok(mapping) = Mapping::private(len)
        {
            look(peek_into(self, OwnedPages::new(mapping).bytes_mut(0..len)));
        } else if let Ok(mut bytes) = bytemuck::try_zeroed_vec(len) {
            look(peek_into(self, &mut bytes));
        }
    }

    fn write(&self, parts: &[IoVec<'_>]) -> Result<usize, Errno> {
        gather::send(self, parts)
    }
}

fn peek_into<'a>(socket: &OwnedFd, bytes: &'a mut [u8]) -> &'a [u8] {
    let len = net::recv(socket, &mut *bytes, RecvFlags::PEEK).map_or(0, |(len, _)| len);
    &bytes[..len]
}

/// Whether a read or a write that failed with `cause` has moved no byte, and is to be repeated. A shortage of
/// kernel memory is temporary.
#[inline]
pub(super) fn is_temporary(cause: Errno) -> bool {
    matches!(cause, Errno::AGAIN | Errno::NOMEM | Errno::NOBUFS)
}
