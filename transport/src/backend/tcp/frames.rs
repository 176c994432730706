//! What TCP adds to the stream of frames.

use ringway_ring::{FRAME_ALIGN, Header, Kind};

/// A frame with at most 8 bytes of payload.
pub(super) type Signoff = [u8; FRAME_ALIGN];

pub(super) fn signoff(kind: Kind, payload: Option<u64>) -> Signoff {
    let header = Header::new(kind, if payload.is_some() { 8 } else { 0 });
    (u128::from(payload.unwrap_or(0)) << 64 | u128::from(header.word())).to_le_bytes()
}

/// The zeros that follow a payload, so that the next frame is aligned.
pub(super) fn padding(len: usize) -> usize {
    len.wrapping_neg() % FRAME_ALIGN
}
