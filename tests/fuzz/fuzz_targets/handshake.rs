//! Any bytes are refused, or are a greeting that encodes to the same and raises no local limit.
#![no_main]

#[allow(dead_code)]
#[path = "../../transport/src/error.rs"]
mod error;
#[allow(dead_code)]
#[path = "../../transport/src/wire/mod.rs"]
mod wire;

use wire::features::Features;
use wire::handshake::{Handshake, RdmaMode, Params};

const OURS: Params = Params {
    mode: RdmaMode::WriteRing,
    ring_size: 128 << 10,
    buffer_size: 4 << 10,
    allowance: 16 << 20,
    receives: 128,
    max_message: 1 << 30,
    features: Features::CHUNK_RELEASE,
};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let greeting = match Handshake::decode(bytes) {
        Ok(greeting) => greeting,
        Err(error) => return drop(Handshake::decode(&Handshake::refusal(&error).encode()).unwrap()),
    };
    let encoded = greeting.encode();
    assert_eq!(Handshake::decode(&encoded).unwrap(), greeting);
    // A stream reader, which sees it grow, must never be told to read past its end.
    for have in 0..=encoded.len() {
        assert!((have..=encoded.len()).contains(&Handshake::expected_len(&bytes[..have]).unwrap()));
    }
    let agreed = match greeting.clone().into_acceptance(OURS) {
        Ok(answer) => answer.params,
        Err(error) => {
            assert!(!error.to_string().contains(char::is_control));
            OURS.meet(greeting.params)
        }
    };
    assert_eq!(agreed.meet(OURS), agreed);
    Handshake::decode(&Handshake { params: agreed, ..greeting }.encode()).unwrap();
});
