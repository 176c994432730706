//! Room for the send that carries an abort's reason, which is the last request of a connection.
//!
//! It needs no credit. The peer keeps one receive in reserve for the finish flag and one for the stop flag, and an
//! end that aborts will never send the flag that it still owes. If it owes neither, the peer has seen both
//! directions end in order, and has no use for a reason.

use ringway_ring::Flags;

use super::SendQueue;

/// The whole immediate of that send. It returns no credits.
pub(crate) const ABORT_REASON_IMMEDIATE: u32 = 1 << 29;

impl SendQueue {
    /// Whether the peer has a receive for the reason, if no other request is posted from now on.
    pub(crate) fn has_receive_for_abort_reason(&self) -> bool {
        !(self.sent_flags.any(Flags::FINISH) && self.sent_flags.any(Flags::STOP))
    }

    /// Takes a slot for the reason's send, which is signaled. Returns false until the peer is ready and a slot
    /// is free.
    pub(crate) fn take_slot_for_abort_reason(&mut self) -> bool {
        self.is_peer_ready && self.free_slots() > 0 && self.take_slot(true)
    }
}
