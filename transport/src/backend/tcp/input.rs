//! Reading the socket, and finding the peer's stop frame in what the application has not parsed.
//!
//! That frame holds a number from the handshake and starts at a multiple of 16 bytes, as every frame
//! does, so it can be recognised without parsing what comes before it.

use std::io::IoSliceMut;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use ringway_ring::FRAME_ALIGN;
use rustix::io::Errno;
use rustix::net::{self, RecvFlags};

use super::frames::Signoff;
use crate::sys::linux::pages::RecvRingKey;

/// The bytes a second that are searched on one connection. A search copies all unread input, so this
/// keeps it to about a thousandth of the background thread's time. Linux buffers 6 MiB at most by
/// default, which is then searched every 1.5 s.
const SEARCH_RATE: f64 = (4 << 20) as f64;
/// Input that is thrown away in one read: a few of the largest segments' worth.
const DISCARD_BYTES: usize = 64 << 10;

/// Why nothing more can be read. `None` is the end of the stream.
pub(super) struct Ended(pub(super) Option<Errno>);

/// It is locked across every read, and every change to the receiving half's buffer.
pub(super) struct Input {
    pub(super) socket_reader: SocketReader,
    /// Lets the lock's holder read the receiving half's buffer, which cannot be written without it.
    pub(super) buffer_key: RecvRingKey,
    /// The frames in that buffer that may not have been parsed yet.
    pub(super) unparsed: Range<usize>,
    /// How many bytes had arrived at the last search, and when the next may be.
    searched: u64,
    next_search: Instant,
}

/// Reads the socket, and notices a stop frame at the end of what it reads.
pub(super) struct SocketReader {
    stop: Signoff,
    pub(super) has_found_stop: bool,
    /// How many bytes have been read, and the last of them.
    read: u64,
    tail: Signoff,
}

impl SocketReader {
    /// Reads what has come, which may be nothing.
    pub(super) fn read(
        &mut self,
        socket: &OwnedFd,
        parts: &mut [IoSliceMut<'_>],
    ) -> Result<usize, Ended> {
        let got = match parts {
            [only] => net::recv(socket, &mut **only, RecvFlags::empty()).map(|(len, _)| len),
            _ => rustix::io::readv(socket, parts),
        };
        let len = match got {
            Ok(0) => return Err(Ended(None)),
            Ok(len) => len,
            // The kernel's lack of memory passes, and the input waits for it.
            Err(Errno::AGAIN | Errno::NOMEM | Errno::NOBUFS) => return Ok(0),
            Err(cause) => return Err(Ended(Some(cause))),
        };
        let mut left = len;
        for part in parts.iter() {
            let filled = left.min(part.len());
            self.follow(&part[..filled]);
            left -= filled;
        }
        self.read += len as u64;
        // It is the last frame more often than not, and this look costs nothing.
        self.has_found_stop |= self.tail == self.stop;
        Ok(len)
    }

    fn follow(&mut self, bytes: &[u8]) {
        let new = bytes.len().min(FRAME_ALIGN);
        self.tail.copy_within(new.., 0);
        self.tail[FRAME_ALIGN - new..].copy_from_slice(&bytes[bytes.len() - new..]);
    }

    /// Starts `to` with what has been read since the last multiple of 16, and returns its length.
    fn put_partial_frame(&self, to: &mut [u8]) -> usize {
        let len = self.read as usize % FRAME_ALIGN;
        to[..len].copy_from_slice(&self.tail[FRAME_ALIGN - len..]);
        len
    }

    /// Looks for the stop frame in `bytes`, which start at a multiple of 16 in the stream.
    fn scan(&mut self, bytes: &[u8]) {
        self.has_found_stop = self.has_found_stop || bytes.as_chunks().0.contains(&self.stop);
    }
}

impl Input {
    pub(super) fn new(stop: Signoff, buffer_key: RecvRingKey) -> Self {
        Self {
            socket_reader: SocketReader {
                stop,
                has_found_stop: false,
                read: 0,
                tail: Signoff::default(),
            },
            buffer_key,
            unparsed: 0..0,
            searched: 0,
            next_search: Instant::now(),
        }
    }

    /// Reads and searches input that nobody wants. Returns how many bytes.
    pub(super) fn discard(&mut self, socket: &OwnedFd) -> Result<usize, Ended> {
        let reader = &mut self.socket_reader;
        let unparsed = std::mem::take(&mut self.unparsed);
        reader.scan(self.buffer_key.bytes(unparsed));
        let mut sink = [0; DISCARD_BYTES];
        let start = reader.put_partial_frame(&mut sink);
        let len = reader.read(socket, &mut [IoSliceMut::new(&mut sink[start..])])?;
        reader.scan(&sink[..start + len]);
        Ok(len)
    }

    pub(super) fn may_search(&self) -> bool {
        self.next_search <= Instant::now()
    }

    /// Searches all that has arrived and may be unparsed, if any of it is new. It consumes nothing.
    pub(super) fn search(&mut self, socket: &OwnedFd) {
        let unread = unread(socket);
        let reader = &mut self.socket_reader;
        if reader.has_found_stop || reader.read + unread as u64 == self.searched {
            return;
        }
        let mut bytes = Vec::new();
        if bytes.try_reserve_exact(FRAME_ALIGN + unread).is_err() {
            // The next search tries again.
            return;
        }
        bytes.resize(FRAME_ALIGN + unread, 0);
        let start = reader.put_partial_frame(&mut bytes);
        // A peek of no input would take the socket's error, which the reader must get.
        let peeked = match unread {
            0 => 0,
            _ => net::recv(socket, &mut bytes[start..], RecvFlags::PEEK).map_or(0, |(len, _)| len),
        };
        let buffered = self.buffer_key.bytes(self.unparsed.clone());
        let cost = (buffered.len() + peeked) as f64;
        reader.scan(buffered);
        reader.scan(&bytes[..start + peeked]);
        self.searched = reader.read + peeked as u64;
        self.next_search = Instant::now() + Duration::from_secs_f64(cost / SEARCH_RATE);
    }
}

/// The bytes that wait in the socket.
pub(super) fn unread(socket: &OwnedFd) -> usize {
    // It fails only on a listening socket.
    rustix::io::ioctl_fionread(socket).unwrap_or(0) as usize
}
