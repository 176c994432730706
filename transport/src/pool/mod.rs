//! Memory for big messages, which peers and devices can reach without a copy.

mod alloc;
mod arena;
mod borrowers;
mod buf;
mod chunk;
mod class;
mod domain;
mod extents;
mod idle;
mod maintenance;
mod payload;
mod shared;
mod wait;

use std::fmt;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

pub(crate) use alloc::{AllocAttempt, Allocation, BlockSource, PEER_HOLD_TIMEOUT};
use arena::{Arena, Block};
use borrowers::Borrowers;
pub(crate) use borrowers::{
    InFlightState, PendingSend, PoolCounter, PoolUser, PoolUserEntry, ScanKind, mark_reactor_thread,
};
pub use buf::Buf;
pub(crate) use chunk::{Chunk, Exporter};
pub(crate) use class::BLOCK_ALIGN;
pub(crate) use domain::{DomainRef, LockedMemory, MrRef, retry_on_locked_memory_shortage};
pub(crate) use idle::DEFAULT_IDLE_TIMEOUT;
use idle::{IdleState, Usage};
pub(crate) use maintenance::{
    MaintenanceHandle, MaintenanceTarget, retry_on_fd_shortage, retry_on_memory_shortage,
};
pub(crate) use payload::{Payload, QueuedBuf};
pub(crate) use shared::ReclaimAttempt;
pub use shared::SharedBuf;
pub(crate) use wait::{MemorySource, MemoryWait};

use crate::error::Result;
use crate::stats::PoolStats;
use crate::sys::linux::mapping::Mapping;
use crate::sys::linux::process::ForkGeneration;
use crate::sys::lock;
use crate::timeout::Timeout;

/// Room for the largest default message being filled, one in flight and one held by the peer.
pub(crate) const DEFAULT_LIMIT: usize = 4 << 30;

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
pub struct Pool(Arc<Inner>);

struct Inner {
    arena: Mutex<Arena>,
    usage: Usage,
    limit: usize,
    /// Whether several connections may use it. Like `needs_files`, it is only ever set, under the
    /// arena's lock and before the connection that depends on it exists, so loads are relaxed.
    shared: AtomicBool,
    /// Whether chunks are files that a shared-memory peer can map.
    needs_files: AtomicBool,
    borrowers: Borrowers,
    idle: Mutex<IdleState>,
    /// What its shared-memory connections have mapped of their peers' pools.
    imports: Mutex<Vec<Weak<dyn MaintenanceTarget>>>,
    domains: Mutex<Vec<Arc<domain::Domain>>>,
    registrations: AtomicU64,
    this: Weak<Self>,
    fork_generation: ForkGeneration,
}

impl Inner {
    #[inline]
    fn is_shared(&self) -> bool {
        self.shared.load(Ordering::Relaxed)
    }
}

impl Pool {
    /// An empty pool that may grow to 4 GiB.
    pub fn new() -> Self {
        Self::with_limit(DEFAULT_LIMIT)
    }

    /// An empty pool that may grow to `bytes`.
    pub fn with_limit(bytes: usize) -> Self {
        let pool = Self::new_private(bytes, Some(DEFAULT_IDLE_TIMEOUT), true);
        pool.mark_shared(true);
        pool
    }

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

    /// A buffer of `len` bytes, aligned to 64. It holds zeros, or whatever it held before.
    ///
    /// At the pool's limit this blocks while buffers are in flight, since they will come back. One
    /// that a shared-memory peer has kept for a second no longer counts as in flight.
    ///
    /// # Errors
    /// [`PoolExhausted`](crate::ErrorKind::PoolExhausted) at the limit with nothing in flight;
    /// [`ResourceLimit`](crate::ErrorKind::ResourceLimit) if the system has no memory.
    #[inline(always)]
    pub fn alloc(&self, len: usize) -> Result<Buf> {
        self.alloc_within(len, Timeout::Never)
    }

    /// Like [`alloc`](Self::alloc), but never waits for buffers in flight.
    ///
    /// # Errors
    /// As for `alloc`, with [`PoolExhausted`](crate::ErrorKind::PoolExhausted) in place of waiting.
    #[inline(always)]
    pub fn try_alloc(&self, len: usize) -> Result<Buf> {
        self.alloc_within(len, Timeout::Zero)
    }

    /// Like [`alloc`](Self::alloc), but waits for at most `timeout`.
    ///
    /// # Errors
    /// As for `alloc`, and [`TimedOut`](crate::ErrorKind::TimedOut).
    pub fn alloc_timeout(&self, len: usize, timeout: Duration) -> Result<Buf> {
        self.alloc_within(len, Timeout::After(timeout))
    }

    /// Takes in memory that the application owns, as a buffer of this pool. It does not count
    /// against the limit. RDMA and TCP send from it and land in it directly; shared memory makes one
    /// counted copy.
    ///
    /// `owner` is dropped, on any thread, once neither the buffer nor a device can touch the memory.
    /// Where it is the library that lets go last, a thread that does nothing else drops it, so a drop
    /// that blocks or panics harms no connection.
    ///
    /// # Safety
    /// Until `owner` is dropped, `memory` must stay valid, initialised and writable, and be accessed
    /// only through the returned buffer.
    ///
    /// ```
    /// let pool = ringway::Pool::new();
    /// let mut tensor = vec![1u8; 1 << 16];
    /// let memory = std::ptr::NonNull::from(tensor.as_mut_slice());
    /// // SAFETY: the vector owns the memory, and is given away with it.
    /// let buf = unsafe { pool.register(memory, tensor) };
    /// assert_eq!(buf.len(), 1 << 16);
    /// ```
    pub unsafe fn register(&self, memory: NonNull<[u8]>, owner: impl Send + Sync + 'static) -> Buf {
        // SAFETY: the caller promises what `adopt` asks for.
        let mapping = unsafe { Mapping::adopt(memory, Box::new(owner)) };
        self.whole(Chunk::adopt(mapping), memory.len())
    }

    /// Gives chunks in which no buffer is in use back to the system now. Shared-memory peers unmap
    /// them within a second, or when they call this themselves.
    pub fn trim(&self) {
        if self.0.fork_generation.is_current() {
            self.0.trim();
            let imports: Vec<_> = lock(&self.0.imports).iter().filter_map(Weak::upgrade).collect();
            imports.iter().for_each(|imports| imports.release_memory());
        }
    }

    /// Has `trim` also unmap what a connection's peer has freed.
    pub(crate) fn add_imports(&self, imports: Weak<dyn MaintenanceTarget>) {
        chunk::push_pruned(&mut lock(&self.0.imports), imports);
    }

    /// The most memory that the pool takes, in bytes.
    pub fn limit(&self) -> usize {
        self.0.limit
    }

    /// Takes back the buffers that peers are done with, and reports the pool's state.
    pub fn stats(&self) -> PoolStats {
        if !self.0.fork_generation.is_current() {
            return PoolStats::default();
        }
        self.collect_returns();
        let arena = lock(&self.0.arena);
        PoolStats {
            reserved_bytes: arena.reserved as u64,
            used_bytes: arena.used as u64,
            growths: arena.growths,
            registrations: self.0.registrations.load(Ordering::Relaxed),
        }
    }

    /// A buffer that is all of its chunk, and does not count against the limit.
    fn whole(&self, chunk: Arc<Chunk>, len: usize) -> Buf {
        let pages = chunk.claim(0..chunk.pages().len());
        Buf::new(self.clone(), Block { pages, chunk, origin: None }, len)
    }

    pub(crate) fn fork_generation(&self) -> ForkGeneration {
        self.0.fork_generation
    }
}

impl Default for Pool {
    fn default() -> Self {
        Self::new()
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
