//! Named values beside a call or a reply. Invariant: the bytes of a [`Metadata`] are whole entries.

use std::fmt;
use std::sync::Arc;

use crate::error::{Error, ErrorKind, Result};
use crate::wire::{Malformed, push_field, take_field};

/// The most bytes of one message's metadata. It holds a signed token and a trace context many times over.
pub(crate) const MAX_METADATA: usize = 16 << 10;

/// The metadata of a message that has none.
pub(crate) static NO_METADATA: Metadata = Metadata(None);

/// Named values that go beside a call or a reply, such as a token or a trace context. Names are compared
/// exactly. All entries together may take 16 KiB, where each counts its name, its value and 8 bytes; more
/// fails the call with [`TooLarge`](ErrorKind::TooLarge). `Debug` shows only the names.
// One pointer, with a drop that is inlined, since every request and response has this.
#[derive(Clone, Default)]
pub struct Metadata(Option<Arc<Vec<u8>>>);

impl Metadata {
    /// The value of `name`.
    pub fn get(&self, name: &str) -> Option<&[u8]> {
        self.iter().find(|(other, _)| *other == name).map(|(_, value)| value)
    }

    /// Each name with its value.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &[u8])> {
        let mut rest = self.as_bytes();
        std::iter::from_fn(move || take_entry(&mut rest))
    }

    /// Whether it has no entry.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    /// Sets `name`, in place of any value that it had.
    pub(crate) fn insert(&mut self, name: &str, value: &[u8]) {
        let mut bytes = Vec::with_capacity(self.as_bytes().len() + 8 + name.len() + value.len());
        for (name, value) in self.iter().filter(|(other, _)| *other != name).chain([(name, value)])
        {
            push_field(&mut bytes, name.as_bytes());
            push_field(&mut bytes, value);
        }
        self.0 = Some(Arc::new(bytes));
    }

    pub(crate) fn as_bytes(&self) -> &[u8] {
        self.0.as_ref().map_or(&[], |bytes| bytes)
    }

    /// Parses a copy of `bytes`, since a peer on shared memory can still change them.
    pub(crate) fn parse(bytes: &[u8]) -> Result<Self, Malformed> {
        let bytes = bytes.to_vec();
        let mut rest = &*bytes;
        while !rest.is_empty() {
            take_entry(&mut rest)
                .ok_or(Malformed("metadata that is cut short, or not named in UTF-8"))?;
        }
        Ok(Self((!bytes.is_empty()).then(|| Arc::new(bytes))))
    }
}

pub(crate) fn too_large() -> Error {
    Error::new(
        ErrorKind::TooLarge,
        format_args!("the metadata is over its limit of {MAX_METADATA} bytes"),
    )
}

fn take_entry<'a>(bytes: &mut &'a [u8]) -> Option<(&'a str, &'a [u8])> {
    let name = str::from_utf8(take_field(bytes)?).ok()?;
    Some((name, take_field(bytes)?))
}

impl fmt::Debug for Metadata {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.iter().map(|(name, _)| name)).finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn entries_have_the_documented_bytes_and_a_name_has_one_value() {
        let mut metadata = Metadata::default();
        metadata.insert("id", b"old");
        metadata.insert("", b"");
        metadata.insert("id", b"7");
        let bytes = b"\0\0\0\0\0\0\0\0\x02\0\0\0id\x01\0\0\x007";
        assert_eq!(metadata.as_bytes(), bytes);
        assert_eq!(Metadata::parse(bytes).unwrap().get("id"), Some(&b"7"[..]));
        assert_eq!(format!("{metadata:?}"), r#"{"", "id"}"#);
        assert!((9..bytes.len()).all(|len| Metadata::parse(&bytes[..len]).is_err()));
        assert!(Metadata::parse(b"\x01\0\0\0\xff\0\0\0\0").is_err());
    }
}
