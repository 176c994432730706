//! What TCP adds to the stream of frames.

use ringway_ring::{FRAME_ALIGN, HEADER_LEN, Header, Kind};

use crate::backend::common::MAX_ABORT_REASON;

/// The bytes of the number from the handshake that a `Stop` frame starts with.
pub(super) const NUMBER_LEN: usize = 8;

/// An encoded `Stop` or `Finish` frame: a header and at most 8 bytes of payload.
pub(super) type ControlFrame = [u8; FRAME_ALIGN];

pub(super) fn control_frame(kind: Kind, payload: Option<u64>) -> ControlFrame {
    let len = if payload.is_some() { NUMBER_LEN } else { 0 };
    frame_start(Header::new(kind, len as u32), payload.unwrap_or(0))
}

fn frame_start(header: Header, number: u64) -> ControlFrame {
    (u128::from(number) << 64 | u128::from(header.word())).to_le_bytes()
}

/// The number in a frame that starts with these bytes, if it is a `Stop`.
#[inline]
pub(super) fn stop_number(start: &ControlFrame) -> u64 {
    (u128::from_le_bytes(*start) >> 64) as u64
}

/// An *abort frame*, in pieces of 16 bytes: a `Stop` whose number is followed by the reason.
pub(super) fn abort_frame(number: u64, reason: &[u8]) -> Vec<ControlFrame> {
    let header = Header::new(Kind::Stop, (NUMBER_LEN + reason.len()) as u32);
    let mut frame = vec![ControlFrame::default(); header.size() / FRAME_ALIGN];
    frame[0] = frame_start(header, number);
    frame.as_flattened_mut()[HEADER_LEN + NUMBER_LEN..][..reason.len()].copy_from_slice(reason);
    frame
}

/// The length of the reason, if these bytes start an abort frame that is within the limit.
pub(super) fn abort_reason_len(start: &ControlFrame) -> Option<usize> {
    let header = Header::from_word(u128::from_le_bytes(*start) as u64);
    let len = header.payload_len().checked_sub(NUMBER_LEN)?;
    (header.kind() == Some(Kind::Stop) && (1..=MAX_ABORT_REASON).contains(&len)).then_some(len)
}

/// How many zeros follow a payload of `len` bytes, so that the next frame is aligned.
pub(super) fn padding(len: usize) -> usize {
    len.wrapping_neg() % FRAME_ALIGN
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_abort_frame_has_its_golden_bytes() {
        let golden =
            b"\x0b\0\0\0\x05\0\0\0\x08\x07\x06\x05\x04\x03\x02\x01why\0\0\0\0\0\0\0\0\0\0\0\0\0";
        let frame = abort_frame(0x0102_0304_0506_0708, b"why");
        assert_eq!(frame.as_flattened(), golden);
        assert_eq!(abort_reason_len(&frame[0]), Some(3));
    }
}
