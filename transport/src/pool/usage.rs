//! How much of its memory a pool has needed lately.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::sys::linux::mapping::HUGE_PAGE;

/// The most memory that is kept for a pool with `used` bytes in use. Growth and rounding alone stay
/// below this, so a steady load never has its chunks taken away.
pub(super) fn ample_for(used: usize) -> usize {
    used.saturating_mul(4).max(HUGE_PAGE)
}

/// What the pool thread reads without the arena's lock. These are hints that order nothing.
#[derive(Default)]
pub(super) struct Usage {
    /// The most bytes in use when a block was taken, since the last sweep and before that one.
    pub(super) peak: AtomicUsize,
    pub(super) previous_peak: AtomicUsize,
    /// The bytes in chunks, with those that are written off.
    pub(super) mapped: AtomicUsize,
}

impl Usage {
    /// Notes that a block was taken, under the arena's lock.
    #[inline(always)]
    pub(super) fn record(&self, used: usize) {
        if used > self.peak.load(Relaxed) {
            self.peak.store(used, Relaxed);
        }
    }
}
