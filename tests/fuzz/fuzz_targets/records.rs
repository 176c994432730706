//! Any bytes are refused, or are records that encode to the same. Any fragments get an error or a
//! bounded answer, at either end of an RDMA exchange.
#![no_main]

#[allow(dead_code)]
#[path = "../../transport/src/error.rs"]
mod error;
#[allow(dead_code)]
#[path = "../../transport/src/wire/mod.rs"]
mod wire;

use wire::fragment::{ClientExchange, Fragment, ListenerExchange};
use wire::handshake::{Handshake, MAX_REPLY_DATA};
use wire::named_features::{Feature, NamedFeatures, check_requirements};
use wire::records::{MAX_RECORDS, Records};

fn ours() -> NamedFeatures {
    let mut features = NamedFeatures::default();
    features.insert("a", Feature { value: [7; 200][..].into(), required: false });
    features
}

fn parse_block(bytes: &[u8]) {
    let Ok(records) = Records::decode(bytes) else { return };
    let encoded = records.encode();
    assert!(encoded.len() <= bytes.len().min(2 + MAX_RECORDS));
    assert_eq!(Records::decode(&encoded).unwrap(), records);
    if let Err(error) = check_requirements(&records.features, &ours()) {
        let text = error.to_string();
        assert!(text.len() <= MAX_REPLY_DATA && !text.contains(char::is_control));
        assert_eq!(Handshake::refusal(&error).into_refusal().to_string(), text);
    }

    // What parses whole also crosses in fragments.
    let mut client = ClientExchange::new(&records);
    let mut listener = ListenerExchange::default();
    let answer = loop {
        let answer = listener.handle_request(&client.request(), 1, &ours()).unwrap();
        if let Some(answer) = client.handle_answer(&answer).unwrap() {
            break answer;
        }
    };
    assert_eq!(answer.features, ours().shared_with(&records.features));
    assert_eq!(listener.finish().unwrap(), records);
}

/// Fragments of `size` bytes, each cut from the input with its round in front.
fn fragments(bytes: &[u8], size: usize) -> impl Iterator<Item = Fragment> {
    bytes.chunks(1 + size).map(|chunk| {
        let fragment = [&b"RWAY\x01\x06"[..], &[chunk[0], 0], &[0; 8], &chunk[1..]].concat();
        Fragment::decode(&fragment).unwrap()
    })
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    parse_block(bytes);
    if let Some(fragment) = Fragment::decode(bytes) {
        assert_eq!(fragment.encode(), bytes);
    }

    let mut listener = ListenerExchange::default();
    for request in fragments(bytes, 40) {
        let Ok(answer) = listener.handle_request(&request, 0, &ours()) else { break };
        assert!(answer.encode().len() <= 148);
    }
    drop(listener.finish());

    let mut client = ClientExchange::new(&Records::of(ours()));
    for answer in fragments(bytes, 132) {
        assert!(client.request().encode().len() <= 56);
        if !matches!(client.handle_answer(&answer), Ok(None)) {
            break;
        }
    }
});
