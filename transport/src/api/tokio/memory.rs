//! Getting pool memory without holding up the runtime. Growing a pool and registering with a device
//! take time by the byte, so for large chunks a blocking thread does both ahead of the call that needs
//! them. That call then finds the buffer on top of its shelf, and is the one to report any failure.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::task::{JoinHandle, spawn_blocking};

use super::Blocked;
use crate::address::Backend;
use crate::conn::End;
use crate::error::{ErrorKind, Result, Returned};
use crate::patience::nap_after;
use crate::pool::{Buf, Chunk, Pool, SharedBuf};

/// Mapping, registering or filling this much takes about a millisecond: too long for a task's turn.
pub(super) const SLOW: usize = 4 << 20;
/// The longest that a blocking thread outlives a cancelled wait for memory. It is over the time after
/// which a pool gives up on buffers that a peer keeps.
const MEMORY_WAIT: Duration = Duration::from_secs(2);

/// [`Pool::alloc`] for tasks: it waits for buffers in flight, and maps large chunks, off the runtime.
/// Cancel safe.
///
/// # Errors
/// As for `Pool::alloc`.
pub async fn alloc(pool: &Pool, len: usize) -> Result<Buf> {
    pool.birth().check()?;
    let is_slow = || pool.shelved(len).is_err_and(|growth| growth >= SLOW);
    if is_slow() {
        let pool = pool.clone();
        let _ = spawn_blocking(move || pool.stock(len)).await;
    }
    // Another task may have taken what was stocked.
    if !is_slow()
        && let Ok(buf) = pool.try_alloc(len)
    {
        return Ok(buf);
    }
    loop {
        let pool = pool.clone();
        if let Some(buf) = spawn_blocking(move || wait_for_memory(&pool, len)).await.outcome()? {
            return Ok(buf);
        }
    }
}

/// [`SharedBuf::reclaim`] for tasks. It needs the runtime's timers. If it is cancelled, the view is
/// dropped.
///
/// # Errors
/// As for `SharedBuf::reclaim`.
pub async fn reclaim(mut view: SharedBuf) -> Result<Buf, Returned<SharedBuf>> {
    let since = Instant::now();
    loop {
        match view.attempt_reclaim() {
            Err((refused, true)) => view = refused.into_inner(),
            outcome => return outcome.map_err(|(refused, _)| refused),
        }
        match nap_after(since) {
            Some(nap) => tokio::time::sleep(nap).await,
            None => tokio::task::yield_now().await,
        }
    }
}

/// Blocks for a bounded time. `None` means that it is worth asking again.
pub(super) fn wait_for_memory(pool: &Pool, len: usize) -> Result<Option<Buf>> {
    match pool.alloc_timeout(len, MEMORY_WAIT) {
        Err(error) if error.kind() == ErrorKind::TimedOut => Ok(None),
        found => found.map(Some),
    }
}

fn is_slow_to_register(end: &End, chunk: &Chunk) -> bool {
    end.info.backend == Backend::Rdma && chunk.pages().len() >= SLOW && !chunk.has_met_a_device()
}

pub(super) fn is_slow_to_get(end: &End, len: usize) -> bool {
    let pool = &end.common.pool;
    pool.birth().is_here()
        && pool
            .shelved(len)
            .map_or_else(|growth| growth >= SLOW, |chunk| is_slow_to_register(end, &chunk))
}

/// On shared memory a payload is read where it lies, unless the peer is not trusted.
pub(super) fn is_slow_to_land(end: &End, len: usize) -> bool {
    (end.info.backend != Backend::Shm || end.common.untrusted) && is_slow_to_get(end, len)
}

/// Has a registered buffer of `len` bytes put on the pool's shelf.
pub(super) fn stock(end: &Arc<End>, len: usize) -> JoinHandle<()> {
    let (pool, driver) = (end.common.pool.clone(), end.driver.clone());
    spawn_blocking(move || pool.stock(len).iter().for_each(|chunk| driver.register(chunk)))
}

/// Registers the chunk of a buffer that is about to be sent, if that is slow.
pub(super) async fn register(end: &End, buf: &Buf) {
    if end.common.is_open()
        && *buf.pool() == end.common.pool
        && is_slow_to_register(end, buf.chunk())
    {
        let (driver, chunk) = (end.driver.clone(), buf.chunk().clone());
        let _ = spawn_blocking(move || driver.register(&chunk)).await;
    }
}
