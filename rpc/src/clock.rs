//! The time that deadlines are kept in: the system's, or that of a tokio runtime, which tests pause and
//! advance. Invariant: an instant of one clock is never compared with the other's. The public API has
//! the system's, and only the time that is left crosses over.

use std::time::Instant;

#[derive(Clone)]
pub(crate) enum Clock {
    System,
    #[cfg(feature = "tokio")]
    Runtime(tokio::runtime::Handle),
}

impl Clock {
    /// That of the runtime which the caller is in.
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

    /// When this clock will have run for the time that the system's has left until `deadline`. `None`
    /// is too far off to count.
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
