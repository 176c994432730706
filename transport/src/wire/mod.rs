//! The records that two ends exchange. All are little-endian, and specified in `docs/protocol.md`.
//! Parsers take bytes that have already been copied out of the peer's reach.
#![forbid(unsafe_code)]

pub(crate) mod descriptor;
pub(crate) mod features;
pub(crate) mod fragment;
pub(crate) mod handshake;
pub(crate) mod named_features;
pub(crate) mod records;
pub(crate) mod user_data;

/// The `N` bytes at `offset` of a record whose length has been checked.
fn field<const N: usize>(record: &[u8], offset: usize) -> [u8; N] {
    std::array::from_fn(|index| record[offset + index])
}
