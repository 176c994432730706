//! Reading the socket, and searching what the application has not parsed for the peer's stop and abort frames.

use std::io::IoSliceMut;
use std::ops::Range;
use std::time::{Duration, Instant};

use ringway_ring::FRAME_ALIGN;
use rustix::io::Errno;

use super::channel::{Channel, is_temporary};
use super::frames::ControlFrame;
use super::scan::Scanner;
use crate::sys::linux::pages::RecvRingKey;

/// The bytes per second that are searched on one connection. A search copies all unread input, and
/// this rate keeps searching to about a thousandth of the background thread's time. Linux buffers 6
/// MiB at most by default, which is then searched every 1.5 s.
const SEARCH_RATE: f64 = (4 << 20) as f64;
/// The bytes that one read discards: a few of the largest TCP segments.
const DISCARD_BYTES: usize = 64 << 10;

/// Why nothing more can be read. `None` is the end of the stream.
pub(super) struct ReadEnded(pub(super) Option<Errno>);

/// The state of the socket's input. Its mutex is held across every read, and across every change to
/// the receiving half's buffer.
pub(super) struct Input {
    pub(super) socket_reader: SocketReader,
    /// Lets the mutex's holder read the receiving half's buffer. Writing that buffer needs this key
    /// too.
    pub(super) buffer_key: RecvRingKey,
    /// The frames in that buffer that may not have been parsed yet.
    pub(super) unparsed: Range<usize>,
    /// False once one-sided access has taken the socket over.
    pub(super) has_frames: bool,
    /// How many bytes of the stream had arrived at the last search.
    searched_len: u64,
    /// The earliest time for the next search, by `SEARCH_RATE`.
    next_search: Instant,
}

/// Reads the socket, and notices a stop frame at the end of what it reads.
pub(super) struct SocketReader {
    pub(super) scanner: Scanner,
    /// How many bytes of the stream have been read.
    read_len: u64,
    /// The last 16 of those bytes.
    tail: ControlFrame,
}

impl SocketReader {
    /// Reads what has arrived into `parts`, and returns its length, which may be zero.
    pub(super) fn read(
        &mut self,
        channel: &dyn Channel,
        parts: &mut [IoSliceMut<'_>],
    ) -> Result<usize, ReadEnded> {
        let Some(len) = check_read(channel.read(parts))? else { return Ok(0) };
        let mut remaining = len;
        for part in parts.iter() {
            let filled = remaining.min(part.len());
            self.update_tail(&part[..filled]);
            remaining -= filled;
        }
        self.read_len += len as u64;
        // The stop frame is usually the last frame, and this comparison costs almost nothing.
        self.scanner.check_for_stop(&self.tail);
        Ok(len)
    }

    fn update_tail(&mut self, bytes: &[u8]) {
        let new_len = bytes.len().min(FRAME_ALIGN);
        self.tail.copy_within(new_len.., 0);
        self.tail[FRAME_ALIGN - new_len..].copy_from_slice(&bytes[bytes.len() - new_len..]);
    }

    /// Copies the bytes that were read since the last multiple of 16 to the start of `to`, and
    /// returns how many there are.
    fn copy_partial_frame(&self, to: &mut [u8]) -> usize {
        let len = self.read_len as usize % FRAME_ALIGN;
        to[..len].copy_from_slice(&self.tail[FRAME_ALIGN - len..]);
        len
    }

    /// Scans the bytes that follow those that have been read.
    fn scan_unread(&mut self, unread: &[u8]) {
        let mut first = ControlFrame::default();
        let start = self.copy_partial_frame(&mut first);
        let (head, rest) = unread.split_at(unread.len().min(FRAME_ALIGN - start));
        first[start..][..head.len()].copy_from_slice(head);
        let position = self.read_len - start as u64;
        self.scanner.scan(position, &first[..start + head.len()]);
        self.scanner.scan(position + FRAME_ALIGN as u64, rest);
    }
}

/// The bytes that a read has brought, or `None` if nothing has arrived.
#[inline]
pub(super) fn check_read(result: Result<usize, Errno>) -> Result<Option<usize>, ReadEnded> {
    match result {
        Ok(0) => Err(ReadEnded(None)),
        Ok(len) => Ok(Some(len)),
        Err(cause) if is_temporary(cause) => Ok(None),
        Err(cause) => Err(ReadEnded(Some(cause))),
    }
}

impl Input {
    pub(super) fn new(stop_frame: ControlFrame, buffer_key: RecvRingKey) -> Self {
        Self {
            socket_reader: SocketReader {
                scanner: Scanner::new(stop_frame),
                read_len: 0,
                tail: ControlFrame::default(),
            },
            buffer_key,
            unparsed: 0..0,
            has_frames: true,
            searched_len: 0,
            next_search: Instant::now(),
        }
    }

    /// Reads input after the receiver has stopped, searches it and discards it. Returns the number
    /// of bytes read.
    pub(super) fn discard(&mut self, channel: &dyn Channel) -> Result<usize, ReadEnded> {
        self.scan_buffer();
        self.unparsed = 0..0;
        let reader = &mut self.socket_reader;
        let mut sink = [0; DISCARD_BYTES];
        let start = reader.copy_partial_frame(&mut sink);
        let position = reader.read_len - start as u64;
        let len = reader.read(channel, &mut [IoSliceMut::new(&mut sink[start..])])?;
        reader.scanner.scan(position, &sink[..start + len]);
        Ok(len)
    }

    /// Scans the frames in the receiving half's buffer, which are the last bytes that were read.
    fn scan_buffer(&mut self) {
        let reader = &mut self.socket_reader;
        let position = reader.read_len - self.unparsed.len() as u64;
        reader.scanner.scan(position, self.buffer_key.bytes(self.unparsed.clone()));
    }

    /// Whether a search for the stop frame is of use, and is within `SEARCH_RATE`.
    pub(super) fn may_search(&self) -> bool {
        !self.socket_reader.scanner.has_found_stop && self.next_search <= Instant::now()
    }

    /// Searches all input that may be unparsed, if any has arrived since the last search. No input
    /// is consumed.
    pub(super) fn search(&mut self, channel: &dyn Channel) {
        if !self.has_frames {
            return;
        }
        let unread_len = channel.unread_len();
        if self.socket_reader.read_len + unread_len as u64 == self.searched_len {
            return;
        }
        self.scan_buffer();
        let reader = &mut self.socket_reader;
        // If memory is too short for the peek, the next search tries again.
        self.searched_len = reader.read_len;
        channel.peek(unread_len, &mut |unread| {
            reader.scan_unread(unread);
            self.searched_len += unread.len() as u64;
        });
        let cost = (self.unparsed.len() + unread_len) as f64;
        self.next_search = Instant::now() + Duration::from_secs_f64(cost / SEARCH_RATE);
    }
}
