//! serde values in postcard's format.

use std::cell::Cell;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::nesting::{DepthLimited, MAX_DEPTH};
use super::{Codec, Fingerprint};
use crate::error::BoxError;

/// The codec for serde types, in [postcard](https://docs.rs/postcard)'s compact format.
///
/// Its fingerprint covers the kind of each number and string in a value, and the names of its fields and
/// variants. So both ends must agree on those, but not on the names of the types. An enum can gain variants
/// at its end. A struct cannot gain fields; for that, use `Protobuf`.
#[derive(Clone, Copy, Debug)]
pub struct Postcard;

impl<T: Serialize + DeserializeOwned> Codec<T> for Postcard {
    fn encode(value: &T, to: &mut Vec<u8>) -> Result<(), BoxError> {
        Ok(encode(value, to).map_err(|cause| cause.to_string())?)
    }

    fn decode(bytes: &[u8]) -> Result<T, BoxError> {
        Ok(decode(bytes)?)
    }

    fn fingerprint(value: &T) -> u64 {
        Fingerprint::of_value(value).finish()
    }
}

/// Lets postcard append to a vector that it does not own.
struct Append<'a>(&'a mut Vec<u8>);

impl postcard::ser_flavors::Flavor for Append<'_> {
    type Output = ();

    #[inline]
    fn try_push(&mut self, byte: u8) -> postcard::Result<()> {
        self.0.push(byte);
        Ok(())
    }

    #[inline]
    fn try_extend(&mut self, bytes: &[u8]) -> postcard::Result<()> {
        self.0.extend_from_slice(bytes);
        Ok(())
    }

    fn finalize(self) -> postcard::Result<()> {
        Ok(())
    }
}

pub(crate) fn encode(value: &impl Serialize, to: &mut Vec<u8>) -> postcard::Result<()> {
    postcard::serialize_with_flavor(value, Append(to))
}

pub(crate) fn decode<T: DeserializeOwned>(body: &[u8]) -> Result<T, String> {
    let mut codec = postcard::Deserializer::from_bytes(body);
    let is_too_deep = Cell::new(false);
    let value = T::deserialize(DepthLimited::new(&mut codec, &is_too_deep));
    match value.and_then(|value| Ok((value, codec.finalize()?))) {
        Ok((value, [])) => Ok(value),
        Ok((_, rest)) => Err(format!("{} bytes are left over", rest.len())),
        Err(_) if is_too_deep.get() => Err(format!("it is nested over {MAX_DEPTH} levels deep")),
        Err(cause) => Err(cause.to_string()),
    }
}
