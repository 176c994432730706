//! How long a call may wait: the one difference between its plain, `try_` and `_timeout` forms.

use std::time::{Duration, Instant};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Timeout {
    /// Do not wait.
    Zero,
    /// Counted from when the call first has to wait, so that a call that need not wait reads no
    /// clock.
    After(Duration),
    /// Wait until this deadline.
    At(Instant),
    /// Wait without limit.
    Never,
}

impl Timeout {
    /// When to give up, or `None` for never. The first call starts the clock, by turning `After`
    /// into `At`.
    pub(crate) fn deadline(&mut self) -> Option<Instant> {
        match *self {
            Self::Zero => Some(Instant::now()),
            Self::After(time) => {
                *self = Instant::now().checked_add(time).map_or(Self::Never, Self::At);
                self.deadline()
            }
            Self::At(deadline) => Some(deadline),
            Self::Never => None,
        }
    }

    pub(crate) fn has_expired(&mut self) -> bool {
        *self == Self::Zero || self.deadline().is_some_and(|deadline| deadline <= Instant::now())
    }
}
