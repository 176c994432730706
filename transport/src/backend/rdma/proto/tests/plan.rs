//! What one simulation does.

use fastrand::Rng;

use crate::backend::rdma::proto::ReadLimits;
use crate::wire::features::Features;
use crate::wire::handshake::{Params, RdmaMode};

#[derive(Debug)]
pub(super) struct Plan {
    pub(super) params: Params,
    /// The client, then the accepting side.
    pub(super) ends: [EndPlan; 2],
}

#[derive(Clone, Copy, Debug)]
pub(super) struct EndPlan {
    /// This end has offered, and allocated, sizes so many times the agreed ones.
    offer_factor: u16,
    pub(super) messages: u64,
    /// The lengths of ring messages are cut to the longest that the ring takes.
    pub(super) max_small_len: usize,
    pub(super) max_large_len: usize,
    pub(super) large_percent: u8,
    pub(super) urgent_percent: u8,
    /// How often a message is flushed at once, and not batched with the next.
    pub(super) flush_percent: u8,
    /// Whether the frames of such a flush may be deferred.
    pub(super) coalesces: bool,
    /// How often a payload's buffer cannot be registered.
    pub(super) bounce_percent: u8,
    pub(super) read_limits: ReadLimits,
    /// Whether the application gives buffers ahead, so that more payloads are read at once.
    pub(super) has_landing_buffers: bool,
    pub(super) wants_stall_reports: bool,
    /// The receiving half makes no call until the sending half has finished.
    pub(super) receives_after_sending: bool,
    /// The receiving half closes after this many messages.
    pub(super) stops_after: Option<u64>,
}

impl Plan {
    pub(super) fn random(rng: &mut Rng) -> Self {
        let ring_size: usize = 1 << rng.u32(12..=17);
        let params = Params {
            mode: if rng.bool() { RdmaMode::WriteRing } else { RdmaMode::SendReceive },
            ring_size,
            buffer_size: 1 << rng.u32(9..=(ring_size / 8).ilog2()),
            receives: (8 + random_len(rng, 504)) as u16,
            ..default_params()
        };
        let mut ends = [EndPlan::random(rng), EndPlan::random(rng)];
        // If both ends sent everything first, the deadlock would be their own.
        ends[rng.usize(..2)].receives_after_sending = rng.u8(..4) == 0;
        Self { params, ends }
    }
}

impl EndPlan {
    pub(super) fn offer(&self, agreed: Params) -> Params {
        Params {
            ring_size: agreed.ring_size * usize::from(self.offer_factor),
            buffer_size: agreed.buffer_size * usize::from(self.offer_factor),
            receives: agreed.receives * self.offer_factor,
            ..agreed
        }
    }

    fn random(rng: &mut Rng) -> Self {
        let percent = |rng: &mut Rng| [0, 5, 50, 100][rng.usize(..4)];
        let messages = rng.u64(0..300);
        Self {
            offer_factor: [1, 1, 2, 4][rng.usize(..4)],
            messages,
            max_small_len: random_len(rng, 128 << 10),
            max_large_len: random_len(rng, 16 << 20),
            large_percent: percent(rng),
            urgent_percent: percent(rng),
            flush_percent: percent(rng),
            coalesces: rng.u8(..4) > 0,
            bounce_percent: percent(rng),
            read_limits: ReadLimits {
                depth: [1, 2, 4, 16][rng.usize(..4)],
                max_last_len: if rng.bool() { 256 } else { usize::MAX },
            },
            has_landing_buffers: rng.bool(),
            wants_stall_reports: rng.bool(),
            receives_after_sending: false,
            stops_after: if rng.u8(..8) == 0 { Some(rng.u64(..=messages)) } else { None },
        }
    }
}

pub(super) fn default_params() -> Params {
    Params {
        mode: RdmaMode::WriteRing,
        ring_size: 128 << 10,
        buffer_size: 4 << 10,
        max_in_flight: 16 << 20,
        receives: 128,
        max_message: 1 << 30,
        features: Features::NONE,
    }
}

/// A number up to `max`. Each order of magnitude is equally likely, and so is `max` itself.
pub(super) fn random_len(rng: &mut Rng, max: usize) -> usize {
    let bits = rng.u32(0..=(max + 1).ilog2() + 2);
    rng.usize(..1 << bits).min(max)
}
