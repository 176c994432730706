//! prost's messages, in protobuf's format.

use prost::{Message, Name};

use super::{Codec, Fingerprint};
use crate::error::BoxError;

/// The codec for the messages of [prost](https://docs.rs/prost), which can gain and lose fields by
/// protobuf's rules.
///
/// Its fingerprint is a message's full name, so each type must implement [`Name`]. prost-build adds that with
/// `enable_type_names()`. Nothing notices a field that keeps its number and changes its type, which
/// protobuf forbids.
#[derive(Clone, Copy, Debug)]
pub struct Protobuf;

impl<T: Message + Name + Default> Codec<T> for Protobuf {
    fn encode(value: &T, to: &mut Vec<u8>) -> Result<(), BoxError> {
        Ok(value.encode(to)?)
    }

    fn decode(bytes: &[u8]) -> Result<T, BoxError> {
        Ok(T::decode(bytes)?)
    }

    fn fingerprint(_: &T) -> u64 {
        const { Fingerprint::EMPTY.with_text(T::PACKAGE).with_text(T::NAME).finish() }
    }
}
