//! Payloads that the application reads in the sender's pages.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use ringway_ring::{Half, Memory};

use super::lane::{self, Lane, LaneWords};
use super::release::release_slot;
use crate::sys::linux::pages::PeerPages;
use crate::sys::linux::process::ForkGeneration;
use crate::sys::linux::unix::UnixSocket;
use crate::wire::descriptor::Descriptor;
use crate::wire::features::Features;
use crate::wire::handshake::Params;

/// `PeerBufs::total` has the bytes above this many bits, and the count below.
const COUNT_BITS: u32 = 16;

/// What the application holds of one sender's pool. It may outlive the connection.
pub(super) struct PeerBufs {
    words: LaneWords,
    socket: Weak<UnixSocket>,
    /// A sender without `Features::CHUNK_RELEASE` reuses its buffers once this socket is closed.
    kept_open: Option<Arc<UnixSocket>>,
    /// A mere count, which orders nothing.
    total: AtomicU64,
    max_in_flight: usize,
    fork_generation: ForkGeneration,
}

impl PeerBufs {
    pub(super) fn new(
        incoming: &Lane,
        params: &Params,
        fork_generation: ForkGeneration,
    ) -> Arc<Self> {
        let socket = &incoming.socket;
        Arc::new(Self {
            words: incoming.words.clone(),
            socket: Arc::downgrade(socket),
            kept_open: (!params.features.contains(Features::CHUNK_RELEASE)).then(|| socket.clone()),
            total: AtomicU64::new(0),
            max_in_flight: params.max_in_flight,
            fork_generation,
        })
    }

    #[inline]
    pub(super) fn lease(self: &Arc<Self>, pages: PeerPages, slot: u8) -> PeerBuf {
        let lease = PeerBuf { pages, slot, leases: self.clone() };
        self.total.fetch_add(lease.weight(), Ordering::Relaxed);
        lease
    }

    /// To be called after the last `lease`, and before the socket is closed.
    pub(super) fn announce_kept(&self) {
        if self.fork_generation.is_current()
            && self.kept_open.is_none()
            && self.total.load(Ordering::Relaxed) > 0
        {
            // Pairs with the acquire load in `Shm::end_loans`.
            self.words.store(lane::KEEPING, 1, Ordering::Release);
        }
    }
}

/// A payload in the sender's pages. Dropping it gives the buffer back.
pub(crate) struct PeerBuf {
    pages: PeerPages,
    slot: u8,
    leases: Arc<PeerBufs>,
}

impl PeerBuf {
    #[inline]
    pub(crate) fn bytes(&self) -> &[u8] {
        self.pages.bytes(0..self.pages.len())
    }

    pub(super) fn copy_to(&self, to: &mut [u8]) {
        self.pages.copy_out(0, to);
    }

    /// Whether the application holds half of what the sender may lend, besides this one.
    pub(crate) fn is_over_hold_limit(&self) -> bool {
        let others = self.leases.total.load(Ordering::Relaxed) - self.weight();
        (others >> COUNT_BITS) as usize >= self.leases.max_in_flight / 2
            || (others % (1 << COUNT_BITS)) as usize >= Descriptor::SLOTS / 2
    }

    fn weight(&self) -> u64 {
        (self.pages.len() as u64) << COUNT_BITS | 1
    }
}

impl Drop for PeerBuf {
    fn drop(&mut self) {
        let PeerBufs { words, socket, total, fork_generation, .. } = &*self.leases;
        if !fork_generation.is_current() {
            return;
        }
        total.fetch_sub(self.weight(), Ordering::Relaxed);
        if let Some(sleep) = release_slot(words, self.slot)
            && let Some(socket) = socket.upgrade()
        {
            lane::wake(words, &socket, Half::Send, sleep);
        }
    }
}
