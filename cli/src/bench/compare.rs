//! Ringway's round trip against the bare slot ring's.
//!
//! How far apart two cores are can change within a second, so the two take turns in short rounds,
//! and the result is the median of the ratios of neighbours. No trip has a clock read of its own,
//! since the same cost on both sides would flatter the ratio.

use std::io;
use std::time::{Duration, Instant};

use super::floor::Floor;
use super::measure::{Client, trip};
use super::payload::{Path, Writer, fill, is_intact};
use super::protocol::{Order, Tally, Task, reply_to, wrong_reply};
use crate::exit::{Failure, Result, Status};

/// One cache line of payload, the size that the speed target names.
pub(crate) const LEN: usize = 64;
/// Thousands of trips, and still shorter than a time slice.
const ROUND: Duration = Duration::from_millis(2);
/// The number whose pattern ends a round on the bare ring, which has no empty message.
const END: u64 = 1 << 63;

/// Medians over the rounds.
pub(crate) struct Comparison {
    pub(crate) ringway_ns: f64,
    pub(crate) floor_ns: f64,
    pub(crate) ratio: f64,
    pub(crate) rounds: usize,
}

pub(crate) fn run(client: &mut Client, floor: &mut Floor, time: Duration) -> Result<Comparison> {
    let order = Order { task: Task::Echo, len: LEN, path: Path::Reserve };
    let (start, mut writer, mut pairs) = (Instant::now(), Writer::new(LEN, order.path), Vec::new());
    while pairs.is_empty() || start.elapsed() < time {
        let mut ours = 0.0;
        client.round(order, |client| {
            let sent;
            let conn = client.links.get(0);
            (sent, ours) = mean_ns(|number| trip(conn, &mut writer, number))?;
            Ok(sent)
        })?;
        Order { task: Task::Floor, ..order }.send(client.links.get(0))?;
        let (sent, bare) = mean_ns(|number| {
            floor.send(|slot| fill(slot, number)).map_err(stalled)?;
            let intact = floor.recv(|slot| is_intact(slot, LEN, reply_to(number)));
            if intact.map_err(stalled)? { Ok(()) } else { Err(wrong_reply(number)) }
        })?;
        floor.send(|slot| fill(slot, END)).map_err(stalled)?;
        Tally::confirm(client.links.get(0), sent)?;
        pairs.push((ours, bare));
        client.progress.show(start.elapsed());
    }
    let median = |of: fn(&(f64, f64)) -> f64| {
        let mut values: Vec<_> = pairs.iter().map(of).collect();
        values.sort_by(f64::total_cmp);
        values[values.len() / 2]
    };
    Ok(Comparison {
        ringway_ns: median(|pair| pair.0),
        floor_ns: median(|pair| pair.1),
        ratio: median(|pair| pair.0 / pair.1),
        rounds: pairs.len(),
    })
}

/// The peer's part of a round on the bare ring.
pub(crate) fn answer(floor: &mut Floor) -> Result<Tally> {
    let mut tally = Tally::default();
    loop {
        let number = tally.received;
        let see = |slot: &[u8]| match is_intact(slot, LEN, number) {
            true => Some(0),
            false => (!is_intact(slot, LEN, END)).then_some(1),
        };
        let Some(damaged) = floor.recv(see).map_err(stalled)? else { return Ok(tally) };
        floor.send(|slot| fill(slot, reply_to(number))).map_err(stalled)?;
        tally.received += 1;
        tally.damaged += damaged;
    }
}

/// Makes trips for a round. It returns how many, and the mean of all but the first.
fn mean_ns(mut trip: impl FnMut(u64) -> Result) -> Result<(u64, f64)> {
    trip(0)?;
    let (start, mut next) = (Instant::now(), 1);
    loop {
        // Few at first, in case the ends share a core and each trip takes a time slice.
        let end = next + next.min(512);
        (next..end).try_for_each(&mut trip)?;
        next = end;
        let elapsed = start.elapsed();
        if elapsed >= ROUND {
            return Ok((next, elapsed.as_nanos() as f64 / (next - 1) as f64));
        }
    }
}

#[cold]
fn stalled(_: io::Error) -> Failure {
    Failure::new(Status::Lost, "the peer stopped answering on the bare slot ring")
}
