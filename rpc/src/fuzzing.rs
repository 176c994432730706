//! Entry points for the fuzz targets in tests/fuzz. Only `cargo fuzz` compiles this module.

use crate::metadata::Metadata;
use crate::stream::Inbound;
use crate::wire::{HEADER_LEN, Header, take_field};

/// Panics unless `bytes` are refused, or start with a header that encodes to exactly those bytes.
pub fn check_header(bytes: &[u8]) {
    let Ok(header) = Header::parse(bytes) else { return };
    assert_eq!(header.encode(), bytes[..HEADER_LEN]);
    if let Some(timeout) = header.timeout() {
        let mut rebuilt = Header { detail: 0, ..header };
        rebuilt.set_timeout(timeout);
        assert_eq!(rebuilt, header);
    }
}

/// Panics unless `bytes` are refused, or are metadata whose entries cover exactly those bytes.
pub fn check_metadata(bytes: &[u8]) {
    let Ok(metadata) = Metadata::parse(bytes) else { return };
    let len: usize = metadata.iter().map(|(name, value)| 8 + name.len() + value.len()).sum();
    assert_eq!((len, metadata.is_empty()), (bytes.len(), bytes.is_empty()));
}

/// Takes `script` as a window and a series of steps: messages of a stream, receives and credit. Panics unless the
/// receiver gets exactly the whole items that were accepted, and never holds more than the window and one message.
pub fn check_stream(script: &[u8]) {
    let Some((&window, mut script)) = script.split_first() else { return };
    let window = usize::from(window) * 4 + 1;
    let mut inbound = Inbound::<Vec<u8>>::new(window);
    let mut unreceived = Vec::new();
    while let [step, len, rest @ ..] = script {
        let (body, rest) = rest.split_at(usize::from(*len).min(rest.len()));
        script = rest;
        let is_refused = match step % 4 {
            0 => {
                let had_room = unreceived.len() < window;
                let handled =
                    inbound.handle_items(body).inspect(|()| unreceived.extend_from_slice(body));
                assert!(had_room || handled.is_err());
                handled.is_err()
            }
            1 => inbound.handle_attachment(body.into()).is_err(),
            2 => {
                take_items(&mut inbound, &mut unreceived);
                false
            }
            _ => {
                assert_ne!(inbound.take_credit(), Some(0));
                false
            }
        };
        if is_refused {
            break;
        }
    }
    while take_items(&mut inbound, &mut unreceived) {}
    assert!(unreceived.is_empty());
}

/// Takes one chunk, which must be the start of `unreceived`. Returns whether there was one.
fn take_items(inbound: &mut Inbound<Vec<u8>>, unreceived: &mut Vec<u8>) -> bool {
    let Some(chunk) = inbound.take_chunk() else { return false };
    let mut items = &chunk.bytes[..];
    assert!(unreceived.drain(..items.len()).eq(items.iter().copied()));
    while !items.is_empty() {
        take_field(&mut items).expect("a chunk has whole items");
    }
    true
}
