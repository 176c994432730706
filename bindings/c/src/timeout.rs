//! Times in nanoseconds, and which of a call's three forms in Rust a timeout selects.

use std::time::Duration;

use ringway::{Error, ErrorKind};

use crate::boundary::{Failure, Result};

/// A time in nanoseconds. No negative one is valid but `RINGWAY_FOREVER`.
pub type ringway_duration = i64;

/// The timeout of a call that waits without limit.
pub const RINGWAY_FOREVER: ringway_duration = -1;
/// The timeout of a call that never waits, like Rust's `try_` calls.
pub const RINGWAY_NO_WAIT: ringway_duration = 0;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Timeout {
    Zero,
    After(Duration),
    Never,
}

impl Timeout {
    #[inline(always)]
    pub(crate) fn new(timeout: ringway_duration) -> Result<Self> {
        match timeout {
            RINGWAY_FOREVER => Ok(Self::Never),
            RINGWAY_NO_WAIT => Ok(Self::Zero),
            _ => duration(timeout, "timeout").map(Self::After),
        }
    }

    /// For a call whose `try_` form in Rust does not say whether waiting would help, or which has
    /// none. Its `_timeout` form is called with this, and [`failure`](Self::failure) converts the error.
    pub(crate) fn limit(self) -> Option<Duration> {
        match self {
            Self::Zero => Some(Duration::ZERO),
            Self::After(time) => Some(time),
            Self::Never => None,
        }
    }

    pub(crate) fn failure(self, error: Error) -> Failure {
        if self == Self::Zero && error.kind() == ErrorKind::TimedOut {
            Failure::WouldBlock
        } else {
            error.into()
        }
    }
}

#[inline(always)]
pub(crate) fn duration(time: ringway_duration, name: &str) -> Result<Duration> {
    u64::try_from(time).map(Duration::from_nanos).map_err(|_| is_negative(time, name))
}

#[cold]
fn is_negative(time: ringway_duration, name: &str) -> Failure {
    Failure::invalid(format_args!("the argument `{name}` is {time} ns, which is negative"))
}

/// `None` for `RINGWAY_FOREVER`.
pub(crate) fn optional_duration(time: ringway_duration, name: &str) -> Result<Option<Duration>> {
    if time == RINGWAY_FOREVER { Ok(None) } else { duration(time, name).map(Some) }
}
