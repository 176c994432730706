//! The checks that the targets in `tests/fuzz` make of the private parsers in `wire`. Each function
//! panics if its property does not hold for the input. This module exists only under `cfg(fuzzing)`,
//! and is no part of the API.
#![forbid(unsafe_code)]

use crate::error::Result;
use crate::wire::block::MAX_BLOCK;
use crate::wire::descriptor::Descriptor;
use crate::wire::features::Features;
use crate::wire::fragment::{ClientExchange, Fragment, ListenerExchange};
use crate::wire::handshake::{Handshake, MAX_REPLY_DATA, Params, RdmaMode};
use crate::wire::named_features::{Feature, NamedFeatures, check_requirements};
use crate::wire::one_sided::Record;
use crate::wire::records::Records;

const LOCAL_PARAMS: Params = Params {
    mode: RdmaMode::WriteRing,
    ring_size: 128 << 10,
    buffer_size: 4 << 10,
    max_in_flight: 16 << 20,
    receives: 128,
    max_message: 1 << 30,
    features: Features::CHUNK_RELEASE,
};

/// The payload of a descriptor frame is refused, or starts with a descriptor that is in range and
/// encodes to the same bytes.
pub fn check_descriptor(payload: &[u8]) {
    let Some(record) = payload.first_chunk() else { return };
    let Ok(descriptor) = Descriptor::decode(record, LOCAL_PARAMS.max_message) else { return };
    assert_eq!(&descriptor.encode(), record);
    assert!(descriptor.len <= LOCAL_PARAMS.max_message);
    assert!(usize::from(descriptor.slot) < Descriptor::SLOTS);
    assert!(descriptor.location.address.checked_add(descriptor.len as u64).is_some());
}

/// `bytes` are refused, or are a handshake that survives a round trip and raises no local limit.
pub fn check_handshake(bytes: &[u8]) {
    let handshake = match Handshake::decode(bytes) {
        Ok(handshake) => handshake,
        Err(error) => {
            Handshake::decode(&Handshake::refusal(&error).encode()).unwrap();
            return;
        }
    };
    let encoded = handshake.encode();
    assert_eq!(Handshake::decode(&encoded).unwrap(), handshake);
    // A stream reader gets the handshake piece by piece, and must never be told to read past its end.
    for received in 0..=encoded.len() {
        let expected = Handshake::expected_len(&bytes[..received]).unwrap();
        assert!((received..=encoded.len()).contains(&expected));
    }
    let agreed = match handshake.clone().into_acceptance(LOCAL_PARAMS) {
        Ok(answer) => answer.params,
        Err(error) => {
            assert!(!error.to_string().contains(char::is_control));
            LOCAL_PARAMS.negotiate(handshake.params)
        }
    };
    assert_eq!(agreed.negotiate(LOCAL_PARAMS), agreed);
    Handshake::decode(&Handshake { params: agreed, ..handshake }.encode()).unwrap();
}

/// `bytes` are refused, or are records that survive a round trip, both whole and in fragments.
pub fn check_record_block(bytes: &[u8]) {
    let Some(records) = Records::decode(bytes).ok().filter(|_| bytes.len() <= MAX_BLOCK) else {
        return;
    };
    let encoded = records.encode();
    assert!(encoded.len() <= bytes.len());
    assert_eq!(Records::decode(&encoded).unwrap(), records);
    assert!(records.passed_over.iter().all(|one| !one.reason.contains(char::is_control)));
    if let Err(error) = check_requirements(&records.features, &local_features()) {
        let text = error.to_string();
        assert!(text.len() <= MAX_REPLY_DATA && !text.contains(char::is_control));
        assert_eq!(Handshake::refusal(&error).into_refusal().to_string(), text);
    }

    let mut client = ClientExchange::new(1);
    let mut listener = ListenerExchange::default();
    client.send(&encoded);
    let echoed = loop {
        let answer = listener.handle_request(&client.next_request(), echo).unwrap();
        if let Some(echoed) = client.handle_answer(&answer).unwrap() {
            break echoed;
        }
    };
    assert_eq!(echoed, encoded);
}

/// Checks that both ends of an exchange meet arbitrary fragments with an error, or with an answer
/// that fits rdma_cm's private data.
pub fn check_fragments(bytes: &[u8]) {
    if let Some(fragment) = Fragment::decode(bytes) {
        assert_eq!(fragment.encode(), bytes);
    }

    let mut listener = ListenerExchange::default();
    for request in cut_into_fragments(bytes, 40) {
        let Ok(answer) = listener.handle_request(&request, echo) else { break };
        assert!(answer.encode().len() <= 148);
    }

    let mut client = ClientExchange::new(0);
    client.send(&[7; 200]);
    for answer in cut_into_fragments(bytes, 132) {
        assert!(client.next_request().encode().len() <= 56);
        if !matches!(client.handle_answer(&answer), Ok(None)) {
            break;
        }
    }
}

fn echo(payload: &[u8]) -> Result<Vec<u8>> {
    Ok(payload.to_vec())
}

/// `bytes` are refused, or start with a record of one-sided access that encodes to the same bytes.
pub fn check_one_sided_record(bytes: &[u8]) {
    let Some((header, rest)) = bytes.split_first_chunk() else { return };
    let Some(body) = Record::body_len(header).ok().and_then(|len| rest.get(..len)) else { return };
    let Ok(record) = Record::decode(header, body.to_vec()) else { return };
    let mut encoded = Vec::new();
    record.encode(&mut encoded);
    assert_eq!(encoded, bytes[..header.len() + body.len()]);
}

fn local_features() -> NamedFeatures {
    let mut features = NamedFeatures::default();
    features.insert("a", Feature { value: [7; 200][..].into(), required: false });
    features
}

/// Each fragment takes one byte of `bytes` as its round, and the next `payload_len` as its payload.
fn cut_into_fragments(bytes: &[u8], payload_len: usize) -> impl Iterator<Item = Fragment> {
    bytes.chunks(1 + payload_len).map(|chunk| {
        let fragment = [&b"RWAY\x01\x06"[..], &[chunk[0], 0], &[0; 8], &chunk[1..]].concat();
        Fragment::decode(&fragment).unwrap()
    })
}
