//! Compares Ringway's round trip with that of the bare slot ring, [`Floor`].
//!
//! The distance between two cores can change within a second, so the two take turns in short rounds,
//! and the result is the median of the ratios of adjacent rounds. Round trips are not timed one by
//! one, since the same cost of reading the clock on both sides would pull the ratio towards 1.

use std::io;
use std::time::{Duration, Instant};

use ringway_cli::floor::Floor;

use super::measure::BenchClient;
use super::payload::{MessageWriter, SendPath, fill, is_intact};
use super::protocol::{Counters, PeerTask, RoundSpec, reply_to, round_trip, wrong_reply};
use crate::exit::{Failure, Result, Status};

/// One cache line of payload.
pub(crate) const LEN: usize = 64;
/// The length of a round: thousands of round trips, and still shorter than a scheduler's time slice.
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

/// The mean round trips, in nanoseconds, of a round on Ringway and the next on the bare ring.
struct RoundPair {
    ringway_ns: f64,
    floor_ns: f64,
}

pub(crate) fn run(
    client: &mut BenchClient,
    floor: &mut Floor,
    time: Duration,
) -> Result<Comparison> {
    let spec = RoundSpec { task: PeerTask::Echo, len: LEN, path: SendPath::Reserve };
    let start = Instant::now();
    let mut writer = MessageWriter::new(LEN, spec.path);
    let mut pairs = Vec::new();
    while pairs.is_empty() || start.elapsed() < time {
        let mut ringway_ns = 0.0;
        client.round(spec, |client| {
            let conn = client.conns.get(0);
            let (sent, mean_ns) = time_round(|number| round_trip(conn, &mut writer, number))?;
            ringway_ns = mean_ns;
            Ok(sent)
        })?;

        RoundSpec { task: PeerTask::Floor, ..spec }.send(client.conns.get(0))?;
        let (sent, floor_ns) = time_round(|number| {
            floor.send(|slot| fill(slot, number)).map_err(floor_timed_out)?;
            let is_right = floor.recv(|slot| is_intact(slot, LEN, reply_to(number)));
            if is_right.map_err(floor_timed_out)? { Ok(()) } else { Err(wrong_reply(number)) }
        })?;
        floor.send(|slot| fill(slot, END)).map_err(floor_timed_out)?;
        Counters::confirm(client.conns.get(0), sent)?;

        pairs.push(RoundPair { ringway_ns, floor_ns });
        client.progress.show(start.elapsed());
    }
    let median = |figure: fn(&RoundPair) -> f64| {
        let mut values: Vec<_> = pairs.iter().map(figure).collect();
        values.sort_by(f64::total_cmp);
        values[values.len() / 2]
    };
    Ok(Comparison {
        ringway_ns: median(|pair| pair.ringway_ns),
        floor_ns: median(|pair| pair.floor_ns),
        ratio: median(|pair| pair.ringway_ns / pair.floor_ns),
        rounds: pairs.len(),
    })
}

/// What the peer finds in a slot of the bare ring.
enum SlotContent {
    Intact,
    Damaged,
    EndOfRound,
}

/// The peer's part of a round on the bare ring.
pub(crate) fn serve_round(floor: &mut Floor) -> Result<Counters> {
    let mut counters = Counters::default();
    loop {
        let number = counters.received;
        let classify = |slot: &[u8]| {
            if is_intact(slot, LEN, number) {
                SlotContent::Intact
            } else if is_intact(slot, LEN, END) {
                SlotContent::EndOfRound
            } else {
                SlotContent::Damaged
            }
        };
        match floor.recv(classify).map_err(floor_timed_out)? {
            SlotContent::Intact => {}
            SlotContent::Damaged => counters.damaged += 1,
            SlotContent::EndOfRound => return Ok(counters),
        }
        floor.send(|slot| fill(slot, reply_to(number))).map_err(floor_timed_out)?;
        counters.received += 1;
    }
}

/// Makes round trips for the time `ROUND`. Returns how many, and the mean nanoseconds of all but the first.
fn time_round(mut round_trip: impl FnMut(u64) -> Result) -> Result<(u64, f64)> {
    round_trip(0)?;
    let start = Instant::now();
    let mut next = 1;
    loop {
        // The clock is read after groups that double up to 512. They start small in case the ends
        // share a core, and each round trip takes a time slice.
        let end = next + next.min(512);
        for number in next..end {
            round_trip(number)?;
        }
        next = end;
        let elapsed = start.elapsed();
        if elapsed >= ROUND {
            return Ok((next, elapsed.as_nanos() as f64 / (next - 1) as f64));
        }
    }
}

#[cold]
fn floor_timed_out(_: io::Error) -> Failure {
    Failure::new(Status::Lost, "the peer stopped answering on the bare slot ring")
}
