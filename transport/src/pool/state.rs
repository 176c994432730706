//! The [`Pool`] handle and the state that its clones share. `mod.rs` has the public methods, and
//! `alloc.rs`, `growth.rs` and `accounting.rs` add internal ones.

use std::fmt;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use super::arena::Arena;
use super::domain::Domain;
use super::maintenance::{MaintenanceHandle, MaintenanceTarget};
use super::registry::{self, RegistryEntry};
use super::usage::Usage;
use super::users::{CollectReturns, InFlightState, Users};
use crate::sys::linux::mapping::PageSize;
use crate::sys::linux::process::ForkGeneration;
use crate::sys::lock;

/// Buffers that can be sent without a copy. Clones refer to the same pool.
///
/// A pool takes memory from the system in growing chunks, up to its limit, and registers a chunk with
/// an RDMA device when the chunk is first used there. After that, allocating and freeing make no
/// system call. Memory that the pool has not needed for [a while](Self::set_idle_timeout) is returned
/// to the system automatically.
///
/// **A pool is a trust domain.** Each connection has a private pool unless it is given one with
/// [`Config::pool`](crate::Config::pool). A peer can read all of its connection's pool, and on RDMA
/// it can write the rings of the pool's other connections. So peers that share a pool must trust each other.
///
/// ```
/// use ringway::{Config, Connection, Pool};
///
/// let pool = Pool::new();
/// let (mut a, mut b) = Connection::pair_with("shm://", &Config::default().pool(&pool))?;
/// let mut buf = pool.alloc(1 << 20)?;
/// buf.fill(7);
/// a.send_buf(buf)?;
/// assert_eq!(b.recv()?.unwrap()[12345], 7);
/// assert_eq!(a.stats().copies + b.stats().copies, 0);
/// # Ok::<(), ringway::Error>(())
/// ```
#[derive(Clone)]
pub struct Pool(pub(super) Arc<PoolState>);

pub(super) struct PoolState {
    pub(super) arena: Mutex<Arena>,
    pub(super) usage: Usage,
    /// The most that `Arena::reserved` may be.
    pub(super) limit: usize,
    /// Whether several connections may use the pool. This flag and `needs_files` are never cleared.
    /// They are set under the arena's lock, and before the connection that depends on them exists, so
    /// all accesses are relaxed.
    is_shared: AtomicBool,
    /// Whether chunks are files that a shared-memory peer can map.
    needs_files: AtomicBool,
    /// Whether new chunks may take reserved huge pages. It publishes no other data, so accesses are relaxed.
    pub(super) uses_huge_pages: AtomicBool,
    pub(super) users: Users,
    pub(super) idle: Mutex<IdleState>,
    /// For each shared-memory connection, the chunks that it has mapped from its peer's pool.
    pub(super) imports: Mutex<Vec<Weak<dyn MaintenanceTarget>>>,
    /// The pool's protection domains, one for each RDMA device and write order in use.
    pub(super) domains: Mutex<Vec<Arc<Domain>>>,
    /// How many memory regions have been registered. It is a statistic, so accesses are relaxed.
    pub(super) registration_count: AtomicU64,
    pub(super) weak_self: Weak<Self>,
    registry_entry: RegistryEntry,
    pub(super) fork_generation: ForkGeneration,
}

impl PoolState {
    #[inline]
    pub(super) fn is_shared(&self) -> bool {
        self.is_shared.load(Ordering::Relaxed)
    }

    #[inline]
    pub(super) fn needs_files(&self) -> bool {
        self.needs_files.load(Ordering::Relaxed)
    }

    pub(super) fn page_size(&self) -> PageSize {
        if self.uses_huge_pages.load(Ordering::Relaxed) { PageSize::Huge } else { PageSize::Normal }
    }
}

impl CollectReturns for PoolState {
    fn collect_returns(&self) -> InFlightState {
        self.users.collect_all()
    }
}

/// The pool's idle timeout, and its entry with the pool thread.
pub(super) struct IdleState {
    pub(super) timeout: Option<Duration>,
    /// Present while the pool has chunks.
    pub(super) maintenance: Option<MaintenanceHandle>,
}

impl IdleState {
    pub(super) fn new(timeout: Option<Duration>) -> Self {
        Self { timeout, maintenance: None }
    }
}

impl Pool {
    /// The private pool of one connection. `needs_files` says that the peer is on shared memory.
    pub(crate) fn new_private(
        limit: usize,
        idle_timeout: Option<Duration>,
        needs_files: bool,
    ) -> Self {
        Self(Arc::new_cyclic(|weak_self: &Weak<PoolState>| PoolState {
            arena: Mutex::default(),
            usage: Usage::default(),
            limit,
            is_shared: AtomicBool::new(false),
            needs_files: AtomicBool::new(needs_files),
            uses_huge_pages: AtomicBool::new(false),
            users: Users::default(),
            idle: Mutex::new(IdleState::new(idle_timeout)),
            imports: Mutex::default(),
            domains: Mutex::default(),
            registration_count: AtomicU64::new(0),
            weak_self: weak_self.clone(),
            registry_entry: RegistryEntry::new(weak_self.clone()),
            fork_generation: ForkGeneration::current(),
        }))
    }

    /// This process's pools, oldest first. A forked child has none of its parent's.
    pub(crate) fn all() -> Vec<Self> {
        registry::all().into_iter().filter_map(|pool| pool.downcast().ok()).map(Self).collect()
    }

    /// Counts the process's pools from 1, in the order of their making.
    pub(crate) fn id(&self) -> u64 {
        self.0.registry_entry.id
    }

    /// Prepares the pool for one more connection. It may have been the private pool of another
    /// connection until now. `needs_files` says that the new peer is on shared memory.
    pub(crate) fn mark_shared(&self, needs_files: bool) {
        let mut arena = lock(&self.0.arena);
        self.0.is_shared.store(true, Ordering::Relaxed);
        if needs_files {
            self.0.needs_files.store(true, Ordering::Relaxed);
            arena.restrict_chunks_without_files();
        }
    }

    #[inline]
    pub(crate) fn is_shared(&self) -> bool {
        self.0.is_shared()
    }

    /// Takes back all buffers that peers have released, and returns the state of the rest.
    pub(crate) fn collect_returns(&self) -> InFlightState {
        self.0.users.collect_all()
    }

    pub(crate) fn fork_generation(&self) -> ForkGeneration {
        self.0.fork_generation
    }
}

/// Two handles are equal if they refer to the same pool.
impl PartialEq for Pool {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Pool {}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pool").field("limit", &self.0.limit).finish_non_exhaustive()
    }
}
