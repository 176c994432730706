//! Where completions are handled. Either half may poll for them, so what they report is recorded here
//! for both.
//!
//! The driver takes these steps in order:
//!
//! 1. `handle_completion`, for each completion of a poll.
//! 2. If `needs_update`: it posts `RecvQueue::receives_to_post`, and calls `update_send_queue`.
//! 3. It posts what `Reads::poll_heartbeat` and `poll_request` return.
//!
//! Invariant: the receive that a control send has consumed is posted again before that send's credits
//! are applied. That bounds the number of control sends in flight by the reserve of receives.

use ringway_ring::{Credit, Flags, Immediate, Wakeups};

use super::reads::{BounceCopy, ReadLimits, Reads};
use super::recv_queue::RecvQueue;
use super::send_queue::{ABORT_REASON_IMMEDIATE, SendQueue};
use super::sizes::Sizes;
use super::work::{Completion, WorkRequest};
use crate::error::{Error, ErrorKind, Result};
use crate::wire::handshake::{Params, RdmaMode};

pub(crate) struct CompletionHandler {
    pub(crate) recv_queue: RecvQueue,
    pub(crate) reads: Reads,
    /// Whether the peer's frames come by RDMA write. Its empty requests are sends in both modes.
    frames_are_writes: bool,
    reader: ReaderState,
    peer: PeerState,
    /// Whether frames need no check but their length: the reader is `Reading`, and the peer `Sending`.
    is_streaming: bool,
    /// `RecvQueue::arrived_bytes` after the last urgent send.
    urgent_until: u64,
    update: SendQueueUpdate,
    /// Which halves the completions concern that have been handled since the last `take_wakeups`.
    wakeups: Wakeups,
    /// The index of the receive that holds the reason of the peer's abort, and the reason's length. The driver
    /// takes it when `update_send_queue` returns an error.
    pub(crate) abort_reason: Option<(u16, usize)>,
}

/// The state of our receiving half.
#[derive(Clone, Copy, PartialEq, Eq)]
enum ReaderState {
    Reading,
    /// The half has closed, and reads are still in flight. The stop flag has to wait for them, since the
    /// peer reuses its buffers when it gets that flag.
    Stopping,
    Stopped,
}

/// The state of the peer's sending half.
#[derive(Clone, Copy, PartialEq, Eq)]
enum PeerState {
    /// Nothing has arrived yet.
    Silent,
    Sending,
    Finished,
    /// It has broken the protocol or aborted, so nothing more from it is accepted.
    Invalid {
        had_finished: bool,
    },
}

/// What completions have reported for the send queue. It is collected so that the driver takes the send
/// lock once for a whole poll, and not at all for plain frames.
#[derive(Default)]
struct SendQueueUpdate {
    /// Whether any other field is set, or a control send's receive waits to be posted again.
    is_needed: bool,
    credit: Credit,
    flags: Flags,
    heartbeats: u64,
    send_completions: u32,
    error: Option<Error>,
}

/// What the driver must tell the rest of the connection, in this order.
#[must_use]
pub(crate) struct ConnEvents {
    /// The peer has read this many of the oldest buffers in flight.
    pub(crate) released_descriptors: u32,
    /// The peer's receiving half has closed in order.
    pub(crate) has_peer_stopped: bool,
    pub(crate) error: Option<Error>,
}

impl CompletionHandler {
    /// `allocated` follows from our offer, which may be larger than the agreed `params`.
    pub(crate) fn new(params: Params, allocated: Sizes, read_limits: ReadLimits) -> Self {
        Self {
            recv_queue: RecvQueue::new(params, allocated),
            reads: Reads::new(allocated.bounce_buffer_len, read_limits),
            frames_are_writes: params.mode == RdmaMode::WriteRing,
            reader: ReaderState::Reading,
            peer: PeerState::Silent,
            is_streaming: false,
            urgent_until: 0,
            update: SendQueueUpdate::default(),
            wakeups: Wakeups::default(),
            abort_reason: None,
        }
    }

    #[inline(always)]
    pub(crate) fn handle_completion(&mut self, completion: Completion) -> Option<BounceCopy> {
        match completion {
            Completion::Recv { index, len, immediate, is_write } => {
                if let Err(error) = self.handle_recv(index, len, immediate, is_write) {
                    self.handle_protocol_error(error);
                }
                None
            }
            Completion::Send => {
                self.count_send_completion();
                None
            }
            Completion::Read => {
                self.count_send_completion();
                self.reads.handle_completion()
            }
        }
    }

    #[inline]
    fn count_send_completion(&mut self) {
        self.update.is_needed = true;
        self.update.send_completions += 1;
    }

    #[inline(always)]
    fn handle_recv(
        &mut self,
        index: u16,
        len: usize,
        immediate: u32,
        is_write: bool,
    ) -> Result<()> {
        let Some(immediate) = Immediate::from_bits(immediate) else {
            return Err(self.handle_final_recv(index, len, immediate, is_write));
        };
        let is_plain = immediate.flags() == Flags::NONE && len > 0;
        if !(is_plain && self.is_streaming && is_write == self.frames_are_writes) {
            return self.handle_unusual_recv(index, len, immediate, is_write);
        }
        self.collect_credit(immediate);
        self.wakeups.receive = true;
        self.recv_queue.handle_frames(index, len)
    }

    /// A receive whose immediate has bits beyond the credits and the flags. Returns the error that it ends
    /// the connection with.
    #[cold]
    fn handle_final_recv(
        &mut self,
        index: u16,
        len: usize,
        immediate: u32,
        is_write: bool,
    ) -> Error {
        let is_invalid = matches!(self.peer, PeerState::Invalid { .. });
        if immediate != ABORT_REASON_IMMEDIATE || is_write || is_invalid {
            return Self::malformed_immediate();
        }
        self.abort_reason = Some((index, len));
        Error::new(ErrorKind::PeerLost, "the peer aborted the connection")
    }

    /// A receive that has a flag or no bytes, or that arrives while `is_streaming` is false.
    #[inline(never)]
    fn handle_unusual_recv(
        &mut self,
        index: u16,
        len: usize,
        immediate: Immediate,
        is_write: bool,
    ) -> Result<()> {
        let has_frames = len > 0;
        let has_right_opcode = is_write == (has_frames && self.frames_are_writes);
        if !has_right_opcode || matches!(self.peer, PeerState::Invalid { .. }) {
            return Err(Self::malformed_immediate());
        }
        self.collect_credit(immediate);
        let flags = immediate.flags();
        let is_control = flags.any(Flags::CONTROL);
        if has_frames && (is_control || self.peer == PeerState::Finished) {
            return Err(Error::protocol("data where none may be"));
        }

        if is_control {
            self.recv_queue.free_control_receive(index);
        } else if has_frames && self.reader == ReaderState::Reading {
            if flags.any(Flags::WRAP) {
                self.recv_queue.handle_wrap()?;
            }
            self.recv_queue.handle_frames(index, len)?;
        } else {
            self.recv_queue.free_data_receive(index);
        }

        if flags.any(Flags::URGENT) {
            self.urgent_until = self.recv_queue.arrived_bytes();
        }
        if flags.any(Flags::FINISH) {
            self.peer = PeerState::Finished;
        } else if self.peer == PeerState::Silent {
            self.peer = PeerState::Sending;
        }
        self.is_streaming = self.reader == ReaderState::Reading && self.peer == PeerState::Sending;

        let is_urgent = flags.any(Flags::URGENT | Flags::FINISH);
        self.wakeups.urgent |= is_urgent;
        self.wakeups.receive |= has_frames || is_urgent;
        self.update.is_needed = true;
        self.update.flags = self.update.flags | flags;
        if !has_frames && !is_control {
            self.update.heartbeats += 1;
        }
        Ok(())
    }

    #[inline(always)]
    fn collect_credit(&mut self, immediate: Immediate) {
        if let Some(credit) = immediate.credit() {
            self.update.is_needed = true;
            self.update.credit.ring += credit.ring;
            self.update.credit.receives += credit.receives;
            self.update.credit.descriptors += credit.descriptors;
        }
    }

    /// The error for a receive whose opcode or immediate is not valid.
    #[cold]
    pub(crate) fn malformed_immediate() -> Error {
        Error::protocol("a malformed notice")
    }

    /// The peer has broken the protocol, or has sent the reason of its abort.
    #[cold]
    pub(crate) fn handle_protocol_error(&mut self, error: Error) {
        self.peer = PeerState::Invalid { had_finished: self.has_peer_finished() };
        self.is_streaming = false;
        self.handle_error(error);
    }

    /// A request has failed. The first error comes back from `update_send_queue`.
    #[cold]
    pub(crate) fn handle_error(&mut self, error: Error) {
        self.update.is_needed = true;
        self.update.error.get_or_insert(error);
    }

    #[inline]
    pub(crate) fn needs_update(&self) -> bool {
        self.update.is_needed || self.recv_queue.should_return_credits()
    }

    /// Applies to `send_queue` what completions have reported, and adds what the reader has freed to its
    /// pending credits. The driver has just posted `RecvQueue::receives_to_post`.
    #[inline]
    pub(crate) fn update_send_queue(&mut self, send_queue: &mut SendQueue) -> ConnEvents {
        self.recv_queue.move_to_pending_credits(&mut send_queue.pending_credits);
        let mut events =
            ConnEvents { released_descriptors: 0, has_peer_stopped: false, error: None };
        if self.update.is_needed {
            self.apply_update(send_queue, &mut events);
        }
        if self.reader == ReaderState::Stopping && self.reads.cancel() {
            self.reader = ReaderState::Stopped;
            send_queue.queue_flags(Flags::STOP);
        }
        if self.reads.has_incomplete() {
            let complete = self.reads.collect_complete();
            send_queue.pending_credits.descriptors += complete;
            self.wakeups.receive |= complete > 0;
        }
        events
    }

    #[inline]
    fn apply_update(&mut self, send_queue: &mut SendQueue, events: &mut ConnEvents) {
        let update = std::mem::take(&mut self.update);
        self.wakeups.send = true;
        events.error = update.error;
        events.has_peer_stopped = update.flags.any(Flags::STOP);
        send_queue.peer_progress += update.heartbeats;
        send_queue.peer_wants_stall_reports |= update.flags.any(Flags::REPORT_STALLS);
        for _ in 0..update.send_completions {
            send_queue.handle_completion();
        }
        if update.credit != Credit::default() {
            match send_queue.handle_credit(update.credit) {
                Ok(()) => events.released_descriptors = update.credit.descriptors,
                Err(error) => _ = events.error.get_or_insert(error),
            }
        }
        if self.peer != PeerState::Silent {
            send_queue.handle_peer_ready();
        }
    }

    /// The next request to post after `update_send_queue`. Control sends come first, so that the release
    /// of a payload does not queue behind long reads.
    #[inline]
    pub(crate) fn poll_request(&mut self, send_queue: &mut SendQueue) -> Option<WorkRequest> {
        if let Some(request) = send_queue.poll_send() {
            return Some(WorkRequest::Send(request));
        }
        if !self.reads.has_incomplete() {
            return None;
        }
        self.reads.poll_read(send_queue).map(WorkRequest::Read)
    }

    #[inline]
    pub(crate) fn take_wakeups(&mut self) -> Wakeups {
        std::mem::take(&mut self.wakeups)
    }

    /// Our receiving half has closed. The driver must update the send queue next.
    pub(crate) fn stop_reading(&mut self) {
        self.reader = ReaderState::Stopping;
        self.is_streaming = false;
        self.recv_queue.discard();
    }

    /// Whether the stop flag still waits for reads in flight.
    pub(crate) fn is_stopping(&self) -> bool {
        self.reader == ReaderState::Stopping
    }

    pub(crate) fn has_peer_finished(&self) -> bool {
        matches!(self.peer, PeerState::Finished | PeerState::Invalid { had_finished: true })
    }

    /// Whether an urgent send lies ahead of a reader that has read so many bytes of frames.
    pub(crate) fn has_urgent_after(&self, bytes_read: u64) -> bool {
        self.urgent_until > bytes_read
    }
}
