//! Polling briefly with the GIL held, before a receive waits in a way that costs more than a quick reply takes.
//!
//! That is in vain if the peer is slow, or needs this process's GIL or event loop. So after each poll that
//! finds nothing, twice as many waits go without one.

use std::time::Duration;

/// The longest that a task polls before it waits in the event loop. That is about what such a wait costs.
pub(crate) const DEFAULT_SPIN_TIME: Duration = Duration::from_micros(50);

const MAX_SKIPPED_WAITS: u32 = 256;

#[derive(Default)]
pub(crate) struct Backoff {
    waits_to_skip: u32,
    /// What `waits_to_skip` was last set to, or 0 if the last poll has found a message.
    last_skip: u32,
}

impl Backoff {
    /// Whether this wait should begin by polling.
    #[inline]
    pub(crate) fn should_spin(&mut self) -> bool {
        let skipped = self.waits_to_skip.checked_sub(1);
        self.waits_to_skip = skipped.unwrap_or(0);
        skipped.is_none()
    }

    #[inline]
    pub(crate) fn record(&mut self, has_found: bool) {
        self.last_skip =
            if has_found { 0 } else { (2 * self.last_skip).clamp(1, MAX_SKIPPED_WAITS) };
        self.waits_to_skip = self.last_skip;
    }
}
