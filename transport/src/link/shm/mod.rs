//! Shared memory.
//!
//! Each direction has a ring that only its writer can write, a few words in a page that both can
//! write, and a Unix socket. The socket carries the pool's chunks, rings the bell of a sleeper that
//! waits on a descriptor, and tells of the peer's death.
//!
//! Invariant: a direction's socket is only ever shut from writer to reader, so the writer sees a full
//! hang-up exactly when the reader has closed it. By then the reader holds none of its buffers, unless
//! it has said so in `lane::KEEPING`.

mod answer;
mod exports;
mod imports;
mod inlet;
mod lane;
mod lease;
mod outlet;
mod setup;

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use exports::Exports;
use lane::Lane;
pub(crate) use lease::Lease;
pub(crate) use outlet::ShmOutlet;
use ringway_ring::{Half, Memory};
use rustix::event::PollFlags;
use rustix::net::{Shutdown, shutdown};
pub(super) use setup::{connect, listen};

use super::{Common, Driver};
use crate::error::{Error, ErrorKind};
use crate::os::descriptors::{OPTIONAL, Permit};
use crate::os::lock;
use crate::os::poll::{HUNG_UP, WaitSet, is_ready};
use crate::service::Next;
use crate::stats::Stats;
use crate::wire::features::Features;

/// How many of the sender's chunks a receiver keeps mapped. A further one replaces the least used.
const CHUNK_TABLE: usize = 256;
/// How long a closed end keeps its sockets for a peer that still has its buffers, before it writes those
/// off. A peer that is reading needs far less.
const RETURN_GRACE: Duration = Duration::from_secs(1);

struct Shm {
    common: Arc<Common>,
    outgoing: Lane,
    incoming: Lane,
    exports: Arc<Exports>,
    /// When `RETURN_GRACE` ends, once it has begun.
    grace: Mutex<Option<(Instant, Permit)>>,
    doorbells: AtomicU64,
}

impl Shm {
    fn new(common: Arc<Common>, outgoing: Lane, incoming: Lane) -> Arc<Self> {
        let releases_chunks = common.terms.features.contains(Features::CHUNK_RELEASE);
        Arc::new(Self {
            common,
            exports: Exports::new(releases_chunks.then(|| outgoing.words.clone())),
            outgoing,
            incoming,
            grace: Mutex::default(),
            doorbells: AtomicU64::new(0),
        })
    }

    fn releases_chunks(&self) -> bool {
        self.common.terms.features.contains(Features::CHUNK_RELEASE)
    }

    /// Ends the loans of a connection that is over, or gives the time until which to wait for them.
    /// Those that the peer may still read are written off, so that it holds only memory of ours.
    fn end_loans(&self) -> Option<Instant> {
        // Read first: the peer's words are final only if it had closed before.
        let closed = self.outgoing.is_closed();
        self.reclaim();
        let mut loans = self.common.loans();
        if closed {
            // Pairs with the release store in `Leases::announce_kept`.
            let keeps = self.outgoing.words.load(lane::KEEPING, Ordering::Acquire) != 0;
            let first = if keeps && self.releases_chunks() { loans.received() } else { 0 };
            loans.end_from(first);
        }
        let mut grace = lock(&self.grace);
        if loans.count() == 0 {
            self.exports.retire_all();
        } else {
            let aborted =
                self.common.fault().is_some_and(|fault| fault.kind() == ErrorKind::Aborted);
            let reusable = self.common.pool.is_shared() || loans.has_shared_payloads();
            if grace.is_none() && reusable && !aborted {
                *grace =
                    Permit::new(&OPTIONAL).map(|permit| (Instant::now() + RETURN_GRACE, permit));
            }
            if let Some((until, _)) = grace.as_ref().filter(|(until, _)| Instant::now() < *until) {
                return Some(*until);
            }
            self.exports.forget_all();
        }
        loans.write_off();
        *grace = None;
        None
    }

    fn note_stop(&self) {
        // Pairs with the release store in `ShmInlet::stop`.
        if self.outgoing.words.load(lane::STOPPED, Ordering::Acquire) != 0 {
            self.common.note_peer_stopped();
        }
    }

    #[cold]
    fn lose_peer(&self) {
        self.note_stop();
        self.common.lose_peer("its process ended, or it aborted the connection");
    }
}

impl Driver for Shm {
    fn reclaim(&self) {
        let words = &self.outgoing.words;
        self.note_stop();
        // Read first: the count below is final only if the reader had stopped before.
        let stopped = self.common.peer_stopped();
        let mut loans = self.common.loans();
        if loans.count() == 0 {
            return;
        }
        if let Err(error) = loans.set_received(words.load(lane::RECEIVED, Ordering::Relaxed)) {
            self.common.fail(error);
        }
        // Pairs with the release in `Lease::drop`.
        let flips = words.load(lane::RELEASED, Ordering::Acquire);
        let released = flips ^ std::mem::replace(&mut loans.flips, flips);
        if !loans.end(released) {
            self.common.fail(Error::protocol("back a buffer that it was not lent"));
        }
        if stopped {
            let received = loans.received();
            loans.end_from(received);
        }
    }

    fn attend(&self, waits: &mut WaitSet) -> Option<Instant> {
        if is_ready(&self.incoming.socket, HUNG_UP) || self.outgoing.is_closed() {
            self.lose_peer();
        }
        waits.add(self.incoming.socket.clone(), HUNG_UP);
        waits.add(self.outgoing.socket.clone(), PollFlags::empty());
        None
    }

    fn undelivered(&self) -> Option<u64> {
        // The peer has the ring mapped, and the chunks wait on its socket.
        self.attend(&mut WaitSet::default());
        None
    }

    fn hang_up(&self, waits: &mut WaitSet) -> Next {
        // These fail only if the peer is gone already.
        let _ = shutdown(&self.outgoing.socket, Shutdown::Write);
        let _ = shutdown(&self.incoming.socket, Shutdown::Read);
        self.outgoing.rouse(Half::Send);
        self.incoming.rouse(Half::Receive);
        let Some(until) = self.end_loans() else { return Next::Done };
        // A peer that closed after the look in `end_loans` is noticed when the time is up.
        if !self.outgoing.is_closed() {
            waits.add(self.outgoing.socket.clone(), PollFlags::empty());
        }
        Next::Wait(Some(until))
    }

    fn count(&self, stats: &mut Stats) {
        stats.doorbells = self.doorbells.load(Ordering::Relaxed);
        let page = rustix::param::page_size();
        // The ring that it writes, with its odd last page, and the page of shared words.
        stats.ring_bytes = (self.common.terms.ring_size + 2 * page) as u64;
    }
}
