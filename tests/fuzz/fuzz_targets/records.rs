//! Any bytes are refused, or are records that survive a round trip. Any fragments get an error or a
//! bounded answer, at either end of an RDMA exchange.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    ringway::fuzzing::check_record_block(bytes);
    ringway::fuzzing::check_fragments(bytes);
});
