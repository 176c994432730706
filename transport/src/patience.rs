//! How long a call may wait: the one difference between its plain, `try_` and `_timeout` forms.

use std::time::{Duration, Instant};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Patience {
    None,
    /// Counted from when the call first has to wait, so a call that need not wait reads no clock.
    For(Duration),
    Until(Instant),
    Forever,
}

impl Patience {
    /// When to give up. `None` is never.
    pub(crate) fn deadline(&mut self) -> Option<Instant> {
        match *self {
            Self::None => Some(Instant::now()),
            Self::For(time) => {
                *self = Instant::now().checked_add(time).map_or(Self::Forever, Self::Until);
                self.deadline()
            }
            Self::Until(deadline) => Some(deadline),
            Self::Forever => None,
        }
    }

    pub(crate) fn is_spent(&mut self) -> bool {
        *self == Self::None || self.deadline().is_some_and(|deadline| deadline <= Instant::now())
    }

    /// Sleeps for [`nap_after`], at most until the deadline. Returns false once spent.
    pub(crate) fn nap(&mut self, since: Instant) -> bool {
        if self.is_spent() {
            return false;
        }
        let left = self.deadline().map(|at| at.saturating_duration_since(Instant::now()));
        match nap_after(since) {
            Some(nap) => std::thread::sleep(left.map_or(nap, |left| left.min(nap))),
            None => std::thread::yield_now(),
        }
        true
    }
}

/// For what no single descriptor announces: a quarter of the time waited since `since`, which keeps both
/// the added delay and the CPU time small. `None` if that is too short for a sleep, which takes 50 µs.
pub(crate) fn nap_after(since: Instant) -> Option<Duration> {
    let nap = (since.elapsed() / 4).min(Duration::from_millis(20));
    (nap >= Duration::from_micros(25)).then_some(nap)
}
