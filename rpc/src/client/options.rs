//! A client's settings, and the schedule of its attempts to reconnect.

use std::hash::{BuildHasher, RandomState};
use std::time::{Duration, Instant};

use ringway::Config;

use crate::error::{Error, ErrorKind, Result};

/// Settings for a client, blocking or async.
#[derive(Clone, Debug)]
#[must_use]
pub struct ClientOptions {
    pub(crate) config: Config,
    pub(crate) window: usize,
    pub(crate) timeout: Option<Duration>,
    pub(crate) backoff: Option<Backoff>,
}

impl Default for ClientOptions {
    fn default() -> Self {
        // Enough small calls to keep a core busy, in a small part of the default ring.
        Self { config: Config::default(), window: 256, timeout: None, backoff: None }
    }
}

impl ClientOptions {
    /// The settings of the connection.
    pub fn config(self, config: &Config) -> Self {
        Self { config: config.clone(), ..self }
    }

    /// The most calls that are sent and not yet answered: at least 1, and 256 by default. Further
    /// calls wait in the client, in order.
    pub fn window(self, calls: usize) -> Self {
        Self { window: calls, ..self }
    }

    /// The time limit of each call whose request has none. By default calls have no limit.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// Makes a call that finds the connection gone reconnect, and wait for the new connection. Calls
    /// that were pending when the old one ended still fail: none is ever sent twice. By default a
    /// client stays disconnected.
    pub fn reconnect(self, backoff: Backoff) -> Self {
        Self { backoff: Some(backoff), ..self }
    }

    pub(crate) fn check(&self) -> Result<()> {
        let invalid = |text| Err(Error::new(ErrorKind::InvalidInput, text));
        if self.window == 0 {
            return invalid("ClientOptions::window must be at least 1");
        }
        let Some(backoff) = self.backoff else { return Ok(()) };
        if backoff.attempts == 0 {
            return invalid("Backoff::attempts must be at least 1");
        }
        if backoff.first > backoff.longest || backoff.longest > LONGEST_PAUSE {
            return invalid(
                "a Backoff's first pause must be at most its longest, and that at most a day",
            );
        }
        Ok(())
    }
}

/// The limit on a back-off's pauses: a day is far beyond any use, and cannot overflow an `Instant`.
const LONGEST_PAUSE: Duration = Duration::from_secs(24 * 3600);

/// How a client reconnects: at once, and then after pauses that double. Each is shortened by up to
/// half at random, so that the clients of a restarted server do not all come together.
///
/// The default is 16 attempts with pauses from 10 ms to 1 s, about 7 s in all.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Backoff {
    first: Duration,
    longest: Duration,
    attempts: u32,
}

impl Default for Backoff {
    fn default() -> Self {
        Self { first: Duration::from_millis(10), longest: Duration::from_secs(1), attempts: 16 }
    }
}

impl Backoff {
    /// The first pause and the longest.
    pub fn pauses(self, first: Duration, longest: Duration) -> Self {
        Self { first, longest, ..self }
    }

    /// After this many attempts the calls that wait fail with the last one's error, and the next call
    /// starts over.
    pub fn attempts(self, attempts: u32) -> Self {
        Self { attempts, ..self }
    }
}

/// Where a client is in its back-off.
pub(crate) struct ReconnectSchedule {
    backoff: Backoff,
    failures: u32,
    /// The earliest time for the next attempt.
    pub(crate) next_attempt: Instant,
}

impl ReconnectSchedule {
    pub(crate) fn new(backoff: Backoff, now: Instant) -> Self {
        Self { backoff, failures: 0, next_attempt: now }
    }

    pub(crate) fn reset(&mut self) {
        self.failures = 0;
    }

    /// Records a failed attempt, and schedules the next. Returns false if that was the last attempt
    /// allowed; the count then starts over.
    pub(crate) fn record_failure(&mut self, now: Instant) -> bool {
        let Backoff { first, longest, attempts } = self.backoff;
        let pause = first.saturating_mul(2u32.saturating_pow(self.failures)).min(longest);
        // Each `RandomState` has new keys, so this is a random number from 0 to 1.
        let jitter = RandomState::new().hash_one(()) as f64 / u64::MAX as f64;
        self.next_attempt = now + pause.mul_f64(1.0 - jitter / 2.0);
        self.failures = (self.failures + 1) % attempts;
        self.failures != 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_double_up_to_the_longest_and_start_over_after_giving_up() {
        let now = Instant::now();
        let ms = Duration::from_millis;
        let mut schedule =
            ReconnectSchedule::new(Backoff::default().pauses(ms(10), ms(50)).attempts(5), now);
        for (most, may_retry) in
            [(10, true), (20, true), (40, true), (50, true), (50, false), (10, true)]
        {
            assert_eq!(schedule.record_failure(now), may_retry);
            assert!((ms(most / 2)..=ms(most)).contains(&(schedule.next_attempt - now)));
        }
    }
}
