//! Rounds on many connections, with one thread at each end.

use std::time::{Duration, Instant};

use ringway::{Connection, TryRecv};

use super::options::Wait;
use super::payload::{Writer, is_intact};
use super::protocol::{Order, Tally, Task, left, reply_to, wrong_reply};
use super::serve::Checker;
use crate::exit::Result;

pub(crate) struct Watch(usize);

impl Watch {
    /// `None` for one connection, which blocks by itself.
    pub(crate) fn new(conns: &mut [Connection], _: Wait) -> Result<Option<Self>> {
        Ok((conns.len() > 1).then_some(Self(conns.len())))
    }

    fn ready(&mut self) -> std::ops::Range<usize> {
        std::thread::yield_now();
        0..self.0
    }

    /// The peer's part of a round.
    pub(crate) fn answer(&mut self, conns: &mut [Connection], order: Order) -> Result<Tally> {
        let mut writer = Writer::new(order.len, order.path);
        let mut checkers = vec![Checker::default(); conns.len()];
        let (mut open, mut tally) = (conns.len(), Tally::default());
        while open > 0 {
            for n in self.ready() {
                let (conn, checker) = (&mut conns[n], &mut checkers[n]);
                let before = checker.tally.received;
                if checker.done {
                    continue;
                }
                if let TryRecv::Closed =
                    conn.try_drain(|message| checker.see(message, order.len))?
                {
                    return Err(left());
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
        conns: &mut [Connection],
        writer: &mut Writer,
        time: Duration,
        samples: &mut Vec<Duration>,
    ) -> Result<Duration> {
        conns.iter_mut().try_for_each(|conn| super::measure::trip(conn, writer, 0))?;
        let start = Instant::now();
        let mut trips = Vec::with_capacity(conns.len());
        for conn in conns.iter_mut() {
            trips.push((1, Instant::now()));
            writer.send(conn, 1)?;
        }
        let mut open = conns.len();
        while open > 0 {
            for n in self.ready() {
                let (conn, (number, sent)) = (&mut conns[n], &mut trips[n]);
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
