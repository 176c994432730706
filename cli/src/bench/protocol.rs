//! What a client and a `bench --listen` peer say to each other.
//!
//! Each connection opens with a [`Hello`]. A round is an [`Order`] on the first connection, then
//! numbered messages, then an empty message on every connection, and last the peer's [`Tally`].

use std::ops::AddAssign;

use clap::ValueEnum;
use ringway::{Address, Config, Connection};

use super::options::{MAX_CONNECTIONS, MAX_RING, MAX_SIZE, Wait};
use super::payload::{Path, is_intact};
use crate::exit::{Failure, Result, Status};
use crate::service;

/// Opens a hello, and is all of the answer. The digit is the version of this protocol.
pub(crate) const NAME: &[u8; 7] = b"bench 1";

/// The client chooses the settings, so one listener serves every kind of run.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Hello {
    /// The same on all connections of one client.
    pub(crate) client: u64,
    pub(crate) connections: u16,
    pub(crate) wait: Wait,
    /// Zero for the library's default.
    pub(crate) ring_size: u32,
}

impl Hello {
    pub(crate) fn new(connections: u16, wait: Wait, ring_size: Option<usize>) -> Self {
        use std::hash::{BuildHasher, RandomState};
        let client = RandomState::new().hash_one(std::process::id());
        Self { client, connections, wait, ring_size: ring_size.unwrap_or(0) as u32 }
    }

    pub(crate) fn parse(data: &[u8]) -> Option<Self> {
        let [client, rest] = from_bytes(data.strip_prefix(NAME)?)?;
        let wait = *Wait::value_variants().get((rest >> 16) as u16 as usize)?;
        let hello = Self { client, connections: rest as u16, wait, ring_size: (rest >> 32) as u32 };
        let sane = (1..=MAX_CONNECTIONS).contains(&hello.connections);
        (sane && hello.ring_size as usize <= MAX_RING).then_some(hello)
    }

    pub(crate) fn config(&self) -> Config {
        let config = Config::default().wait(self.wait.into());
        if self.ring_size == 0 { config } else { config.ring_size(self.ring_size as usize) }
    }

    /// Opens one connection. `config` starts from [`config`](Self::config).
    pub(crate) fn connect(&self, address: &Address, config: Config) -> Result<Connection> {
        let rest = u64::from(self.ring_size) << 32 | (self.wait as u64) << 16;
        let words = to_bytes([self.client, rest | u64::from(self.connections)]);
        let config = config.user_data([&NAME[..], &words].concat());
        service::connect(address, &config, NAME, "ringway bench --listen")
    }
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub(crate) enum Task {
    /// Answer each message with one of the same length.
    Echo,
    /// Only check the messages.
    Sink,
    /// Answer on the bare slot ring.
    Floor,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Order {
    pub(crate) task: Task,
    pub(crate) len: usize,
    pub(crate) path: Path,
}

impl Order {
    pub(crate) fn send(self, conn: &mut Connection) -> Result {
        Ok(conn.send(&to_bytes([self.task as u64, self.len as u64, self.path as u64]))?)
    }

    pub(crate) fn parse(message: &[u8]) -> Option<Self> {
        let [task, len, path] = from_bytes(message)?.map(|word| word as usize);
        let (task, path) = (*Task::value_variants().get(task)?, *Path::value_variants().get(path)?);
        (1..=MAX_SIZE).contains(&len).then_some(Self { task, len, path })
    }
}

/// What one end, or both, did in a round.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Tally {
    pub(crate) received: u64,
    pub(crate) damaged: u64,
    pub(crate) copies: u64,
    pub(crate) doorbells: u64,
}

impl Tally {
    /// What the library's counters have gained.
    pub(crate) fn since(self, before: Self) -> Self {
        Self {
            copies: self.copies - before.copies,
            doorbells: self.doorbells - before.doorbells,
            ..self
        }
    }

    pub(crate) fn send(self, conn: &mut Connection) -> Result {
        Ok(conn.send(&to_bytes([self.received, self.damaged, self.copies, self.doorbells]))?)
    }

    /// Receives the peer's tally, which must show `sent` intact messages.
    pub(crate) fn confirm(conn: &mut Connection, sent: u64) -> Result<Self> {
        let message = conn.recv_ref()?.ok_or_else(left)?;
        let [received, damaged, copies, doorbells] =
            from_bytes(&message).ok_or_else(|| mismatch("the peer's count is malformed"))?;
        if (received, damaged) != (sent, 0) {
            return Err(mismatch(format_args!(
                "{sent} messages were sent; the peer received {received}, and {damaged} were wrong"
            )));
        }
        Ok(Self { received, damaged, copies, doorbells })
    }
}

impl AddAssign for Tally {
    // Saturating, since the peer supplies one side.
    fn add_assign(&mut self, other: Self) {
        self.received = self.received.saturating_add(other.received);
        self.damaged = self.damaged.saturating_add(other.damaged);
        self.copies = self.copies.saturating_add(other.copies);
        self.doorbells = self.doorbells.saturating_add(other.doorbells);
    }
}

/// One connection's progress through a round.
#[derive(Clone, Default)]
pub(crate) struct Checker {
    pub(crate) tally: Tally,
    pub(crate) done: bool,
}

impl Checker {
    #[inline]
    pub(crate) fn see(&mut self, message: &[u8], len: usize) {
        if message.is_empty() {
            self.done = true;
        } else {
            self.tally.damaged += u64::from(!is_intact(message, len, self.tally.received));
            self.tally.received += 1;
        }
    }
}

/// The number whose pattern answers message `number`, so that a reflection does not pass.
#[inline]
pub(crate) fn reply_to(number: u64) -> u64 {
    !number - 1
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
pub(crate) fn left() -> Failure {
    Failure::new(Status::Lost, "the peer closed the connection in the middle of a round")
}

fn to_bytes<const N: usize>(words: [u64; N]) -> Vec<u8> {
    words.map(u64::to_le_bytes).concat()
}

fn from_bytes<const N: usize>(bytes: &[u8]) -> Option<[u64; N]> {
    let (words, []) = bytes.as_chunks() else { return None };
    Some(<[[u8; 8]; N]>::try_from(words).ok()?.map(u64::from_le_bytes))
}
