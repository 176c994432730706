//! A pool's protection domain on one device, and its lazy registrations.
//!
//! Invariant: the verbs objects exist only while some connection on that device is a member. The
//! connection's id is what keeps the device's context open, and a removed device is let go of as
//! soon as its connections are.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, Weak};

use super::{Chunk, Inner, Pool};
use crate::error::{Error, ErrorKind, Result};
use crate::sys::linux::process::PerProcess;
use crate::sys::lock;
use crate::sys::verbs::device::DeviceContext;
use crate::sys::verbs::memory::{
    Access, Keys, MemoryRegion, ProtectionDomain, enforced_locked_memory_limit,
    locked_memory_limit, registered_bytes,
};

/// If the first try locks too much, a chunk is registered in aligned pieces of this size: an eighth of the
/// usual limit. If that is too much as well, just the pages of the message are.
const PIECE: usize = 1 << 20;

/// The domains that have registrations, by address. They all draw on one locked-memory limit.
static REGISTERED: PerProcess<HashMap<usize, Weak<Domain>>> = PerProcess::new();
/// Counts the times that locked memory was freed. It is a hint, and orders nothing.
static RELEASES: AtomicU64 = AtomicU64::new(0);
/// The RDMA connections of this process. A mere count, which orders nothing.
static MEMBERS: AtomicUsize = AtomicUsize::new(0);

/// A registration's keys. It stays registered while one is held, or until the domain closes.
#[derive(Clone)]
pub(crate) struct MrRef(Arc<Keys>);

impl MrRef {
    pub(crate) fn keys(&self) -> Keys {
        *self.0
    }

    fn is_held(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }
}

pub(super) struct Domain {
    open: Mutex<Option<Open>>,
    pool: Weak<Inner>,
    /// The piece size to try first. Under a limit it is an eighth of that, so that a small message does
    /// not lock a large chunk. With none, chunks are registered whole.
    largest_piece: usize,
}

/// A chunk's id, and the start and the end of a range in it.
type Key = (u64, usize, usize);

struct Open {
    registrations: BTreeMap<Key, (MemoryRegion, MrRef)>,
    protection: Arc<ProtectionDomain>,
    members: usize,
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

    fn address(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }
}

/// One connection's share in a domain. It must be dropped after the connection's queue pair, and
/// before its id.
pub(crate) struct DomainRef {
    domain: Arc<Domain>,
    pool: Pool,
}

impl DomainRef {
    /// Joins the pool's domain on this device. The caller drops the protection domain first.
    pub(crate) fn join(
        pool: &Pool,
        device: &DeviceContext,
    ) -> Result<(Self, Arc<ProtectionDomain>)> {
        let member = |domain: &Arc<Domain>| {
            MEMBERS.fetch_add(1, Ordering::Relaxed);
            Self { domain: domain.clone(), pool: pool.clone() }
        };
        let mut domains = lock(&pool.0.domains);
        domains.retain(|domain| lock(&domain.open).is_some());
        for domain in domains.iter() {
            if let Some(open) = &mut *lock(&domain.open)
                && open.protection.is_on(device)
            {
                open.members += 1;
                return Ok((member(domain), open.protection.clone()));
            }
        }
        let protection = ProtectionDomain::new(device)?;
        let registrations = BTreeMap::new();
        let open = Open { registrations, protection: protection.clone(), members: 1 };
        let page = rustix::param::page_size();
        let largest_piece = enforced_locked_memory_limit()
            .map_or(usize::MAX, |limit| (limit / 8).max(page).next_multiple_of(page));
        let domain = Arc::new(Domain {
            open: Mutex::new(Some(open)),
            pool: Arc::downgrade(&pool.0),
            largest_piece,
        });
        domains.push(domain.clone());
        Ok((member(&domain), protection))
    }

    /// A handle that registers a range of a chunk, and may outlive the membership.
    pub(crate) fn registrar(
        &self,
    ) -> impl Fn(&Chunk, Range<usize>) -> Result<MrRef> + Send + Sync + use<> {
        let (domain, pool) = (self.domain.clone(), self.pool.clone());
        move |chunk, range| register_range(&domain, &pool, chunk, range)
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

impl Drop for DomainRef {
    fn drop(&mut self) {
        if !self.pool.fork_generation().is_current() {
            return;
        }
        MEMBERS.fetch_sub(1, Ordering::Relaxed);
        // Closed under the lock, so no chunk that is being dropped is deregistered later.
        let mut state = lock(&self.domain.open);
        let open = state.as_mut().expect("open while it has a member");
        open.members -= 1;
        if open.members == 0 {
            *state = None;
            lock(REGISTERED.get()).remove(&self.domain.address());
        }
        // The connection's rings have been freed.
        RELEASES.fetch_add(1, Ordering::Relaxed);
    }
}

fn ended() -> Error {
    Error::new(ErrorKind::PeerLost, "the connection has ended")
}

fn register_range(
    domain: &Arc<Domain>,
    pool: &Pool,
    chunk: &Chunk,
    range: Range<usize>,
) -> Result<MrRef> {
    let len = chunk.pages().len();
    let around = |unit: usize| {
        let end = range.end.checked_next_multiple_of(unit).map_or(len, |end| end.min(len));
        (chunk.id(), range.start / unit * unit, end)
    };
    let choices =
        [domain.largest_piece, domain.largest_piece.min(PIECE), rustix::param::page_size()]
            .map(around);
    {
        let state = lock(&domain.open);
        let registrations = &state.as_ref().ok_or_else(ended)?.registrations;
        if let Some((_, mr)) = choices.iter().find_map(|key| registrations.get(key)) {
            return Ok(mr.clone());
        }
    }
    chunk.remember(domain);
    let attempt = |key @ (_, start, end): Key| {
        let once = || register(domain, pool, chunk, key);
        // Unregistering others makes no room for what is over the limit by itself.
        let needed = if key == choices[2] { range.len() } else { end - start };
        if is_within_limit(needed) { retry_on_locked_memory_shortage(once) } else { once() }
    };
    let mut outcome = attempt(choices[0]);
    for pair in choices.windows(2).filter(|pair| pair[0] != pair[1]) {
        if outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::LockedMemory) {
            outcome = attempt(pair[1]);
        }
    }
    outcome
}

fn register(domain: &Arc<Domain>, pool: &Pool, chunk: &Chunk, key: Key) -> Result<MrRef> {
    let mut state = lock(&domain.open);
    let open = state.as_mut().ok_or_else(ended)?;
    if let Some((_, mr)) = open.registrations.get(&key) {
        return Ok(mr.clone());
    }
    let pages = chunk.pages().part(key.1..key.2);
    let registration = MemoryRegion::new(&open.protection, &pages, Access::PeerReads)?;
    let mr = MrRef(Arc::new(registration.keys()));
    open.registrations.insert(key, (registration, mr.clone()));
    lock(REGISTERED.get()).insert(domain.address(), Arc::downgrade(domain));
    pool.0.registrations.fetch_add(1, Ordering::Relaxed);
    Ok(mr)
}

fn is_within_limit(len: usize) -> bool {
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

pub(super) fn pools_with_registrations() -> Vec<Pool> {
    registered().iter().filter_map(|domain| domain.pool.upgrade()).map(Pool).collect()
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
