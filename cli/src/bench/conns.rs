//! One end's connections to the other end, and the rounds that use several at once.
//!
//! A single connection uses blocking calls. Several share one thread and one [`Poller`].

use std::time::{Duration, Instant};

use ringway::{Connection, Interest, Key, Poller, TryRecv};

use super::options::Wait;
use super::payload::{MessageWriter, is_intact};
use super::protocol::{
    Counters, PeerTask, RoundChecker, RoundSpec, mismatch, peer_closed, reply_to, round_trip,
    wrong_reply,
};
use crate::exit::Result;

pub(crate) enum ConnSet {
    Single(Box<Connection>),
    Polled(Box<PolledConns>),
}

pub(crate) struct PolledConns {
    poller: Poller,
    /// In the order of connecting.
    keys: Vec<Key>,
}

impl ConnSet {
    pub(crate) fn new(mut conns: Vec<Connection>, wait: Wait) -> Result<Self> {
        if conns.len() == 1 {
            return Ok(Self::Single(Box::new(conns.remove(0))));
        }
        let mut poller = Poller::with_wait(wait.into())?;
        let keys = conns.into_iter().map(|conn| poller.insert(conn, Interest::READABLE)).collect();
        Ok(Self::Polled(Box::new(PolledConns { poller, keys })))
    }

    pub(crate) fn len(&self) -> usize {
        match self {
            Self::Single(_) => 1,
            Self::Polled(polled) => polled.keys.len(),
        }
    }

    /// Connection `n`. Connection 0 also carries each round's [`RoundSpec`] and [`Counters`].
    pub(crate) fn get(&mut self, n: usize) -> &mut Connection {
        match self {
            Self::Single(conn) => conn,
            Self::Polled(polled) => connection(&mut polled.poller, polled.keys[n]),
        }
    }

    /// The sums of the library's counters of copies and doorbells so far.
    pub(crate) fn library_counters(&mut self) -> Counters {
        let mut counters = Counters::default();
        for n in 0..self.len() {
            let stats = self.get(n).stats();
            counters += Counters {
                copies: stats.copies,
                doorbells: stats.doorbells,
                ..Counters::default()
            };
        }
        counters
    }

    pub(crate) fn into_vec(self) -> Vec<Connection> {
        match self {
            Self::Single(conn) => vec![*conn],
            Self::Polled(mut polled) => {
                polled.keys.iter().filter_map(|&key| polled.poller.remove(key)).collect()
            }
        }
    }
}

fn connection(poller: &mut Poller, key: Key) -> &mut Connection {
    poller.get_mut(key).expect("no connection is removed during a run")
}

/// The round trip in flight on one connection.
#[derive(Clone)]
struct PendingTrip {
    number: u64,
    sent_at: Instant,
}

impl PolledConns {
    /// A copy of `value` for each connection, to index with [`Key::index`].
    fn per_conn<T: Clone>(&self, value: T) -> Vec<T> {
        vec![value; self.keys.iter().map(|key| key.index() + 1).max().unwrap_or(0)]
    }

    /// The peer's part of a round.
    pub(crate) fn serve_round(&mut self, spec: RoundSpec) -> Result<Counters> {
        let mut writer = MessageWriter::new(spec.len, spec.path);
        let mut checkers = self.per_conn(RoundChecker::default());
        let mut events = Vec::new();
        let mut active = self.keys.len();
        let mut counters = Counters::default();
        while active > 0 {
            self.poller.wait(&mut events, None)?;
            for key in events.iter().map(|event| event.key) {
                let conn = connection(&mut self.poller, key);
                let checker = &mut checkers[key.index()];
                let received_before = checker.counters.received;
                let had_ended = checker.has_ended;
                match spec.path.try_drain(conn, |message| checker.check(message, spec.len))? {
                    TryRecv::Message(_) if had_ended => {
                        return Err(mismatch("a message came after the end of a round"));
                    }
                    TryRecv::Message(_) => {}
                    TryRecv::Empty => continue,
                    TryRecv::Closed => return Err(peer_closed()),
                }
                if spec.task == PeerTask::Echo {
                    for number in received_before..checker.counters.received {
                        writer.send(conn, reply_to(number))?;
                    }
                }
                if checker.has_ended {
                    active -= 1;
                    counters += checker.counters;
                }
            }
        }
        Ok(counters)
    }

    /// Keeps one round trip in flight on each connection, for `time` or until `samples` is at its
    /// capacity. The first round trip on each connection is not timed. Returns the time taken.
    pub(crate) fn time_round_trips(
        &mut self,
        writer: &mut MessageWriter,
        time: Duration,
        samples: &mut Vec<Duration>,
    ) -> Result<Duration> {
        for &key in &self.keys {
            round_trip(connection(&mut self.poller, key), writer, 0)?;
        }
        let mut active = self.keys.len();
        let start = Instant::now();
        let mut trips = self.per_conn(PendingTrip { number: 1, sent_at: start });
        let mut events = Vec::with_capacity(active);
        for &key in &self.keys {
            trips[key.index()].sent_at = Instant::now();
            writer.send(connection(&mut self.poller, key), 1)?;
        }
        while active > 0 {
            self.poller.wait(&mut events, None)?;
            for key in events.iter().map(|event| event.key) {
                let conn = connection(&mut self.poller, key);
                let trip = &mut trips[key.index()];
                let check = |reply: &[u8]| is_intact(reply, writer.len, reply_to(trip.number));
                let is_right = match writer.path.try_recv(conn, check)? {
                    TryRecv::Message(is_right) => is_right,
                    TryRecv::Empty => continue,
                    TryRecv::Closed => return Err(peer_closed()),
                };
                if !is_right {
                    return Err(wrong_reply(trip.number));
                }
                let now = Instant::now();
                samples.push(now - trip.sent_at);
                if now - start < time && samples.len() + active <= samples.capacity() {
                    *trip = PendingTrip { number: trip.number + 1, sent_at: now };
                    writer.send(conn, trip.number)?;
                } else {
                    active -= 1;
                }
            }
        }
        Ok(start.elapsed())
    }
}
