//! Getting pool memory without blocking the runtime. Growing a pool and registering with a device take
//! time in proportion to the bytes. So for a large chunk, a blocking thread does both ahead of the call
//! that needs the buffer. That call then finds the buffer on top of its free list, and reports any failure.

use std::future::poll_fn;
use std::ops::Range;
use std::sync::{Arc, Mutex, Weak};

use tokio::task::{JoinHandle, spawn_blocking};

use crate::backend::Driver;
use crate::conn::End;
use crate::error::{Result, Returned};
use crate::pool::alloc::{AllocAttempt, Allocation};
use crate::pool::shared::ReclaimAttempt;
use crate::pool::{BlockSource, Buf, Chunk, MemoryWait, Pool, SharedBuf};
use crate::sys::linux::process::PerProcess;
use crate::sys::lock;

/// Mapping, registering or filling this much takes about a millisecond: too long for a task's turn.
pub(super) const SLOW_BYTES: usize = 4 << 20;

/// Lets one blocking thread at a time grow `pool`, so that all who ask meanwhile share the new chunk.
struct GrowthLock {
    pool: Pool,
    mutex: Mutex<()>,
}

impl GrowthLock {
    /// The lock of `pool`. It exists only while some thread holds it or waits for it.
    fn of(pool: &Pool) -> Arc<Self> {
        static LOCKS: PerProcess<Vec<Weak<GrowthLock>>> = PerProcess::new();
        let mut locks = lock(LOCKS.get());
        locks.retain(|known| known.strong_count() > 0);
        let live: Vec<_> = locks.iter().filter_map(Weak::upgrade).collect();
        let found = live.iter().find(|known| known.pool == *pool).cloned();
        let growth_lock = found.unwrap_or_else(|| {
            let new = Arc::new(Self { pool: pool.clone(), mutex: Mutex::new(()) });
            locks.push(Arc::downgrade(&new));
            new
        });
        // `live` may have the last handle to another pool, which takes long to free.
        drop(locks);
        growth_lock
    }
}

/// Grows `pool`, unless a buffer of `len` bytes is free, and gives that buffer's chunk and range. Gives
/// `None` after any failure, which the allocation that follows reports.
fn grow(pool: &Pool, len: usize) -> Option<(Arc<Chunk>, Range<usize>)> {
    let growth_lock = GrowthLock::of(pool);
    let _guard = lock(&growth_lock.mutex);
    let buf = pool.try_alloc(len).ok()?;
    Some((buf.chunk().clone(), buf.range()))
}

/// [`Pool::alloc`] for tasks: it waits for buffers in flight, and maps large chunks, off the runtime.
/// Cancel safe.
///
/// # Errors
/// As for `Pool::alloc`.
pub async fn alloc(pool: &Pool, len: usize) -> Result<Buf> {
    pool.fork_generation().check()?;
    let mut allocation = Allocation::default();
    loop {
        if let Some(buf) = alloc_now(pool, len).await {
            return Ok(buf);
        }
        match allocation.attempt(pool, len)? {
            AllocAttempt::Done(buf) => return Ok(buf),
            AllocAttempt::Wait(wait) => wait_for_memory(wait).await,
        }
    }
}

/// Allocates a buffer, if that needs no wait for buffers in flight.
async fn alloc_now(pool: &Pool, len: usize) -> Option<Buf> {
    let is_slow = || {
        pool.could_hold(len)
            && matches!(pool.next_block_source(len), BlockSource::Growth(SLOW_BYTES..))
    };
    if is_slow() {
        // `grow` leaves its buffer free, so any number of cancelled calls leave only one chunk behind.
        let owned_pool = pool.clone();
        spawn_blocking(move || grow(&owned_pool, len)).await.ok()??;
        // Another task may have taken the new buffer.
        if is_slow() {
            let owned_pool = pool.clone();
            return spawn_blocking(move || owned_pool.try_alloc(len).ok()).await.ok()?;
        }
    }
    pool.try_alloc(len).ok()
}

/// [`SharedBuf::reclaim`] for tasks. If it is cancelled, the view is dropped.
///
/// # Errors
/// As for `SharedBuf::reclaim`.
pub async fn reclaim(mut view: SharedBuf) -> Result<Buf, Returned<SharedBuf>> {
    loop {
        match view.attempt_reclaim(true) {
            ReclaimAttempt::Done(outcome) => return outcome,
            ReclaimAttempt::Wait(refused, wait) => {
                view = refused;
                wait_for_memory(wait).await;
            }
        }
    }
}

async fn wait_for_memory(wait: MemoryWait) {
    poll_fn(|context| wait.poll(context.waker())).await;
}

/// Starts a blocking thread that puts a registered buffer of `len` bytes on the pool's free list.
pub(super) fn prepare_buffer(end: &End, len: usize) -> JoinHandle<()> {
    let pool = end.common.pool.clone();
    let driver = end.driver.clone();
    spawn_blocking(move || {
        if let Some((chunk, range)) = grow(&pool, len) {
            register_range(&*driver, &chunk, range);
        }
    })
}

/// Registers `range` if the back end needs that. A failure is left to the send or the receive that uses
/// the range, which tries again and reports it.
fn register_range(driver: &dyn Driver, chunk: &Chunk, range: Range<usize>) {
    if let Some(register) = driver.registrar() {
        let _ = register(chunk, range);
    }
}

/// Registers the chunk of a buffer that is about to be sent, if that is slow.
pub(super) async fn register_if_slow(end: &End, buf: &Buf) {
    if end.common.is_open()
        && *buf.pool() == end.common.pool
        && end.registration_cost(buf.chunk()) >= SLOW_BYTES
    {
        let driver = end.driver.clone();
        let chunk = buf.chunk().clone();
        let range = buf.range();
        // If this fails or does not run, the send registers the buffer itself.
        let _ = spawn_blocking(move || register_range(&*driver, &chunk, range)).await;
    }
}
