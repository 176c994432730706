//! What a `Config` means on one back end: the parameters that an end offers, and its pool.

use ringway_ring::CreditLimits;

use crate::address::Backend;
use crate::config::Config;
use crate::pool::Pool;
use crate::sys::linux::descriptors::refill_spares;
use crate::wire::features::Features;
use crate::wire::handshake::{Handshake, HandshakeKind, MAX_IN_FLIGHT_SIZES, Params, RdmaMode};

impl Config {
    /// What this end offers.
    pub(crate) fn params(&self, backend: Backend, peer_mode: RdmaMode) -> Params {
        let asked = backend.properties().has_modes && self.rdma_mode != RdmaMode::WriteRing;
        let mode = if asked { self.rdma_mode } else { peer_mode };
        let buffer_size = self.receive_buffer_size.min(self.ring_size / 8);
        let receives = match mode {
            // They cost no memory; this keeps a card's own queues well under the ring's size.
            RdmaMode::WriteRing => (self.ring_size / 1024).max(12),
            // Enough that credits add under a tenth to the posts.
            RdmaMode::SendReceive => self.ring_size / buffer_size * 3 / 2,
        };
        // What a shared-memory peer keeps is bounded by this, and must leave the pool some room.
        let limit = self.pool.as_ref().map_or(self.pool_limit, Pool::limit);
        let max_in_flight =
            self.max_in_flight.min(1 << (limit / 2).max(*MAX_IN_FLIGHT_SIZES.start()).ilog2());
        let features = if backend.properties().maps_peer_pool {
            Features::CHUNK_RELEASE
        } else {
            Features::NONE
        };
        Params {
            mode,
            ring_size: self.ring_size,
            buffer_size,
            max_in_flight,
            receives: CreditLimits::new(receives as u32).receives() as u16,
            max_message: self.max_message_size,
            features: features.union(Features::RECORDS),
        }
    }

    /// A client's greeting. It offers records only if it has some, since they cost a round trip.
    pub(crate) fn request(&self, backend: Backend, mode: RdmaMode) -> Handshake {
        let mut params = self.params(backend, mode);
        if self.features.is_empty() {
            params.features = params.features.difference(Features::RECORDS);
        }
        Handshake::new(HandshakeKind::Request, params, &self.user_data)
    }

    /// The pool for a new connection.
    pub(crate) fn pool_for(&self, backend: Backend) -> Pool {
        let needs_files = backend.properties().maps_peer_pool;
        if needs_files {
            refill_spares();
        }
        match &self.pool {
            Some(pool) => {
                pool.mark_shared(needs_files);
                pool.clone()
            }
            None => Pool::new_private(self.pool_limit, self.pool_idle_timeout, needs_files),
        }
    }
}
