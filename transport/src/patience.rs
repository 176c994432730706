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
}
