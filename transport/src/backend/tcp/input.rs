//! Reading the socket, and finding the peer's stop frame in what the application has not parsed.
//!
//! The stop frame holds a number from the handshake and starts at a multiple of 16 bytes, as every
//! frame does. It can therefore be recognised without parsing what comes before it.

use std::io::IoSliceMut;
use std::ops::Range;
use std::time::{Duration, Instant};

use ringway_ring::FRAME_ALIGN;
use rustix::io::Errno;

use super::channel::{Channel, is_temporary};
use super::frames::ControlFrame;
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
    stop_frame: ControlFrame,
    pub(super) has_found_stop: bool,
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
        self.has_found_stop |= self.tail == self.stop_frame;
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

    /// Searches `bytes` for the stop frame. They must start at a multiple of 16 in the stream.
    fn scan(&mut self, bytes: &[u8]) {
        self.has_found_stop = self.has_found_stop || bytes.as_chunks().0.contains(&self.stop_frame);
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
                stop_frame,
                has_found_stop: false,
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
        let reader = &mut self.socket_reader;
        let unparsed = std::mem::take(&mut self.unparsed);
        reader.scan(self.buffer_key.bytes(unparsed));
        let mut sink = [0; DISCARD_BYTES];
        let start = reader.copy_partial_frame(&mut sink);
        let len = reader.read(channel, &mut [IoSliceMut::new(&mut sink[start..])])?;
        reader.scan(&sink[..start + len]);
        Ok(len)
    }

    pub(super) fn may_search(&self) -> bool {
        self.next_search <= Instant::now()
    }

    /// Searches all input that may be unparsed, if any has arrived since the last search. No input
    /// is consumed.
    pub(super) fn search(&mut self, channel: &dyn Channel) {
        if !self.has_frames {
            return;
        }
        let unread_len = channel.unread_len();
        let reader = &mut self.socket_reader;
        if reader.has_found_stop || reader.read_len + unread_len as u64 == self.searched_len {
            return;
        }
        let mut bytes = Vec::new();
        if bytes.try_reserve_exact(FRAME_ALIGN + unread_len).is_err() {
            // The next search tries again.
            return;
        }
        bytes.resize(FRAME_ALIGN + unread_len, 0);
        let start = reader.copy_partial_frame(&mut bytes);
        let peeked = channel.peek(&mut bytes[start..start + unread_len]);
        let buffered = self.buffer_key.bytes(self.unparsed.clone());
        let cost = (buffered.len() + peeked) as f64;
        reader.scan(buffered);
        reader.scan(&bytes[..start + peeked]);
        self.searched_len = reader.read_len + peeked as u64;
        self.next_search = Instant::now() + Duration::from_secs_f64(cost / SEARCH_RATE);
    }
}
