//! Any bytes as RPC metadata, as the messages of a stream, and as a value of a declared service.
#![no_main]

use std::collections::HashMap;

use ringway_rpc::{Codec, Postcard};

type Value = (Vec<Option<i32>>, HashMap<String, Result<u8, char>>);

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    ringway_rpc::fuzzing::check_metadata(bytes);
    ringway_rpc::fuzzing::check_stream(bytes);
    // A value has the same fingerprint at both ends, though each has its own order in the table.
    if let Ok(value) = <Postcard as Codec<Value>>::decode(bytes) {
        let mut encoded = Vec::new();
        Postcard::encode(&value, &mut encoded).unwrap();
        let decoded: Value = Postcard::decode(&encoded).unwrap();
        assert_eq!(Postcard::fingerprint(&value), Postcard::fingerprint(&decoded));
    }
});
