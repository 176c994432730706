//! The send-queue slots of one-sided transfers, whose requests are posted in chains.
//!
//! A chain is posted only when there is room for a whole one, so that each doorbell takes many requests. Two
//! fit in the queue, so that the device has work while the next is made.

use super::SendQueue;
use crate::backend::rdma::proto::sizes::RESERVED_SLOTS;

/// The slots that chains leave free: those that data sends leave, one for a data send, and one for deferred
/// frames.
const KEPT_SLOTS: u64 = RESERVED_SLOTS as u64 + 2;

impl SendQueue {
    /// How many requests the next chain may have, up to `max_len`. If that is 0, a completion is due.
    pub(crate) fn room_for_chain(&self, max_len: usize) -> usize {
        if self.held_back.is_some() {
            return 0;
        }
        let whole = ((self.depth - KEPT_SLOTS) / 2).min(max_len as u64);
        let room = self.free_slots().saturating_sub(KEPT_SLOTS);
        // Only a later signaled request frees the slots of unsignaled sends.
        if room >= whole || self.signaled.is_empty() { room.min(whole) as usize } else { 0 }
    }

    /// Takes the slots of a chain of `len` requests, of which the last is signaled.
    pub(crate) fn take_chain_slots(&mut self, len: usize) {
        self.requests += len as u64;
        self.record_signaled();
    }
}
