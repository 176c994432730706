//! What a `Config` means on one back end: the parameters that an end offers, and its pool.

use ringway_ring::CreditLimits;

use crate::address::Backend;
use crate::config::Config;
use crate::pool::Pool;
use crate::sys::linux::descriptors::refill_spares;
use crate::wire::features::Features;
use crate::wire::handshake::{MAX_IN_FLIGHT_SIZES, Params, RdmaMode};

impl Config {
    /// The parameters that this end offers. The mode is `peer_mode`, unless this end asks for
    /// another mode than the default.
    pub(crate) fn params(&self, backend: Backend, peer_mode: RdmaMode) -> Params {
        let forces_mode = backend.properties().has_modes && self.rdma_mode != RdmaMode::WriteRing;
        let mode = if forces_mode { self.rdma_mode } else { peer_mode };
        let buffer_size = self.receive_buffer_size.min(self.ring_size / 8);
        let receives = match mode {
            // These receives have no buffers. The divisor keeps the device's own queues much
            // smaller than the ring.
            RdmaMode::WriteRing => (self.ring_size / 1024).max(12),
            // With this many receives, control sends for credits add under a tenth to the posts.
            RdmaMode::SendReceive => self.ring_size / buffer_size * 3 / 2,
        };
        // `max_in_flight` bounds what a shared-memory peer can keep, and that must leave room in
        // the pool.
        let pool_limit = self.pool.as_ref().map_or(self.pool_limit, Pool::limit);
        let half_of_pool = (pool_limit / 2).max(*MAX_IN_FLIGHT_SIZES.start());
        let max_in_flight = self.max_in_flight.min(1 << half_of_pool.ilog2());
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
            features: features
                .union(Features::RECORDS)
                .union(Features::ONE_SIDED)
                .union(Features::ABORT_REASON),
        }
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
            None => {
                let pool = Pool::new_private(self.pool_limit, self.pool_idle_timeout, needs_files);
                pool.set_huge_pages(self.pool_huge_pages);
                pool
            }
        }
    }
}
