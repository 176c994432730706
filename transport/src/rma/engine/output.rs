//! Issuing transfers, and writing what is due to the peer.
//!
//! Invariant: what the peer can make us send enters the outbox only while that is short. So a peer that does
//! not read cannot make it grow.

use std::time::{Duration, Instant};

use super::{Engine, Phase, STEP_BYTES, STEP_CALLS};
use crate::rma::direct::Direct;
use crate::rma::thread::LINGER_CHECK_PERIOD;
use crate::wire::one_sided::Record;

/// A quarter of the least time for which a close waits.
const HEARTBEAT_PERIOD: Duration = LINGER_CHECK_PERIOD.checked_div(4).unwrap();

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
            if has_room {
                self.notices.write(self.transfers.first_without_effect(), &mut link.outbox);
                link.remotes.write_acknowledgements(&mut link.outbox);
            }
            // The peer waits for our `Close`, and sees nothing of transfers that it does not serve.
            if self.has_peer_closed
                && has_room
                && (has_worked || bytes > 0)
                && self.last_heartbeat.is_none_or(|last| last.elapsed() >= HEARTBEAT_PERIOD)
            {
                self.last_heartbeat = Some(Instant::now());
                link.outbox.push(&Record::NoticeCredit { cost: 0 });
            }
            if let Direct::Files(files) = &mut link.direct {
                for file in files.exports.take_freed() {
                    link.outbox.push(&Record::Retire { file });
                }
            }
            if self.is_closing && self.transfers.is_empty() && !self.notices.has_outgoing() {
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
