//! Memory for large messages, which peers and devices can reach without a copy.
//!
//! A [`Pool`] maps *chunks* from the system, and carves them into *blocks*. A [`Buf`] owns one block.
//! A buffer that has been sent is *in flight* until the peer releases it. Taking back the buffers that
//! peers have released is called *collecting returns*. docs/memory.md has the rules that users see.
//!
//! This file has the public methods of `Pool`. The other files, by job:
//!
//! | Files | Their job |
//! |---|---|
//! | `state`, `registry` | The `Pool` type and its fields; the list of the process's pools |
//! | `buf`, `shared`, `payload` | Buffers: writable, read-only, and held by the library |
//! | `alloc`, `growth` | The steps of an allocation; adding a chunk |
//! | `arena`, `extents`, `class`, `block` | Which bytes are free |
//! | `chunk`, `exporters` | One mapping; the connections that have passed its file to shared-memory peers |
//! | `users`, `accounting` | The connections that have buffers in flight, and their shares |
//! | `wait`, `waiters` | Waiting for memory |
//! | `maintenance`, `idle`, `usage` | The pool thread, and freeing idle memory |
//! | `domain`, `registration`, `registered`, `region_registrar`, `locked_memory` | RDMA protection domains and memory regions |

mod accounting;
pub(crate) mod alloc;
mod arena;
mod block;
mod buf;
mod chunk;
mod class;
mod domain;
mod exporters;
mod extents;
mod growth;
mod idle;
mod locked_memory;
mod maintenance;
mod payload;
mod region_registrar;
mod registered;
mod registration;
mod registry;
pub(crate) mod shared;
mod state;
mod usage;
mod users;
mod wait;
mod waiters;
mod weak_list;

use std::ptr::NonNull;
use std::sync::Weak;
use std::sync::atomic::Ordering;
use std::time::Duration;

pub(crate) use accounting::{PendingSend, PoolUserEntry, mark_reactor_thread};
pub(crate) use alloc::{BlockSource, PEER_HOLD_TIMEOUT};
pub use buf::Buf;
pub(crate) use buf::DEFERRED_DROPS;
pub(crate) use chunk::Chunk;
pub(crate) use class::{BLOCK_ALIGN, SizeClass};
pub(crate) use domain::MrRef;
pub(crate) use exporters::{Exporter, Exporters};
pub(crate) use idle::DEFAULT_IDLE_TIMEOUT;
pub(crate) use locked_memory::{LockedMemory, retry_on_locked_memory_shortage};
pub(crate) use maintenance::{
    MaintenanceHandle, MaintenanceTarget, retry_on_fd_shortage, retry_on_memory_shortage,
};
pub(crate) use payload::{Payload, QueuedBuf};
pub(crate) use region_registrar::{RegionRegistrar, RegistrableRegion};
pub(crate) use registration::DomainRef;
pub use shared::SharedBuf;
use state::IdleState;
pub use state::Pool;
pub(crate) use users::{InFlightState, PoolCounter, PoolUser, ScanKind};
pub(crate) use wait::{MemorySource, MemoryWait};

use crate::error::Result;
use crate::stats::PoolStats;
use crate::sys::linux::mapping::Mapping;
use crate::sys::lock;
use crate::timeout::Timeout;

/// Room for three messages of the default maximum size: one being filled, one in transit, and one
/// held by the peer.
pub(crate) const DEFAULT_LIMIT: usize = 4 << 30;

impl Pool {
    /// An empty pool that may grow to 4 GiB.
    pub fn new() -> Self {
        Self::with_limit(DEFAULT_LIMIT)
    }

    /// An empty pool that may grow to `bytes`.
    pub fn with_limit(bytes: usize) -> Self {
        // Any connection may be given this pool, including one on shared memory.
        let needs_files = true;
        let pool = Self::new_private(bytes, Some(DEFAULT_IDLE_TIMEOUT), needs_files);
        pool.mark_shared(needs_files);
        pool
    }

    /// Allocates a buffer of `len` bytes, aligned to 64. It holds zeros, or whatever it held before.
    ///
    /// At the pool's limit this blocks while buffers are in flight, since peers will release them. A
    /// buffer that a shared-memory peer has kept for a second no longer counts as in flight.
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

    /// Makes a buffer of this pool from memory that the application owns. The buffer does not count
    /// against the limit. RDMA and TCP send from it and receive into it directly; shared memory makes
    /// one counted copy.
    ///
    /// `owner` is dropped, on any thread, once neither the buffer nor a device can touch the memory.
    /// If the library is the last to release the buffer, it drops `owner` on a thread that does nothing
    /// else, so a drop that blocks or panics harms no connection.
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
    #[allow(unsafe_code)]
    pub unsafe fn register(&self, memory: NonNull<[u8]>, owner: impl Send + Sync + 'static) -> Buf {
        // SAFETY: the caller promises what `adopt` asks for.
        let mapping = unsafe { Mapping::adopt(memory, Box::new(owner)) };
        self.whole_chunk_buf(Chunk::adopt(mapping), memory.len())
    }

    /// Returns to the system, at once, the chunks in which no buffer is in use. Shared-memory peers
    /// unmap those chunks within a second, or when they call `trim` themselves.
    pub fn trim(&self) {
        if self.0.fork_generation.is_current() {
            self.0.trim();
            let imports: Vec<_> = lock(&self.0.imports).iter().filter_map(Weak::upgrade).collect();
            for of_connection in &imports {
                of_connection.release_memory();
            }
        }
    }

    /// Sets how long the pool keeps memory that it does not need before returning it to the system:
    /// 10 s by default. `None` keeps the memory until [`trim`](Self::trim) is called, or until the
    /// system refuses more memory.
    ///
    /// For a private pool, [`Config::pool_idle_timeout`](crate::Config::pool_idle_timeout) sets this.
    pub fn set_idle_timeout(&self, timeout: Option<Duration>) {
        if self.0.fork_generation.is_current() {
            let arena = lock(&self.0.arena);
            *lock(&self.0.idle) = IdleState::new(timeout);
            self.0.finish_chunk_change(arena, Vec::new());
        }
    }

    /// Sets whether new chunks take the 2 MiB pages that the administrator has reserved with
    /// `vm.nr_hugepages`. It is off by default, since those are usually meant for another program. A chunk
    /// gets normal pages if it is not a whole number of huge pages, or if the system or the container has
    /// too few. Transparent huge pages are used either way.
    ///
    /// For a private pool, [`Config::pool_huge_pages`](crate::Config::pool_huge_pages) sets this.
    pub fn set_huge_pages(&self, enabled: bool) {
        self.0.uses_huge_pages.store(enabled, Ordering::Relaxed);
    }

    /// Adds the chunks that a connection has mapped from its shared-memory peer. `trim` then also
    /// unmaps those of them that the peer has freed.
    pub(crate) fn add_imports(&self, imports: Weak<dyn MaintenanceTarget>) {
        weak_list::push_pruned(&mut lock(&self.0.imports), imports);
    }

    /// The most memory that the pool takes, in bytes.
    pub fn limit(&self) -> usize {
        self.0.limit
    }

    /// Takes back the buffers that peers have released, and reports the pool's state.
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
            registrations: self.0.registration_count.load(Ordering::Relaxed),
        }
    }
}

impl Default for Pool {
    fn default() -> Self {
        Self::new()
    }
}
