//! Payloads that the application reads in the sender's pages, with no copy.
//!
//! Invariant: each `PeerBuf` releases its slot once, on drop, and never from a forked child.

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

/// How many low bits of `PeerBufs::total` hold the count.
const COUNT_BITS: u32 = 16;

/// The buffers of one sender's pool that the application holds. They may outlive the connection.
pub(super) struct PeerBufs {
    words: LaneWords,
    socket: Weak<UnixSocket>,
    /// A sender without `Features::CHUNK_RELEASE` reuses its buffers once this socket is closed.
    kept_open: Option<Arc<UnixSocket>>,
    /// The held bytes, shifted left by `COUNT_BITS`, plus the number of held buffers. A total of zero lets
    /// the sender reuse every buffer, so it is ordered after the reads of them.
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

    /// Counts the payload in `pages` as held until the result is dropped.
    #[inline]
    pub(super) fn hold(self: &Arc<Self>, pages: PeerPages, slot: u8) -> PeerBuf {
        let peer_buf = PeerBuf { pages, slot, peer_bufs: self.clone() };
        self.total.fetch_add(peer_buf.share_of_total(), Ordering::Relaxed);
        peer_buf
    }

    /// Tells the sender if any buffer is still held. Call this after the last `hold`, and before
    /// the socket is closed.
    pub(super) fn announce_kept(&self) {
        if self.fork_generation.is_current()
            && self.kept_open.is_none()
            // Pairs with the release in `PeerBuf::drop`.
            && self.total.load(Ordering::Acquire) > 0
        {
            // Pairs with the acquire load in `Shm::settle_in_flight`.
            self.words.store(lane::KEEPING, 1, Ordering::Release);
        }
    }
}

/// A payload in the sender's pages. Dropping it releases the sender's buffer.
pub(crate) struct PeerBuf {
    pages: PeerPages,
    slot: u8,
    peer_bufs: Arc<PeerBufs>,
}

impl PeerBuf {
    #[inline]
    pub(crate) fn bytes(&self) -> &[u8] {
        self.pages.bytes(0..self.pages.len())
    }

    pub(super) fn copy_to(&self, to: &mut [u8]) {
        self.pages.copy_out(0, to);
    }

    /// Whether the application holds half of the bytes or of the slots that the sender may have in
    /// flight, not counting this buffer.
    pub(crate) fn is_over_hold_limit(&self) -> bool {
        let others = self.peer_bufs.total.load(Ordering::Relaxed) - self.share_of_total();
        (others >> COUNT_BITS) as usize >= self.peer_bufs.max_in_flight / 2
            || (others % (1 << COUNT_BITS)) as usize >= Descriptor::SLOTS / 2
    }

    fn share_of_total(&self) -> u64 {
        (self.pages.len() as u64) << COUNT_BITS | 1
    }
}

impl Drop for PeerBuf {
    fn drop(&mut self) {
        let PeerBufs { words, socket, total, fork_generation, .. } = &*self.peer_bufs;
        if !fork_generation.is_current() {
            return;
        }
        // Pairs with the acquire load in `announce_kept`.
        total.fetch_sub(self.share_of_total(), Ordering::Release);
        if let Some(sleep) = release_slot(words, self.slot)
            && let Some(socket) = socket.upgrade()
        {
            lane::wake(words, &socket, Half::Send, sleep);
        }
    }
}
