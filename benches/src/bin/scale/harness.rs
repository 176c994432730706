//! Timing the variants of one measurement against each other, in interleaved turns.

use std::time::Duration;

use ringway::Connection;
use ringway_benches::{Result, check, fill, quantile};

/// The length of a message: one cache line.
pub(crate) const LEN: usize = 64;
/// The least that `Config::ring_size` takes.
pub(crate) const SMALLEST_RING: usize = 4096;
/// One variant's time in a round: short compared with changes of the distance between the cores.
pub(crate) const TURN: Duration = Duration::from_millis(8);
/// Odd, so that the median is one of the rounds.
const ROUNDS: usize = 41;
/// An untimed run that lets the previous variant's server fall asleep, and this one's wake up.
const WARM_UP: Duration = Duration::from_millis(2);

/// Works for about the given time, and returns the nanoseconds per round trip.
pub(crate) type Variant<'a> = Box<dyn FnMut(Duration) -> Result<f64> + 'a>;

/// Repeats a block for a time, and gives the nanoseconds that each repeat took. It is a macro so that
/// the block can await.
macro_rules! timed {
    ($time:expr, |$serial:ident| $body:block) => {{
        let start = std::time::Instant::now();
        let mut count = 0;
        while start.elapsed() < $time {
            for $serial in count..count + 64 $body
            count += 64;
        }
        start.elapsed().as_nanos() as f64 / count as f64
    }};
}
pub(crate) use timed;

pub(crate) fn message(serial: u64) -> [u8; LEN] {
    let mut message = [0; LEN];
    fill(&mut message, serial);
    message
}

/// One blocking round trip.
#[inline]
pub(crate) fn echo(conn: &mut Connection, serial: u64) -> Result {
    conn.send(&message(serial))?;
    check(&conn.recv_ref()?.ok_or("closed")?, LEN, serial);
    Ok(())
}

/// Blocking round trips on a new connection to the echo server at `address`.
pub(crate) fn ping_pong(address: &str) -> Result<Variant<'static>> {
    let mut conn = Connection::connect(address)?;
    Ok(Box::new(move |time| {
        Ok(timed!(time, |serial| {
            echo(&mut conn, serial)?;
        }))
    }))
}

/// Prints each variant's time, and its ratio to the first.
pub(crate) fn compare(title: &str, turn: Duration, variants: &mut [(&str, Variant<'_>)]) -> Result {
    let mut times = vec![Vec::new(); variants.len()];
    for _ in 0..ROUNDS {
        for ((_, variant), times) in variants.iter_mut().zip(&mut times) {
            variant(WARM_UP.max(turn / 4))?;
            times.push(variant(turn)?);
        }
    }
    println!("{title}");
    for ((name, _), own) in variants.iter().zip(&times) {
        let ratios: Vec<_> = own.iter().zip(&times[0]).map(|(own, first)| own / first).collect();
        let [low, ratio, high] = [0.25, 0.5, 0.75].map(|share| quantile(&ratios, share));
        let time = quantile(own, 0.5);
        println!("  {name:<22} {time:>8.0} ns  x {ratio:.2}  (quartiles {low:.2} to {high:.2})");
    }
    Ok(())
}
