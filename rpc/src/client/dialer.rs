//! Where a client connects next, and when, with no I/O. One attempt tries each of its addresses in order.

use std::hash::{BuildHasher, RandomState};
use std::time::Instant;

use ringway::{Address, Config};

use super::options::{Backoff, ClientOptions};
use crate::error::{Error, ErrorKind, Result};

pub(crate) struct Dialer {
    addresses: Vec<String>,
    pub(crate) config: Config,
    /// Why each address has failed in this attempt. Their number is the index of the address in use.
    failures: Vec<Error>,
    /// `None` if the client does not reconnect.
    schedule: Option<ReconnectSchedule>,
}

/// What follows a failure to connect.
pub(crate) enum Failed {
    /// The next address is tried at once, or after the last one another attempt follows a pause.
    ForNow(Error),
    /// The calls that wait must fail with this error.
    Finally(Error),
}

impl Dialer {
    /// Checks `options` and `addresses`.
    pub(crate) fn new(
        addresses: impl IntoIterator<Item: AsRef<str>>,
        options: &ClientOptions,
        now: Instant,
    ) -> Result<Self> {
        options.check()?;
        let addresses =
            Vec::from_iter(addresses.into_iter().map(|address| address.as_ref().to_owned()));
        if addresses.is_empty() {
            return Err(Error::new(ErrorKind::InvalidInput, "a client needs at least one address"));
        }
        for address in &addresses {
            address.parse::<Address>()?;
        }
        let schedule = options.backoff.map(|backoff| ReconnectSchedule::new(backoff, now));
        Ok(Self { addresses, config: options.connection_config(), failures: Vec::new(), schedule })
    }

    /// For a client that connects when its first call needs it, and so always has a back-off.
    pub(crate) fn lazy(
        addresses: impl IntoIterator<Item: AsRef<str>>,
        options: &ClientOptions,
        now: Instant,
    ) -> Result<Self> {
        Self::new(addresses, &options.clone().reconnect(options.backoff.unwrap_or_default()), now)
    }

    /// For a client whose connection to `peer` was made elsewhere.
    pub(crate) fn for_connection(peer: &Address, options: &ClientOptions) -> Result<Self> {
        options.check()?;
        if options.backoff.is_some() {
            let text =
                "a client that is made from a connection cannot reconnect; give it an address";
            return Err(Error::new(ErrorKind::InvalidInput, text));
        }
        let addresses = vec![peer.to_string()];
        Ok(Self { addresses, config: options.config.clone(), failures: Vec::new(), schedule: None })
    }

    /// The address that is in use, or is to be tried next.
    pub(crate) fn address(&self) -> &str {
        &self.addresses[self.failures.len()]
    }

    /// The earliest time to try [`address`](Self::address), or `None` if the client does not reconnect.
    pub(crate) fn next_attempt(&self) -> Option<Instant> {
        self.schedule.as_ref().map(|schedule| schedule.next_attempt)
    }

    pub(crate) fn stop_reconnecting(&mut self) {
        self.schedule = None;
    }

    /// Starts over at the first address, since a connection that worked has ended.
    pub(crate) fn reset(&mut self) {
        self.failures.clear();
        if let Some(schedule) = &mut self.schedule {
            schedule.reset();
        }
    }

    /// Records that the address has failed. If it was the last, it returns the error of the whole attempt.
    pub(crate) fn try_next_address(&mut self, error: Error) -> Result<()> {
        self.failures.push(error);
        if self.failures.len() < self.addresses.len() {
            return Ok(());
        }
        let mut failures = std::mem::take(&mut self.failures);
        if failures.len() == 1 {
            return Err(failures.remove(0));
        }
        let texts =
            self.addresses.iter().zip(&failures).map(|(at, error)| format!("{at}: {error}"));
        let text = format!("no address works; {}", Vec::from_iter(texts).join("; "));
        // A server's own answer tells more than a failure to reach one.
        let cause = failures
            .iter()
            .find(|error| error.kind() != ErrorKind::Transport)
            .unwrap_or(&failures[0]);
        Err(cause.reworded(cause.kind(), text))
    }

    /// Like [`try_next_address`](Self::try_next_address), and schedules the next attempt.
    pub(crate) fn record_failure(&mut self, error: Error, now: Instant) -> Failed {
        let Err(error) = self.try_next_address(error.clone()) else { return Failed::ForNow(error) };
        let has_attempts =
            self.schedule.as_mut().is_some_and(|schedule| schedule.record_failure(now));
        // Trying again does not change these answers of the server's hook.
        let is_refused =
            matches!(error.kind(), ErrorKind::Unauthenticated | ErrorKind::PermissionDenied);
        if has_attempts && !is_refused { Failed::ForNow(error) } else { Failed::Finally(error) }
    }
}

/// Where a client is in its back-off.
struct ReconnectSchedule {
    backoff: Backoff,
    failures: u32,
    /// The earliest time for the next attempt.
    next_attempt: Instant,
}

impl ReconnectSchedule {
    fn new(backoff: Backoff, now: Instant) -> Self {
        Self { backoff, failures: 0, next_attempt: now }
    }

    fn reset(&mut self) {
        self.failures = 0;
    }

    /// Records a failed attempt, and schedules the next. Returns false if that was the last attempt
    /// allowed; the count then starts over.
    fn record_failure(&mut self, now: Instant) -> bool {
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
    use std::time::Duration;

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
