//! What a send does when it cannot get memory: one rule for blocking calls, tasks and the reactor.
//!
//! A send waits for memory that will be released, and fails at once if none will be. When the peer releases
//! one of this connection's buffers, the connection itself wakes the sender. For the buffers of other
//! connections, the sender needs a [`MemoryWait`].

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::conn::End;
use crate::error::{Error, ErrorKind, Result};
use crate::pool::{InFlightState, LockedMemory, MemorySource, MemoryWait, PEER_HOLD_TIMEOUT};

/// How long other connections' peers may leave a whole shared pool unread before a send exceeds the pool's
/// limit. A reader that is only slow releases something far sooner.
const UNREAD_TIMEOUT: Duration = Duration::from_secs(5);
/// A send that waits for locked memory tries again at least this often. So a much longer gap between two
/// attempts means that they belong to different sends.
const LOCKED_RETRY_INTERVAL: Duration = Duration::from_secs(1);

/// Whether a send may take its buffer from beyond the pool's limit.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum PoolLimit {
    Enforce,
    Exceed,
}

/// How long a sending half has lacked memory. A send that gets memory within the limit resets it.
#[derive(Default)]
pub(super) struct Shortage {
    /// This outlasts a send that exceeds the limit, so that the next send does not wait all over again.
    pool: Option<PoolShortage>,
    locked: Option<LockedShortage>,
    /// What the last send with `Timeout::Zero` would have waited for.
    pub(super) wait: Option<MemoryWait>,
}

/// A run of attempts that found the pool at its limit.
#[derive(Clone, Copy)]
struct PoolShortage {
    first_attempt: Instant,
    last_attempt: Instant,
}

/// A run of attempts that found the locked-memory limit reached.
#[derive(Clone, Copy)]
struct LockedShortage {
    first_attempt: Instant,
    last_attempt: Instant,
    /// `LockedMemory::release_count` before the last attempt.
    releases: u64,
}

/// Counts that are read before an attempt, so that no memory which is released during the attempt is missed.
pub(super) struct MemoryCounters {
    pub(super) in_flight_progress: u64,
    pub(super) pool_returns: u64,
    pub(super) locked_releases: u64,
}

/// What to do after a failed attempt to get memory.
pub(super) enum Remedy {
    /// Wait until this connection's peer receives or releases a buffer.
    WaitForOwn,
    /// Wait for the buffers of other connections.
    WaitForOthers(MemoryWait),
    ExceedLimit,
    Fail,
}

impl Shortage {
    /// Decides what to do after an attempt to get `len` bytes has failed with `error`.
    pub(super) fn remedy(
        &mut self,
        end: &Arc<End>,
        error: &Error,
        len: usize,
        before: &MemoryCounters,
    ) -> Result<Remedy> {
        let in_flight = end.common.in_flight();
        let own_state = in_flight.state();
        let has_progressed = in_flight.progress() != before.in_flight_progress;
        drop(in_flight);
        let own_may_help = own_state == InFlightState::InTransit || has_progressed;
        let pool = &end.common.pool;
        Ok(match error.kind() {
            // The back end needs the peer to take an earlier buffer first.
            ErrorKind::Full => Remedy::WaitForOwn,
            ErrorKind::PoolExhausted if len > pool.limit() => Remedy::Fail,
            ErrorKind::PoolExhausted if own_may_help => Remedy::WaitForOwn,
            // Buffers that our own peer has received and keeps must not block a send.
            ErrorKind::PoolExhausted if own_state == InFlightState::Received => Remedy::ExceedLimit,
            ErrorKind::PoolExhausted if pool.could_hold(len) => {
                self.remedy_for_pool(end, before.pool_returns)?
            }
            ErrorKind::LockedMemory => {
                let locked = LockedMemory::now();
                if !locked.may_fit(len, before.locked_releases) {
                    Remedy::Fail
                } else if own_may_help {
                    Remedy::WaitForOwn
                } else {
                    self.remedy_for_locked_memory(end, len, locked, before.locked_releases)?
                }
            }
            ErrorKind::ResourceLimit if own_may_help && pool.has_chunk_for(len) => {
                Remedy::WaitForOwn
            }
            _ => Remedy::Fail,
        })
    }

    /// The pool is at its limit, and this connection has nothing in flight.
    fn remedy_for_pool(&mut self, end: &Arc<End>, returns: u64) -> Result<Remedy> {
        let pool = end.common.pool.clone();
        let state = pool.collect_returns();
        if state == InFlightState::Nothing && !pool.has_returns_since(returns) {
            return Ok(Remedy::Fail);
        }
        let now = Instant::now();
        let first_attempt = match self.pool {
            Some(earlier) if now - earlier.last_attempt < 2 * UNREAD_TIMEOUT => {
                earlier.first_attempt
            }
            _ => now,
        };
        self.pool = Some(PoolShortage { first_attempt, last_attempt: now });
        let max_wait =
            if state == InFlightState::Received { PEER_HOLD_TIMEOUT } else { UNREAD_TIMEOUT };
        let deadline = first_attempt + max_wait;
        if deadline <= now {
            return Ok(Remedy::ExceedLimit);
        }
        let source = MemorySource::Pool(pool.clone());
        let has_improved = move |new_state| new_state != state || pool.has_returns_since(returns);
        wait_for_others(end, source, deadline, has_improved)
    }

    /// Other connections hold the locked memory that `len` bytes need. The send waits for them for the
    /// linger time at most.
    fn remedy_for_locked_memory(
        &mut self,
        end: &Arc<End>,
        len: usize,
        locked: LockedMemory,
        releases: u64,
    ) -> Result<Remedy> {
        let now = Instant::now();
        // The linger time starts again whenever memory has been released, as long as the transfers under
        // way lock at least as much as this send needs.
        let is_same_run = |earlier: &LockedShortage| {
            now - earlier.last_attempt < 2 * LOCKED_RETRY_INTERVAL
                && (earlier.releases == releases || locked.bytes < len)
        };
        let first_attempt = self.locked.filter(is_same_run).map_or(now, |run| run.first_attempt);
        let Some(time_left) = end.linger.checked_sub(now - first_attempt) else {
            self.locked = None;
            return Ok(Remedy::Fail);
        };
        self.locked = Some(LockedShortage { first_attempt, last_attempt: now, releases });
        let deadline = now + time_left.min(LOCKED_RETRY_INTERVAL);
        let has_improved = move |_| LockedMemory::now().has_improved(releases);
        wait_for_others(end, MemorySource::LockedMemory, deadline, has_improved)
    }
}

/// A wait that is over when `has_improved` holds, at `deadline`, or when the connection ends.
fn wait_for_others(
    end: &Arc<End>,
    source: MemorySource,
    deadline: Instant,
    has_improved: impl Fn(InFlightState) -> bool + Send + Sync + 'static,
) -> Result<Remedy> {
    let end = end.clone();
    let is_over = move |state| {
        // This notices a peer that has stopped reading. It also completes this end's own RDMA reads, which
        // hold locked memory.
        end.driver.release_completed();
        !end.common.is_open() || has_improved(state)
    };
    MemoryWait::new(source, Some(deadline), is_over).map(Remedy::WaitForOthers)
}
