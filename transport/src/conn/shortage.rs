//! What a send does when it cannot get memory: one rule for blocking calls, tasks and the reactor.
//!
//! It waits for what will come back, and fails at once for what will not. Its own buffers announce
//! their return through the connection. For those of other connections it uses a [`MemoryWait`].

use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use super::{Need, Tx};
use crate::error::{Error, ErrorKind, Result};
use crate::pool::{InFlightState, LockedMemory, MemorySource, MemoryWait, PEER_HOLD_TIMEOUT};
use crate::timeout::Timeout;

/// How long other connections' peers may hold a whole shared pool unread before a send goes beyond its
/// limit. Readers that are only slow return something far sooner.
const STUCK_AFTER: Duration = Duration::from_secs(5);
/// A wait for locked memory tries again at least this often, so a longer gap means a new send.
const LOCKED_RECHECK: Duration = Duration::from_secs(1);

/// Whether a send may take its buffer from beyond the pool's limit.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Limit {
    Keep,
    Exceed,
}

/// The state of the memory that a send has lacked.
#[derive(Default)]
pub(super) struct Shortage {
    /// It outlasts a send that goes beyond the limit, so the next one does not wait all over again.
    pool: Option<PoolShortage>,
    locked: Option<LockedShortage>,
    /// What the last send that did not wait would have waited for.
    wait: Option<MemoryWait>,
}

/// The first and the latest attempt that found no room.
#[derive(Clone, Copy)]
struct PoolShortage {
    since: Instant,
    latest: Instant,
}

#[derive(Clone, Copy)]
struct LockedShortage {
    since: Instant,
    latest: Instant,
    releases: u64,
}

/// Counts that are read before an attempt, so that nothing which comes back during it is missed.
struct Before {
    progress: u64,
    returns: u64,
    releases: u64,
}

enum Remedy {
    WaitForOwn,
    WaitForOthers(MemoryWait),
    ExceedLimit,
    None,
}

impl Tx {
    /// Waits for room for a loan, and then for the memory that `get` needs.
    #[inline]
    pub(super) fn obtain<T>(
        &mut self,
        need: Need,
        len: usize,
        timeout: &mut Timeout,
        mut get: impl FnMut(&mut Self, Limit) -> Result<T>,
    ) -> Result<T> {
        // A batch rings its doorbell before it would block, and the pool can block too.
        self.flush()?;
        self.admit(need, timeout)?;
        match get(self, Limit::Keep) {
            Ok(got) => {
                self.shortage = Shortage::default();
                Ok(got)
            }
            Err(_) => self.obtain_scarce(need, len, timeout, &mut get),
        }
    }

    #[cold]
    fn obtain_scarce<T>(
        &mut self,
        need: Need,
        len: usize,
        timeout: &mut Timeout,
        get: &mut dyn FnMut(&mut Self, Limit) -> Result<T>,
    ) -> Result<T> {
        self.shortage.wait = None;
        let mut limit = Limit::Keep;
        loop {
            let before = Before {
                progress: self.loan_progress(),
                returns: self.common.pool.watch_returns(),
                releases: LockedMemory::release_count(),
            };
            let error = match get(self, limit) {
                Ok(got) if limit == Limit::Exceed => return Ok(got),
                Ok(got) => {
                    self.shortage = Shortage::default();
                    return Ok(got);
                }
                Err(error) => error,
            };
            match self.remedy(&error, len, &before)? {
                Remedy::WaitForOwn => self.admit(Need::Progress(before.progress), timeout)?,
                Remedy::WaitForOthers(wait) if *timeout == Timeout::Zero => {
                    self.shortage.wait = Some(wait);
                    return Err(error.with_subject(&self.common.peer));
                }
                // So that a caller who must not block can tell it from what will never pass.
                Remedy::WaitForOthers(_) if *timeout == Timeout::After(Duration::ZERO) => {
                    return Err(Error::TIMED_OUT);
                }
                Remedy::WaitForOthers(wait) => match wait.block(timeout) {
                    Ok(()) => {}
                    Err(timed_out) if error.kind() == ErrorKind::PoolExhausted => {
                        return Err(timed_out);
                    }
                    Err(_) => return Err(error.with_subject(&self.common.peer)),
                },
                Remedy::ExceedLimit => limit = Limit::Exceed,
                Remedy::None => return Err(error.with_subject(&self.common.peer)),
            }
            self.admit(need, timeout)?;
        }
    }

    fn remedy(&mut self, error: &Error, len: usize, before: &Before) -> Result<Remedy> {
        let in_flight = self.common.in_flight();
        let own = in_flight.lent();
        let progressed = in_flight.progress() != before.progress;
        drop(in_flight);
        let own_may_help = own == InFlightState::InTransit || progressed;
        let pool = &self.common.pool;
        Ok(match error.kind() {
            // The back end needs the peer to take what it has been passed.
            ErrorKind::Full => Remedy::WaitForOwn,
            ErrorKind::PoolExhausted if len > pool.limit() => Remedy::None,
            ErrorKind::PoolExhausted if own_may_help => Remedy::WaitForOwn,
            // What our own peer keeps must not stop us.
            ErrorKind::PoolExhausted if own == InFlightState::Received => Remedy::ExceedLimit,
            ErrorKind::PoolExhausted if pool.could_hold(len) => {
                self.remedy_for_pool(before.returns)?
            }
            ErrorKind::LockedMemory => {
                self.remedy_for_locking(len, own_may_help, before.releases)?
            }
            ErrorKind::ResourceLimit if own_may_help && pool.has_chunk_for(len) => {
                Remedy::WaitForOwn
            }
            _ => Remedy::None,
        })
    }

    fn remedy_for_pool(&mut self, returns: u64) -> Result<Remedy> {
        let pool = self.common.pool.clone();
        let lent = pool.collect_returns();
        if lent == InFlightState::Nothing && !pool.has_returns_since(returns) {
            return Ok(Remedy::None);
        }
        let now = Instant::now();
        let earlier = self.shortage.pool.filter(|earlier| now - earlier.latest < 2 * STUCK_AFTER);
        let since = earlier.map_or(now, |earlier| earlier.since);
        self.shortage.pool = Some(PoolShortage { since, latest: now });
        let deadline =
            since + if lent == InFlightState::Received { PEER_HOLD_TIMEOUT } else { STUCK_AFTER };
        if deadline <= now {
            return Ok(Remedy::ExceedLimit);
        }
        let source = MemorySource::Pool(pool.clone());
        self.wait_for_others(source, deadline, move |latest| {
            latest != lent || pool.has_returns_since(returns)
        })
    }

    fn remedy_for_locking(
        &mut self,
        len: usize,
        own_may_help: bool,
        releases: u64,
    ) -> Result<Remedy> {
        let locked = LockedMemory::now();
        if !locked.may_fit(len, releases) {
            return Ok(Remedy::None);
        }
        if own_may_help {
            return Ok(Remedy::WaitForOwn);
        }
        let now = Instant::now();
        // The linger time starts again while transfers end that lock as much as this one needs.
        let earlier = self.shortage.locked.filter(|earlier| {
            now - earlier.latest < 2 * LOCKED_RECHECK
                && (earlier.releases == releases || locked.bytes < len)
        });
        let since = earlier.map_or(now, |earlier| earlier.since);
        let Some(left) = self.end.linger.checked_sub(now - since) else {
            self.shortage.locked = None;
            return Ok(Remedy::None);
        };
        self.shortage.locked = Some(LockedShortage { since, latest: now, releases });
        let improved = move |_| LockedMemory::now().has_improved(releases);
        self.wait_for_others(MemorySource::LockedMemory, now + left.min(LOCKED_RECHECK), improved)
    }

    /// The wait also ends with the connection.
    fn wait_for_others(
        &self,
        source: MemorySource,
        deadline: Instant,
        improved: impl Fn(InFlightState) -> bool + Send + Sync + 'static,
    ) -> Result<Remedy> {
        let end = self.end.clone();
        let is_over = move |lent| {
            // This notices a peer that has stopped reading, and ends our own reads' hold on locked memory.
            end.driver.release_completed();
            !end.common.is_open() || improved(lent)
        };
        MemoryWait::new(source, Some(deadline), is_over).map(Remedy::WaitForOthers)
    }

    /// Whether `error`, from a send that did not wait, is one that a blocking send would wait out.
    pub(crate) fn is_memory_wait(&self, error: &Error) -> bool {
        matches!(error.kind(), ErrorKind::PoolExhausted | ErrorKind::LockedMemory)
            && self.shortage.wait.is_some()
    }

    /// Ready when the send that last lacked memory is worth trying again, or if there was none.
    #[inline]
    pub(crate) fn poll_memory(&mut self, waker: impl FnOnce() -> Waker) -> Poll<()> {
        if let Some(wait) = &self.shortage.wait
            && self.common.fork_generation.is_current()
        {
            std::task::ready!(wait.poll(&waker()));
            self.shortage.wait = None;
        }
        Poll::Ready(())
    }
}
