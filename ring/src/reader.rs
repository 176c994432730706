//! The reader's cursor.
//!
//! Invariant: whatever the memory holds, every range that is returned lies inside the window. Each
//! header is loaded once, and only that copy is used.

use core::ops::Range;
use core::sync::atomic::Ordering::Acquire;

use crate::{FRAME_ALIGN, HEADER_LEN, Header, Kind, Memory};

/// What lies at the cursor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Look {
    /// A whole frame.
    Frame(Kind, Header),
    /// The cursor is at the end of the stride or of the window. The caller should release the space
    /// that has been read, and call [`Reader::open`] again.
    Pause,
    /// A zero word: in a polled ring, nothing yet.
    Blank,
    /// A frame that runs past the end of the window.
    Cut(Header),
    /// A word that is no header.
    Invalid(u64),
}

/// Walks the frames in a window of memory.
#[derive(Clone, Debug)]
pub struct Reader {
    /// The offset of the next frame.
    at: usize,
    /// The offset from which `look` returns `Look::Pause`. It is at most `end`.
    pause: usize,
    /// The end of the window.
    end: usize,
    /// The longest payload that `take_data` takes. It fits the header's 32 bits.
    longest: u64,
}

impl Default for Reader {
    fn default() -> Self {
        Self::with_limit(u32::MAX)
    }
}

impl Reader {
    /// A reader with an empty window, whose [`take_data`](Self::take_data) leaves messages of over
    /// `longest` bytes to [`look`](Self::look).
    pub fn with_limit(longest: u32) -> Self {
        Self { at: 0, pause: 0, end: 0, longest: longest.into() }
    }

    /// Moves to `window`, whose end is rounded down to a frame boundary. The reader pauses after
    /// `stride` bytes of the window.
    #[inline]
    pub fn open(&mut self, window: Range<usize>, stride: usize) {
        debug_assert!(window.start.is_multiple_of(FRAME_ALIGN) && window.start <= window.end);
        self.at = window.start;
        self.end = window.end & !(FRAME_ALIGN - 1);
        self.pause = self.end.min(self.at + stride);
    }

    /// Where the next frame starts.
    #[inline]
    pub fn offset(&self) -> usize {
        self.at
    }

    /// The unread part of the window.
    #[inline]
    pub fn rest(&self) -> Range<usize> {
        self.at..self.end
    }

    /// Whether this is a polled ring with nothing at the cursor.
    #[inline]
    pub fn is_blank(&self, memory: &impl Memory) -> bool {
        self.at < self.pause && memory.load(self.at, Acquire) == 0
    }

    /// The fast path: takes the next frame if it is an ordinary message, and returns the range of
    /// its payload. After `None`, [`look`](Self::look) tells what is at the cursor.
    #[inline]
    pub fn take_data(&mut self, memory: &impl Memory) -> Option<Range<usize>> {
        if self.at >= self.pause {
            return None;
        }
        // Pairs with the release stores in `Writer::seal` and `Writer::terminate`.
        let header = Header::from_word(memory.load(self.at, Acquire));
        // One comparison checks the kind, the flags and the length: any other upper half leaves a
        // difference of 2^32 or more.
        let is_plain = header.word() ^ Header::new(Kind::Data, 0).word() <= self.longest;
        if is_plain && self.at + header.size() <= self.end {
            Some(self.advance(header))
        } else {
            None
        }
    }

    /// Examines the cursor without moving it.
    #[inline]
    pub fn look(&self, memory: &impl Memory) -> Look {
        if self.at >= self.pause {
            return Look::Pause;
        }
        // Pairs with the release stores in `Writer::seal` and `Writer::terminate`.
        let header = Header::from_word(memory.load(self.at, Acquire));
        match header.kind() {
            None if header.word() == 0 => Look::Blank,
            None => Look::Invalid(header.word()),
            Some(_) if self.at + header.size() > self.end => Look::Cut(header),
            Some(kind) => Look::Frame(kind, header),
        }
    }

    /// Steps over the frame that [`look`](Self::look) found, and returns its payload's range.
    #[inline]
    pub fn advance(&mut self, header: Header) -> Range<usize> {
        let payload = self.at + HEADER_LEN;
        self.at += header.size();
        payload..payload + header.payload_len()
    }
}
