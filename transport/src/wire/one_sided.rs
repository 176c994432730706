//! The records of one-sided access. They follow the [`HELLO`] message as a stream of bytes.
//!
//! A record is a header and a body. The payload of a `Write` or a `Data` record follows it, and is not
//! handled here.

use std::ops::Range;

use bytemuck::{Pod, Zeroable, bytes_of};

use super::layout::split_header;
use crate::error::{Error, Result};

/// An end's last ordinary message.
pub(crate) const HELLO: &[u8] = b"RWAY one-sided 1";

pub(crate) const HEADER_LEN: usize = size_of::<Header>();
pub(crate) const MAX_NAME_LEN: usize = u8::MAX as usize;

/// The most grants that one end may have out, and the most ranges in them all. That bounds what the other end
/// stores to about 64 MiB.
pub(crate) const MAX_GRANTS: usize = 1 << 16;
pub(crate) const MAX_GRANTED_RANGES: usize = 1 << 20;
/// On shared memory, the most files that one end may have passed and not retired, and the most bytes in them.
/// That is a 16th of the usual limit on mappings, and a 128th of the address space.
pub(crate) const MAX_FILES: usize = 4096;
pub(crate) const MAX_FILE_BYTES: usize = 1 << 40;
/// The most ranges in one `Read` or `Write`, which is what one system call moves.
pub(crate) const MAX_REQUEST_RANGES: usize = 1024;
/// The most `Read` records that may wait for their `Data`.
pub(crate) const MAX_READS: usize = 256;
pub(crate) const MAX_NOTICE_LEN: usize = 1 << 20;
/// The notices that the application has not taken may cost this much, by [`notice_cost`].
pub(crate) const NOTICE_WINDOW: usize = 4 << 20;

/// About the memory that a waiting notice takes.
pub(crate) const fn notice_cost(len: usize) -> usize {
    len + 64
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Header {
    kind: u32,
    body_len: u32,
    value: u64,
}

/// Starts the body of a `Grant`. The name follows, and then the ranges.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct GrantHeader {
    location: u64,
    key: u32,
    path: u8,
    rights: u8,
    name_len: u8,
    zero: u8,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct WireRange {
    start: u64,
    len: u64,
}

// The values of `Header::kind`.
const GRANT: u32 = 1;
const REVOKE: u32 = 2;
const REVOKED: u32 = 3;
const RETIRE: u32 = 4;
const NOTICE: u32 = 5;
const NOTICE_CREDIT: u32 = 6;
const READ: u32 = 7;
const DATA: u32 = 8;
const WRITE: u32 = 9;
const WRITTEN: u32 = 10;
const CLOSE: u32 = 11;

// The values of `GrantHeader::path`.
const SERVED: u8 = 0;
const FILE: u8 = 1;
const KEY: u8 = 2;

// The bits of `GrantHeader::rights`.
const MAY_READ: u8 = 1;
const MAY_WRITE: u8 = 2;

/// How the peer reaches a granted region.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Path {
    /// By `Read` and `Write` records.
    Served,
    /// By mapping the file with this number.
    File(u64),
    /// By RDMA reads and writes.
    Key { address: u64, key: u32 },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct GrantRecord {
    pub(crate) id: u64,
    pub(crate) name: String,
    pub(crate) is_writable: bool,
    pub(crate) path: Path,
    pub(crate) ranges: Vec<Range<usize>>,
}

/// `docs/protocol.md` says what each means.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Record {
    Grant(GrantRecord),
    Revoke { grant: u64 },
    Revoked { grant: u64 },
    Retire { file: u64 },
    Notice(Vec<u8>),
    NoticeCredit { cost: u64 },
    Read { grant: u64, ranges: Vec<Range<usize>> },
    Data { len: u64 },
    Write { grant: u64, ranges: Vec<Range<usize>> },
    Written { count: u64 },
    Close,
}

fn malformed() -> Error {
    Error::protocol("a malformed record of one-sided access")
}

impl Record {
    /// Appends the record to `to`. It must be within the limits.
    pub(crate) fn encode(&self, to: &mut Vec<u8>) {
        let start = to.len();
        to.resize(start + HEADER_LEN, 0);
        let (kind, value) = match self {
            Self::Grant(grant) => {
                grant.encode(to);
                (GRANT, grant.id)
            }
            Self::Notice(bytes) => {
                to.extend(bytes);
                (NOTICE, 0)
            }
            Self::Read { grant, ranges } => {
                encode_ranges(ranges, to);
                (READ, *grant)
            }
            Self::Write { grant, ranges } => {
                encode_ranges(ranges, to);
                (WRITE, *grant)
            }
            Self::Revoke { grant } => (REVOKE, *grant),
            Self::Revoked { grant } => (REVOKED, *grant),
            Self::Retire { file } => (RETIRE, *file),
            Self::NoticeCredit { cost } => (NOTICE_CREDIT, *cost),
            Self::Data { len } => (DATA, *len),
            Self::Written { count } => (WRITTEN, *count),
            Self::Close => (CLOSE, 0),
        };
        let body_len = (to.len() - start - HEADER_LEN) as u32;
        to[start..][..HEADER_LEN].copy_from_slice(bytes_of(&Header { kind, body_len, value }));
    }

    /// The length of the body that follows `header`, if its kind allows that.
    pub(crate) fn body_len(header: &[u8; HEADER_LEN]) -> Result<usize> {
        let Header { kind, body_len, .. } = bytemuck::pod_read_unaligned(header);
        let max_len = match kind {
            GRANT => {
                size_of::<GrantHeader>()
                    + MAX_NAME_LEN
                    + MAX_GRANTED_RANGES * size_of::<WireRange>()
            }
            NOTICE => MAX_NOTICE_LEN,
            READ | WRITE => MAX_REQUEST_RANGES * size_of::<WireRange>(),
            REVOKE | REVOKED | RETIRE | NOTICE_CREDIT | DATA | WRITTEN | CLOSE => 0,
            _ => return Err(malformed()),
        };
        Some(body_len as usize).filter(|&len| len <= max_len).ok_or_else(malformed)
    }

    /// Whether a payload follows the body of the record with this `header`.
    pub(crate) fn has_payload(header: &[u8; HEADER_LEN]) -> bool {
        matches!(bytemuck::pod_read_unaligned::<Header>(header).kind, WRITE | DATA)
    }

    /// `body` has the length that `body_len` has returned.
    pub(crate) fn decode(header: &[u8; HEADER_LEN], body: Vec<u8>) -> Result<Self> {
        let Header { kind, value, .. } = bytemuck::pod_read_unaligned(header);
        let request_ranges = || decode_ranges(&body).filter(|ranges| !ranges.is_empty());
        let record = match kind {
            GRANT => GrantRecord::decode(value, &body).map(Self::Grant),
            READ => request_ranges().map(|ranges| Self::Read { grant: value, ranges }),
            WRITE => request_ranges().map(|ranges| Self::Write { grant: value, ranges }),
            NOTICE if value == 0 => Some(Self::Notice(body)),
            REVOKE => Some(Self::Revoke { grant: value }),
            REVOKED => Some(Self::Revoked { grant: value }),
            RETIRE => Some(Self::Retire { file: value }),
            NOTICE_CREDIT => Some(Self::NoticeCredit { cost: value }),
            DATA => Some(Self::Data { len: value }),
            WRITTEN => Some(Self::Written { count: value }),
            CLOSE if value == 0 => Some(Self::Close),
            _ => None,
        };
        record.ok_or_else(malformed)
    }
}

impl GrantRecord {
    fn encode(&self, to: &mut Vec<u8>) {
        let (path, location, key) = match self.path {
            Path::Served => (SERVED, 0, 0),
            Path::File(number) => (FILE, number, 0),
            Path::Key { address, key } => (KEY, address, key),
        };
        let rights = if self.is_writable { MAY_READ | MAY_WRITE } else { MAY_READ };
        let name_len = self.name.len() as u8;
        to.extend(bytes_of(&GrantHeader { location, key, path, rights, name_len, zero: 0 }));
        to.extend(self.name.as_bytes());
        encode_ranges(&self.ranges, to);
    }

    fn decode(id: u64, body: &[u8]) -> Option<Self> {
        let (header, rest) = split_header::<GrantHeader>(body)?;
        let (name, ranges) = rest.split_at_checked(header.name_len.into())?;
        let path = match (header.path, header.location, header.key) {
            (SERVED, 0, 0) => Path::Served,
            (FILE, number, 0) => Path::File(number),
            (KEY, address, key) => Path::Key { address, key },
            _ => return None,
        };
        if header.rights & !MAY_WRITE != MAY_READ || header.zero != 0 {
            return None;
        }
        Some(Self {
            id,
            name: str::from_utf8(name).ok()?.to_owned(),
            is_writable: header.rights & MAY_WRITE != 0,
            path,
            ranges: decode_ranges(ranges)?,
        })
    }
}

fn encode_ranges(ranges: &[Range<usize>], to: &mut Vec<u8>) {
    to.reserve(ranges.len() * size_of::<WireRange>());
    for range in ranges {
        to.extend(bytes_of(&WireRange { start: range.start as u64, len: range.len() as u64 }));
    }
}

/// No range is empty, and none ends beyond the largest region that there can be.
fn decode_ranges(bytes: &[u8]) -> Option<Vec<Range<usize>>> {
    let (ranges, []) = bytes.as_chunks::<{ size_of::<WireRange>() }>() else { return None };
    let mut decoded = Vec::with_capacity(ranges.len());
    for range in ranges {
        let WireRange { start, len } = bytemuck::pod_read_unaligned(range);
        let end = isize::try_from(start.checked_add(len)?).ok().filter(|_| len > 0)?;
        decoded.push(start as usize..end as usize);
    }
    Some(decoded)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::ErrorKind;

    const GRANT_BYTES: &[u8] = b"\x01\0\0\0\x22\0\0\0\x07\0\0\0\0\0\0\0\
        \x00\x10\0\0\0\x7f\0\0\x04\x03\x02\x01\x02\x03\x02\0kv\
        \x00\x20\0\0\0\0\0\0\x00\x10\0\0\0\0\0\0";

    fn decode(bytes: &[u8]) -> Result<Record> {
        let (header, body) = bytes.split_first_chunk().unwrap();
        assert_eq!(Record::body_len(header)?, body.len());
        Record::decode(header, body.to_vec())
    }

    fn bytes(kind: u8, value: u8, body: &[u8]) -> Vec<u8> {
        [&[kind, 0, 0, 0, body.len() as u8, 0, 0, 0, value, 0, 0, 0, 0, 0, 0, 0], body].concat()
    }

    #[test]
    fn records_keep_their_bytes() {
        let ranges = Vec::from_iter(Some(0x2000..0x3000));
        let range_bytes = &GRANT_BYTES[34..];
        let path = Path::Key { address: 0x7f00_0000_1000, key: 0x0102_0304 };
        let grant = GrantRecord {
            id: 7,
            name: "kv".into(),
            is_writable: true,
            path,
            ranges: ranges.clone(),
        };
        for (record, golden) in [
            (Record::Grant(grant), GRANT_BYTES.to_vec()),
            (Record::Revoke { grant: 7 }, bytes(2, 7, b"")),
            (Record::Revoked { grant: 7 }, bytes(3, 7, b"")),
            (Record::Retire { file: 7 }, bytes(4, 7, b"")),
            (Record::Notice(b"hi".to_vec()), bytes(5, 0, b"hi")),
            (Record::NoticeCredit { cost: 7 }, bytes(6, 7, b"")),
            (Record::Read { grant: 7, ranges: ranges.clone() }, bytes(7, 7, range_bytes)),
            (Record::Data { len: 7 }, bytes(8, 7, b"")),
            (Record::Write { grant: 7, ranges }, bytes(9, 7, range_bytes)),
            (Record::Written { count: 7 }, bytes(10, 7, b"")),
            (Record::Close, bytes(11, 0, b"")),
        ] {
            let mut encoded = Vec::new();
            record.encode(&mut encoded);
            assert_eq!(encoded, golden);
            assert_eq!(decode(&golden).unwrap(), record);
        }
    }

    #[test]
    fn records_that_are_unknown_too_long_or_out_of_range_are_an_error() {
        // The kind, the path, the rights, the name's length, the spare byte, the name, and a range's end.
        let changes = [(0, 12), (28, 0), (28, 3), (29, 2), (29, 5), (30, 3), (31, 1), (32, 0xff)];
        let mut wrong =
            Vec::from_iter(changes.into_iter().chain([(41, 0x80)]).map(|(at, byte)| {
                let mut bytes = GRANT_BYTES.to_vec();
                bytes[at] = byte;
                bytes
            }));
        wrong.extend([
            bytes(2, 0, b"x"),
            bytes(7, 0, b""),
            bytes(9, 0, &[0; 16]),
            bytes(0, 0, b""),
        ]);
        for bytes in wrong {
            assert_eq!(decode(&bytes).unwrap_err().kind(), ErrorKind::Protocol, "{bytes:x?}");
        }
    }
}
