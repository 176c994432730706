//! The client's measurements. Each is bounded by time, so a slow link only gives fewer samples.
//!
//! Timing stays out of a round trip's way: the clock is read while the message travels, samples go
//! into memory that is already mapped, and they reach the histogram when the round is over.

use std::ops::Range;
use std::time::{Duration, Instant};

use hdrhistogram::Histogram;
use ringway::Connection;

use super::links::Links;
use super::payload::{BATCH, Writer, is_intact};
use super::progress::Progress;
use super::protocol::{Order, Tally, Task, left, reply_to, wrong_reply};
use crate::exit::Result;

/// One round of round trips. The progress bar is drawn between two.
const ROUND: Duration = Duration::from_millis(50);
/// Room for a round of 200 ns trips. A round that fills it ends early.
const SAMPLES: usize = 1 << 18;
/// A sleep can overrun by this much, so pacing spins through the last of each pause.
const SLEEP_SLACK: Duration = Duration::from_micros(500);

pub(crate) struct Client {
    pub(crate) links: Links,
    pub(crate) progress: Progress,
}

/// One row of a table.
pub(crate) struct Row {
    pub(crate) order: Order,
    /// Round trips, or messages of a stream.
    pub(crate) count: u64,
    pub(crate) elapsed: Duration,
    /// Both ends together.
    pub(crate) tally: Tally,
    /// Nanoseconds. Empty for a stream.
    pub(crate) times: Histogram<u64>,
    /// Paced round trips that were due, but not started when the time was up.
    pub(crate) unsent: u64,
}

impl Row {
    pub(crate) fn new(order: Order) -> Self {
        let times = Histogram::new(3).expect("3 digits are in range");
        Self { order, count: 0, elapsed: Duration::ZERO, tally: Tally::default(), times, unsent: 0 }
    }

    pub(crate) fn record(&mut self, time: Duration, count: u64) {
        self.times.record_n(time.as_nanos() as u64, count).expect("the histogram grows");
    }
}

/// One round trip, with the reply checked.
#[inline(always)]
pub(crate) fn trip(conn: &mut Connection, writer: &mut Writer, number: u64) -> Result {
    writer.send(conn, number)?;
    await_reply(conn, writer.len, number)
}

#[inline(always)]
fn await_reply(conn: &mut Connection, len: usize, number: u64) -> Result {
    let reply = conn.recv_ref()?.ok_or_else(left)?;
    if is_intact(&reply, len, reply_to(number)) { Ok(()) } else { Err(wrong_reply(number)) }
}

impl Client {
    /// Frames a round. `body` returns how many messages it has sent, which the peer must confirm.
    pub(crate) fn round(
        &mut self,
        order: Order,
        body: impl FnOnce(&mut Self) -> Result<u64>,
    ) -> Result<Tally> {
        order.send(self.links.get(0))?;
        let before = self.links.counters();
        let sent = body(self)?;
        let mut tally = self.links.counters().since(before);
        for n in 0..self.links.len() {
            self.links.get(n).send(&[])?;
        }
        tally += Tally::confirm(self.links.get(0), sent)?;
        if order.task == Task::Echo {
            tally.received += sent;
        }
        Ok(tally)
    }

    /// Round trips back to back: one at a time on each connection.
    pub(crate) fn round_trips(&mut self, order: Order, duration: Duration) -> Result<Row> {
        let (mut row, mut writer) = (Row::new(order), Writer::new(order.len, order.path));
        // Not zeros, which the kernel would map only when they are first written.
        let mut samples = vec![Duration::MAX; SAMPLES];
        let mut warm = false;
        while row.elapsed < duration {
            let time = if warm { duration - row.elapsed } else { duration / 8 }.min(ROUND);
            let mut elapsed = Duration::ZERO;
            samples.clear();
            let tally = self.round(order, |client| {
                let untimed;
                (elapsed, untimed) = match &mut client.links {
                    Links::One(conn) => (time_trips(conn, &mut writer, time, &mut samples)?, 2),
                    Links::Many(many) => {
                        (many.time_trips(&mut writer, time, &mut samples)?, client.links.len())
                    }
                };
                Ok((samples.len() + untimed) as u64)
            })?;
            if std::mem::replace(&mut warm, true) {
                samples.iter().for_each(|&time| row.record(time, 1));
                row.count += samples.len() as u64;
                row.elapsed += elapsed;
                row.tally += tally;
            }
            self.progress.show(row.elapsed);
        }
        Ok(row)
    }

    /// Round trips on a schedule, on each connection in turn. Each is timed from when it was due, so
    /// a stall counts against every message that it holds up.
    pub(crate) fn paced(&mut self, order: Order, duration: Duration, rate: u32) -> Result<Row> {
        let (mut row, mut writer) = (Row::new(order), Writer::new(order.len, order.path));
        let due = |n: u64| Duration::from_secs(n / u64::from(rate)) + fraction(n, rate);
        let planned = (duration.as_nanos() * u128::from(rate)).div_ceil(1_000_000_000) as u64;
        row.tally = self.round(order, |client| {
            let width = client.links.len() as u64;
            (0..width as usize).try_for_each(|n| trip(client.links.get(n), &mut writer, 0))?;
            let (start, mut now) = (Instant::now(), Duration::ZERO);
            while row.count < planned && now < duration {
                let due = due(row.count);
                while now < due {
                    if due - now > 2 * SLEEP_SLACK {
                        client.progress.show(now);
                        std::thread::sleep((due - SLEEP_SLACK).saturating_sub(start.elapsed()));
                    }
                    now = start.elapsed();
                }
                let conn = client.links.get((row.count % width) as usize);
                trip(conn, &mut writer, 1 + row.count / width)?;
                now = start.elapsed();
                row.record(now - due, 1);
                row.count += 1;
            }
            row.elapsed = now.max(duration);
            Ok(row.count + width)
        })?;
        // Those that never went count with their wait so far, in at most a thousand groups.
        row.unsent = planned - row.count;
        let group = row.unsent.div_ceil(1000).max(1);
        for n in (row.count..planned).step_by(group as usize) {
            row.record(row.elapsed - due(n), group.min(planned - n));
        }
        Ok(row)
    }

    /// Messages one way. The time runs until the peer has checked them all.
    ///
    /// A slow link takes megabytes at once and needs seconds to deliver them. So untimed rounds grow
    /// until they show the rate, and no round sends much more than fits in the time that is left.
    pub(crate) fn stream(&mut self, order: Order, duration: Duration) -> Result<Row> {
        let (mut row, mut writer) = (Row::new(order), Writer::new(order.len, order.path));
        let (mut most, mut warm) = (1, false);
        while row.elapsed < duration.mul_f64(0.9) {
            let start = Instant::now();
            let tally =
                self.round(order, |client| client.flood(&mut writer, most, row.elapsed..duration))?;
            let elapsed = start.elapsed();
            if warm {
                row.count += tally.received;
                row.elapsed += elapsed;
                row.tally += tally;
            }
            warm |= elapsed >= (duration / 8).min(ROUND);
            let left = duration.saturating_sub(row.elapsed);
            let growth = if warm { 1.25 * left.div_duration_f64(elapsed) } else { 4.0 };
            most = (tally.received as f64 * growth).ceil() as u64;
        }
        Ok(row)
    }

    /// Sends about `most` messages, on each connection in turn, or fewer if `time` runs out.
    fn flood(&mut self, writer: &mut Writer, most: u64, time: Range<Duration>) -> Result<u64> {
        // Of small messages at least a whole batch, and at most enough that the clock costs nothing.
        let fitting = |bytes: usize, most| ((bytes / writer.len) as u64).clamp(1, most);
        let burst = most.clamp(fitting(32 << 10, BATCH), fitting(512 << 10, 8 * BATCH));
        let (start, width, mut bursts) = (Instant::now(), self.links.len() as u64, 0);
        loop {
            let conn = self.links.get((bursts % width) as usize);
            writer.send_many(conn, bursts / width * burst, burst)?;
            bursts += 1;
            let now = time.start + start.elapsed();
            if bursts * burst >= most || now >= time.end {
                return Ok(bursts * burst);
            }
            self.progress.show(now);
        }
    }
}

/// The part of `n / rate` seconds after the point.
fn fraction(n: u64, rate: u32) -> Duration {
    Duration::from_secs(n % u64::from(rate)) / rate
}

/// A sample runs from just after one send to just after the next, so it is one whole trip, and the
/// clock is read while this end would only wait. Read between a reply and the next send, it would
/// add its own time, and upset the timing of the cache lines by several times as much.
///
/// Two trips give no sample: the first, which wakes the peer after the pause, and the last.
fn time_trips(
    conn: &mut Connection,
    writer: &mut Writer,
    time: Duration,
    samples: &mut Vec<Duration>,
) -> Result<Duration> {
    trip(conn, writer, 0)?;
    writer.send(conn, 1)?;
    let start = Instant::now();
    let (mut last, end, mut number) = (start, start + time, 1);
    while last < end && samples.len() < samples.capacity() {
        await_reply(conn, writer.len, number)?;
        number += 1;
        writer.send(conn, number)?;
        let now = Instant::now();
        samples.push(now - last);
        last = now;
    }
    await_reply(conn, writer.len, number)?;
    Ok(last - start)
}
