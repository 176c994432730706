//! The clock that deadlines are measured on: the system's, or a tokio runtime's, which tests can pause
//! and advance. Invariant: an `Instant` of one clock is never compared with an `Instant` of the other.
//! The public API uses the system's clock, and [`Clock::convert`] carries over only the time left.

use std::time::Instant;

#[derive(Clone)]
pub(crate) enum Clock {
    System,
    #[cfg(feature = "tokio")]
    Runtime(tokio::runtime::Handle),
}

impl Clock {
    /// The clock of the current tokio runtime.
    #[cfg(feature = "tokio")]
    pub(crate) fn current() -> Self {
        Self::Runtime(tokio::runtime::Handle::current())
    }

    #[inline]
    pub(crate) fn now(&self) -> Instant {
        match self {
            Self::System => Instant::now(),
            #[cfg(feature = "tokio")]
            Self::Runtime(runtime) => {
                // The caller may be in another runtime, or in none.
                let _entered = runtime.enter();
                tokio::time::Instant::now().into_std()
            }
        }
    }

    /// Converts `deadline` from the system's clock to this clock, keeping the time that is left.
    /// Returns `None` if the result overflows an `Instant`.
    #[inline]
    pub(crate) fn convert(&self, deadline: Instant) -> Option<Instant> {
        match self {
            Self::System => Some(deadline),
            #[cfg(feature = "tokio")]
            Self::Runtime(_) => {
                let left = deadline.saturating_duration_since(Instant::now());
                self.now().checked_add(left)
            }
        }
    }
}

/// The earlier of two times, where `None` is never.
pub(crate) fn earliest(a: Option<Instant>, b: Option<Instant>) -> Option<Instant> {
    a.into_iter().chain(b).min()
}
