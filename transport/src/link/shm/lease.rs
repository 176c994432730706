//! Payloads that the application reads in the sender's pages.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use ringway_ring::{Half, Memory};

use super::Shm;
use super::lane::{self, bell};
use crate::os::pages::Pages;
use crate::os::process::Birth;
use crate::os::unix::UnixSocket;
use crate::wire::descriptor::Descriptor;

/// `Leases::total` has the bytes above this many bits, and the count below.
const COUNT_BITS: u32 = 16;

/// What the application holds of one sender's pool. It may outlive the connection.
pub(super) struct Leases {
    words: Pages,
    socket: Weak<UnixSocket>,
    /// A sender without `Features::CHUNK_RELEASE` reuses its buffers once this socket is closed.
    kept_open: Option<Arc<UnixSocket>>,
    /// A mere count, which orders nothing.
    total: AtomicU64,
    allowance: usize,
    birth: Birth,
}

impl Leases {
    pub(super) fn new(shm: &Shm) -> Arc<Self> {
        let socket = &shm.incoming.socket;
        Arc::new(Self {
            words: shm.incoming.words.clone(),
            socket: Arc::downgrade(socket),
            kept_open: (!shm.releases_chunks()).then(|| socket.clone()),
            total: AtomicU64::new(0),
            allowance: shm.common.terms.allowance,
            birth: shm.common.birth,
        })
    }

    #[inline]
    pub(super) fn lease(self: &Arc<Self>, pages: Pages, slot: u8) -> Lease {
        let lease = Lease { pages, slot, leases: self.clone() };
        self.total.fetch_add(lease.weight(), Ordering::Relaxed);
        lease
    }

    /// To be called after the last `lease`, and before the socket is closed.
    pub(super) fn announce_kept(&self) {
        if self.birth.is_here()
            && self.kept_open.is_none()
            && self.total.load(Ordering::Relaxed) > 0
        {
            // Pairs with the acquire load in `Shm::end_loans`.
            self.words.store(lane::KEEPING, 1, Ordering::Release);
        }
    }
}

/// A payload in the sender's pages. Dropping it gives the buffer back.
pub(crate) struct Lease {
    pages: Pages,
    slot: u8,
    leases: Arc<Leases>,
}

impl Lease {
    #[inline]
    pub(crate) fn bytes(&self) -> &[u8] {
        self.pages.lend(0..self.pages.len())
    }

    pub(super) fn copy_to(&self, to: &mut [u8]) {
        self.pages.copy_out(0, to);
    }

    /// Whether the application holds half of what the sender may lend, besides this one.
    pub(crate) fn is_excess(&self) -> bool {
        let others = self.leases.total.load(Ordering::Relaxed) - self.weight();
        (others >> COUNT_BITS) as usize >= self.leases.allowance / 2
            || (others % (1 << COUNT_BITS)) as usize >= Descriptor::SLOTS / 2
    }

    fn weight(&self) -> u64 {
        (self.pages.len() as u64) << COUNT_BITS | 1
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let Leases { words, socket, total, birth, .. } = &*self.leases;
        if !birth.is_here() {
            return;
        }
        total.fetch_sub(self.weight(), Ordering::Relaxed);
        // Pairs with the acquire load in `Shm::reclaim`.
        words.word(lane::RELEASED).fetch_xor(1 << self.slot, Ordering::Release);
        if let Some(sleep) = bell(Half::Send).ring(words, true)
            && let Some(socket) = socket.upgrade()
        {
            lane::wake(words, &socket, Half::Send, sleep);
        }
    }
}
