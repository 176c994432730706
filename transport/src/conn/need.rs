//! The room that a send waits for, in `Tx::wait_for_room`.

use ringway_ring::{FRAME_ALIGN, frame_size};

use crate::wire::descriptor::Descriptor;

#[derive(Clone, Copy)]
pub(crate) enum Need {
    /// Ring space for a frame of this size.
    Frame(usize),
    /// Room for a zero-copy send.
    Descriptor {
        /// The ring space for the descriptor's frame.
        frame_size: usize,
        /// The payload's length, which counts against `Config::max_in_flight`.
        len: usize,
        /// What the payload counts against the connection's share of a shared pool.
        weight: usize,
    },
    /// `InFlight::progress` must pass this value: the peer must receive or release one more buffer.
    Progress(u64),
}

impl Need {
    pub(super) const SMALLEST_FRAME: Self = Self::Frame(FRAME_ALIGN);

    /// Room for a payload whose weight is its length.
    pub(crate) fn descriptor(header_len: usize, len: usize) -> Self {
        Self::weighted_descriptor(header_len, len, len)
    }

    pub(super) fn weighted_descriptor(header_len: usize, len: usize, weight: usize) -> Self {
        Self::Descriptor { frame_size: frame_size(Descriptor::LEN + header_len), len, weight }
    }
}
