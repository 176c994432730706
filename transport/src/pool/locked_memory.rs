//! The process's locked-memory limit (`ulimit -l`), which the memory regions of all pools share:
//! making room under it, and judging whether a wait for room can succeed.

use std::sync::atomic::Ordering;

use super::domain::{self, CONNECTION_COUNT, Domain, RELEASE_COUNT};
use crate::error::{ErrorKind, Result};
use crate::sys::verbs::memory::{locked_memory_limit, registered_bytes};

/// Calls `register`. If locked memory ran short, this deregisters the idle memory regions of all
/// pools, and calls `register` once more if any locked memory has been released since the first call
/// began.
pub(crate) fn retry_on_locked_memory_shortage<T>(
    mut register: impl FnMut() -> Result<T>,
) -> Result<T> {
    let releases = LockedMemory::release_count();
    let error = match register() {
        Err(error) if error.kind() == ErrorKind::LockedMemory => error,
        result => return result,
    };
    domain::for_each_with_regions(Domain::deregister_idle);
    if LockedMemory::release_count() == releases { Err(error) } else { register() }
}

/// Whether `len` bytes could be locked if nothing else were.
pub(super) fn is_within_limit(len: usize) -> bool {
    locked_memory_limit().is_none_or(|limit| (len as u64) < limit)
}

/// A snapshot of the locked memory of all pools.
#[derive(Clone, Copy)]
pub(crate) struct LockedMemory {
    /// The value of `release_count`.
    releases: u64,
    /// The bytes that are registered. All of them can be deregistered once their transfers end.
    pub(crate) bytes: usize,
    /// The part of `bytes` that no transfer uses.
    idle_bytes: usize,
}

impl LockedMemory {
    pub(crate) fn now() -> Self {
        let mut bytes = 0;
        let mut idle_bytes = 0;
        domain::for_each_with_regions(|_, open| {
            for (range, registration) in &open.registrations {
                bytes += range.len();
                if registration.is_idle() {
                    idle_bytes += range.len();
                }
            }
        });
        Self { releases: Self::release_count(), bytes, idle_bytes }
    }

    /// Whether a connection may have `bytes` in flight under a locked-memory limit of `limit`. Unless
    /// it is the only connection, it may have no more than can still be locked. So a connection whose
    /// peer does not read leaves locked memory to the others.
    pub(crate) fn is_within_share(bytes: usize, limit: usize) -> bool {
        let total = registered_bytes().saturating_add(bytes);
        total <= limit
            || CONNECTION_COUNT.load(Ordering::Relaxed) == 1
            || total.saturating_sub(Self::now().idle_bytes) <= limit
    }

    /// How many times locked memory has been released. Read this before an attempt that may lead to a
    /// wait, and pass it to `has_improved` and `may_fit`.
    pub(crate) fn release_count() -> u64 {
        RELEASE_COUNT.load(Ordering::Relaxed)
    }

    /// Whether a failed attempt is worth repeating now. `releases` is the `release_count` from before
    /// that attempt.
    pub(crate) fn has_improved(self, releases: u64) -> bool {
        self.idle_bytes > 0 || self.releases != releases
    }

    /// Whether `len` bytes that an attempt failed to lock might fit once the current transfers end.
    pub(crate) fn may_fit(self, len: usize, releases: u64) -> bool {
        is_within_limit(len) && (self.bytes > 0 || self.has_improved(releases))
    }
}
