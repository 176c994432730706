//! One end's connections to the other, and the rounds that use many at once.
//!
//! A single connection blocks by itself. Several share one thread and one [`Poller`].

use std::time::{Duration, Instant};

use ringway::{Connection, Interest, Key, Poller, TryRecv};

use super::measure::trip;
use super::options::Wait;
use super::payload::{Writer, is_intact};
use super::protocol::{Checker, Order, Tally, Task, left, mismatch, reply_to, wrong_reply};
use crate::exit::Result;

pub(crate) enum Links {
    One(Box<Connection>),
    Many(Box<Many>),
}

pub(crate) struct Many {
    poller: Poller,
    /// In the order of connecting.
    keys: Vec<Key>,
}

impl Links {
    pub(crate) fn new(mut conns: Vec<Connection>, wait: Wait) -> Result<Self> {
        if conns.len() == 1 {
            return Ok(Self::One(Box::new(conns.remove(0))));
        }
        let mut poller = Poller::with_wait(wait.into())?;
        let keys = conns.into_iter().map(|conn| poller.insert(conn, Interest::READABLE)).collect();
        Ok(Self::Many(Box::new(Many { poller, keys })))
    }

    pub(crate) fn len(&self) -> usize {
        match self {
            Self::One(_) => 1,
            Self::Many(many) => many.keys.len(),
        }
    }

    /// Connection 0 carries the orders and the tallies.
    pub(crate) fn get(&mut self, n: usize) -> &mut Connection {
        match self {
            Self::One(conn) => conn,
            Self::Many(many) => member(&mut many.poller, many.keys[n]),
        }
    }

    /// The library's counters so far.
    pub(crate) fn counters(&mut self) -> Tally {
        let mut tally = Tally::default();
        for stats in (0..self.len()).map(|n| self.get(n).stats()) {
            tally += Tally { copies: stats.copies, doorbells: stats.doorbells, ..Tally::default() };
        }
        tally
    }

    pub(crate) fn into_vec(self) -> Vec<Connection> {
        match self {
            Self::One(conn) => vec![*conn],
            Self::Many(mut many) => {
                many.keys.iter().filter_map(|&key| many.poller.remove(key)).collect()
            }
        }
    }
}

fn member(poller: &mut Poller, key: Key) -> &mut Connection {
    poller.get_mut(key).expect("no connection is removed during a run")
}

impl Many {
    /// A value for each connection, to index with [`Key::index`].
    fn table<T: Clone>(&self, value: T) -> Vec<T> {
        vec![value; self.keys.iter().map(|key| key.index() + 1).max().unwrap_or(0)]
    }

    /// The peer's part of a round.
    pub(crate) fn answer(&mut self, order: Order) -> Result<Tally> {
        let mut writer = Writer::new(order.len, order.path);
        let (mut checkers, mut found) = (self.table(Checker::default()), Vec::new());
        let (mut open, mut tally) = (self.keys.len(), Tally::default());
        while open > 0 {
            self.poller.wait(&mut found, None)?;
            for key in found.iter().map(|ready| ready.key) {
                let (conn, checker) = (member(&mut self.poller, key), &mut checkers[key.index()]);
                let (before, was_done) = (checker.tally.received, checker.done);
                match conn.try_drain(|message| checker.see(message, order.len))? {
                    TryRecv::Message(_) if was_done => {
                        return Err(mismatch("a message came after the end of a round"));
                    }
                    TryRecv::Message(_) => {}
                    TryRecv::Empty => continue,
                    TryRecv::Closed => return Err(left()),
                }
                if order.task == Task::Echo {
                    for number in before..checker.tally.received {
                        writer.send(conn, reply_to(number))?;
                    }
                }
                if checker.done {
                    open -= 1;
                    tally += checker.tally;
                }
            }
        }
        Ok(tally)
    }

    /// Keeps one round trip in flight on each connection. The first on each is not timed.
    pub(crate) fn time_trips(
        &mut self,
        writer: &mut Writer,
        time: Duration,
        samples: &mut Vec<Duration>,
    ) -> Result<Duration> {
        for &key in &self.keys {
            trip(member(&mut self.poller, key), writer, 0)?;
        }
        let (mut open, start) = (self.keys.len(), Instant::now());
        let (mut trips, mut found) = (self.table((1, start)), Vec::with_capacity(open));
        for &key in &self.keys {
            trips[key.index()].1 = Instant::now();
            writer.send(member(&mut self.poller, key), 1)?;
        }
        while open > 0 {
            self.poller.wait(&mut found, None)?;
            for key in found.iter().map(|ready| ready.key) {
                let (conn, (number, sent)) =
                    (member(&mut self.poller, key), &mut trips[key.index()]);
                match conn.try_recv_ref()? {
                    TryRecv::Message(reply) if is_intact(&reply, writer.len, reply_to(*number)) => {
                    }
                    TryRecv::Message(_) => return Err(wrong_reply(*number)),
                    TryRecv::Empty => continue,
                    TryRecv::Closed => return Err(left()),
                }
                let now = Instant::now();
                samples.push(now - *sent);
                if now - start < time && samples.len() + open <= samples.capacity() {
                    (*number, *sent) = (*number + 1, now);
                    writer.send(conn, *number)?;
                } else {
                    open -= 1;
                }
            }
        }
        Ok(start.elapsed())
    }
}
