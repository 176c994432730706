//! The descriptor: the frame that tells the receiver where the payload of a large message is.
//!
//! Invariant: a decoded descriptor's length and slot are in range, and its end address does not
//! overflow. Whether the address is valid is for the back end to check.

use bytemuck::{Pod, Zeroable};

use crate::error::{Error, Result};

/// The longest header that can travel beside a shared payload, in bytes.
pub const MAX_HEADER: usize = 256;

/// In `RawDescriptor::flags`: `PayloadAddress::is_new_chunk`. The other bits must be zero.
const NEW_CHUNK: u8 = 1;

/// A descriptor as it is on the wire.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct RawDescriptor {
    len: u64,
    address: u64,
    key: u32,
    slot: u8,
    flags: u8,
    /// Must be zero.
    reserved: [u8; 2],
}

const _: () = assert!(size_of::<RawDescriptor>() == 24);

/// Where a payload is, in the back end's own terms. All zero on TCP.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct PayloadAddress {
    /// RDMA: the address. Shared memory: the offset in the chunk.
    pub(crate) address: u64,
    /// RDMA: the remote key. Shared memory: the chunk's index.
    pub(crate) key: u32,
    /// Shared memory: the chunk's file descriptor has been sent on the socket, and this chunk
    /// replaces any earlier one with the same index.
    pub(crate) is_new_chunk: bool,
}

/// One large message. `len` is the length of its payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Descriptor {
    pub(crate) len: usize,
    pub(crate) location: PayloadAddress,
    /// Which of the sender's in-flight buffers this is. It is below [`Self::SLOTS`].
    pub(crate) slot: u8,
}

impl Descriptor {
    /// The encoded length. The user's header follows these bytes in the frame.
    pub(crate) const LEN: usize = size_of::<RawDescriptor>();
    /// The most buffers in flight on one connection: each slot is one bit of a 64-bit word.
    pub(crate) const SLOTS: usize = 64;

    #[inline]
    pub(crate) fn encode(&self) -> [u8; Self::LEN] {
        bytemuck::cast(RawDescriptor {
            len: self.len as u64,
            address: self.location.address,
            key: self.location.key,
            slot: self.slot,
            flags: if self.location.is_new_chunk { NEW_CHUNK } else { 0 },
            reserved: [0; 2],
        })
    }

    #[inline]
    pub(crate) fn decode(record: &[u8; Self::LEN], max_message: usize) -> Result<Self> {
        let RawDescriptor { len, address, key, slot, flags, reserved } = bytemuck::cast(*record);
        if len > max_message as u64 {
            let what = format!("a message of {len} bytes, over the agreed {max_message}");
            return Err(Error::protocol(what));
        }
        let has_unknown_bits = flags & !NEW_CHUNK != 0 || reserved != [0; 2];
        let overflows = address.checked_add(len).is_none();
        if usize::from(slot) >= Self::SLOTS || has_unknown_bits || overflows {
            return Err(Error::protocol("a malformed descriptor"));
        }
        Ok(Self {
            len: len as usize,
            location: PayloadAddress { address, key, is_new_chunk: flags == NEW_CHUNK },
            slot,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::ErrorKind;

    const GOLDEN: [u8; 24] =
        *b"\0\0\x10\0\0\0\0\0\x40\x30\x20\x10\0\x7f\0\0\x04\x03\x02\x01\x3f\x01\0\0";

    #[test]
    fn a_descriptor_keeps_its_released_bytes() {
        let location =
            PayloadAddress { address: 0x7f00_1020_3040, key: 0x0102_0304, is_new_chunk: true };
        let descriptor = Descriptor { len: 1 << 20, location, slot: 63 };
        assert_eq!(descriptor.encode(), GOLDEN);
        assert_eq!(Descriptor::decode(&GOLDEN, 1 << 20).unwrap(), descriptor);
    }

    #[test]
    fn a_descriptor_out_of_range_is_a_protocol_error() {
        for (offset, byte) in [(0, 1), (7, 0x80), (20, 64), (21, 2), (23, 1)] {
            let mut record = GOLDEN;
            record[offset] = byte;
            let error = Descriptor::decode(&record, 1 << 20).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Protocol);
        }
    }
}
