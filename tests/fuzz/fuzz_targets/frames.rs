//! Whatever a ring holds, the reader stays inside it, and descriptors and credits are refused or sane.
#![no_main]

#[allow(dead_code)]
#[path = "../../transport/src/error.rs"]
mod error;
#[allow(dead_code)]
#[path = "../../transport/src/wire/mod.rs"]
mod wire;

use std::sync::atomic::Ordering;

use ringway_ring::{FRAME_ALIGN, Kind, Look, Memory, Immediate, Reader};
use wire::descriptor::Descriptor;

const MAX_MESSAGE: usize = 1 << 30;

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
    let Some((immediate, bytes)) = bytes.split_first_chunk() else { return };
    if let Some(immediate) = Immediate::from_bits(u32::from_le_bytes(*immediate)) {
        assert_eq!(Immediate::new(immediate.credit().unwrap_or_default(), immediate.flags()), immediate);
    }
    let longest = u32::MAX >> (immediate[1] % 32);
    let (ring, mut reader) = (Ring(bytes), Reader::with_limit(longest));
    let stride = FRAME_ALIGN << (immediate[0] % 12);
    reader.open(0..bytes.len(), stride);
    loop {
        let (at, quick) = (reader.offset(), reader.clone().take_data(&ring));
        let (kind, header) = match reader.look(&ring) {
            Look::Frame(kind, header) => (kind, header),
            Look::Pause if !reader.rest().is_empty() => {
                reader.open(reader.rest(), stride);
                continue;
            }
            _ => return assert_eq!(quick, None),
        };
        let place = reader.advance(header);
        assert!(at < place.start && place.end <= reader.offset() && reader.offset() <= bytes.len());
        let is_plain = kind == Kind::Data && !header.is_urgent() && place.len() <= longest as usize;
        assert_eq!(quick, is_plain.then(|| place.clone()));
        let record = bytes[place].first_chunk().filter(|_| kind == Kind::Descriptor);
        if let Some(Ok(descriptor)) = record.map(|record| Descriptor::decode(record, MAX_MESSAGE)) {
            assert_eq!(Some(&descriptor.encode()), record);
            assert!(descriptor.len <= MAX_MESSAGE);
            assert!(usize::from(descriptor.slot) < Descriptor::SLOTS);
            assert!(descriptor.place.address.checked_add(descriptor.len as u64).is_some());
        }
    }
});
