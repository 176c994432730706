//! The 16-byte header that starts every RPC message. Invariant: [`Header::parse`] accepts exactly the
//! bytes that [`Header::encode`] can produce, so each header has one encoding.

use std::time::Duration;

use bytemuck::{Pod, Zeroable};

/// Equal to the transport's message alignment, so that a body is aligned as its message is.
pub(crate) const HEADER_LEN: usize = 16;

/// The first byte of every header; see "Wire format" in docs/rpc-protocol.md.
const VERSION: u8 = 1;

/// A header as it lies on the wire, not yet validated. Integers are little-endian. It has no spare
/// bytes, but a field that a kind does not use must be 0.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct WireHeader {
    version: u8,
    kind: u8,
    code: u16,
    detail: u32,
    id: u64,
}

const _: () = assert!(size_of::<WireHeader>() == HEADER_LEN);

/// The kind of a message. The discriminant is its value on the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Call = 1,
    OneWay = 2,
    Cancel = 3,
    Reply = 4,
    Failure = 5,
    /// The server is shutting down, and asks the client to send no more calls.
    Closing = 6,
    /// The attachment of a later message with the same id, whose body is too long to be sent as the
    /// header of a `send_shared`.
    Attachment = 7,
    /// The metadata of a later call or reply with the same id.
    Metadata = 8,
    /// A call that has a stream in each direction.
    Open = 9,
    /// Items of a stream, each after its length.
    Items = 10,
    /// The attachment of the stream's next item.
    ItemAttachment = 11,
    /// Lets the peer send `detail` more bytes of items.
    Credit = 12,
    /// The client sends no more items. A `code` of 1 says that it did not finish.
    End = 13,
}

impl Kind {
    /// Any kind but `Call` and `Reply`, if the header's other fields fit it.
    #[inline(never)]
    fn parse_rare(kind: u8, code: u16, detail: u32, id: u64, has_body: bool) -> Option<Self> {
        let has_fields = code != 0 || detail != 0;
        Some(match kind {
            2 => Self::OneWay,
            3 if !has_fields && !has_body => Self::Cancel,
            5 => Self::Failure,
            6 if !has_fields && !has_body && id == 0 => Self::Closing,
            7 if !has_fields && !has_body => Self::Attachment,
            8 if !has_fields && has_body => Self::Metadata,
            9 => Self::Open,
            10 if !has_fields && has_body => Self::Items,
            11 if !has_fields && !has_body => Self::ItemAttachment,
            12 if code == 0 && detail != 0 && !has_body => Self::Credit,
            13 if code <= 1 && detail == 0 && !has_body => Self::End,
            _ => return None,
        })
    }

    /// Whether it may be sent only if both ends have [`FEATURE`](crate::feature::FEATURE).
    pub(crate) fn needs_feature(self) -> bool {
        self as u8 >= Self::Metadata as u8
    }
}

/// A valid header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Header {
    pub(crate) kind: Kind,
    /// A call's method, or a failure's status.
    pub(crate) code: u16,
    /// A call's time limit in microseconds, with 0 for none; a failure's application code; or credit.
    pub(crate) detail: u32,
    pub(crate) id: u64,
}

/// Why a message is not valid RPC. The text completes "the peer sent ...".
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Malformed(pub(crate) &'static str);

impl Header {
    /// A header whose `code` and `detail` are 0.
    #[inline]
    pub(crate) fn new(kind: Kind, id: u64) -> Self {
        Self { kind, code: 0, detail: 0, id }
    }

    #[inline]
    pub(crate) fn encode(self) -> [u8; HEADER_LEN] {
        bytemuck::cast(WireHeader {
            version: VERSION,
            kind: self.kind as u8,
            code: self.code.to_le(),
            detail: self.detail.to_le(),
            id: self.id.to_le(),
        })
    }

    /// Parses the header at the start of `message`. It reads each byte once.
    #[inline(always)]
    pub(crate) fn parse(message: &[u8]) -> Result<Self, Malformed> {
        let Some(bytes) = message.first_chunk::<HEADER_LEN>() else {
            return Err(Malformed("a message shorter than an RPC header"));
        };
        let wire: WireHeader = bytemuck::cast(*bytes);
        if wire.version != VERSION {
            return Err(Malformed("a header that is not of ringway-rpc's version 1"));
        }
        let code = u16::from_le(wire.code);
        let detail = u32::from_le(wire.detail);
        let id = u64::from_le(wire.id);
        // The usual kinds are tested first, since the full match takes an indirect jump.
        let kind = match wire.kind {
            1 => Kind::Call,
            4 if code == 0 && detail == 0 => Kind::Reply,
            other => Kind::parse_rare(other, code, detail, id, message.len() != HEADER_LEN)
                .ok_or(Malformed("a header of an unknown kind, or with stray fields"))?,
        };
        Ok(Self { kind, code, detail, id })
    }

    /// Stores the time that a call has left, rounded up to a microsecond. Over 71 minutes do not fit
    /// and are stored as no limit; the client then cancels the call at its deadline.
    #[inline(always)]
    pub(crate) fn set_timeout(&mut self, left: Duration) {
        // `as_nanos` would put a 128-bit division on the fast path.
        let micros = left.as_secs().saturating_mul(1_000_000);
        let micros = micros.saturating_add(left.subsec_nanos().div_ceil(1000).into());
        self.detail = u32::try_from(micros.max(1)).unwrap_or(0);
    }

    #[inline]
    pub(crate) fn timeout(self) -> Option<Duration> {
        (self.detail != 0).then(|| Duration::from_micros(self.detail.into()))
    }
}

/// The length before each item of a stream, and before each name and value of metadata.
pub(crate) const FIELD_PREFIX_LEN: usize = 4;

/// Appends the length of `field`, and `field`. One whose length does not fit is over every limit, and never sent.
#[inline(always)]
pub(crate) fn push_field(bytes: &mut Vec<u8>, field: &[u8]) {
    bytes.extend_from_slice(&(field.len() as u32).to_le_bytes());
    bytes.extend_from_slice(field);
}

/// Takes a length, and that many bytes, from the start of `bytes`.
#[inline]
pub(crate) fn take_field<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let (len, rest) = bytes.split_first_chunk::<FIELD_PREFIX_LEN>()?;
    let (field, rest) = rest.split_at_checked(u32::from_le_bytes(*len) as usize)?;
    *bytes = rest;
    Some(field)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn headers_have_the_documented_bytes() {
        let id = 0x0807_0605_0403_0201;
        let golden = [
            (Header { kind: Kind::Call, code: 0x1234, detail: 1_000_000, id }, "0101341240420f00"),
            (Header { kind: Kind::OneWay, code: 7, detail: 0, id }, "0102070000000000"),
            (Header::new(Kind::Cancel, id), "0103000000000000"),
            (Header::new(Kind::Reply, id), "0104000000000000"),
            (Header { kind: Kind::Failure, code: 1, detail: 404, id }, "0105010094010000"),
            (Header::new(Kind::Attachment, id), "0107000000000000"),
            (Header { kind: Kind::Open, code: 7, detail: 1, id }, "0109070001000000"),
            (Header::new(Kind::ItemAttachment, id), "010b000000000000"),
            (Header { kind: Kind::Credit, code: 0, detail: 0x1_0000, id }, "010c000000000100"),
            (Header { kind: Kind::End, code: 1, detail: 0, id }, "010d010000000000"),
        ];
        for (header, start) in golden {
            let hex: String = header.encode().iter().map(|byte| format!("{byte:02x}")).collect();
            assert_eq!(hex, format!("{start}0102030405060708"));
            assert_eq!(Header::parse(&header.encode()), Ok(header));
        }
        assert_eq!(
            Header::new(Kind::Closing, 0).encode(),
            *b"\x01\x06\0\0\0\0\0\0\0\0\0\0\0\0\0\0"
        );
    }

    #[test]
    fn garbage_is_refused_or_means_exactly_its_bytes() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut accepted = [0; 14];
        for _ in 0..500_000 {
            // Mostly zeros and small numbers, or hardly anything would pass the first byte.
            let zeros = random.u8(..);
            let mut byte = |_| if random.u8(..) < zeros { 0 } else { random.u8(..) };
            let mut bytes: Vec<u8> = (0..20).map(&mut byte).collect();
            bytes[0] = random.u8(..3);
            bytes[1] = random.u8(..16);
            bytes.truncate(random.usize(13..20));
            if let Ok(header) = Header::parse(&bytes) {
                assert_eq!(header.encode(), bytes[..HEADER_LEN]);
                accepted[header.kind as usize] += 1;
            }
        }
        assert!(accepted[1..].iter().all(|&count| count > 0), "{accepted:?}");
    }

    #[test]
    fn a_time_limit_is_rounded_up_and_never_wraps() {
        let sent = |left| {
            let mut header = Header::new(Kind::Call, 0);
            header.set_timeout(left);
            header.timeout()
        };
        assert_eq!(sent(Duration::ZERO), Some(Duration::from_micros(1)));
        assert_eq!(sent(Duration::from_nanos(1001)), Some(Duration::from_micros(2)));
        assert_eq!(sent(Duration::from_micros(1 << 32 | 5)), None);
        assert_eq!(sent(Duration::MAX), None);
    }
}
