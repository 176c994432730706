//! Shared memory.
//!
//! Each direction has a ring that only its writer can write, a few words in a page that both can
//! write, and a Unix socket. The socket carries the pool's chunks, rings the bell of a sleeper that
//! waits on a descriptor, and tells of the peer's death.
//!
//! Invariant: a direction's socket is only ever shut from writer to reader, so the writer sees a full
//! hang-up exactly when the reader has closed it, and by then the reader holds none of its buffers.

mod answer;
mod inlet;
mod lane;
mod outlet;
mod setup;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

pub(crate) use inlet::Lease;
use lane::Lane;
pub(crate) use outlet::ShmOutlet;
use ringway_ring::{Half, Memory};
use rustix::event::PollFlags;
use rustix::net::{Shutdown, shutdown};
pub(super) use setup::{connect, listen};

use super::{Common, Driver};
use crate::error::Error;
use crate::os::poll::{HUNG_UP, WaitSet, is_ready};
use crate::service::{Next, next_beat};
use crate::stats::Stats;

/// How many of the sender's chunks a receiver keeps mapped. A further one replaces the least used.
const CHUNK_TABLE: usize = 256;
/// How often a closed end looks whether the peer has dropped the last of its buffers.
const HOLD_CHECK: Duration = Duration::from_secs(1);

struct Shm {
    common: Arc<Common>,
    outgoing: Lane,
    incoming: Lane,
    doorbells: AtomicU64,
}

impl Shm {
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
        loans.received = words.load(lane::RECEIVED, Ordering::Relaxed);
        // Pairs with the release in `Lease::drop`.
        let flips = words.load(lane::RELEASED, Ordering::Acquire);
        let released = flips ^ std::mem::replace(&mut loans.flips, flips);
        if !loans.end(released) {
            self.common.fail(Error::protocol("back a buffer that it was not lent"));
        }
        if stopped {
            let received = loans.received;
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
        self.reclaim();
        let mut loans = self.common.loans();
        if self.outgoing.is_closed() {
            loans.end_from(0);
        }
        if loans.count() == 0 {
            return Next::Done;
        }
        waits.add(self.outgoing.socket.clone(), PollFlags::empty());
        Next::Wait(next_beat(HOLD_CHECK))
    }

    fn count(&self, stats: &mut Stats) {
        stats.doorbells = self.doorbells.load(Ordering::Relaxed);
        let page = rustix::param::page_size();
        // The ring that it writes, with its odd last page, and the page of shared words.
        stats.ring_bytes = (self.common.terms.ring_size + 2 * page) as u64;
    }
}
