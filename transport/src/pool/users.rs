//! A pool's *users*: the connections that have its buffers in flight. The pool scans them to take
//! back the buffers that their peers have released.
//!
//! Invariant: a connection is in `Users::all` from its first zero-copy send until a scan finds it
//! with no buffer in flight. So no cost here grows with the number of connections that have none.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, Weak};
use std::time::Instant;

use super::weak_list::push_pruned;
use crate::sys::lock;

/// The state of the buffers that a connection or a pool has in flight. For several buffers it is
/// the greatest of their states, so `InTransit` means that at least one is in transit.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum InFlightState {
    /// No buffer is in flight.
    Nothing,
    /// The buffer is being allocated or filled for a send, and is not in flight yet.
    Staged,
    /// A peer's application has received the buffer, and may keep it.
    Received,
    /// A peer has yet to receive the buffer.
    InTransit,
}

/// The two sums of buffer capacity that a shared pool keeps. Each counts a buffer once, however many
/// sends have it in flight.
#[derive(Clone, Copy)]
pub(crate) enum PoolCounter {
    /// All buffers in flight.
    InFlight,
    /// The buffers in flight that some peer has not received yet.
    InTransit,
}

/// Which of a pool's two lists of connections is scanned.
#[derive(Clone, Copy)]
pub(crate) enum ScanKind {
    /// The connections that have sent a buffer since the previous scan of this list.
    Recent,
    /// All connections that may have a buffer in flight.
    All,
}

/// A connection, as its pool sees it.
pub(crate) trait PoolUser: Send + Sync {
    /// Takes back the buffers that the peer has released. Returns the result of
    /// [`PoolUserEntry::record_scan`](super::PoolUserEntry::record_scan).
    fn collect_returns(&self, scan: ScanKind) -> Option<InFlightState>;
}

/// A pool, as a protection domain or a wait for memory sees it. Those cannot name `Pool`, which
/// depends on them.
pub(super) trait CollectReturns: Send + Sync {
    /// Takes back all buffers that peers have released, and returns the state of the rest.
    fn collect_returns(&self) -> InFlightState;
}

#[derive(Default)]
pub(super) struct UserList {
    /// Locked throughout a scan, which takes the locks of each connection.
    members: Mutex<Vec<Weak<dyn PoolUser>>>,
    /// The connections that have joined since the last scan. A connection joins while it holds a
    /// lock of its own, so locking `members` instead could deadlock with a scan.
    joining: Mutex<Vec<Weak<dyn PoolUser>>>,
}

impl UserList {
    #[cold]
    pub(super) fn join(&self, user: Weak<dyn PoolUser>) {
        push_pruned(&mut lock(&self.joining), user);
    }

    /// Collects the returns of each member, and removes the members that leave the list.
    fn scan(&self, scan: ScanKind) -> InFlightState {
        let mut members = lock(&self.members);
        members.append(&mut lock(&self.joining));
        let mut combined = InFlightState::Nothing;
        members.retain(|user| {
            let Some(user) = user.upgrade() else { return false };
            let Some(in_flight) = user.collect_returns(scan) else { return false };
            combined = combined.max(in_flight);
            true
        });
        combined
    }
}

/// The users of one pool, and the counts of what they have in flight.
#[derive(Default)]
pub(super) struct Users {
    pub(super) recent: UserList,
    pub(super) all: UserList,
    /// How many buffers wait in a reactor's queues. See `PendingSend`.
    pub(super) queued: AtomicUsize,
    /// How many buffers are being allocated or filled for a send. See `PendingSend`.
    pub(super) staged: AtomicUsize,
    /// Bytes, indexed by `PoolCounter`. They publish no other data, so all accesses are relaxed.
    counters: [AtomicUsize; 2],
    /// When `Pool::refresh_counters` last scanned all connections.
    pub(super) refreshed_at: Mutex<Option<Instant>>,
}

impl Users {
    #[inline]
    pub(super) fn counter(&self, counter: PoolCounter) -> &AtomicUsize {
        &self.counters[counter as usize]
    }

    /// Takes back the released buffers of the connections that have sent recently, which are the
    /// likeliest to have any. Only a send keeps a connection in that list, so the cost is amortised
    /// over the sends.
    pub(super) fn collect_recent(&self) {
        self.recent.scan(ScanKind::Recent);
    }

    /// Takes back all buffers that peers have released, and returns the state of the rest.
    pub(super) fn collect_all(&self) -> InFlightState {
        // The counts are read before the scan. A buffer stops being pending only once it is in
        // flight or back in the pool, so no buffer is missed by both. The acquire loads pair with
        // the release in `PendingSend::drop`.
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
