//! Getting pool memory without holding up the runtime. Growing a pool and registering with a device
//! take time by the byte, so for large chunks a blocking thread does both ahead of the call that needs
//! them. That call then finds the buffer on top of its free list, and is the one to report any failure.

use std::future::poll_fn;
use std::sync::Arc;

use tokio::task::{JoinHandle, spawn_blocking};

use crate::conn::End;
use crate::error::{Result, Returned};
use crate::pool::{Allocation, Attempt, Buf, Chunk, MemoryWait, Pool, Reclaim, SharedBuf};

/// Mapping, registering or filling this much takes about a millisecond: too long for a task's turn.
pub(super) const SLOW: usize = 4 << 20;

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
            Attempt::Done(buf) => return Ok(buf),
            Attempt::Wait(wait) => until_over(wait).await,
        }
    }
}

/// A buffer, if there is one without waiting for others to come back.
async fn alloc_now(pool: &Pool, len: usize) -> Option<Buf> {
    let is_slow = || pool.could_hold(len) && pool.peek(len).is_err_and(|growth| growth >= SLOW);
    if is_slow() {
        // Calls that are cancelled leave this one chunk behind, however many they are.
        let theirs = pool.clone();
        spawn_blocking(move || theirs.stock(len)).await.ok()??;
        // Another task may have taken what was stocked.
        if is_slow() {
            let theirs = pool.clone();
            return spawn_blocking(move || theirs.try_alloc(len).ok()).await.ok()?;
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
            Reclaim::Done(outcome) => return outcome,
            Reclaim::Wait(refused, wait) => {
                view = refused;
                until_over(wait).await;
            }
        }
    }
}

async fn until_over(wait: MemoryWait) {
    poll_fn(|context| wait.poll(context.waker())).await;
}

fn is_slow_to_register(end: &End, chunk: &Chunk) -> bool {
    end.properties().registers_memory && chunk.pages().len() >= SLOW && !chunk.has_met_a_device()
}

pub(super) fn is_slow_to_get(end: &End, len: usize) -> bool {
    let pool = &end.common.pool;
    pool.fork_generation().is_current()
        && pool
            .peek(len)
            .map_or_else(|growth| growth >= SLOW, |found| is_slow_to_register(end, &found.chunk))
}

/// On shared memory a payload is read where it lies, unless the peer is not trusted.
pub(super) fn is_slow_to_land(end: &End, len: usize) -> bool {
    (!end.properties().maps_peer_pool || end.common.untrusted) && is_slow_to_get(end, len)
}

/// Has a registered buffer of `len` bytes put on the pool's free list.
pub(super) fn stock(end: &Arc<End>, len: usize) -> JoinHandle<()> {
    let (pool, driver) = (end.common.pool.clone(), end.driver.clone());
    spawn_blocking(move || {
        if let Some(location) = pool.stock(len) {
            driver.register(&location);
        }
    })
}

/// Registers the chunk of a buffer that is about to be sent, if that is slow.
pub(super) async fn register(end: &End, buf: &Buf) {
    if end.common.is_open()
        && *buf.pool() == end.common.pool
        && is_slow_to_register(end, buf.chunk())
    {
        let (driver, location) = (end.driver.clone(), buf.location());
        // The send registers it itself if this did not run.
        let _ = spawn_blocking(move || driver.register(&location)).await;
    }
}
