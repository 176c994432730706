//! What the send lock guards: the protocol's [`SendQueue`], and the right to post to the send queue.

use std::sync::Arc;

use ringway_ring::Flags;

use super::errors::fatal_verb_error;
use super::proto::{RemoteAddress, SendOpcode, SendQueue, SendRequest};
use super::resources::Resources;
use crate::backend::CommonState;
use crate::backend::coalesce::FlushTimer;
use crate::error::Result;
use crate::sys::verbs::work_queues::{SendWr, WrOpcode};

pub(super) struct SendSide {
    pub(super) queue: SendQueue,
    pub(super) flush_timer: FlushTimer,
    /// `None` after teardown.
    pub(super) resources: Option<Arc<Resources>>,
    /// Where the peer's ring starts, in write-ring mode.
    pub(super) peer_ring: RemoteAddress,
}

impl SendSide {
    /// Posts a request that the protocol has returned. An error has failed the connection.
    #[inline(always)]
    pub(super) fn post(&self, common: &CommonState, request: SendRequest) -> Result<()> {
        // After a failure an earlier request may be missing, so the peer must not get a later one.
        let (Some(resources), None) = (&self.resources, common.fault()) else {
            return Err(common.send_error());
        };
        let wr = SendWr {
            opcode: match request.opcode {
                SendOpcode::SendWithImmediate => WrOpcode::SendWithImm,
                SendOpcode::WriteWithImmediate => WrOpcode::WriteWithImm,
                SendOpcode::Write => WrOpcode::Write,
            },
            remote: self.peer_ring.offset_by(request.bytes.start).into(),
            bytes: request.bytes,
            immediate: request.immediate,
            is_signaled: request.is_signaled,
            is_solicited: request.is_solicited,
        };
        let posted = resources.queues.post_send(wr);
        posted.map_err(|cause| common.fail(fatal_verb_error("post a send", cause)))
    }

    /// Posts a request whose failure no caller needs, since `common` records it.
    #[inline(never)]
    pub(super) fn post_or_fail(&self, common: &CommonState, request: SendRequest) {
        let _ = self.post(common, request);
    }

    /// Posts the deferred frames, if there are any. An error has failed the connection.
    pub(super) fn post_deferred(&mut self, common: &CommonState) -> Result<()> {
        self.queue.send_deferred().map_or(Ok(()), |request| self.post(common, request))
    }

    /// For the background thread: posts the frames that a sender has deferred before it paused.
    pub(super) fn end_congestion(&mut self, common: &CommonState) {
        self.flush_timer.reset();
        if let Some(request) = self.queue.end_congestion() {
            self.post_or_fail(common, request);
        }
    }

    /// Sends `flags` to the peer, now or as soon as the send queue has a slot.
    pub(super) fn send_flags(&mut self, common: &CommonState, flags: Flags) {
        self.queue.queue_flags(flags);
        self.post_pending(common);
    }

    /// Posts the sends that were held back, and a control send if one is due.
    pub(super) fn post_pending(&mut self, common: &CommonState) {
        while let Some(request) = self.queue.poll_send() {
            self.post_or_fail(common, request);
        }
        self.schedule_retry(common);
    }

    /// If a control send has found no slot, has the background thread poll until it finds one.
    #[inline]
    pub(super) fn schedule_retry(&mut self, common: &CommonState) {
        if self.queue.take_retry_request() {
            common.task_handle.schedule();
        }
    }
}
