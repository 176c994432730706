//! The client's measurements. Each is bounded by time, so a slow link only gives fewer samples.
//!
//! Timing must not slow a round trip. So the clock is read while the message travels, samples go into
//! memory that is already mapped, and they are added to the histogram after the round.

use std::time::{Duration, Instant};

use hdrhistogram::Histogram;
use ringway::Connection;

use super::conns::ConnSet;
use super::payload::{BATCH, MessageWriter};
use super::progress::Progress;
use super::protocol::{Counters, PeerTask, RoundSpec, recv_reply, round_trip};
use crate::exit::Result;

/// The longest round of round trips. The progress bar is drawn only between rounds.
const ROUND: Duration = Duration::from_millis(50);
/// Enough samples for a whole round at 200 ns a round trip. A round that fills them ends early.
const MAX_SAMPLES: usize = 1 << 18;
/// A sleep can overrun by this much, so pacing spins through the end of each pause.
const SLEEP_SLACK: Duration = Duration::from_micros(500);

pub(crate) struct BenchClient {
    pub(crate) conns: ConnSet,
    pub(crate) progress: Progress,
}

/// One row of a table.
pub(crate) struct Row {
    pub(crate) spec: RoundSpec,
    /// Round trips, or messages of a stream.
    pub(crate) count: u64,
    pub(crate) elapsed: Duration,
    /// The counters of both ends together.
    pub(crate) counters: Counters,
    /// Nanoseconds. Empty for a stream.
    pub(crate) times: Histogram<u64>,
    /// Paced round trips that were due, but not started when the time was up.
    pub(crate) unsent: u64,
}

impl Row {
    pub(crate) fn new(spec: RoundSpec) -> Self {
        let times = Histogram::new(3).expect("3 digits are in range");
        Self {
            spec,
            count: 0,
            elapsed: Duration::ZERO,
            counters: Counters::default(),
            times,
            unsent: 0,
        }
    }

    pub(crate) fn record(&mut self, time: Duration, count: u64) {
        self.times.record_n(time.as_nanos() as u64, count).expect("the histogram grows");
    }
}

impl BenchClient {
    /// Runs one round of the protocol around `body`. That returns how many messages it has sent, which
    /// the peer must confirm. Returns the counters of both ends together.
    pub(crate) fn round(
        &mut self,
        spec: RoundSpec,
        body: impl FnOnce(&mut Self) -> Result<u64>,
    ) -> Result<Counters> {
        spec.send(self.conns.get(0))?;
        let before = self.conns.library_counters();
        let sent = body(self)?;
        let mut counters = self.conns.library_counters().since(before);
        for n in 0..self.conns.len() {
            self.conns.get(n).send(&[])?;
        }
        counters += Counters::confirm(self.conns.get(0), sent)?;
        if spec.task == PeerTask::Echo {
            counters.received += sent;
        }
        Ok(counters)
    }

    /// Measures round trips back to back: one at a time on each connection. The first round only warms up.
    pub(crate) fn measure_round_trips(
        &mut self,
        spec: RoundSpec,
        duration: Duration,
    ) -> Result<Row> {
        let mut row = Row::new(spec);
        let mut writer = MessageWriter::new(spec.len, spec.path);
        // Not zeros, which the kernel would map only when they are first written.
        let mut samples = vec![Duration::MAX; MAX_SAMPLES];
        let mut is_warm = false;
        while row.elapsed < duration {
            let time = if is_warm { duration - row.elapsed } else { duration / 8 }.min(ROUND);
            let mut elapsed = Duration::ZERO;
            samples.clear();
            let counters = self.round(spec, |client| {
                let untimed = match &mut client.conns {
                    ConnSet::Single(conn) => {
                        elapsed = time_round_trips(conn, &mut writer, time, &mut samples)?;
                        2
                    }
                    ConnSet::Polled(polled) => {
                        elapsed = polled.time_round_trips(&mut writer, time, &mut samples)?;
                        client.conns.len()
                    }
                };
                Ok((samples.len() + untimed) as u64)
            })?;
            if is_warm {
                for &sample in &samples {
                    row.record(sample, 1);
                }
                row.count += samples.len() as u64;
                row.elapsed += elapsed;
                row.counters += counters;
            }
            is_warm = true;
            self.progress.show(row.elapsed);
        }
        Ok(row)
    }

    /// Measures round trips at `rate` a second, on each connection in turn. Each is timed from when it
    /// was due, so a stall counts against every message that it holds up.
    pub(crate) fn measure_paced(
        &mut self,
        spec: RoundSpec,
        duration: Duration,
        rate: u32,
    ) -> Result<Row> {
        let mut row = Row::new(spec);
        let mut writer = MessageWriter::new(spec.len, spec.path);
        let planned = (duration.as_nanos() * u128::from(rate)).div_ceil(1_000_000_000) as u64;
        row.counters = self.round(spec, |client| {
            let conn_count = client.conns.len() as u64;
            // One untimed round trip on each connection.
            for n in 0..client.conns.len() {
                round_trip(client.conns.get(n), &mut writer, 0)?;
            }
            let start = Instant::now();
            let mut now = Duration::ZERO;
            while row.count < planned && now < duration {
                let due = due_time(row.count, rate);
                while now < due {
                    if due - now > 2 * SLEEP_SLACK {
                        client.progress.show(now);
                        std::thread::sleep((due - SLEEP_SLACK).saturating_sub(start.elapsed()));
                    }
                    now = start.elapsed();
                }
                let conn = client.conns.get((row.count % conn_count) as usize);
                round_trip(conn, &mut writer, 1 + row.count / conn_count)?;
                now = start.elapsed();
                row.record(now - due, 1);
                row.count += 1;
            }
            row.elapsed = now.max(duration);
            Ok(row.count + conn_count)
        })?;
        // Messages that were never sent count with their wait so far, in at most a thousand groups.
        row.unsent = planned - row.count;
        let group = row.unsent.div_ceil(1000).max(1);
        for n in (row.count..planned).step_by(group as usize) {
            row.record(row.elapsed - due_time(n, rate), group.min(planned - n));
        }
        Ok(row)
    }

    /// Measures a one-way stream. A round's time runs until the peer has checked all its messages.
    ///
    /// A slow link accepts megabytes at once and needs seconds to deliver them. So untimed rounds grow
    /// until they show the rate, and no round sends much more than fits in the time that is left.
    pub(crate) fn measure_stream(&mut self, spec: RoundSpec, duration: Duration) -> Result<Row> {
        let mut row = Row::new(spec);
        let mut writer = MessageWriter::new(spec.len, spec.path);
        let mut quota = 1;
        let mut is_warm = false;
        while row.elapsed < duration.mul_f64(0.9) {
            let start = Instant::now();
            let counters = self.round(spec, |client| {
                client.send_bursts(&mut writer, quota, row.elapsed, duration)
            })?;
            let elapsed = start.elapsed();
            if is_warm {
                row.count += counters.received;
                row.elapsed += elapsed;
                row.counters += counters;
            } else {
                is_warm = elapsed >= (duration / 8).min(ROUND);
            }
            let time_left = duration.saturating_sub(row.elapsed);
            let growth = if is_warm { 1.25 * time_left.div_duration_f64(elapsed) } else { 4.0 };
            quota = (counters.received as f64 * growth).ceil() as u64;
        }
        Ok(row)
    }

    /// Sends about `quota` messages in bursts, on each connection in turn, and returns how many. It
    /// stops early when the row's `duration` is over, of which `elapsed` has passed already.
    fn send_bursts(
        &mut self,
        writer: &mut MessageWriter,
        quota: u64,
        elapsed: Duration,
        duration: Duration,
    ) -> Result<u64> {
        // A burst of small messages is at least a whole batch. The longest burst is enough to hide the
        // cost of reading the clock.
        let messages_in = |bytes: usize, max| ((bytes / writer.len) as u64).clamp(1, max);
        let burst = quota.clamp(messages_in(32 << 10, BATCH), messages_in(512 << 10, 8 * BATCH));
        let start = Instant::now();
        let conn_count = self.conns.len() as u64;
        let mut bursts = 0;
        loop {
            let conn = self.conns.get((bursts % conn_count) as usize);
            writer.send_many(conn, bursts / conn_count * burst, burst)?;
            bursts += 1;
            let now = elapsed + start.elapsed();
            if bursts * burst >= quota || now >= duration {
                return Ok(bursts * burst);
            }
            self.progress.show(now);
        }
    }
}

/// When message `n` is due at `rate` a second: `n / rate` seconds.
fn due_time(n: u64, rate: u32) -> Duration {
    let whole = Duration::from_secs(n / u64::from(rate));
    let fraction = Duration::from_secs(n % u64::from(rate)) / rate;
    whole + fraction
}

/// Makes round trips on one connection, for `time` or until `samples` is at its capacity. Returns the
/// sum of the samples.
///
/// A sample runs from just after one send to just after the next. So it is one whole round trip, and
/// the clock is read while this end would only be waiting. Reading it between a reply and the next send
/// would add the clock's own time, and disturb the timing of the cache lines by several times as much.
///
/// Two round trips give no sample: the first, which wakes the peer after the pause, and the last.
fn time_round_trips(
    conn: &mut Connection,
    writer: &mut MessageWriter,
    time: Duration,
    samples: &mut Vec<Duration>,
) -> Result<Duration> {
    round_trip(conn, writer, 0)?;
    let mut number = 1;
    writer.send(conn, number)?;
    let start = Instant::now();
    let end = start + time;
    let mut last = start;
    while last < end && samples.len() < samples.capacity() {
        recv_reply(conn, writer, number)?;
        number += 1;
        writer.send(conn, number)?;
        let now = Instant::now();
        samples.push(now - last);
        last = now;
    }
    recv_reply(conn, writer, number)?;
    Ok(last - start)
}
