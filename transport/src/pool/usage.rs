//! How much of its memory a pool has needed recently. `idle.rs` frees chunks by these figures.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::sys::linux::mapping::HUGE_PAGE;

/// The most memory that a pool keeps while `used` bytes are in use. Growth and rounding alone stay
/// below this, so a steady load never loses a chunk.
pub(super) fn max_retained(used: usize) -> usize {
    used.saturating_mul(4).max(HUGE_PAGE)
}

/// The figures that the pool thread reads without the arena's lock. They are hints and publish no
/// other data, so all accesses are relaxed.
#[derive(Default)]
pub(super) struct Usage {
    /// The most bytes in use after any allocation since the last sweep.
    pub(super) peak: AtomicUsize,
    /// What `peak` was at the last sweep.
    pub(super) previous_peak: AtomicUsize,
    /// The bytes in all chunks, including blocks that are written off.
    pub(super) mapped: AtomicUsize,
}

impl Usage {
    /// Records that `used` bytes are in use after an allocation. The caller holds the arena's lock.
    #[inline(always)]
    pub(super) fn record(&self, used: usize) {
        if used > self.peak.load(Relaxed) {
            self.peak.store(used, Relaxed);
        }
    }
}
