//! The reader's cursor. Invariant: whatever the memory holds, every range handed out lies inside
//! the window. Each header is loaded once, and only that copy is used.

use core::ops::Range;
use core::sync::atomic::Ordering::Acquire;

use crate::{FRAME_ALIGN, HEADER_LEN, Header, Kind, Memory};

/// What lies at the cursor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Look {
    /// A whole frame.
    Frame(Kind, Header),
    /// The pause or the end of the window: time to give space back and move the window on.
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
    at: usize,
    pause: usize,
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

    /// Moves to `window`, less any odd bytes at its end, and pauses after `stride` bytes of it.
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

    /// Takes the next frame if it is an ordinary message, and returns its payload's place. The
    /// caller turns to [`look`](Self::look) for all else.
    #[inline]
    pub fn take_data(&mut self, memory: &impl Memory) -> Option<Range<usize>> {
        if self.at >= self.pause {
            return None;
        }
        // Pairs with the release store in `Writer`.
        let header = Header::from_word(memory.load(self.at, Acquire));
        // One comparison checks the kind, the flags and the length: any other upper half leaves a
        // difference of 2^32 or more.
        let plain = header.word() ^ Header::new(Kind::Data, 0).word() <= self.longest;
        (plain && self.at + header.size() <= self.end).then(|| self.advance(header))
    }

    /// Examines the cursor without moving it.
    #[inline]
    pub fn look(&self, memory: &impl Memory) -> Look {
        if self.at >= self.pause {
            return Look::Pause;
        }
        // Pairs with the release store in `Writer`.
        let header = Header::from_word(memory.load(self.at, Acquire));
        match header.kind() {
            None if header.word() == 0 => Look::Blank,
            None => Look::Invalid(header.word()),
            Some(_) if self.at + header.size() > self.end => Look::Cut(header),
            Some(kind) => Look::Frame(kind, header),
        }
    }

    /// Steps over the frame that [`look`](Self::look) found, and returns its payload's place.
    #[inline]
    pub fn advance(&mut self, header: Header) -> Range<usize> {
        let payload = self.at + HEADER_LEN;
        self.at += header.size();
        payload..payload + header.payload_len()
    }
}
