//! The 16 bytes that open every message. Invariant: [`Header::parse`] accepts exactly what
//! [`Header::encode`] can make, so a header has one meaning and one spelling.

use std::time::Duration;

/// As long as the transport's alignment, so that a body is aligned as its message is.
pub(crate) const HEADER_LEN: usize = 16;

const VERSION: u8 = 1;

/// What a message is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Call = 1,
    OneWay = 2,
    Cancel = 3,
    Reply = 4,
    Failure = 5,
    /// The server is shutting down, and wants no more calls.
    Closing = 6,
    /// The attachment of a later message with the same id, whose body is too long to go beside it.
    Attachment = 7,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Header {
    pub(crate) kind: Kind,
    /// A call's method, or a failure's status.
    pub(crate) code: u16,
    /// A call's time limit in microseconds, with 0 for none, or a failure's application code.
    pub(crate) detail: u32,
    pub(crate) id: u64,
}

/// Why a message is not ours. It completes "the peer sent ...".
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Malformed(pub(crate) &'static str);

impl Header {
    #[inline]
    pub(crate) fn bare(kind: Kind, id: u64) -> Self {
        Self { kind, code: 0, detail: 0, id }
    }

    #[inline]
    pub(crate) fn encode(self) -> [u8; HEADER_LEN] {
        let first = u64::from(VERSION)
            | (self.kind as u64) << 8
            | u64::from(self.code) << 16
            | u64::from(self.detail) << 32;
        let mut bytes = [0; HEADER_LEN];
        bytes[..8].copy_from_slice(&first.to_le_bytes());
        bytes[8..].copy_from_slice(&self.id.to_le_bytes());
        bytes
    }

    /// Reads the header at the start of `message`, each byte once.
    #[inline(always)]
    pub(crate) fn parse(message: &[u8]) -> Result<Self, Malformed> {
        let ([first, id, ..], _) = message.as_chunks() else {
            return Err(Malformed("a message shorter than an RPC header"));
        };
        let (first, id) = (u64::from_le_bytes(*first), u64::from_le_bytes(*id));
        if first as u8 != VERSION {
            return Err(Malformed("a header that is not of ringway-rpc's version 1"));
        }
        let (code, detail) = ((first >> 16) as u16, (first >> 32) as u32);
        let (plain, empty) = (code == 0 && detail == 0, message.len() == HEADER_LEN);
        let kind = match (first >> 8) as u8 {
            1 => Kind::Call,
            2 => Kind::OneWay,
            3 if plain && empty => Kind::Cancel,
            4 if plain => Kind::Reply,
            5 => Kind::Failure,
            6 if plain && empty && id == 0 => Kind::Closing,
            7 if plain && empty => Kind::Attachment,
            _ => return Err(Malformed("a header of an unknown kind, or with stray fields")),
        };
        Ok(Self { kind, code, detail, id })
    }

    /// States the time that a call has left. Over 71 minutes do not fit, and are left to the client,
    /// which cancels the call when they are over.
    pub(crate) fn set_timeout(&mut self, left: Duration) {
        self.detail = u32::try_from(left.as_nanos().div_ceil(1000).max(1)).unwrap_or(0);
    }

    #[inline]
    pub(crate) fn timeout(self) -> Option<Duration> {
        (self.detail != 0).then(|| Duration::from_micros(self.detail.into()))
    }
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
            (Header::bare(Kind::Cancel, id), "0103000000000000"),
            (Header::bare(Kind::Reply, id), "0104000000000000"),
            (Header { kind: Kind::Failure, code: 1, detail: 404, id }, "0105010094010000"),
            (Header::bare(Kind::Attachment, id), "0107000000000000"),
        ];
        for (header, start) in golden {
            let hex: String = header.encode().iter().map(|byte| format!("{byte:02x}")).collect();
            assert_eq!(hex, format!("{start}0102030405060708"));
            assert_eq!(Header::parse(&header.encode()), Ok(header));
        }
        assert_eq!(
            Header::bare(Kind::Closing, 0).encode(),
            *b"\x01\x06\0\0\0\0\0\0\0\0\0\0\0\0\0\0"
        );
    }

    #[test]
    fn garbage_is_refused_or_means_exactly_its_bytes() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut accepted = [0; 8];
        for _ in 0..500_000 {
            // Mostly zeros and small numbers, or hardly anything would pass the first byte.
            let zeros = random.u8(..);
            let mut byte = |_| if random.u8(..) < zeros { 0 } else { random.u8(..) };
            let mut bytes: Vec<u8> = (0..20).map(&mut byte).collect();
            (bytes[0], bytes[1]) = (random.u8(..3), random.u8(..10));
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
            let mut header = Header::bare(Kind::Call, 0);
            header.set_timeout(left);
            header.timeout()
        };
        assert_eq!(sent(Duration::ZERO), Some(Duration::from_micros(1)));
        assert_eq!(sent(Duration::from_nanos(1001)), Some(Duration::from_micros(2)));
        assert_eq!(sent(Duration::from_micros(1 << 32 | 5)), None);
        assert_eq!(sent(Duration::MAX), None);
    }
}
