//! What connections report to their pool about buffers in flight, and each connection's share.

use std::cell::Cell;
use std::sync::Weak;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use super::state::Pool;
use super::users::{InFlightState, PoolCounter, PoolUser, ScanKind};
use crate::sys::lock;

/// How often at most a send that is over its share has all connections scanned.
const RECOUNT_PERIOD: Duration = Duration::from_millis(1);

thread_local! {
    static SERVES_QUEUES: Cell<bool> = const { Cell::new(false) };
}

/// Says that the calling thread sends queued buffers, and so must never wait for them.
pub(crate) fn mark_reactor_thread() {
    SERVES_QUEUES.set(true);
}

/// Which lists a connection is in. It lies under the lock of that connection's loans.
#[derive(Default)]
pub(crate) struct PoolUserEntry {
    in_all: bool,
    in_recent: bool,
    lent_since_scan: bool,
}

impl PoolUserEntry {
    /// To be called with each new loan.
    #[inline]
    pub(crate) fn record_send(&mut self, pool: &Pool, borrower: impl Fn() -> Weak<dyn PoolUser>) {
        self.lent_since_scan = true;
        if !self.in_recent {
            self.in_recent = true;
            pool.0.borrowers.recent.join(borrower());
        }
        if !self.in_all {
            self.in_all = true;
            pool.0.borrowers.all.join(borrower());
        }
    }

    /// Gives `lent` back if the connection stays in the list that is being scanned.
    #[inline]
    pub(crate) fn record_scan(
        &mut self,
        scan: ScanKind,
        lent: InFlightState,
    ) -> Option<InFlightState> {
        match scan {
            ScanKind::Recent => {
                self.in_recent = std::mem::take(&mut self.lent_since_scan);
                self.in_recent.then_some(lent)
            }
            ScanKind::All => {
                self.in_all = lent != InFlightState::Nothing;
                self.in_all.then_some(lent)
            }
        }
    }
}

/// Counts a buffer as lent while it is on its way to a connection.
pub(crate) struct PendingSend {
    pool: Pool,
    queued: bool,
}

impl PendingSend {
    pub(super) fn queued(pool: &Pool) -> Self {
        Self::new(pool, true)
    }

    pub(crate) fn staged(pool: &Pool) -> Self {
        Self::new(pool, false)
    }

    fn new(pool: &Pool, queued: bool) -> Self {
        let pending = Self { pool: pool.clone(), queued };
        pending.count().fetch_add(1, Ordering::Relaxed);
        pending
    }

    fn count(&self) -> &AtomicUsize {
        let borrowers = &self.pool.0.borrowers;
        if self.queued { &borrowers.queued } else { &borrowers.staged }
    }
}

impl Drop for PendingSend {
    fn drop(&mut self) {
        self.count().fetch_sub(1, Ordering::Release);
    }
}

impl Pool {
    pub(super) fn would_wait_for_this_thread(&self) -> bool {
        SERVES_QUEUES.get() && self.0.borrowers.queued.load(Ordering::Relaxed) > 0
    }

    /// Whether peers would pin over a quarter of a shared pool with `more` bytes. Below that, no
    /// connection can be over its share.
    #[inline]
    pub(crate) fn is_under_pressure(&self, more: usize) -> bool {
        self.is_shared()
            && self
                .0
                .borrowers
                .tally(PoolCounter::InFlight)
                .load(Ordering::Relaxed)
                .saturating_add(more)
                > self.0.limit / 4
    }

    /// The most that a connection may have on its way, of which it has `own` bytes. It is half of the pool
    /// while no other connection has anything on its way, and falls with the square of what they leave.
    pub(crate) fn fair_share(&self, own: usize) -> usize {
        let others = self
            .0
            .borrowers
            .tally(PoolCounter::InTransit)
            .load(Ordering::Relaxed)
            .saturating_sub(own);
        let left = self.0.limit.saturating_sub(others) as u128;
        (left * left / 2 / self.0.limit.max(1) as u128) as usize
    }

    /// Brings the shares up to date with what peers have given back.
    pub(crate) fn refresh_counters(&self) {
        let mut recounted = lock(&self.0.borrowers.recounted);
        if recounted.is_none_or(|at| at.elapsed() >= RECOUNT_PERIOD) {
            *recounted = Some(Instant::now());
            drop(recounted);
            self.collect_returns();
        }
    }
}
