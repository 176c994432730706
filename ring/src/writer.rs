//! The writer's cursor.
//!
//! Invariant: `start <= at <= end`, and a reader sees none of the frames in `start..at` until the
//! header of the first one is stored.

use core::ops::Range;
use core::sync::atomic::Ordering::{Relaxed, Release};

use crate::{HEADER_LEN, Header, Kind, Memory};

/// Appends frames to a window of memory, and publishes them in runs.
#[derive(Debug, Default)]
pub struct Writer {
    /// The offset of the first frame that is committed and not yet published.
    start: usize,
    /// The offset of the next frame.
    at: usize,
    /// The end of the window.
    end: usize,
    /// The header that belongs at `start`. Storing it last keeps a polling reader off the cache
    /// lines that are being filled.
    first: u64,
}

impl Writer {
    /// Whether the window has room for a frame of `size` bytes.
    #[inline]
    pub fn fits(&self, size: usize) -> bool {
        self.at + size <= self.end
    }

    /// Where the next frame starts.
    #[inline]
    pub fn offset(&self) -> usize {
        self.at
    }

    /// Where the next frame's payload starts.
    #[inline]
    pub fn payload_offset(&self) -> usize {
        self.at + HEADER_LEN
    }

    /// The bytes that are committed and not yet published.
    #[inline]
    pub fn pending(&self) -> usize {
        self.at - self.start
    }

    /// Narrows the window so that the unpublished run stays within `size` bytes.
    #[inline]
    pub fn limit(&mut self, size: usize) {
        self.end = self.end.min(self.start + size).max(self.at);
    }

    /// Ends the frame whose payload has been written. The caller has checked [`fits`](Self::fits).
    #[inline]
    pub fn commit(&mut self, memory: &impl Memory, header: Header) {
        debug_assert!(self.fits(header.size()));
        if self.at == self.start {
            self.first = header.word();
        } else {
            // The release store of `first` in `seal` publishes this header too.
            memory.store(self.at, header.word(), Relaxed);
        }
        self.at += header.size();
    }

    /// Shows the committed frames to a reader that polls this memory.
    #[inline]
    pub fn publish(&mut self, memory: &impl Memory) {
        if self.at != self.start {
            // The reader polls this word next, and an earlier lap may have left payload in it.
            memory.store(self.at, 0, Relaxed);
            self.seal(memory);
        }
    }

    /// Stores the first header of the committed frames, and returns their range for the caller to
    /// transmit.
    #[inline]
    pub fn seal(&mut self, memory: &impl Memory) -> Range<usize> {
        let run = self.start..self.at;
        if !run.is_empty() {
            // Pairs with the acquire loads of a header in `Reader`.
            memory.store(self.start, self.first, Release);
            self.start = self.at;
        }
        run
    }

    /// Publishes an empty frame of `kind`, and closes the window. The frame always fits, since a
    /// polled ring keeps room for the next header. After [`Kind::Pad`] the reader polls the ring's
    /// first word, so that word is zeroed first.
    pub fn terminate(&mut self, memory: &impl Memory, kind: Kind) {
        self.publish(memory);
        if kind == Kind::Pad {
            memory.store(0, 0, Relaxed);
        }
        // Pairs with the acquire loads of a header in `Reader`.
        memory.store(self.at, Header::new(kind, 0).word(), Release);
        self.end = self.at;
    }

    #[inline]
    pub(crate) fn set_end(&mut self, end: usize) {
        self.end = end;
    }

    /// Moves to the start of the ring, with an empty window.
    pub(crate) fn rewind(&mut self) {
        assert_eq!(self.pending(), 0, "frames must be published before the wrap");
        *self = Self::default();
    }
}
