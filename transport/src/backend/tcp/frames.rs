//! What TCP adds to the stream of frames.

use ringway_ring::{FRAME_ALIGN, Header, Kind};

/// An encoded `Stop` or `Finish` frame: a header and at most 8 bytes of payload.
pub(super) type ControlFrame = [u8; FRAME_ALIGN];

pub(super) fn control_frame(kind: Kind, payload: Option<u64>) -> ControlFrame {
    let header = Header::new(kind, if payload.is_some() { 8 } else { 0 });
    (u128::from(payload.unwrap_or(0)) << 64 | u128::from(header.word())).to_le_bytes()
}

/// How many zeros follow a payload of `len` bytes, so that the next frame is aligned.
pub(super) fn padding(len: usize) -> usize {
    len.wrapping_neg() % FRAME_ALIGN
}
