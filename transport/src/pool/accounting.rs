//! What connections report to their pool about buffers in flight, and each connection's fair share
//! of a shared pool.

use std::cell::Cell;
use std::sync::Weak;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use super::state::Pool;
use super::users::{InFlightState, PoolCounter, PoolUser, ScanKind};
use crate::sys::lock;

/// The shortest time between two scans by `Pool::refresh_counters`, which a send calls when it is
/// over its share.
const REFRESH_PERIOD: Duration = Duration::from_millis(1);

thread_local! {
    static IS_REACTOR_THREAD: Cell<bool> = const { Cell::new(false) };
}

/// Marks the calling thread as one that sends queued buffers, and so must never wait for them.
pub(crate) fn mark_reactor_thread() {
    IS_REACTOR_THREAD.set(true);
}

/// Records which of the pool's lists of users a connection is in. The connection keeps this under
/// the same lock as its buffers in flight.
#[derive(Default)]
pub(crate) struct PoolUserEntry {
    in_all: bool,
    in_recent: bool,
    /// The connection has sent a buffer since the last `ScanKind::Recent` scan.
    sent_since_scan: bool,
}

impl PoolUserEntry {
    /// Call this for each buffer that is put in flight. It adds `user` to the lists that lack it.
    #[inline]
    pub(crate) fn record_send(&mut self, pool: &Pool, user: impl Fn() -> Weak<dyn PoolUser>) {
        self.sent_since_scan = true;
        if !self.in_recent {
            self.in_recent = true;
            pool.0.users.recent.join(user());
        }
        if !self.in_all {
            self.in_all = true;
            pool.0.users.all.join(user());
        }
    }

    /// Returns `in_flight` if the connection stays in the list that is being scanned, and `None` if
    /// it leaves the list.
    #[inline]
    pub(crate) fn record_scan(
        &mut self,
        scan: ScanKind,
        in_flight: InFlightState,
    ) -> Option<InFlightState> {
        match scan {
            ScanKind::Recent => {
                self.in_recent = self.sent_since_scan;
                self.sent_since_scan = false;
                self.in_recent.then_some(in_flight)
            }
            ScanKind::All => {
                self.in_all = in_flight != InFlightState::Nothing;
                self.in_all.then_some(in_flight)
            }
        }
    }
}

/// Counts a buffer that is meant for a send and that no connection has in flight yet, until this
/// guard is dropped. Callers that lack memory then wait for the buffer, and do not fail.
pub(crate) struct PendingSend {
    pool: Pool,
    kind: PendingKind,
}

enum PendingKind {
    Queued,
    Staged,
}

impl PendingSend {
    /// For a buffer that waits in a reactor's queue. It counts as `InFlightState::InTransit`.
    pub(super) fn queued(pool: &Pool) -> Self {
        Self::new(pool, PendingKind::Queued)
    }

    /// For a buffer that is being allocated or filled. It counts as `InFlightState::Staged`.
    pub(crate) fn staged(pool: &Pool) -> Self {
        Self::new(pool, PendingKind::Staged)
    }

    fn new(pool: &Pool, kind: PendingKind) -> Self {
        let pending = Self { pool: pool.clone(), kind };
        // Relaxed: the increment publishes no other data.
        pending.count().fetch_add(1, Ordering::Relaxed);
        pending
    }

    fn count(&self) -> &AtomicUsize {
        match self.kind {
            PendingKind::Queued => &self.pool.0.users.queued,
            PendingKind::Staged => &self.pool.0.users.staged,
        }
    }
}

impl Drop for PendingSend {
    fn drop(&mut self) {
        // Pairs with the acquire loads in `Users::collect_all`.
        self.count().fetch_sub(1, Ordering::Release);
    }
}

impl Pool {
    /// Whether a wait could depend on queued buffers that only the calling thread can send.
    pub(super) fn would_wait_for_this_thread(&self) -> bool {
        IS_REACTOR_THREAD.get() && self.0.users.queued.load(Ordering::Relaxed) > 0
    }

    /// Whether the pool is shared, and would have over a quarter of its limit in flight after `more`
    /// bytes. Below that, no connection can be over its share.
    #[inline]
    pub(crate) fn is_under_pressure(&self, more: usize) -> bool {
        if !self.is_shared() {
            return false;
        }
        let in_flight = self.0.users.counter(PoolCounter::InFlight).load(Ordering::Relaxed);
        in_flight.saturating_add(more) > self.0.limit / 4
    }

    /// The most bytes that a connection may have in transit, given that it has `own` bytes in
    /// transit now. The share is half of the pool while no other connection has anything in transit,
    /// and falls with the square of the part that the others leave.
    pub(crate) fn fair_share(&self, own: usize) -> usize {
        let in_transit = self.0.users.counter(PoolCounter::InTransit).load(Ordering::Relaxed);
        let others = in_transit.saturating_sub(own);
        let left = self.0.limit.saturating_sub(others) as u128;
        (left * left / 2 / self.0.limit.max(1) as u128) as usize
    }

    /// Updates the counters, and so the shares, with what peers have released. It does nothing if
    /// that was done within the last `REFRESH_PERIOD`.
    pub(crate) fn refresh_counters(&self) {
        let mut refreshed_at = lock(&self.0.users.refreshed_at);
        if refreshed_at.is_none_or(|at| at.elapsed() >= REFRESH_PERIOD) {
            *refreshed_at = Some(Instant::now());
            drop(refreshed_at);
            self.collect_returns();
        }
    }
}
