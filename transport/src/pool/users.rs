//! The connections that have buffers of a pool out.
//!
//! Invariant: a connection is in `all` from its first loan until a scan finds it with none. So no cost
//! here grows with the number of connections that have nothing out.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, Weak};
use std::time::Instant;

use super::weak_list::push_pruned;
use crate::sys::lock;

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

/// A pool, as it is seen by the files below `state`: a protection domain, and a wait for memory.
pub(super) trait CollectReturns: Send + Sync {
    /// Takes back all that peers are done with, and tells of the rest.
    fn collect_returns(&self) -> InFlightState;
}

#[derive(Default)]
pub(super) struct List {
    /// Locked throughout a scan, which takes the locks of each connection.
    members: Mutex<Vec<Weak<dyn PoolUser>>>,
    /// Apart from `members`, since a connection joins while it holds a lock of its own.
    joining: Mutex<Vec<Weak<dyn PoolUser>>>,
}

impl List {
    #[cold]
    pub(super) fn join(&self, borrower: Weak<dyn PoolUser>) {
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
    pub(super) recent: List,
    pub(super) all: List,
    /// Buffers that wait in a reactor's queues, and buffers that are being made or filled for a send.
    pub(super) queued: AtomicUsize,
    pub(super) staged: AtomicUsize,
    /// By `PoolCounter`. They order nothing.
    tallies: [AtomicUsize; 2],
    pub(super) recounted: Mutex<Option<Instant>>,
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
