//! What a listener says of itself when it is pinged.

use std::time::Duration;

/// Whether a listener's application keeps up with its clients.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Health {
    /// The requests that the application has neither accepted nor rejected yet.
    pub waiting_requests: usize,
    /// How long the oldest of them has waited. It is zero if there is none.
    pub longest_wait: Duration,
}
