//! The bytes of a request and of its answer; docs/protocol.md specifies them.
//!
//! An answer is a list of records, each with some numbers and some texts. A later release may add kinds of
//! record, and append numbers and texts to a record. So a reader skips what it does not know, and takes what is
//! missing as zero or empty.

use std::time::Duration;

use bytemuck::{Pod, Zeroable, bytes_of, cast_slice};

use super::text::{MAX_TEXT, printable};
use super::types::{ConnectionSnapshot, ListenerSnapshot, PoolSnapshot, Snapshot};
use crate::backend::Credentials;
use crate::error::{Error, ErrorKind, Result};
use crate::stats::{PoolStats, Stats};
use crate::wire::health::Health;
use crate::wire::layout::split_header;

/// Asks for a snapshot.
pub(super) const REQUEST: [u8; 1] = [1];

const MAGIC: [u8; 4] = *b"RWST";
/// The most listeners, the most connections and the most pools in an answer.
const MAX_ITEMS: usize = 100_000;
/// The most bytes of records. `MAX_ITEMS` connections with their pools take about half of it.
const MAX_RECORDS_LEN: usize = 64 << 20;
/// The most back ends that a connection has passed over. This release has two that it can.
const MAX_PASSED_OVER: usize = 4;
/// More than the records of any one item take, with room for the `PROCESS` record after them.
const MAX_ITEM_LEN: usize = 16 * MAX_TEXT;

// The values of `RecordHeader::kind`.
const PROCESS: u16 = 1;
const LISTENER: u16 = 2;
const POOL: u16 = 3;
const CONNECTION: u16 = 4;
/// Belongs to the last `CONNECTION` before it.
const PASSED_OVER: u16 = 5;
const REFUSAL: u16 = 6;

// The flags of a `POOL`.
const IS_SHARED: u64 = 1;
// The flags of a `CONNECTION`.
const HAS_FAILED: u64 = 1;
const HAS_CREDENTIALS: u64 = 2;

/// Starts an answer. The records follow, with no alignment.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct AnswerHeader {
    magic: [u8; 4],
    records_len: u32,
}

/// Starts a record. The numbers follow, each a `u64`, and then the texts, each with a zero byte after it.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct RecordHeader {
    kind: u16,
    number_count: u16,
    texts_len: u32,
}

#[derive(Debug, PartialEq)]
pub(super) enum Answer {
    Snapshot(Snapshot),
    /// The client is another user.
    Refusal,
}

/// The texts must be `printable`, which also means that they have no zero byte. The pid and the user are left
/// out, since a client has those from the kernel.
pub(super) fn encode(snapshot: &Snapshot) -> Vec<u8> {
    let mut writer = Writer::new();
    let omitted = writer.items(&snapshot.listeners, write_listener)
        + writer.items(&snapshot.pools, write_pool)
        + writer.items(&snapshot.connections, write_connection);
    let numbers = [nanos(snapshot.taken_at), omitted as u64];
    writer.record(PROCESS, &numbers, &[&snapshot.program, &snapshot.version]);
    writer.finish()
}

pub(super) fn encode_refusal() -> Vec<u8> {
    let mut writer = Writer::new();
    writer.record(REFUSAL, &[], &[]);
    writer.finish()
}

/// The length of the answer that begins with `start`, or of an empty answer if `start` is too short to tell.
pub(super) fn expected_len(start: &[u8]) -> Result<usize> {
    let Some((header, _)) = split_header::<AnswerHeader>(start) else {
        return Ok(size_of::<AnswerHeader>());
    };
    if header.magic != MAGIC {
        return Err(Error::new(ErrorKind::Incompatible, "its answer is not a Ringway snapshot"));
    }
    let len = header.records_len as usize;
    if len > MAX_RECORDS_LEN {
        let what = format!("a snapshot of {len} bytes, and the limit is {MAX_RECORDS_LEN}");
        return Err(Error::protocol(what));
    }
    Ok(size_of::<AnswerHeader>() + len)
}

pub(super) fn decode(bytes: &[u8]) -> Result<Answer> {
    let records = bytes.get(size_of::<AnswerHeader>()..expected_len(bytes)?);
    records.and_then(parse).ok_or_else(|| Error::protocol("a malformed snapshot"))
}

fn parse(mut rest: &[u8]) -> Option<Answer> {
    let mut snapshot = Snapshot::default();
    while !rest.is_empty() {
        let (header, after_header) = split_header::<RecordHeader>(rest)?;
        let numbers_len = usize::from(header.number_count) * size_of::<u64>();
        let (numbers, after_numbers) = after_header.split_at_checked(numbers_len)?;
        let (texts, next) = after_numbers.split_at_checked(header.texts_len as usize)?;
        let mut fields = Fields { numbers, texts };
        match header.kind {
            PROCESS => {
                snapshot.taken_at = fields.duration();
                snapshot.omitted = fields.number();
                snapshot.program = fields.text();
                snapshot.version = fields.text();
            }
            LISTENER => push(&mut snapshot.listeners, read_listener(fields), MAX_ITEMS)?,
            POOL => push(&mut snapshot.pools, read_pool(fields), MAX_ITEMS)?,
            CONNECTION => push(&mut snapshot.connections, read_connection(fields), MAX_ITEMS)?,
            PASSED_OVER => {
                let connection = snapshot.connections.last_mut()?;
                push(&mut connection.passed_over, fields.text(), MAX_PASSED_OVER)?;
            }
            REFUSAL => return Some(Answer::Refusal),
            _ => {}
        }
        rest = next;
    }
    Some(Answer::Snapshot(snapshot))
}

fn push<T>(list: &mut Vec<T>, item: T, max_len: usize) -> Option<()> {
    (list.len() < max_len).then(|| list.push(item))
}

fn write_listener(writer: &mut Writer, listener: &ListenerSnapshot) {
    let numbers = [listener.health.waiting_requests as u64, nanos(listener.health.longest_wait)];
    writer.record(LISTENER, &numbers, &[&listener.address]);
}

fn read_listener(mut fields: Fields<'_>) -> ListenerSnapshot {
    let health =
        Health { waiting_requests: fields.number() as usize, longest_wait: fields.duration() };
    ListenerSnapshot { address: fields.text(), health }
}

fn write_pool(writer: &mut Writer, pool: &PoolSnapshot) {
    let flags = if pool.is_shared { IS_SHARED } else { 0 };
    let PoolStats { reserved_bytes, used_bytes, growths, registrations } = pool.stats;
    let numbers =
        [pool.id, flags, pool.limit_bytes, reserved_bytes, used_bytes, growths, registrations];
    writer.record(POOL, &numbers, &[]);
}

fn read_pool(mut fields: Fields<'_>) -> PoolSnapshot {
    PoolSnapshot {
        id: fields.number(),
        is_shared: fields.number() & IS_SHARED != 0,
        limit_bytes: fields.number(),
        stats: PoolStats {
            reserved_bytes: fields.number(),
            used_bytes: fields.number(),
            growths: fields.number(),
            registrations: fields.number(),
        },
    }
}

fn write_connection(writer: &mut Writer, conn: &ConnectionSnapshot) {
    let mut flags = if conn.has_failed { HAS_FAILED } else { 0 };
    if conn.peer_credentials.is_some() {
        flags |= HAS_CREDENTIALS;
    }
    let peer = conn.peer_credentials.unwrap_or(Credentials { uid: 0, gid: 0, pid: None });
    let stats = &conn.stats;
    let numbers = [
        conn.id,
        flags,
        nanos(conn.age),
        conn.pool_id,
        peer.uid.into(),
        peer.gid.into(),
        peer.pid.unwrap_or(0).into(),
        stats.messages_sent,
        stats.bytes_sent,
        stats.messages_received,
        stats.bytes_received,
        stats.copies,
        stats.doorbells,
        stats.send_completions,
        stats.stalls,
        stats.sleeps,
        stats.backlog_bytes,
        stats.buffers_in_flight,
        stats.ring_bytes,
    ];
    writer.record(CONNECTION, &numbers, &[&conn.backend, &conn.local_addr, &conn.peer_addr]);
    for reason in conn.passed_over.iter().take(MAX_PASSED_OVER) {
        writer.record(PASSED_OVER, &[], &[reason]);
    }
}

fn read_connection(mut fields: Fields<'_>) -> ConnectionSnapshot {
    let id = fields.number();
    let flags = fields.number();
    let age = fields.duration();
    let pool_id = fields.number();
    let peer = Credentials {
        uid: fields.number() as u32,
        gid: fields.number() as u32,
        pid: Some(fields.number() as u32).filter(|&pid| pid != 0),
    };
    let stats = Stats {
        messages_sent: fields.number(),
        bytes_sent: fields.number(),
        messages_received: fields.number(),
        bytes_received: fields.number(),
        copies: fields.number(),
        doorbells: fields.number(),
        send_completions: fields.number(),
        stalls: fields.number(),
        sleeps: fields.number(),
        backlog_bytes: fields.number(),
        buffers_in_flight: fields.number(),
        ring_bytes: fields.number(),
    };
    ConnectionSnapshot {
        id,
        age,
        backend: fields.text(),
        local_addr: fields.text(),
        peer_addr: fields.text(),
        peer_credentials: (flags & HAS_CREDENTIALS != 0).then_some(peer),
        passed_over: Vec::new(),
        has_failed: flags & HAS_FAILED != 0,
        stats,
        pool_id,
    }
}

fn nanos(time: Duration) -> u64 {
    time.as_nanos().try_into().unwrap_or(u64::MAX)
}

/// An answer that is being written.
struct Writer(Vec<u8>);

impl Writer {
    fn new() -> Self {
        Self(vec![0; size_of::<AnswerHeader>()])
    }

    /// Writes as many of `items` as the limits allow, and returns how many are left out.
    fn items<T>(&mut self, items: &[T], write: fn(&mut Self, &T)) -> usize {
        for (written, item) in items.iter().enumerate() {
            if written == MAX_ITEMS || self.0.len() + MAX_ITEM_LEN > MAX_RECORDS_LEN {
                return items.len() - written;
            }
            write(self, item);
        }
        0
    }

    fn record(&mut self, kind: u16, numbers: &[u64], texts: &[&str]) {
        let texts_len = texts.iter().map(|text| text.len() as u32 + 1).sum();
        let header = RecordHeader { kind, number_count: numbers.len() as u16, texts_len };
        self.0.extend(bytes_of(&header));
        self.0.extend(cast_slice::<u64, u8>(numbers));
        for text in texts {
            self.0.extend(text.as_bytes());
            self.0.push(0);
        }
    }

    fn finish(mut self) -> Vec<u8> {
        let (start, records) = self.0.split_at_mut(size_of::<AnswerHeader>());
        let header = AnswerHeader { magic: MAGIC, records_len: records.len() as u32 };
        start.copy_from_slice(bytes_of(&header));
        self.0
    }
}

/// The numbers and the texts of a record that have not been read yet.
struct Fields<'a> {
    numbers: &'a [u8],
    texts: &'a [u8],
}

impl Fields<'_> {
    fn number(&mut self) -> u64 {
        let (number, rest) = split_header(self.numbers).unwrap_or_default();
        self.numbers = rest;
        number
    }

    fn duration(&mut self) -> Duration {
        Duration::from_nanos(self.number())
    }

    fn text(&mut self) -> String {
        let mut parts = self.texts.splitn(2, |&byte| byte == 0);
        let text = parts.next().unwrap_or_default();
        self.texts = parts.next().unwrap_or_default();
        printable(&text[..text.len().min(MAX_TEXT)])
    }
}

#[cfg(test)]
mod tests;
