//! The frame format: an 8-byte header, the payload, and padding up to a multiple of 16.

/// Bytes in a frame header.
pub const HEADER_LEN: usize = 8;

/// Frames start at multiples of this. Rings begin 8 bytes before an aligned address, so payloads
/// have the alignment of any primitive type.
pub const FRAME_ALIGN: usize = 16;

/// The urgent flag in a [`Header`], just above the kind.
const URGENT: u64 = 1 << 40;

/// The bytes that a frame with `len` bytes of payload takes.
#[inline]
pub const fn frame_size(len: usize) -> usize {
    (len + HEADER_LEN + FRAME_ALIGN - 1) & !(FRAME_ALIGN - 1)
}

/// What a frame carries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A whole message.
    Data = 1,
    /// A descriptor: a record that says where the payload of a large message is.
    Descriptor = 2,
    /// Nothing: the next frame is at the start of the ring.
    Pad = 3,
    /// The sender has finished, and no message follows.
    Finish = 4,
    /// The receiving half of the end that sent this frame has gone.
    Stop = 5,
}

/// A frame header: the payload's length in bits 0 to 31, the kind in bits 32 to 39, and the urgent
/// flag in bit 40. No valid header is zero, so zero can mean "not written yet".
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header(u64);

impl Header {
    /// The header for `len` bytes of the given kind.
    #[inline]
    pub const fn new(kind: Kind, len: u32) -> Self {
        Self((kind as u64) << 32 | len as u64)
    }

    /// The same header, marked urgent if `urgent` holds.
    #[inline]
    #[must_use]
    pub const fn urgent(self, urgent: bool) -> Self {
        if urgent { Self(self.0 | URGENT) } else { self }
    }

    /// Wraps a word from memory, unchecked. [`kind`](Self::kind) tells whether it is a valid
    /// header.
    #[inline]
    pub const fn from_word(word: u64) -> Self {
        Self(word)
    }

    /// The word as it stands in memory.
    #[inline]
    pub const fn word(self) -> u64 {
        self.0
    }

    /// The kind, or `None` if it is unknown or a reserved bit is set.
    pub const fn kind(self) -> Option<Kind> {
        match (self.0 & !URGENT) >> 32 {
            1 => Some(Kind::Data),
            2 => Some(Kind::Descriptor),
            3 => Some(Kind::Pad),
            4 => Some(Kind::Finish),
            5 => Some(Kind::Stop),
            _ => None,
        }
    }

    /// Whether the sender marked the frame urgent.
    #[inline]
    pub const fn is_urgent(self) -> bool {
        self.0 & URGENT != 0
    }

    /// The payload's length.
    #[inline]
    pub const fn payload_len(self) -> usize {
        self.0 as u32 as usize
    }

    /// The whole frame's length.
    #[inline]
    pub const fn size(self) -> usize {
        frame_size(self.payload_len())
    }
}
