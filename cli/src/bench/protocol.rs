//! The protocol between a `bench` or `ping` client and a `bench --listen` peer.
//!
//! Each connection's handshake carries a [`Hello`]. A round is a [`RoundSpec`] on the first connection,
//! then numbered messages, then an empty message on every connection, and last the peer's [`Counters`].
//! All integers on the wire are little-endian, and an enum is sent as the index of its variant.

use std::ops::AddAssign;

use bytemuck::{Pod, Zeroable};
use clap::ValueEnum;
use ringway::{Address, Config, Connection, Info, PingReply};

use super::options::{MAX_CONNECTIONS, MAX_RING, MAX_SIZE, Wait};
use super::payload::{MessageWriter, SendPath, is_intact};
use crate::exit::{Failure, Result, Status};
use crate::service;

/// The start of a client's user data, and all of the peer's. The digit is the version of this protocol.
pub(crate) const SERVICE_NAME: &[u8; 7] = b"bench 1";

/// The named feature of an end that knows [`SendPath::Plain`], which release 0.1.0 does not.
const PLAIN_FEATURE: &str = "ringway-bench/plain";

pub(crate) fn offer_plain(config: Config) -> Config {
    config.offer_feature(PLAIN_FEATURE, "")
}

pub(crate) fn peer_knows_plain(info: &Info) -> bool {
    info.peer_feature(PLAIN_FEATURE).is_some()
}

/// For a ping that has offered the feature, which only `bench --listen` has.
pub(crate) fn is_bench_listener(reply: &PingReply) -> bool {
    reply.peer_feature(PLAIN_FEATURE).is_some()
}

/// The settings of a run. The client chooses them, so one listener serves every kind of run.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Hello {
    /// Random, and the same on all connections of one client.
    pub(crate) client_id: u64,
    pub(crate) connections: u16,
    pub(crate) wait: Wait,
    /// Zero for the library's default.
    pub(crate) ring_size: u32,
}

/// A [`Hello`] as it follows `SERVICE_NAME` in the client's user data.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct WireHello {
    client_id: u64,
    connections: u16,
    wait: u16,
    ring_size: u32,
}

const _: () = assert!(size_of::<WireHello>() == 16);

impl Hello {
    pub(crate) fn new(connections: u16, wait: Wait, ring_size: Option<usize>) -> Self {
        use std::hash::{BuildHasher, RandomState};
        let client_id = RandomState::new().hash_one(std::process::id());
        Self { client_id, connections, wait, ring_size: ring_size.unwrap_or(0) as u32 }
    }

    fn encode(&self) -> Vec<u8> {
        let wire = WireHello {
            client_id: self.client_id.to_le(),
            connections: self.connections.to_le(),
            wait: (self.wait as u16).to_le(),
            ring_size: self.ring_size.to_le(),
        };
        [SERVICE_NAME, bytemuck::bytes_of(&wire)].concat()
    }

    pub(crate) fn parse(user_data: &[u8]) -> Option<Self> {
        let wire: WireHello = read_record(user_data.strip_prefix(SERVICE_NAME)?)?;
        let hello = Self {
            client_id: u64::from_le(wire.client_id),
            connections: u16::from_le(wire.connections),
            wait: variant_at(u16::from_le(wire.wait).into())?,
            ring_size: u32::from_le(wire.ring_size),
        };
        let is_valid = (1..=MAX_CONNECTIONS).contains(&hello.connections)
            && hello.ring_size as usize <= MAX_RING;
        is_valid.then_some(hello)
    }

    pub(crate) fn config(&self) -> Config {
        let config = Config::default().wait(self.wait.into());
        if self.ring_size == 0 { config } else { config.ring_size(self.ring_size as usize) }
    }

    /// Opens one connection. `config` starts from [`config`](Self::config).
    pub(crate) fn connect(&self, address: &Address, config: Config) -> Result<Connection> {
        let config = config.user_data(self.encode());
        service::connect(address, &config, SERVICE_NAME, "ringway bench --listen")
    }
}

/// What the peer does in a round.
#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub(crate) enum PeerTask {
    /// Answer each message with one of the same length.
    Echo,
    /// Only check the messages.
    Sink,
    /// Answer on the bare slot ring.
    Floor,
}

/// The message that starts a round.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RoundSpec {
    pub(crate) task: PeerTask,
    /// The length of each numbered message.
    pub(crate) len: usize,
    pub(crate) path: SendPath,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct WireRoundSpec {
    task: u64,
    len: u64,
    path: u64,
}

const _: () = assert!(size_of::<WireRoundSpec>() == 24);

impl RoundSpec {
    fn encode(self) -> [u8; size_of::<WireRoundSpec>()] {
        bytemuck::cast(WireRoundSpec {
            task: (self.task as u64).to_le(),
            len: (self.len as u64).to_le(),
            path: (self.path as u64).to_le(),
        })
    }

    /// A peer that does not know the plain path is asked for the nearest, which differs only in how
    /// the peer receives.
    pub(crate) fn send(mut self, conn: &mut Connection) -> Result {
        if self.path == SendPath::Plain && !peer_knows_plain(conn.info()) {
            self.path = SendPath::Send;
        }
        Ok(conn.send(&self.encode())?)
    }

    pub(crate) fn parse(message: &[u8]) -> Option<Self> {
        let wire: WireRoundSpec = read_record(message)?;
        let spec = Self {
            task: variant_at(u64::from_le(wire.task))?,
            len: u64::from_le(wire.len) as usize,
            path: variant_at(u64::from_le(wire.path))?,
        };
        (1..=MAX_SIZE).contains(&spec.len).then_some(spec)
    }
}

/// What one end, or both together, did in a round. The peer's are sent in this layout.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Counters {
    pub(crate) received: u64,
    /// How many of the received messages had a wrong byte or length.
    pub(crate) damaged: u64,
    pub(crate) copies: u64,
    pub(crate) doorbells: u64,
}

const _: () = assert!(size_of::<Counters>() == 32);

impl Counters {
    /// These counters, with only the copies and doorbells that have been added since `before`.
    pub(crate) fn since(self, before: Self) -> Self {
        Self {
            copies: self.copies - before.copies,
            doorbells: self.doorbells - before.doorbells,
            ..self
        }
    }

    /// Applies `convert` to every counter.
    fn map(self, convert: fn(u64) -> u64) -> Self {
        Self {
            received: convert(self.received),
            damaged: convert(self.damaged),
            copies: convert(self.copies),
            doorbells: convert(self.doorbells),
        }
    }

    fn encode(self) -> [u8; size_of::<Self>()] {
        bytemuck::cast(self.map(u64::to_le))
    }

    pub(crate) fn send(self, conn: &mut Connection) -> Result {
        Ok(conn.send(&self.encode())?)
    }

    /// Receives the peer's counters, which must show `sent` intact messages.
    pub(crate) fn confirm(conn: &mut Connection, sent: u64) -> Result<Self> {
        let message = conn.recv_ref()?.ok_or_else(peer_closed)?;
        let wire: Self =
            read_record(&message).ok_or_else(|| mismatch("the peer's count is malformed"))?;
        let counters = wire.map(u64::from_le);
        let Self { received, damaged, .. } = counters;
        if received != sent || damaged != 0 {
            return Err(mismatch(format_args!(
                "{sent} messages were sent; the peer received {received}, and {damaged} were wrong"
            )));
        }
        Ok(counters)
    }
}

impl AddAssign for Counters {
    // Saturating, since one operand comes from the peer.
    fn add_assign(&mut self, other: Self) {
        self.received = self.received.saturating_add(other.received);
        self.damaged = self.damaged.saturating_add(other.damaged);
        self.copies = self.copies.saturating_add(other.copies);
        self.doorbells = self.doorbells.saturating_add(other.doorbells);
    }
}

/// Checks and counts the messages of one round on one connection.
#[derive(Clone, Default)]
pub(crate) struct RoundChecker {
    pub(crate) counters: Counters,
    /// The empty message has come.
    pub(crate) has_ended: bool,
}

impl RoundChecker {
    #[inline]
    pub(crate) fn check(&mut self, message: &[u8], len: usize) {
        if message.is_empty() {
            self.has_ended = true;
        } else {
            self.counters.damaged += u64::from(!is_intact(message, len, self.counters.received));
            self.counters.received += 1;
        }
    }
}

/// The number whose pattern answers message `number`. It differs from `number`, so that a message which
/// is merely reflected does not pass as its reply.
#[inline]
pub(crate) fn reply_to(number: u64) -> u64 {
    !number - 1
}

/// Sends message `number`, and receives and checks its reply.
#[inline(always)]
pub(crate) fn round_trip(conn: &mut Connection, writer: &mut MessageWriter, number: u64) -> Result {
    writer.send(conn, number)?;
    recv_reply(conn, writer, number)
}

/// Receives and checks the reply to message `number`.
#[inline(always)]
pub(crate) fn recv_reply(conn: &mut Connection, writer: &MessageWriter, number: u64) -> Result {
    let is_right =
        writer.path.recv(conn, |reply| is_intact(reply, writer.len, reply_to(number)))?;
    if is_right.ok_or_else(peer_closed)? { Ok(()) } else { Err(wrong_reply(number)) }
}

#[cold]
pub(crate) fn mismatch(what: impl std::fmt::Display) -> Failure {
    Failure::new(Status::Lost, format_args!("data mismatch: {what}"))
}

#[cold]
pub(crate) fn wrong_reply(number: u64) -> Failure {
    mismatch(format_args!("reply {number} is not what the peer should have sent"))
}

#[cold]
pub(crate) fn peer_closed() -> Failure {
    Failure::new(Status::Lost, "the peer closed the connection in the middle of a round")
}

/// `None` unless `bytes` has exactly the size of a `T`.
fn read_record<T: Pod>(bytes: &[u8]) -> Option<T> {
    bytemuck::try_pod_read_unaligned(bytes).ok()
}

fn variant_at<T: ValueEnum + Copy>(index: u64) -> Option<T> {
    T::value_variants().get(index as usize).copied()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn records_keep_the_bytes_of_version_1() {
        let client_id = 0x0807_0605_0403_0201;
        let hello = Hello { client_id, connections: 0x109, wait: Wait::Sleep, ring_size: 1 << 16 };
        let bytes = b"bench 1\x01\x02\x03\x04\x05\x06\x07\x08\x09\x01\x02\0\0\0\x01\0";
        assert_eq!(hello.encode(), bytes);
        assert_eq!(Hello::parse(bytes), Some(hello));
        assert_eq!(Hello::parse(&[&bytes[..], &[0]].concat()), None);

        let words =
            |words: &[u64]| Vec::from_iter(words.iter().flat_map(|word| word.to_le_bytes()));
        let spec = RoundSpec { task: PeerTask::Sink, len: 300, path: SendPath::Pooled };
        assert_eq!(spec.encode()[..], words(&[1, 300, 3]));
        assert_eq!(RoundSpec { path: SendPath::Plain, ..spec }.encode()[..], words(&[1, 300, 4]));
        let counters = Counters { received: 1, damaged: 2, copies: 3, doorbells: 4 };
        assert_eq!(counters.encode()[..], words(&[1, 2, 3, 4]));
    }
}
