//! What a subscriber and a publisher tell each other while connecting. docs/pubsub-protocol.md specifies it.

use bytemuck::{Pod, Zeroable};
use ringway::{Config, Info};

use crate::delivery::Delivery;
use crate::record::Malformed;
use crate::text::is_plain_text;

/// Both ends require this feature, so that neither connects to any other kind of peer. Its value is the
/// highest version that the end speaks, and both speak the lower of the two.
pub(crate) const FEATURE: &str = "ringway-pubsub";
const VERSION: u8 = 1;

const LOSSLESS: u8 = 1;
const NEWEST: u8 = 2;
const LATEST: u8 = 3;

pub(crate) fn require_feature(config: Config) -> Config {
    config.require_feature(FEATURE, [VERSION])
}

/// How far a subscriber got with a publisher before its connection was lost.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Position {
    /// Random, and never 0, so that it tells a publisher from the next one at the same address.
    pub(crate) publisher_id: u64,
    /// The `Trailer::sequence` of the last sample.
    pub(crate) sequence: u64,
}

/// A subscriber's user data.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct SubscribeRequest<'a> {
    pub(crate) delivery: Delivery,
    pub(crate) prefix: &'a str,
    pub(crate) name: &'a str,
    /// The publisher with this id leaves out its history up to this sequence.
    pub(crate) resume_after: Position,
}

/// The prefix and the name follow this. Later versions may add bytes after them.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, packed)]
struct FixedFields {
    delivery: u8,
    prefix_len: u8,
    name_len: u8,
    newest: u64,
    publisher_id: u64,
    sequence: u64,
}

impl<'a> SubscribeRequest<'a> {
    pub(crate) fn encode(&self) -> Vec<u8> {
        let (delivery, newest) = match self.delivery {
            Delivery::Lossless => (LOSSLESS, 0),
            Delivery::Newest(count) => (NEWEST, count as u64),
            Delivery::Latest => (LATEST, 0),
        };
        let fixed = FixedFields {
            delivery,
            prefix_len: self.prefix.len() as u8,
            name_len: self.name.len() as u8,
            newest,
            publisher_id: self.resume_after.publisher_id,
            sequence: self.resume_after.sequence,
        };
        [bytemuck::bytes_of(&fixed), self.prefix.as_bytes(), self.name.as_bytes()].concat()
    }

    pub(crate) fn parse(mut bytes: &'a [u8]) -> Result<Self, Malformed> {
        let fixed: FixedFields =
            bytemuck::pod_read_unaligned(take(&mut bytes, size_of::<FixedFields>())?);
        let delivery = match (fixed.delivery, fixed.newest) {
            (LOSSLESS, 0) => Delivery::Lossless,
            (NEWEST, count @ 1..) => Delivery::Newest(count as usize),
            (LATEST, 0) => Delivery::Latest,
            _ => return Err(Malformed("an unknown kind of delivery")),
        };
        Ok(Self {
            delivery,
            prefix: take_text(&mut bytes, fixed.prefix_len)?,
            name: take_text(&mut bytes, fixed.name_len)?,
            resume_after: Position { publisher_id: fixed.publisher_id, sequence: fixed.sequence },
        })
    }
}

fn take<'a>(bytes: &mut &'a [u8], len: usize) -> Result<&'a [u8], Malformed> {
    bytes.split_off(..len).ok_or(Malformed("no whole subscription"))
}

fn take_text<'a>(bytes: &mut &'a [u8], len: u8) -> Result<&'a str, Malformed> {
    let text = str::from_utf8(take(bytes, len.into())?).ok();
    text.filter(|text| is_plain_text(text.as_bytes()))
        .ok_or(Malformed("a prefix or a name that is not plain text"))
}

/// A publisher's user data.
pub(crate) fn encode_reply(publisher_id: u64) -> [u8; 8] {
    publisher_id.to_le_bytes()
}

/// The id of the publisher at the other end of a connection.
pub(crate) fn parse_reply(info: &Info) -> Result<u64, Malformed> {
    let id = info.peer_data.first_chunk().ok_or(Malformed("a truncated reply"))?;
    Ok(u64::from_le_bytes(*id))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_subscription_has_these_bytes() {
        let request = SubscribeRequest {
            delivery: Delivery::Newest(4),
            prefix: "a/",
            name: "viewer",
            resume_after: Position { publisher_id: 7, sequence: 9 },
        };
        let bytes = b"\x02\x02\x06\x04\0\0\0\0\0\0\0\x07\0\0\0\0\0\0\0\x09\0\0\0\0\0\0\0a/viewer";
        assert_eq!(request.encode(), bytes);
        assert_eq!(SubscribeRequest::parse(&[bytes, &b"a later field"[..]].concat()), Ok(request));
    }
}
