//! How typed values become bytes, and how a declared service notices the wrong types.

mod fingerprint;
mod nesting;
pub(crate) mod postcard;
#[cfg(feature = "prost")]
mod protobuf;

pub(crate) use fingerprint::Fingerprint;
#[cfg(feature = "prost")]
pub use protobuf::Protobuf;

pub use self::postcard::Postcard;
use crate::error::{BoxError, Error, ErrorKind, Result};

/// A format for the values of type `T` in a [declared service](crate::service).
pub trait Codec<T> {
    /// Appends `value` to `to`.
    ///
    /// # Errors
    /// Any error fails the call with [`Codec`](ErrorKind::Codec).
    fn encode(value: &T, to: &mut Vec<u8>) -> Result<(), BoxError>;

    /// Reads a value from all of `bytes`, which come from the peer.
    ///
    /// # Errors
    /// As for [`encode`](Self::encode).
    fn decode(bytes: &[u8]) -> Result<T, BoxError>;

    /// A number that tells `value` from one of another type with the same bytes. The sender's goes with the
    /// value, and must equal that of the value which the receiver has decoded. A format whose bytes name
    /// their own types can return a constant.
    fn fingerprint(value: &T) -> u64;
}

/// What follows each value of a declared service: a hash of its method's name and its fingerprint.
type Check = [u8; 4];

fn check_of(method: Fingerprint, fingerprint: u64) -> Check {
    let hash = method.with_number(fingerprint).finish();
    ((hash >> 32) as u32).to_le_bytes()
}

/// The method that a value belongs to.
#[derive(Clone, Copy)]
pub(crate) struct MethodName {
    /// Such as `Calculator.divide`.
    text: &'static str,
    hash: Fingerprint,
}

impl MethodName {
    const RAW: Self = Self::new("");

    pub(crate) const fn new(text: &'static str) -> Self {
        Self { text, hash: Fingerprint::EMPTY.with_text(text) }
    }

    #[cold]
    fn error(self, verb: &str, cause: impl std::fmt::Display) -> Error {
        Error::new(
            ErrorKind::Codec,
            format_args!("cannot {verb} a value of {}: {cause}", self.text),
        )
    }
}

/// Encodes the values of one method, with the type of its codec erased.
pub(crate) enum Encoder<T: ?Sized> {
    /// The value is its own bytes.
    Raw(fn(&T) -> &[u8]),
    Checked {
        method: MethodName,
        encode: fn(MethodName, &T, &mut Vec<u8>) -> Result<()>,
    },
}

impl Encoder<[u8]> {
    pub(crate) const RAW: Self = Self::Raw(|bytes| bytes);
}

impl<T> Encoder<T> {
    pub(crate) fn checked<C: Codec<T>>(method: MethodName) -> Self {
        let encode = |method: MethodName, value: &T, to: &mut Vec<u8>| {
            C::encode(value, to).map_err(|cause| method.error("encode", cause))?;
            to.extend_from_slice(&check_of(method.hash, C::fingerprint(value)));
            Ok(())
        };
        Self::Checked { method, encode }
    }

    pub(crate) fn encode_to_vec(&self, value: &T) -> Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(USUAL_BODY_LEN);
        match self {
            Self::Raw(as_bytes) => bytes.extend_from_slice(as_bytes(value)),
            Self::Checked { method, encode } => encode(*method, value, &mut bytes)?,
        }
        Ok(bytes)
    }
}

impl<T: ?Sized> Encoder<T> {
    /// The bytes of `value`. Unless it is raw, they are written to `scratch`.
    #[inline(always)]
    pub(crate) fn encode<'a>(&self, value: &'a T, scratch: &'a mut Vec<u8>) -> Result<&'a [u8]> {
        match self {
            Self::Raw(as_bytes) => Ok(as_bytes(value)),
            Self::Checked { method, encode } => {
                scratch.clear();
                encode(*method, value, scratch)?;
                Ok(scratch)
            }
        }
    }
}

/// Most bodies fit in one cache line, so a vector of this capacity seldom grows.
pub(crate) const USUAL_BODY_LEN: usize = 64;

/// Decodes the values of one method, with the type of its codec erased.
pub(crate) struct Decoder<T> {
    method: MethodName,
    decode: fn(MethodName, &[u8]) -> Result<T>,
}

impl Decoder<Vec<u8>> {
    pub(crate) const RAW: Self =
        Self { method: MethodName::RAW, decode: |_, bytes| Ok(bytes.into()) };
}

impl<T> Decoder<T> {
    pub(crate) fn checked<C: Codec<T>>(method: MethodName) -> Self {
        const MISMATCH: &str = "the two ends declare other types, or other names, for this method";
        let decode = |method: MethodName, bytes: &[u8]| {
            let (bytes, check) =
                bytes.split_last_chunk().ok_or_else(|| method.error("decode", MISMATCH))?;
            let value = C::decode(bytes).map_err(|cause| method.error("decode", cause))?;
            if *check != check_of(method.hash, C::fingerprint(&value)) {
                return Err(method.error("decode", MISMATCH));
            }
            Ok(value)
        };
        Self { method, decode }
    }

    #[inline]
    pub(crate) fn decode(&self, bytes: &[u8]) -> Result<T> {
        (self.decode)(self.method, bytes)
    }
}
