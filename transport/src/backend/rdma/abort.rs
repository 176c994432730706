//! Getting an abort's reason to the peer. A disconnect carries no data and drops the requests in flight, so the
//! reason goes in a send, and the teardown waits until that has completed.

use std::time::{Duration, Instant};

use super::driver::RdmaDriver;
use super::proto::ABORT_REASON_IMMEDIATE;

/// The longest that the teardown waits. The peer's device acknowledges the send with no help from its process, so
/// this leaves time for one retransmission at the usual timeout, and only a dead link takes it all.
const MAX_WAIT: Duration = Duration::from_secs(1);

pub(super) struct OutgoingReason {
    /// `None` once it has been posted.
    unposted: Option<Vec<u8>>,
    deadline: Instant,
}

impl OutgoingReason {
    /// Posts `reason` if that is possible now. Returns `None` if it will never be.
    pub(super) fn start(driver: &RdmaDriver, reason: &[u8]) -> Option<Self> {
        if !driver.lock_send().queue.has_receive_for_abort_reason() {
            return None;
        }
        let mut this = Self { unposted: Some(reason.into()), deadline: Instant::now() + MAX_WAIT };
        this.try_post(driver).then_some(this)
    }

    /// Call this after polling for completions. Returns whether the teardown must go on waiting.
    pub(super) fn advance(&mut self, driver: &RdmaDriver) -> bool {
        let has_ended = driver.lock_recv().side.has_last_request_completed;
        !has_ended && Instant::now() < self.deadline && self.try_post(driver)
    }

    /// Posts the reason, unless it has been posted or must wait. Returns false if the device refuses it.
    fn try_post(&mut self, driver: &RdmaDriver) -> bool {
        let send_side = &mut *driver.lock_send();
        let Some(resources) = &send_side.resources else { return false };
        let postable = self.unposted.take_if(|_| send_side.queue.take_slot_for_abort_reason());
        postable.is_none_or(|reason| {
            resources.queues.post_abort_reason(&reason, ABORT_REASON_IMMEDIATE).is_ok()
        })
    }
}
