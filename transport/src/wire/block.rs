//! A block: bytes with their length in front. Blocks carry what does not fit in a handshake message.

use crate::error::{Error, Result};

/// The most bytes that a peer may send in a block. That is room for the longest user data beside the
/// features, and it fits in a new socket's buffer.
pub(crate) const MAX_BLOCK: usize = 8 << 10;

const HEADER_LEN: usize = size_of::<u16>();

/// `payload` must be within [`MAX_BLOCK`].
pub(crate) fn encode(payload: &[u8]) -> Vec<u8> {
    [&(payload.len() as u16).to_le_bytes(), payload].concat()
}

/// The length of the block that begins with `start`, or of an empty block if `start` is too short to tell.
pub(crate) fn expected_len(start: &[u8]) -> Result<usize> {
    let len = start.first_chunk().map_or(0, |&len| u16::from_le_bytes(len).into());
    if len > MAX_BLOCK {
        return Err(Error::protocol(format_args!(
            "a block of {len} bytes, and the limit is {MAX_BLOCK}"
        )));
    }
    Ok(HEADER_LEN + len)
}

/// The payload of the block that begins with `start`, once that is whole. Padding after it is ignored.
pub(crate) fn payload(start: &[u8]) -> Result<Option<&[u8]>> {
    Ok(start.get(HEADER_LEN..expected_len(start)?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_block_keeps_its_bytes_and_has_a_limit() {
        assert_eq!(encode(b"abc"), b"\x03\x00abc");
        assert_eq!(payload(b"\x03\x00abc\0\0").unwrap(), Some(&b"abc"[..]));
        for len in 0..5 {
            assert_eq!(payload(&b"\x03\x00abc"[..len]).unwrap(), None);
        }
        assert_eq!(payload(b"\x00\x20").unwrap(), None);
        assert!(payload(b"\x01\x20").is_err());
    }
}
