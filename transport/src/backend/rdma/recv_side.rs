//! What the receive lock guards: the protocol's [`CompletionHandler`], and the buffers of RDMA reads.
//!
//! This is where work completions enter the protocol. It does not poll: whoever polls the completion queue
//! passes them in, and those of other queue pairs are skipped.

use std::sync::Mutex;
use std::time::Instant;

use super::errors::{completion_error, fatal_verb_error, is_remote_error};
use super::payload_buffers::PayloadBuffers;
use super::proto::{
    Completion, CompletionHandler, ConnEvents, ReadRequest, SendQueue, WorkRequest,
};
use super::send_side::SendSide;
use crate::backend::CommonState;
use crate::error::Error;
use crate::sys::lock;
use crate::sys::verbs::completion::{WorkCompletion, WorkKind};
use crate::sys::verbs::work_queues::WorkQueues;

pub(super) struct RecvSide {
    pub(super) handler: CompletionHandler,
    pub(super) buffers: PayloadBuffers,
    /// The peer's device has refused a request, which has failed the queue pair. The peer has either broken
    /// the protocol or is dying, and `ConnMonitor` waits to see which.
    pub(super) remote_error: Option<Error>,
    /// The send of our abort's reason has completed, or any request has failed.
    pub(super) has_last_request_completed: bool,
}

impl RecvSide {
    #[inline(always)]
    pub(super) fn handle_completions(
        &mut self,
        completions: &mut [WorkCompletion],
        queues: &WorkQueues,
        common: &CommonState,
    ) {
        let tag = queues.queue_pair().tag();
        for completion in completions {
            // Nearly all completions are of this kind, so it is tested first.
            if completion.is_successful_recv(tag) {
                self.handle_recv(completion);
                continue;
            }
            match completion.kind(tag) {
                Some(_) if !completion.is_success() => self.handle_failure(completion, common),
                Some(WorkKind::Read) => self.handle_read(completion, queues),
                Some(WorkKind::Chain) => {
                    queues.handle_chain_completion(completion);
                    self.handler.handle_completion(Completion::Send);
                }
                Some(_) if completion.is_of_abort_reason() => {
                    self.has_last_request_completed = true
                }
                Some(_) => _ = self.handler.handle_completion(Completion::Send),
                None => {}
            }
        }
    }

    #[inline(always)]
    fn handle_recv(&mut self, completion: &WorkCompletion) {
        let Some(immediate) = completion.immediate() else {
            return self.handler.handle_protocol_error(CompletionHandler::malformed_immediate());
        };
        self.handler.handle_completion(Completion::Recv {
            index: completion.recv_index(),
            len: completion.recv_len(),
            immediate,
            is_write: completion.is_recv_of_write(),
        });
    }

    #[inline(never)]
    fn handle_read(&mut self, completion: &mut WorkCompletion, queues: &WorkQueues) {
        self.buffers.handle_read_completion(completion);
        if let Some(copy) = self.handler.handle_completion(Completion::Read) {
            self.buffers.copy_from_bounce_buffer(queues, copy);
        }
    }

    #[cold]
    fn handle_failure(&mut self, completion: &WorkCompletion, common: &CommonState) {
        self.has_last_request_completed = true;
        if self.remote_error.is_some() {
            // The device flushes all requests after the one that was refused, which tells nothing new.
            return;
        }
        if is_remote_error(completion) {
            self.remote_error = Some(completion_error(completion));
            common.task_handle.schedule();
        } else {
            self.handler.handle_error(completion_error(completion));
        }
    }

    /// Posts the free receives, updates the send queue, and posts the control sends and reads that follow
    /// from that. This is where credits are returned to the peer, if no data send does it first.
    #[inline(never)]
    pub(super) fn update_send_side(
        &mut self,
        send_side: &Mutex<SendSide>,
        queues: &WorkQueues,
        common: &CommonState,
    ) {
        if let Err(cause) = queues.post_receives(self.handler.recv_queue.receives_to_post()) {
            self.handler.handle_error(fatal_verb_error("post a receive", cause));
        }
        let send_side = &mut *lock(send_side);
        let events = self.handler.update_send_queue(&mut send_side.queue);
        if events.error.is_some() {
            self.report_abort_reason(queues, common);
        }
        apply_events(events, common);
        if self.buffers.len() > 0 {
            self.update_reads(send_side, common);
        }
        while let Some(request) = self.handler.poll_request(&mut send_side.queue) {
            match request {
                WorkRequest::Send(request) => send_side.post_or_fail(common, request),
                WorkRequest::Read(request) => self.post_read(request, queues, common),
            }
        }
        send_side.schedule_retry(common);
    }

    #[cold]
    fn report_abort_reason(&mut self, queues: &WorkQueues, common: &CommonState) {
        if let Some((index, len)) = self.handler.abort_reason.take() {
            // A reason that is not valid fails the connection.
            let _ = common.set_peer_abort_reason(&queues.copy_received(index, len));
        }
    }

    #[inline(never)]
    fn update_reads(&mut self, send_side: &mut SendSide, common: &CommonState) {
        let reads = &mut self.handler.reads;
        // The protocol drops its payloads when the receiving half has closed.
        self.buffers.truncate(reads.len());
        self.buffers.release_registrations(reads.complete());
        if reads.has_partial_payload()
            && let Some(heartbeat) = reads.poll_heartbeat(&mut send_side.queue, Instant::now())
        {
            send_side.post_or_fail(common, heartbeat);
        }
    }

    /// The caller holds the send lock.
    #[inline(never)]
    fn post_read(&mut self, request: ReadRequest, queues: &WorkQueues, common: &CommonState) {
        // After a failure nothing is posted: see `SendSide::post`.
        if common.fault().is_none()
            && let Err(cause) = self.buffers.post_read(queues, request)
        {
            common.fail(fatal_verb_error("post a send", cause));
        }
    }

    /// The queue pair is gone. Frees the buffers of incomplete payloads, except landing buffers.
    pub(super) fn free_incomplete_payloads(&mut self) {
        self.handler.reads.handle_teardown();
        self.buffers.truncate(self.handler.reads.complete().max(self.buffers.landing_count));
    }
}

#[inline]
fn apply_events(events: ConnEvents, common: &CommonState) {
    let mut error = events.error;
    for _ in 0..events.released_descriptors {
        // Once the peer has stopped, all buffers have been released below, and later credits find none.
        if !common.in_flight().release_oldest() && !common.has_peer_stopped() {
            error.get_or_insert_with(SendQueue::excess_credit);
        }
    }
    if events.has_peer_stopped {
        common.set_peer_stopped();
    }
    if common.has_peer_stopped() {
        common.in_flight().release_from(0);
    }
    // `fail` comes after `set_peer_stopped`, so that an orderly close is never reported as a lost peer.
    if let Some(error) = error {
        common.fail(error);
    }
}
