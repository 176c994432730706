//! The [`Pool`] handle and the state that its clones share. The files above this one add its methods.

use std::fmt;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use super::arena::Arena;
use super::domain::Domain;
use super::maintenance::{MaintenanceHandle, MaintenanceTarget};
use super::usage::Usage;
use super::users::{Borrowers, CollectReturns, InFlightState};
use crate::sys::linux::process::ForkGeneration;
use crate::sys::lock;

/// Buffers that can be sent without a copy. Clones name the same pool.
///
/// A pool takes memory from the system in growing chunks, up to its limit, and registers a chunk with
/// an RDMA device when it is first used there. After that, allocating and freeing make no system
/// call. Memory that it has not needed for [a while](Self::set_idle_timeout) goes back by itself.
///
/// **A pool is a trust domain.** Each connection has a private one unless it is given one with
/// [`Config::pool`](crate::Config::pool). A peer can read all of its connection's pool, so peers
/// that share one must trust each other.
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
pub struct Pool(pub(super) Arc<Inner>);

pub(super) struct Inner {
    pub(super) arena: Mutex<Arena>,
    pub(super) usage: Usage,
    pub(super) limit: usize,
    /// Whether several connections may use it. Like `needs_files`, it is only ever set, under the
    /// arena's lock and before the connection that depends on it exists, so loads are relaxed.
    shared: AtomicBool,
    /// Whether chunks are files that a shared-memory peer can map.
    pub(super) needs_files: AtomicBool,
    pub(super) borrowers: Borrowers,
    pub(super) idle: Mutex<IdleState>,
    /// What its shared-memory connections have mapped of their peers' pools.
    pub(super) imports: Mutex<Vec<Weak<dyn MaintenanceTarget>>>,
    pub(super) domains: Mutex<Vec<Arc<Domain>>>,
    pub(super) registrations: AtomicU64,
    pub(super) this: Weak<Self>,
    pub(super) fork_generation: ForkGeneration,
}

impl Inner {
    #[inline]
    pub(super) fn is_shared(&self) -> bool {
        self.shared.load(Ordering::Relaxed)
    }
}

impl CollectReturns for Inner {
    fn collect_returns(&self) -> InFlightState {
        self.borrowers.collect_all()
    }
}

pub(super) struct IdleState {
    pub(super) timeout: Option<Duration>,
    /// Present while the pool has chunks.
    pub(super) listing: Option<MaintenanceHandle>,
}

impl IdleState {
    pub(super) fn new(timeout: Option<Duration>) -> Self {
        Self { timeout, listing: None }
    }
}

impl Pool {
    /// The pool of one connection. `needs_files` says that its peer is on shared memory.
    pub(crate) fn new_private(
        limit: usize,
        idle_timeout: Option<Duration>,
        needs_files: bool,
    ) -> Self {
        Self(Arc::new_cyclic(|this| Inner {
            arena: Mutex::default(),
            usage: Usage::default(),
            limit,
            shared: AtomicBool::new(false),
            needs_files: AtomicBool::new(needs_files),
            borrowers: Borrowers::default(),
            idle: Mutex::new(IdleState::new(idle_timeout)),
            imports: Mutex::default(),
            domains: Mutex::default(),
            registrations: AtomicU64::new(0),
            this: this.clone(),
            fork_generation: ForkGeneration::current(),
        }))
    }

    /// Prepares it for one more connection. It may have been another's private pool until now.
    pub(crate) fn mark_shared(&self, needs_files: bool) {
        let mut arena = lock(&self.0.arena);
        self.0.shared.store(true, Ordering::Relaxed);
        if needs_files {
            self.0.needs_files.store(true, Ordering::Relaxed);
            arena.avoid_chunks_without_files();
        }
    }

    #[inline]
    pub(crate) fn is_shared(&self) -> bool {
        self.0.is_shared()
    }

    /// Takes back all that peers are done with, and tells of the rest.
    pub(crate) fn collect_returns(&self) -> InFlightState {
        self.0.borrowers.collect_all()
    }

    pub(crate) fn fork_generation(&self) -> ForkGeneration {
        self.0.fork_generation
    }
}

/// Two handles are equal if they name the same pool.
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
