//! Issuing transfers, and writing what is due to the peer.
//!
//! Invariant: what the peer can make us send enters the outbox only while that is short. So a peer that does
//! not read cannot make it grow.

use super::{Engine, Phase, STEP_BYTES, STEP_CALLS};
use crate::rma::direct::Direct;
use crate::wire::one_sided::Record;

impl Engine {
    /// Returns whether it has done anything.
    pub(super) fn write_output(&mut self) -> bool {
        let Phase::Connected(link) = &mut self.phase else { return false };
        let mut has_worked = false;
        if let Direct::Verbs(port) = &mut link.direct {
            while port.chains.collect() {
                self.transfers.finish_chain();
                has_worked = true;
            }
        }

        let queued_before = link.outbox.len();
        // Each of the two gets a turn, so that neither end's transfers starve the other's.
        let has_room = queued_before < STEP_BYTES;
        let mut bytes = self.transfers.issue(&mut link.direct, &mut link.outbox, has_room);
        if has_room {
            bytes += link.served.write(&mut link.outbox);
        }
        self.counters.bytes += bytes as u64;
        while let Some(grant) = self.transfers.pop_completed() {
            link.remotes.end_transfer(grant);
            self.counters.count_completion();
            has_worked = true;
        }

        if !self.has_sent_close {
            self.notices.write_released(self.transfers.first_without_effect(), &mut link.outbox);
            if has_room {
                link.remotes.write_acknowledgements(&mut link.outbox);
                self.notices.write_credit(&mut link.outbox);
            }
            if let Direct::Files(files) = &mut link.direct {
                for file in files.exports.take_freed() {
                    link.outbox.push(&Record::Retire { file });
                }
            }
            if self.is_closing && self.transfers.is_empty() {
                link.outbox.push(&Record::Close);
                self.has_sent_close = true;
            }
        }
        has_worked |= bytes > 0 || link.outbox.len() > queued_before;

        let goal = link.outbox.len().saturating_sub(STEP_BYTES);
        for _ in 0..STEP_CALLS {
            if !link.stream.write(&mut link.outbox) {
                break;
            }
            has_worked = true;
            if link.outbox.len() <= goal {
                break;
            }
        }

        if self.has_sent_close && self.has_peer_closed && link.outbox.len() == 0 {
            link.stream.handle_orderly_end();
            self.end();
            has_worked = true;
        }
        self.counters.steps += u64::from(has_worked);
        has_worked
    }
}
