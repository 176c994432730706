//! Giving back the memory that a pool no longer needs.
//!
//! The pool thread sweeps each pool twice per idle timeout. It takes no lock of a pool whose size suits
//! its recent use, so a steady stream never contends with it.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, MutexGuard};
use std::time::Duration;

use super::arena::Arena;
use super::chunk::Chunk;
use super::maintenance::{MaintenanceHandle, MaintenanceTarget};
use super::state::Inner;
use super::usage::ample_for;
use crate::sys::lock;

/// Long enough that memory outlasts the pauses of a busy program, and short enough that an operator
/// sees it come back.
pub(crate) const DEFAULT_IDLE_TIMEOUT: Duration = Duration::from_secs(10);

impl Inner {
    /// To be called after the arena's chunks have changed. Unlocks it, and frees `removed`.
    pub(super) fn chunks_changed(&self, arena: MutexGuard<'_, Arena>, removed: Vec<Arc<Chunk>>) {
        let mapped = arena.chunks().map(|chunk| chunk.pages().len()).sum();
        self.usage.mapped.store(mapped, Relaxed);
        let mut idle = lock(&self.idle);
        if mapped == 0 {
            idle.listing = None;
        } else if idle.listing.is_none() {
            let period = idle.timeout.map(|timeout| timeout / 2);
            idle.listing = Some(MaintenanceHandle::new(self.this.clone(), period));
        }
        drop(idle);
        drop(arena);
        drop(removed);
    }

    pub(super) fn trim(&self) {
        self.borrowers.collect_all();
        let mut arena = lock(&self.arena);
        let removed = arena.remove_idle(|_| true);
        self.chunks_changed(arena, removed);
    }
}

impl MaintenanceTarget for Inner {
    fn release_expired(&self) {
        let latest = self.usage.peak.swap(0, Relaxed);
        let peak = latest.max(self.usage.previous_peak.swap(latest, Relaxed));
        if peak > 0 && self.usage.mapped.load(Relaxed) <= ample_for(peak) {
            return;
        }
        self.borrowers.collect_all();
        let mut arena = lock(&self.arena);
        // A burst may have begun since the swap above.
        let peak = peak.max(self.usage.peak.load(Relaxed));
        let removed = arena.shrink(peak);
        self.chunks_changed(arena, removed);
    }

    fn release_memory(&self) {
        self.trim();
    }

    fn release_fds(&self) {
        let arena = lock(&self.arena);
        if !self.is_shared() {
            arena.chunks().for_each(|chunk| chunk.close_file_if_passed());
        }
    }
}
