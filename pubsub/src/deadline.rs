//! How long a call may wait.

use std::time::{Duration, Instant};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Deadline {
    /// A `try_` call.
    Now,
    At(Instant),
    Never,
}

impl Deadline {
    pub(crate) fn after(timeout: Duration) -> Self {
        Instant::now().checked_add(timeout).map_or(Self::Never, Self::At)
    }

    /// The time that is left, or `None` for ever.
    #[inline]
    pub(crate) fn remaining(self) -> Option<Duration> {
        match self {
            Self::Now => Some(Duration::ZERO),
            Self::At(instant) => Some(time_until(instant)),
            Self::Never => None,
        }
    }

    #[inline]
    pub(crate) fn has_passed(self) -> bool {
        self.remaining() == Some(Duration::ZERO)
    }
}

pub(crate) fn time_until(instant: Instant) -> Duration {
    instant.saturating_duration_since(Instant::now())
}

/// The earlier of two times, where `None` is never.
#[inline]
pub(crate) fn earlier<T: Ord>(first: Option<T>, second: Option<T>) -> Option<T> {
    match (first, second) {
        (Some(first), Some(second)) => Some(first.min(second)),
        (first, second) => first.or(second),
    }
}
