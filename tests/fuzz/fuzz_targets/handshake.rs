//! Any bytes are refused, or are a handshake that survives a round trip and raises no local limit.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| ringway::fuzzing::check_handshake(bytes));
