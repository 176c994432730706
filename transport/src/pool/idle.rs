//! Returning to the system the memory that a pool no longer needs.
//!
//! The pool thread sweeps each pool twice per idle timeout. A sweep takes no lock of a pool whose size
//! suits its recent use, so a steady stream never contends with the pool thread.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, MutexGuard};
use std::time::Duration;

use super::arena::Arena;
use super::chunk::Chunk;
use super::maintenance::{MaintenanceHandle, MaintenanceTarget};
use super::state::PoolState;
use super::usage::max_retained;
use crate::sys::lock;

/// Long enough that memory outlasts the pauses of a busy program, and short enough that an operator
/// sees the memory being returned.
pub(crate) const DEFAULT_IDLE_TIMEOUT: Duration = Duration::from_secs(10);

impl PoolState {
    /// Call this after adding or removing chunks. It starts or stops the pool's sweeps, unlocks the
    /// arena, and then frees the `removed` chunks.
    pub(super) fn finish_chunk_change(
        &self,
        arena: MutexGuard<'_, Arena>,
        removed: Vec<Arc<Chunk>>,
    ) {
        let mapped = arena.chunks().map(|chunk| chunk.pages().len()).sum();
        self.usage.mapped.store(mapped, Relaxed);
        let mut idle = lock(&self.idle);
        if mapped == 0 {
            idle.maintenance = None;
        } else if idle.maintenance.is_none() {
            let period = idle.timeout.map(|timeout| timeout / 2);
            idle.maintenance = Some(MaintenanceHandle::new(self.weak_self.clone(), period));
        }
        drop(idle);
        drop(arena);
        drop(removed);
    }

    /// Frees every chunk in which no buffer is in use.
    pub(super) fn trim(&self) {
        self.users.collect_all();
        let mut arena = lock(&self.arena);
        let removed = arena.remove_idle(|_| true);
        self.finish_chunk_change(arena, removed);
    }
}

impl MaintenanceTarget for PoolState {
    fn release_expired(&self) {
        // Two sweeps together cover one idle timeout.
        let latest_peak = self.usage.peak.swap(0, Relaxed);
        let previous_peak = self.usage.previous_peak.swap(latest_peak, Relaxed);
        let peak = latest_peak.max(previous_peak);
        if peak > 0 && self.usage.mapped.load(Relaxed) <= max_retained(peak) {
            return;
        }
        self.users.collect_all();
        let mut arena = lock(&self.arena);
        // A burst may have begun since the swap above.
        let peak = peak.max(self.usage.peak.load(Relaxed));
        let removed = arena.shrink(peak);
        self.finish_chunk_change(arena, removed);
    }

    fn release_memory(&self) {
        self.trim();
    }

    fn release_fds(&self) {
        let arena = lock(&self.arena);
        if !self.is_shared() {
            for chunk in arena.chunks() {
                chunk.close_file_if_passed();
            }
        }
    }
}
