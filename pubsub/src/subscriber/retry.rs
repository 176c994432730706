//! When to try to connect again, and when to give up.

use std::time::{Duration, Instant};

use ringway::{Error, ErrorKind};

const FIRST_DELAY: Duration = Duration::from_millis(10);
const MAX_DELAY: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
pub(crate) struct Retry {
    /// `None` for never.
    give_up_at: Option<Instant>,
    delay: Duration,
}

impl Retry {
    /// Attempts that go on for `time` from now.
    pub(super) fn new(time: Duration) -> Self {
        Self { give_up_at: Instant::now().checked_add(time), delay: FIRST_DELAY }
    }

    pub(super) fn skip_to_longest_delay(&mut self) {
        self.delay = MAX_DELAY;
    }

    /// How long to wait before the next attempt, or `None` if it is too late for one.
    pub(super) fn next_delay(&mut self) -> Option<Duration> {
        let time_left = self.give_up_at.map_or(Duration::MAX, crate::deadline::time_until);
        let delay = self.delay.min(time_left);
        self.delay = (2 * self.delay).min(MAX_DELAY);
        (!delay.is_zero()).then_some(delay)
    }

    /// As `next_delay`, after an attempt has failed with `error`.
    pub(crate) fn delay_after(&mut self, error: &Error) -> Option<Duration> {
        if may_pass(error) { self.next_delay() } else { None }
    }
}

/// Whether a later attempt can succeed with the same settings at both ends.
pub(super) fn may_pass(error: &Error) -> bool {
    use ErrorKind::*;
    !matches!(error.kind(), InvalidInput | PermissionDenied | Incompatible | Protocol | Forked)
}
