//! The record that stands in the ring for a message that lies in a pool buffer.

use super::field;
use crate::error::{Error, Result};

/// The longest header that can travel beside a shared payload, in bytes.
pub const MAX_HEADER: usize = 256;

/// Where a payload lies, in the back end's own terms. All zero on TCP.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct PayloadAddress {
    /// RDMA: the address. Shared memory: the offset in the chunk.
    pub(crate) address: u64,
    /// RDMA: the remote key. Shared memory: the chunk's index.
    pub(crate) key: u32,
    /// Shared memory: the chunk's file waits on the socket, and replaces what had this index.
    pub(crate) new_chunk: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Descriptor {
    pub(crate) len: usize,
    pub(crate) place: PayloadAddress,
    /// Which of the sender's loans this is.
    pub(crate) slot: u8,
}

impl Descriptor {
    /// The record's length. The user's header follows it.
    pub(crate) const LEN: usize = 24;
    /// One bit each in a word.
    pub(crate) const SLOTS: usize = 64;

    #[inline]
    pub(crate) fn encode(&self) -> [u8; Self::LEN] {
        let mut record = [0; Self::LEN];
        record[0..8].copy_from_slice(&(self.len as u64).to_le_bytes());
        record[8..16].copy_from_slice(&self.place.address.to_le_bytes());
        record[16..20].copy_from_slice(&self.place.key.to_le_bytes());
        record[20] = self.slot;
        record[21] = self.place.new_chunk.into();
        record
    }

    #[inline]
    pub(crate) fn decode(record: &[u8; Self::LEN], max_message: usize) -> Result<Self> {
        let len = u64::from_le_bytes(field(record, 0));
        let address = u64::from_le_bytes(field(record, 8));
        let [slot, flags, spare @ ..] = field::<4>(record, 20);
        if len > max_message as u64 {
            let what = format!("a message of {len} bytes, over the agreed {max_message}");
            return Err(Error::protocol(what));
        }
        let overflows = address.checked_add(len).is_none();
        if usize::from(slot) >= Self::SLOTS || flags > 1 || spare != [0; 2] || overflows {
            return Err(Error::protocol("a malformed descriptor"));
        }
        let key = u32::from_le_bytes(field(record, 16));
        Ok(Self {
            len: len as usize,
            place: PayloadAddress { address, key, new_chunk: flags == 1 },
            slot,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GOLDEN: [u8; 24] =
        *b"\0\0\x10\0\0\0\0\0\x40\x30\x20\x10\0\x7f\0\0\x04\x03\x02\x01\x3f\x01\0\0";

    #[test]
    fn a_descriptor_keeps_its_released_bytes() {
        let place = PayloadAddress { address: 0x7f00_1020_3040, key: 0x0102_0304, new_chunk: true };
        let descriptor = Descriptor { len: 1 << 20, place, slot: 63 };
        assert_eq!(descriptor.encode(), GOLDEN);
        assert_eq!(Descriptor::decode(&GOLDEN, 1 << 20).unwrap(), descriptor);
    }

    #[test]
    fn a_descriptor_out_of_range_is_a_protocol_error() {
        for (offset, byte) in [(0, 1), (7, 0x80), (20, 64), (21, 2), (23, 1)] {
            let mut record = GOLDEN;
            record[offset] = byte;
            let error = Descriptor::decode(&record, 1 << 20).unwrap_err();
            assert_eq!(error.kind(), crate::ErrorKind::Protocol);
        }
    }
}
