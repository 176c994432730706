//! The messages on a subscription's connection. docs/pubsub-protocol.md specifies them.
//!
//! A sample's own fields follow its payload, so that the payload keeps the alignment of a message. If the
//! payload travels in a shared pool buffer, they are that message's header.

use bytemuck::{Pod, Zeroable};
use ringway::{Error, ErrorKind, MAX_HEADER};

use crate::text::{MAX_TOPIC, is_topic};

// A record's last byte is its tag. The low half of the tag is the kind, and the high half has a sample's flags.
const KIND_MASK: u8 = 0x0f;
const SAMPLE: u8 = 1;
const BEHIND: u8 = 2;
const EVICTED: u8 = 3;
const SUBSCRIBED: u8 = 4;
const HAS_SEQUENCE: u8 = 0x10;
const HAS_MISSED: u8 = 0x20;
const IS_CHECKPOINT: u8 = 0x40;
const HAS_MORE: u8 = 0x80;

/// A publisher's first record. From then on it sends each sample as it is published.
pub(crate) const SUBSCRIBED_RECORD: &[u8] = &[SUBSCRIBED];

/// The record that tells a lossy subscriber that newer samples wait at the publisher.
pub(crate) const BEHIND_RECORD: &[u8] = &[BEHIND];

/// A publisher sends no sample while this many of its checkpoints are unacknowledged, unless it is closing.
pub(crate) const MAX_CHECKPOINTS: u64 = 2;

/// The most bytes of a reason for an eviction, as for `Connection::abort_with`.
const MAX_REASON: usize = 256;

pub(crate) const MAX_TRAILER: usize = MAX_TOPIC + 2 * size_of::<u64>() + 2;
const _: () = assert!(MAX_TRAILER <= MAX_HEADER && MAX_TOPIC <= u8::MAX as usize);

/// Names what a peer sent in place of a valid record. It completes "the peer sent ...".
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Malformed(pub(crate) &'static str);

impl From<Malformed> for Error {
    #[cold]
    fn from(Malformed(what): Malformed) -> Self {
        Self::new(ErrorKind::Protocol, format_args!("protocol error: the peer sent {what}"))
    }
}

/// All of a sample but its payload.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Trailer<'a> {
    pub(crate) topic: &'a [u8],
    /// The sample's number among all of its publisher's, from 1. It is 0 if the publisher keeps no history.
    pub(crate) sequence: u64,
    /// How many samples the publisher dropped in favour of this one.
    pub(crate) missed: u64,
    /// Whether the subscriber must acknowledge this sample in a `Report`.
    pub(crate) is_checkpoint: bool,
    /// Whether further samples were waiting at the publisher when it sent this one.
    pub(crate) has_more: bool,
}

impl Trailer<'_> {
    #[inline(always)]
    pub(crate) fn len(&self) -> usize {
        let numbers = usize::from(self.sequence != 0) + usize::from(self.missed != 0);
        self.topic.len() + numbers * size_of::<u64>() + 2
    }

    /// Fills `out`, which has `self.len()` bytes.
    #[inline(always)]
    pub(crate) fn write(&self, out: &mut [u8]) {
        let (topic, mut rest) = out.split_at_mut(self.topic.len());
        topic.copy_from_slice(self.topic);
        let mut tag = SAMPLE;
        for (number, flag) in [(self.sequence, HAS_SEQUENCE), (self.missed, HAS_MISSED)] {
            if number != 0 {
                let field;
                (field, rest) = rest.split_at_mut(size_of::<u64>());
                field.copy_from_slice(&number.to_le_bytes());
                tag |= flag;
            }
        }
        if self.is_checkpoint {
            tag |= IS_CHECKPOINT;
        }
        if self.has_more {
            tag |= HAS_MORE;
        }
        rest.copy_from_slice(&[self.topic.len() as u8, tag]);
    }
}

/// A message from a publisher.
#[derive(Debug, PartialEq)]
pub(crate) enum Record<'a> {
    /// The payload is the first `payload_len` bytes of the message.
    Sample {
        trailer: Trailer<'a>,
        payload_len: usize,
    },
    Subscribed,
    Behind,
    Evicted {
        reason: &'a [u8],
    },
}

impl<'a> Record<'a> {
    /// Parses a message, which has a `header` if its payload is in a shared pool buffer.
    #[inline(always)]
    pub(crate) fn parse(header: &'a [u8], body: &'a [u8]) -> Result<Self, Malformed> {
        let bytes = if header.is_empty() { body } else { header };
        let Some((&tag, rest)) = bytes.split_last() else {
            return Err(Malformed("an empty record"));
        };
        if tag & KIND_MASK != SAMPLE {
            return Self::parse_other(tag, rest, header);
        }
        let (trailer, before) = parse_trailer(tag, rest).ok_or(Malformed("a truncated sample"))?;
        if !is_topic(trailer.topic) {
            return Err(Malformed("a topic that is not plain text"));
        }
        match (header.is_empty(), before.len()) {
            (true, payload_len) => Ok(Self::Sample { trailer, payload_len }),
            (false, 0) => Ok(Self::Sample { trailer, payload_len: body.len() }),
            (false, _) => Err(Malformed("a sample with bytes before its topic")),
        }
    }

    #[cold]
    fn parse_other(tag: u8, rest: &'a [u8], header: &[u8]) -> Result<Self, Malformed> {
        match tag {
            SUBSCRIBED if header.is_empty() && rest.is_empty() => Ok(Self::Subscribed),
            BEHIND if header.is_empty() && rest.is_empty() => Ok(Self::Behind),
            EVICTED if header.is_empty() && rest.len() <= MAX_REASON => {
                Ok(Self::Evicted { reason: rest })
            }
            _ => Err(Malformed("an unknown record")),
        }
    }
}

/// Takes a trailer from the end of `bytes`, which lack only the tag. Also returns the bytes before it.
#[inline(always)]
fn parse_trailer(tag: u8, bytes: &[u8]) -> Option<(Trailer<'_>, &[u8])> {
    let (&topic_len, mut rest) = bytes.split_last()?;
    let mut take_number = |flag: u8| {
        if tag & flag == 0 {
            return Some(0);
        }
        let field;
        (rest, field) = rest.split_last_chunk()?;
        Some(u64::from_le_bytes(*field))
    };
    let missed = take_number(HAS_MISSED)?;
    let sequence = take_number(HAS_SEQUENCE)?;
    let (before, topic) = rest.split_at(rest.len().checked_sub(topic_len.into())?);
    let is_checkpoint = tag & IS_CHECKPOINT != 0;
    let has_more = tag & HAS_MORE != 0;
    Some((Trailer { topic, sequence, missed, is_checkpoint, has_more }, before))
}

pub(crate) fn evicted_record(reason: &str) -> Vec<u8> {
    let reason = &reason.as_bytes()[..reason.len().min(MAX_REASON)];
    [reason, &[EVICTED]].concat()
}

/// The only message from a subscriber. Each count is a total since the connection was made. Ringway runs only
/// on little-endian machines, so this is also the layout on the wire.
#[derive(Clone, Copy, Debug, Default, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Report {
    /// The checkpoints that have arrived.
    pub(crate) checkpoints: u64,
    /// The samples that the application has received.
    pub(crate) received: u64,
    /// The samples that arrived, and were dropped for newer ones.
    pub(crate) dropped: u64,
}

impl Report {
    /// Later versions may add fields, up to this length.
    pub(crate) const MAX_LEN: usize = 256;

    pub(crate) fn parse(bytes: &[u8]) -> Result<Self, Malformed> {
        let known = bytes.get(..size_of::<Self>()).ok_or(Malformed("a truncated report"))?;
        Ok(bytemuck::pod_read_unaligned(known))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn encode(trailer: &Trailer<'_>) -> Vec<u8> {
        let mut bytes = vec![0; trailer.len()];
        trailer.write(&mut bytes);
        bytes
    }

    #[test]
    fn a_plain_sample_has_these_bytes() {
        let trailer = Trailer { topic: b"ab", ..Trailer::default() };
        assert_eq!(encode(&trailer), b"ab\x02\x01");
        let record = Record::parse(&[], b"payloadab\x02\x01");
        assert_eq!(record, Ok(Record::Sample { trailer, payload_len: 7 }));
    }

    #[test]
    fn a_sample_with_every_field_has_these_bytes() {
        let trailer = Trailer {
            topic: b"t",
            sequence: 0x105,
            missed: 3,
            is_checkpoint: true,
            has_more: true,
        };
        let bytes = b"t\x05\x01\0\0\0\0\0\0\x03\0\0\0\0\0\0\0\x01\xf1";
        assert_eq!(encode(&trailer), bytes);
        assert_eq!(Record::parse(bytes, b"12345"), Ok(Record::Sample { trailer, payload_len: 5 }));
    }

    #[test]
    fn the_other_records_have_these_bytes() {
        assert_eq!(Record::parse(&[], b"\x02"), Ok(Record::Behind));
        assert_eq!(Record::parse(&[], b"\x04"), Ok(Record::Subscribed));
        assert_eq!(evicted_record("why"), b"why\x03");
        assert_eq!(Record::parse(&[], b"why\x03"), Ok(Record::Evicted { reason: b"why" }));
        let report = Report { checkpoints: 1, received: 2, dropped: 3 };
        let bytes = b"\x01\0\0\0\0\0\0\0\x02\0\0\0\0\0\0\0\x03\0\0\0\0\0\0\0";
        assert_eq!(bytemuck::bytes_of(&report), bytes);
        assert_eq!(Report::parse(&[bytes, &b"a later field"[..]].concat()), Ok(report));
    }
}
