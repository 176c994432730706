//! The connections that have buffers of a pool out, and each one's share of it.
//!
//! Invariant: a connection is in `all` from its first loan until a scan finds it with none. So no cost
//! here grows with the number of connections that have nothing out.

use std::cell::Cell;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, Weak};
use std::time::{Duration, Instant};

use super::Pool;
use super::chunk::push_pruned;
use crate::sys::lock;

/// How often at most a send that is over its share has all connections scanned.
const RECOUNT_PERIOD: Duration = Duration::from_millis(1);

/// How far away the furthest buffer on loan is.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum InFlightState {
    Nothing,
    /// It is being made or filled for a send, and is not on loan yet.
    Staged,
    /// A peer's application has it, and may keep it.
    Received,
    InTransit,
}

/// The two sums of capacity that a shared pool keeps. Each counts a buffer once, however many loans it has.
#[derive(Clone, Copy)]
pub(crate) enum PoolCounter {
    InFlight,
    /// Those that some peer has not received yet.
    InTransit,
}

thread_local! {
    static SERVES_QUEUES: Cell<bool> = const { Cell::new(false) };
}

/// Says that the calling thread sends queued buffers, and so must never wait for them.
pub(crate) fn mark_reactor_thread() {
    SERVES_QUEUES.set(true);
}

/// One of a pool's two lists of connections.
#[derive(Clone, Copy)]
pub(crate) enum ScanKind {
    /// Those that have sent a buffer since the scan before.
    Recent,
    All,
}

/// A connection, as its pool sees it.
pub(crate) trait PoolUser: Send + Sync {
    /// Takes back the buffers that the peer is done with. Returns what [`PoolUserEntry::record_scan`] does.
    fn collect_returns(&self, scan: ScanKind) -> Option<InFlightState>;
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

#[derive(Default)]
struct List {
    /// Locked throughout a scan, which takes the locks of each connection.
    members: Mutex<Vec<Weak<dyn PoolUser>>>,
    /// Apart from `members`, since a connection joins while it holds a lock of its own.
    joining: Mutex<Vec<Weak<dyn PoolUser>>>,
}

impl List {
    #[cold]
    fn join(&self, borrower: Weak<dyn PoolUser>) {
        push_pruned(&mut lock(&self.joining), borrower);
    }

    fn scan(&self, scan: ScanKind) -> InFlightState {
        let mut members = lock(&self.members);
        members.append(&mut lock(&self.joining));
        let mut furthest = InFlightState::Nothing;
        members.retain(|borrower| {
            let lent = borrower.upgrade().and_then(|borrower| borrower.collect_returns(scan));
            furthest = furthest.max(lent.unwrap_or(InFlightState::Nothing));
            lent.is_some()
        });
        furthest
    }
}

#[derive(Default)]
pub(super) struct Borrowers {
    recent: List,
    all: List,
    /// Buffers that wait in a reactor's queues, and buffers that are being made or filled for a send.
    queued: AtomicUsize,
    staged: AtomicUsize,
    /// By `PoolCounter`. They order nothing.
    tallies: [AtomicUsize; 2],
    recounted: Mutex<Option<Instant>>,
}

impl Borrowers {
    #[inline]
    pub(super) fn tally(&self, tally: PoolCounter) -> &AtomicUsize {
        &self.tallies[tally as usize]
    }

    /// Takes back what is likely to have come back, at a cost that each send has paid for.
    pub(super) fn collect_recent(&self) {
        self.recent.scan(ScanKind::Recent);
    }

    /// Takes back all that peers are done with, and tells of the rest.
    pub(super) fn collect_all(&self) -> InFlightState {
        // Read first: a buffer stops being pending only once it is on loan or back in the pool. These
        // pair with the release in `PendingSend::drop`.
        let pending = if self.queued.load(Ordering::Acquire) > 0 {
            InFlightState::InTransit
        } else if self.staged.load(Ordering::Acquire) > 0 {
            InFlightState::Staged
        } else {
            InFlightState::Nothing
        };
        pending.max(self.all.scan(ScanKind::All))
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
    /// Takes back all that peers are done with, and tells of the rest.
    pub(crate) fn collect_returns(&self) -> InFlightState {
        self.0.borrowers.collect_all()
    }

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
                > self.limit() / 4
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
        let left = self.limit().saturating_sub(others) as u128;
        (left * left / 2 / self.limit().max(1) as u128) as usize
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
