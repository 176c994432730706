//! How much may be on its way to a lossy subscriber. What is on its way can no longer be replaced by newer
//! samples, so this is far less than the connection could hold.
//!
//! The publisher marks a sample as a *checkpoint* after each `step` of bytes, and the subscriber acknowledges
//! checkpoints. Nothing is sent while `MAX_CHECKPOINTS` are unacknowledged.

use ringway::{Backend, Info};

use crate::record::MAX_CHECKPOINTS;

/// At most what a record takes in the ring beside its topic and payload.
const RECORD_OVERHEAD: usize = 32;

pub(super) struct Window {
    /// A quarter of the ring, so that the ring has room for a whole window and then for `BEHIND_RECORD`.
    step: usize,
    /// The most that one pooled payload counts as.
    max_pooled_cost: usize,
    since_checkpoint: usize,
    checkpoints: u64,
}

impl Window {
    pub(super) fn new(info: &Info) -> Self {
        let step = info.ring_size / 4;
        // On shared memory a stale pooled sample costs only its memory. Elsewhere it must be transferred.
        let max_pooled_cost = if info.backend == Backend::Shm { step / 4 } else { step };
        Self { step, max_pooled_cost, since_checkpoint: 0, checkpoints: 0 }
    }

    /// How many checkpoints have been sent.
    pub(super) fn checkpoints(&self) -> u64 {
        self.checkpoints
    }

    #[inline(always)]
    pub(super) fn is_open(&self, acknowledged: u64) -> bool {
        self.checkpoints - acknowledged < MAX_CHECKPOINTS
    }

    #[inline(always)]
    pub(super) fn cost(&self, topic: &[u8], payload_len: usize, is_pooled: bool) -> usize {
        let payload = if is_pooled { payload_len.min(self.max_pooled_cost) } else { payload_len };
        RECORD_OVERHEAD + topic.len() + payload
    }

    /// Whether the next sample is a checkpoint, if it has this cost.
    #[inline(always)]
    pub(super) fn is_checkpoint(&self, cost: usize) -> bool {
        self.since_checkpoint + cost >= self.step
    }

    #[inline(always)]
    pub(super) fn record_send(&mut self, cost: usize) {
        if self.is_checkpoint(cost) {
            self.checkpoints += 1;
            self.since_checkpoint = 0;
        } else {
            self.since_checkpoint += cost;
        }
    }
}
