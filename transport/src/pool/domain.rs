//! A pool's protection domain on one device, and the memory regions that are registered in it.
//!
//! Invariant: the verbs objects exist only while some connection on that device is a member of the
//! domain. Only a connection's rdma_cm id keeps the device's context open, and a removed device must
//! be released as soon as its connections are.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, Weak};

use super::users::CollectReturns;
use crate::sys::linux::process::PerProcess;
use crate::sys::lock;
use crate::sys::verbs::memory::{Keys, MemoryRegion, ProtectionDomain};

/// The domains that have memory regions, by `Domain::address`. They all share the process's
/// locked-memory limit.
pub(super) static DOMAINS_WITH_REGIONS: PerProcess<HashMap<usize, Weak<Domain>>> =
    PerProcess::new();
/// How many times locked memory has been released. It is a hint and publishes no other data, so all
/// accesses are relaxed.
pub(super) static RELEASE_COUNT: AtomicU64 = AtomicU64::new(0);
/// How many RDMA connections this process has. It publishes no other data, so all accesses are
/// relaxed.
pub(super) static CONNECTION_COUNT: AtomicUsize = AtomicUsize::new(0);

/// The keys of a memory region. The region stays registered while a transfer holds a clone of this,
/// or until its domain closes.
#[derive(Clone)]
pub(crate) struct MrRef(Arc<Keys>);

impl MrRef {
    pub(crate) fn keys(&self) -> Keys {
        *self.0
    }
}

/// The range of a chunk that a memory region covers. The order of the fields keeps the regions of one
/// chunk together in a map.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct ChunkRange {
    pub(super) chunk_id: u64,
    pub(super) start: usize,
    pub(super) end: usize,
}

impl ChunkRange {
    pub(super) fn len(self) -> usize {
        self.end - self.start
    }
}

/// A memory region, and the `MrRef` that transfers clone.
pub(super) struct Registration {
    _region: MemoryRegion,
    pub(super) mr: MrRef,
}

impl Registration {
    pub(super) fn new(region: MemoryRegion) -> Self {
        let mr = MrRef(Arc::new(region.keys()));
        Self { _region: region, mr }
    }

    /// Whether no transfer uses the region.
    pub(super) fn is_idle(&self) -> bool {
        Arc::strong_count(&self.mr.0) == 1
    }
}

pub(super) struct Domain {
    /// `None` once the last member has left.
    pub(super) open: Mutex<Option<OpenDomain>>,
    /// Held while a region of one-sided access is registered, which can take seconds and so is done outside
    /// `open`. The domain is closed only under this lock too. It is taken before `open`.
    pub(super) registering: Mutex<()>,
    pub(super) pool: Weak<dyn CollectReturns>,
    /// The size of the pieces in which a chunk is registered at the first try. Under a locked-memory
    /// limit it is an eighth of that limit, so that a small message does not lock a large chunk. With
    /// no limit it is `usize::MAX`, and chunks are registered whole.
    pub(super) max_piece_len: usize,
}

/// The verbs objects of a domain that has members.
pub(super) struct OpenDomain {
    pub(super) registrations: BTreeMap<ChunkRange, Registration>,
    pub(super) protection_domain: Arc<ProtectionDomain>,
    /// How many connections use the domain.
    pub(super) members: usize,
}

impl Domain {
    /// Deregisters all memory regions of a chunk.
    pub(super) fn deregister_chunk(&self, chunk_id: u64) {
        if let Some(open) = &mut *lock(&self.open) {
            let first_of = |chunk_id| ChunkRange { chunk_id, start: 0, end: 0 };
            let of_chunk = open.registrations.range(first_of(chunk_id)..first_of(chunk_id + 1));
            self.deregister(of_chunk.map(|(range, _)| *range).collect(), open);
        }
    }

    /// Deregisters the memory regions that no transfer uses. `open` is the content of `self.open`.
    pub(super) fn deregister_idle(&self, open: &mut OpenDomain) {
        let idle = open.registrations.iter().filter(|(_, registration)| registration.is_idle());
        self.deregister(idle.map(|(range, _)| *range).collect(), open);
    }

    fn deregister(&self, ranges: Vec<ChunkRange>, open: &mut OpenDomain) {
        if ranges.is_empty() {
            return;
        }
        for range in ranges {
            open.registrations.remove(&range);
        }
        RELEASE_COUNT.fetch_add(1, Ordering::Relaxed);
        if open.registrations.is_empty() {
            lock(DOMAINS_WITH_REGIONS.get()).remove(&self.address());
        }
    }

    /// The domain's key in `DOMAINS_WITH_REGIONS`.
    pub(super) fn address(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }
}

fn domains_with_regions() -> Vec<Arc<Domain>> {
    lock(DOMAINS_WITH_REGIONS.get()).values().filter_map(Weak::upgrade).collect()
}

/// Calls `visit` on each domain that has memory regions, under that domain's lock.
pub(super) fn for_each_with_regions(mut visit: impl FnMut(&Domain, &mut OpenDomain)) {
    for domain in domains_with_regions() {
        if let Some(open) = &mut *lock(&domain.open) {
            visit(&domain, open);
        }
    }
}

pub(super) fn pools_with_regions() -> Vec<Arc<dyn CollectReturns>> {
    domains_with_regions().iter().filter_map(|domain| domain.pool.upgrade()).collect()
}
