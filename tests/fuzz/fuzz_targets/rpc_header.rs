//! Any bytes are refused, or start with an RPC header that encodes to exactly those bytes.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| ringway_rpc::fuzzing::check_header(bytes));
