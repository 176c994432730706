//! The state that both halves of one end share, and its `Driver`.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use crossbeam_utils::CachePadded;
use ringway_ring::{Half, Memory};
use rustix::event::PollFlags;
use rustix::net::{Shutdown, shutdown};

use super::abort_reason;
use super::exports::Exports;
use super::lane::{self, Lane};
use super::release::take_released;
use crate::backend::{CommonState, Driver};
use crate::background::TaskStatus;
use crate::error::{Error, ErrorKind, Result};
use crate::stats::Stats;
use crate::sys::linux::descriptors::{OPTIONAL, Permit};
use crate::sys::linux::poll::{HUNG_UP, WaitSet, is_ready};
use crate::sys::linux::unix::PeerFd;
use crate::sys::lock;
use crate::wire::features::Features;

/// How long a closed end keeps its sockets open for a peer that still holds its buffers, before it
/// writes those buffers off. A peer that is reading needs far less time.
const RELEASE_GRACE: Duration = Duration::from_secs(1);

pub(super) struct Shm {
    pub(super) common: Arc<CommonState>,
    pub(super) outgoing: Lane,
    pub(super) incoming: Lane,
    pub(super) exports: Arc<Exports>,
    /// When `RELEASE_GRACE` ends, once it has begun, and the permit for keeping the sockets open.
    grace: Mutex<Option<(Instant, Permit)>>,
    /// The peer's region socket, if the receiving half has come across it. See `port`.
    pub(super) region_socket: Mutex<Option<PeerFd>>,
    /// How often the sending half has woken the peer, for `Stats`. Accesses are relaxed.
    pub(super) doorbells: AtomicU64,
    /// The ring position after the last flush, for `Stats`. Accesses are relaxed. It is padded, since the
    /// receiving half reads the other fields.
    pub(super) flushed_to: CachePadded<AtomicU64>,
}

impl Shm {
    pub(super) fn new(common: Arc<CommonState>, outgoing: Lane, incoming: Lane) -> Arc<Self> {
        let releases_chunks = common.params.features.contains(Features::CHUNK_RELEASE);
        Arc::new(Self {
            common,
            exports: Exports::new(releases_chunks.then(|| outgoing.words.clone())),
            outgoing,
            incoming,
            grace: Mutex::default(),
            region_socket: Mutex::default(),
            doorbells: AtomicU64::new(0),
            flushed_to: CachePadded::default(),
        })
    }

    pub(super) fn releases_chunks(&self) -> bool {
        self.common.params.features.contains(Features::CHUNK_RELEASE)
    }

    /// Disposes of the in-flight buffers of a connection that has ended, or returns the time until
    /// which to wait for their release. Buffers that the peer may still read are written off, so
    /// that the peer never sees their memory reused.
    fn settle_in_flight(&self) -> Option<Instant> {
        // Read before the peer's words, which are final only if the peer had already closed.
        let is_closed = self.outgoing.is_closed();
        self.release_completed();
        let mut in_flight = self.common.in_flight();
        if is_closed {
            // Pairs with the release store in `PeerBufs::announce_kept`.
            let peer_keeps_buffers =
                self.outgoing.words.load(lane::KEEPING, Ordering::Acquire) != 0;
            let first_unused =
                if peer_keeps_buffers && self.releases_chunks() { in_flight.received() } else { 0 };
            in_flight.release_from(first_unused);
        }
        let mut grace = lock(&self.grace);
        if in_flight.count() == 0 {
            self.exports.retire_all();
        } else {
            let is_aborted =
                self.common.fault().is_some_and(|fault| fault.kind() == ErrorKind::Aborted);
            // Only a shared pool, or the application through a view, could reuse the buffers.
            let is_worth_waiting = self.common.pool.is_shared() || in_flight.has_shared_payloads();
            if grace.is_none() && is_worth_waiting && !is_aborted {
                *grace =
                    Permit::new(&OPTIONAL).map(|permit| (Instant::now() + RELEASE_GRACE, permit));
            }
            if let Some((until, _)) = &*grace
                && Instant::now() < *until
            {
                return Some(*until);
            }
            self.exports.forget_all();
        }
        in_flight.write_off();
        *grace = None;
        None
    }

    fn check_peer_stopped(&self) {
        // Pairs with the release store in `ShmRecv::stop`.
        if self.outgoing.words.load(lane::STOPPED, Ordering::Acquire) != 0 {
            self.common.set_peer_stopped();
        }
    }

    fn check_abort_reason(&self) -> Result<()> {
        if !self.common.params.features.contains(Features::ABORT_REASON) {
            return Ok(());
        }
        let reason = abort_reason::read(&self.incoming.words)?;
        reason.map_or(Ok(()), |reason| self.common.set_peer_abort_reason(&reason))
    }

    #[cold]
    pub(super) fn fail_peer_lost(&self) {
        self.check_peer_stopped();
        if let Err(error) = self.check_abort_reason() {
            self.common.fail(error);
        }
        self.common.fail_peer_lost("its process ended, or it aborted the connection");
    }
}

impl Driver for Shm {
    fn release_completed(&self) {
        let words = &self.outgoing.words;
        self.check_peer_stopped();
        // Read before `RECEIVED`, which is final only if the peer's receiver had already stopped.
        let has_stopped = self.common.has_peer_stopped();
        let mut in_flight = self.common.in_flight();
        if in_flight.count() == 0 {
            return;
        }
        if let Err(error) = in_flight.set_received(words.load(lane::RECEIVED, Ordering::Relaxed)) {
            self.common.fail(error);
        }
        let released = take_released(words, &mut in_flight.last_release_word);
        if !in_flight.release(released) {
            self.common.fail(Error::protocol("back a buffer that it was not lent"));
        }
        if has_stopped {
            let received = in_flight.received();
            in_flight.release_from(received);
        }
    }

    fn run_background(&self, waits: &mut WaitSet) -> Option<Instant> {
        if is_ready(&self.incoming.socket, HUNG_UP) || self.outgoing.is_closed() {
            self.fail_peer_lost();
        }
        waits.add(self.incoming.socket.clone(), HUNG_UP);
        waits.add(self.outgoing.socket.clone(), PollFlags::empty());
        None
    }

    fn delivery_progress(&self) -> Option<u64> {
        // Nothing is left to deliver: the peer has the ring mapped, and the chunks' files wait on
        // its socket. This call only checks whether the peer is lost.
        self.run_background(&mut WaitSet::default());
        None
    }

    fn send_abort_reason(&self, reason: &[u8]) {
        abort_reason::write(&self.outgoing.words, reason);
    }

    fn shut_down(&self, waits: &mut WaitSet) -> TaskStatus {
        // These fail only if the peer is gone already.
        let _ = shutdown(&self.outgoing.socket, Shutdown::Write);
        let _ = shutdown(&self.incoming.socket, Shutdown::Read);
        self.outgoing.wake_local(Half::Send);
        self.incoming.wake_local(Half::Receive);
        let Some(until) = self.settle_in_flight() else { return TaskStatus::Done };
        // A peer that closed after the check in `settle_in_flight` is noticed when the grace period
        // ends.
        if !self.outgoing.is_closed() {
            waits.add(self.outgoing.socket.clone(), PollFlags::empty());
        }
        TaskStatus::Wait(Some(until))
    }

    fn fill_stats(&self, stats: &mut Stats) {
        stats.doorbells = self.doorbells.load(Ordering::Relaxed);
        let cursor = self.outgoing.words.load(lane::CURSOR, Ordering::Relaxed);
        stats.backlog_bytes = self.flushed_to.load(Ordering::Relaxed).saturating_sub(cursor);
        let page = rustix::param::page_size();
        // The ring that this end writes, with its partly used last page, and the page of shared
        // words.
        stats.ring_bytes = (self.common.params.ring_size + 2 * page) as u64;
    }
}
