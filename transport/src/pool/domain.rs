//! A pool's protection domain on one device, and its lazy registrations.
//!
//! Invariant: the verbs objects exist only while some connection on that device is a member. The
//! connection's id is what keeps the device's context open, and a removed device is let go of as
//! soon as its connections are.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, Weak};

use super::users::CollectReturns;
use crate::error::{ErrorKind, Result};
use crate::sys::linux::process::PerProcess;
use crate::sys::lock;
use crate::sys::verbs::memory::{
    Keys, MemoryRegion, ProtectionDomain, locked_memory_limit, registered_bytes,
};

/// The domains that have registrations, by address. They all draw on one locked-memory limit.
pub(super) static REGISTERED: PerProcess<HashMap<usize, Weak<Domain>>> = PerProcess::new();
/// Counts the times that locked memory was freed. It is a hint, and orders nothing.
pub(super) static RELEASES: AtomicU64 = AtomicU64::new(0);
/// The RDMA connections of this process. A mere count, which orders nothing.
pub(super) static MEMBERS: AtomicUsize = AtomicUsize::new(0);

/// A registration's keys. It stays registered while one is held, or until the domain closes.
#[derive(Clone)]
pub(crate) struct MrRef(pub(super) Arc<Keys>);

impl MrRef {
    pub(crate) fn keys(&self) -> Keys {
        *self.0
    }

    fn is_held(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }
}

pub(super) struct Domain {
    pub(super) open: Mutex<Option<Open>>,
    pub(super) pool: Weak<dyn CollectReturns>,
    /// The piece size to try first. Under a limit it is an eighth of that, so that a small message does
    /// not lock a large chunk. With none, chunks are registered whole.
    pub(super) largest_piece: usize,
}

/// A chunk's id, and the start and the end of a range in it.
pub(super) type Key = (u64, usize, usize);

pub(super) struct Open {
    pub(super) registrations: BTreeMap<Key, (MemoryRegion, MrRef)>,
    pub(super) protection: Arc<ProtectionDomain>,
    pub(super) members: usize,
}

impl Domain {
    pub(super) fn forget(&self, chunk: u64) {
        if let Some(open) = &mut *lock(&self.open) {
            let of_chunk = open.registrations.range((chunk, 0, 0)..(chunk + 1, 0, 0));
            self.unregister(of_chunk.map(|(key, _)| *key).collect(), open);
        }
    }

    fn unregister(&self, keys: Vec<Key>, open: &mut Open) {
        if keys.is_empty() {
            return;
        }
        for key in keys {
            open.registrations.remove(&key);
        }
        RELEASES.fetch_add(1, Ordering::Relaxed);
        if open.registrations.is_empty() {
            lock(REGISTERED.get()).remove(&self.address());
        }
    }

    pub(super) fn address(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }
}

/// Calls `register`, and once more after unregistering what is idle if locked memory ran short.
pub(crate) fn retry_on_locked_memory_shortage<T>(
    mut register: impl FnMut() -> Result<T>,
) -> Result<T> {
    let releases = RELEASES.load(Ordering::Relaxed);
    register().or_else(|error| {
        if error.kind() != ErrorKind::LockedMemory {
            return Err(error);
        }
        for_each_registered(|domain, open| {
            let idle = open.registrations.iter().filter(|(_, (_, mr))| !mr.is_held());
            domain.unregister(idle.map(|(key, _)| *key).collect(), open);
        });
        if RELEASES.load(Ordering::Relaxed) == releases { Err(error) } else { register() }
    })
}

pub(super) fn is_within_limit(len: usize) -> bool {
    locked_memory_limit().is_none_or(|limit| (len as u64) < limit)
}

fn registered() -> Vec<Arc<Domain>> {
    lock(REGISTERED.get()).values().filter_map(Weak::upgrade).collect()
}

fn for_each_registered(mut each: impl FnMut(&Domain, &mut Open)) {
    for domain in registered() {
        if let Some(open) = &mut *lock(&domain.open) {
            each(&domain, open);
        }
    }
}

pub(super) fn pools_with_registrations() -> Vec<Arc<dyn CollectReturns>> {
    registered().iter().filter_map(|domain| domain.pool.upgrade()).collect()
}

/// The state of all pools' locked memory at one moment.
#[derive(Clone, Copy)]
pub(crate) struct LockedMemory {
    releases: u64,
    /// The bytes that are registered, all of which can be unregistered once their transfers end.
    pub(crate) bytes: usize,
    /// The part of them that no transfer uses.
    idle: usize,
}

impl LockedMemory {
    pub(crate) fn now() -> Self {
        let mut state = Self { releases: 0, bytes: 0, idle: 0 };
        for_each_registered(|_, open| {
            for ((_, start, end), (_, mr)) in &open.registrations {
                state.bytes += end - start;
                if !mr.is_held() {
                    state.idle += end - start;
                }
            }
        });
        state.releases = Self::release_count();
        state
    }

    /// Whether a connection may have `bytes` on their way under this limit: no more than is still free,
    /// so that one whose peer does not read leaves locked memory to the others.
    pub(crate) fn is_within_share(bytes: usize, limit: usize) -> bool {
        let taken = registered_bytes().saturating_add(bytes);
        taken <= limit
            || MEMBERS.load(Ordering::Relaxed) == 1
            || taken.saturating_sub(Self::now().idle) <= limit
    }

    /// To be read before an attempt that may lead to a wait.
    pub(crate) fn release_count() -> u64 {
        RELEASES.load(Ordering::Relaxed)
    }

    /// Whether an attempt that failed after that count of releases is worth repeating now.
    pub(crate) fn has_improved(self, releases: u64) -> bool {
        self.idle > 0 || self.releases != releases
    }

    /// Whether `len` bytes that it failed to lock might be lockable once the transfers under way end.
    pub(crate) fn may_fit(self, len: usize, releases: u64) -> bool {
        is_within_limit(len) && (self.bytes > 0 || self.has_improved(releases))
    }
}
