//! Whatever a ring holds, the reader stays inside it, and its fast path agrees with its slow path.
//! Descriptors and immediates are refused, or encode to the same bytes.
#![no_main]

use std::sync::atomic::Ordering;

use ringway_ring::{FRAME_ALIGN, Immediate, Kind, Look, Memory, Reader};

/// Panics on any access outside the bytes.
struct Ring<'a>(&'a [u8]);

impl Memory for Ring<'_> {
    fn load(&self, offset: usize, _: Ordering) -> u64 {
        assert_eq!(offset % FRAME_ALIGN, 0);
        u64::from_le_bytes(self.0[offset..offset + 8].try_into().unwrap())
    }

    fn store(&self, _: usize, _: u64, _: Ordering) {
        panic!("a reader wrote to the ring");
    }

    fn swap(&self, _: usize, _: u64, _: Ordering) -> u64 {
        panic!("a reader wrote to the ring");
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    // The first four bytes are tried as an immediate, and also choose the reader's limit and stride.
    let Some((prefix, bytes)) = bytes.split_first_chunk() else { return };
    if let Some(immediate) = Immediate::from_bits(u32::from_le_bytes(*prefix)) {
        let credit = immediate.credit().unwrap_or_default();
        assert_eq!(Immediate::new(credit, immediate.flags()), immediate);
    }
    let longest = u32::MAX >> (prefix[1] % 32);
    let stride = FRAME_ALIGN << (prefix[0] % 12);
    let ring = Ring(bytes);
    let mut reader = Reader::with_limit(longest);
    reader.open(0..bytes.len(), stride);
    loop {
        let start = reader.offset();
        let fast_path = reader.clone().take_data(&ring);
        let (kind, header) = match reader.look(&ring) {
            Look::Frame(kind, header) => (kind, header),
            Look::Pause if !reader.rest().is_empty() => {
                reader.open(reader.rest(), stride);
                continue;
            }
            _ => {
                assert_eq!(fast_path, None);
                return;
            }
        };
        let payload = reader.advance(header);
        let end = reader.offset();
        assert!(start < payload.start && payload.end <= end && end <= bytes.len());
        let is_plain =
            kind == Kind::Data && !header.is_urgent() && payload.len() <= longest as usize;
        assert_eq!(fast_path, is_plain.then(|| payload.clone()));
        if kind == Kind::Descriptor {
            ringway::fuzzing::check_descriptor(&bytes[payload]);
        }
    }
});
