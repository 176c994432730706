//! One end: the protocol, called as the driver calls it, under an application that checks its messages.
//!
//! A half that cannot go on sleeps, as on the completion channel. It runs again only if a completion
//! waits or `Wakeups` names it, so a lost wake-up shows as a deadlock.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Instant;

use fastrand::Rng;
use ringway_ring::{Flags, HEADER_LEN, Header, Kind, Look, Reader, Writer, frame_size};

use super::device::{Device, Words};
use super::plan::{EndPlan, random_len};
use crate::backend::rdma::proto::reads::Reads;
use crate::backend::rdma::proto::{
    CompletionHandler, ReadRequest, ReadTarget, RecvWindow, RemoteAddress, SendQueue, SendRequest,
    SendWindow, Sizes, WorkRequest,
};
use crate::wire::handshake::{Params, RdmaMode};

/// A descriptor here is the message's number and its length.
const DESCRIPTOR_LEN: usize = 16;
/// Keeps the number of reads through the bounce buffer small.
const MAX_BOUNCED_LEN: usize = 64 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum HalfState {
    Running,
    Asleep,
    Closed,
}

#[derive(Clone, Copy)]
struct TestMessage {
    number: u64,
    len: usize,
    is_large: bool,
}

/// A large message of ours that the peer has not released.
struct InFlightPayload {
    message: TestMessage,
    bytes_read: usize,
}

pub(super) struct End {
    plan: EndPlan,
    rng: Rng,
    max_small_len: usize,
    pub(super) device: Device,
    pub(super) send_queue: SendQueue,
    handler: CompletionHandler,
    pub(super) now: Instant,
    /// The background thread has been asked to poll until a control send finds a slot.
    pub(super) is_retry_scheduled: bool,

    pub(super) sender: HalfState,
    send_window: SendWindow,
    writer: Writer,
    /// The message that was refused, and is tried again.
    next_message: Option<TestMessage>,
    has_urgent_frame: bool,
    in_flight: VecDeque<InFlightPayload>,
    pub(super) has_peer_stopped: bool,
    pub(super) sent: u64,

    pub(super) receiver: HalfState,
    recv_window: RecvWindow,
    reader: Reader,
    /// The number of the message that the application borrows from the ring, and its place.
    borrowed: Option<(u64, Range<usize>)>,
    pub(super) received: u64,
    pub(super) has_seen_finish: bool,
}

fn pattern(number: u64, offset: usize) -> u64 {
    (number << 32 | offset as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

fn assert_pattern(memory: &Words, number: u64, place: &Range<usize>) {
    for offset in (0..place.len()).step_by(8) {
        let word = memory.get(place.start + offset);
        assert_eq!(word, pattern(number, offset), "message {number} is corrupt at {offset}");
    }
}

impl End {
    pub(super) fn new(
        params: Params,
        plan: EndPlan,
        is_client: bool,
        rng: Rng,
        now: Instant,
    ) -> Self {
        let sizes = Sizes::new(plan.offer(params));
        let longest_in_ring = match params.mode {
            RdmaMode::WriteRing => params.ring_size / 4,
            RdmaMode::SendReceive => params.buffer_size - HEADER_LEN,
        };
        let mut send_queue = SendQueue::new(params, sizes.send_depth, is_client);
        if plan.wants_stall_reports {
            send_queue.queue_flags(Flags::REPORT_STALLS);
        }
        Self {
            plan,
            rng,
            max_small_len: plan.max_small_len.min(longest_in_ring),
            device: Device::new(sizes, plan.read_limits.depth, !is_client),
            send_queue,
            handler: CompletionHandler::new(params, sizes, plan.read_limits),
            now,
            is_retry_scheduled: false,
            sender: HalfState::Running,
            send_window: SendWindow::new(params),
            writer: Writer::default(),
            next_message: None,
            has_urgent_frame: false,
            in_flight: VecDeque::new(),
            has_peer_stopped: false,
            sent: 0,
            receiver: HalfState::Running,
            recv_window: RecvWindow::new(params),
            reader: Reader::default(),
            borrowed: None,
            received: 0,
            has_seen_finish: false,
        }
    }

    fn chance(&mut self, percent: u8) -> bool {
        self.rng.u8(..100) < percent
    }

    pub(super) fn post(&mut self, request: Option<SendRequest>) {
        if let Some(request) = request {
            self.device.post(WorkRequest::Send(request));
        }
    }

    pub(super) fn post_pending_sends(&mut self) {
        while let Some(request) = self.send_queue.poll_send() {
            self.post(Some(request));
        }
        self.is_retry_scheduled |= self.send_queue.take_retry_request();
    }

    /// Handles all completions that wait, in batches of any size.
    pub(super) fn poll(&mut self) {
        loop {
            for _ in 0..self.rng.usize(1..=16) {
                if let Some(completion) = self.device.poll() {
                    self.handler.handle_completion(completion);
                }
            }
            if self.handler.needs_update() {
                self.update_send_queue();
            }
            if !self.device.has_completions() {
                break;
            }
        }
        let wakeups = self.handler.take_wakeups();
        if wakeups.send && self.sender == HalfState::Asleep {
            self.sender = HalfState::Running;
        }
        if wakeups.receive && self.receiver == HalfState::Asleep {
            self.receiver = HalfState::Running;
        }
    }

    fn update_send_queue(&mut self) {
        self.device.post_receives(self.handler.recv_queue.receives_to_post());
        let events = self.handler.update_send_queue(&mut self.send_queue);
        assert!(events.error.is_none(), "an honest peer was refused: {:?}", events.error);
        for _ in 0..events.released_descriptors {
            let payload = self.in_flight.pop_front().expect("a release of nothing");
            assert_eq!(payload.bytes_read, payload.message.len, "released before it was read");
        }
        if events.has_peer_stopped {
            self.has_peer_stopped = true;
            self.in_flight.clear();
        }
        if self.handler.reads.has_partial_payload() {
            let heartbeat = self.handler.reads.poll_heartbeat(&mut self.send_queue, self.now);
            self.post(heartbeat);
        }
        while let Some(request) = self.handler.poll_request(&mut self.send_queue) {
            self.device.post(request);
        }
        self.is_retry_scheduled |= self.send_queue.take_retry_request();
    }

    /// The peer's device reads one of our payloads.
    pub(super) fn serve_read(&mut self, read: &ReadRequest) {
        let is_source =
            |payload: &&mut InFlightPayload| payload.message.number == read.source.key.into();
        let payload = self.in_flight.iter_mut().find(is_source).expect("a read of a freed buffer");
        assert_eq!(read.bytes.start, payload.bytes_read, "a gap or an overlap between reads");
        assert_eq!(read.source.address, read.bytes.start as u64);
        assert!(!read.bytes.is_empty() && read.bytes.end <= payload.message.len);
        payload.bytes_read = read.bytes.end;
    }

    /// Whether the background thread polls because a closed half has not been seen out yet.
    pub(super) fn is_lingering(&self) -> bool {
        let is_undelivered = self.send_queue.has_unacknowledged_flags()
            || !self.in_flight.is_empty()
            || self.handler.is_stopping();
        self.sender == HalfState::Closed && is_undelivered
    }

    pub(super) fn may_receive(&self) -> bool {
        !self.plan.receives_after_sending || self.sender == HalfState::Closed
    }

    /// One call by the sending half. A frame that is not flushed leaves the window open for later calls.
    pub(super) fn step_sender(&mut self) {
        self.sender = HalfState::Running;
        if self.sent == self.plan.messages || self.has_peer_stopped {
            self.flush();
            self.send_queue.queue_flags(Flags::FINISH);
            self.post_pending_sends();
            self.sender = HalfState::Closed;
            return;
        }
        let message = self.next_message.take().unwrap_or_else(|| self.random_message());
        if !self.has_room(message) {
            self.next_message = Some(message);
            self.flush();
            let report = self.send_window.report_stall(&mut self.send_queue, &mut self.writer);
            self.post(report);
            if !self.has_room(message) && !self.has_peer_stopped {
                self.sender = HalfState::Asleep;
            }
            return;
        }
        if self.has_peer_stopped {
            return;
        }
        self.write_frame(message);
        self.has_urgent_frame = self.chance(self.plan.urgent_percent);
        if message.is_large || self.has_urgent_frame {
            self.flush();
        } else if self.chance(self.plan.flush_percent) {
            self.flush_soon();
        }
    }

    fn random_message(&mut self) -> TestMessage {
        let is_large = self.chance(self.plan.large_percent);
        let max_len = if is_large { self.plan.max_large_len } else { self.max_small_len };
        TestMessage { number: self.sent, len: random_len(&mut self.rng, max_len), is_large }
    }

    fn has_room(&mut self, message: TestMessage) -> bool {
        let max_descriptors = self.send_queue.max_descriptors();
        if message.is_large && self.in_flight.len() == max_descriptors {
            self.poll();
            if self.in_flight.len() == max_descriptors {
                return false;
            }
        }
        let size = frame_size(if message.is_large { DESCRIPTOR_LEN } else { message.len });
        if self.writer.fits(size) {
            return true;
        }
        if self.open(size) && !self.send_window.is_nearly_full(&self.writer) {
            return true;
        }
        self.poll();
        if self.open(size) {
            return true;
        }
        self.flush();
        self.open(size)
    }

    fn open(&mut self, size: usize) -> bool {
        self.send_window.open(&self.send_queue, &mut self.writer, size)
    }

    fn write_frame(&mut self, message: TestMessage) {
        let ring = &self.device.send_ring;
        let start = self.writer.payload_offset();
        if message.is_large {
            ring.set(start, message.number);
            ring.set(start + 8, message.len as u64);
            self.writer.commit(ring, Header::new(Kind::Descriptor, DESCRIPTOR_LEN as u32));
            self.in_flight.push_back(InFlightPayload { message, bytes_read: 0 });
        } else {
            for offset in (0..message.len).step_by(8) {
                ring.set(start + offset, pattern(message.number, offset));
            }
            self.writer.commit(ring, Header::new(Kind::Data, message.len as u32));
        }
        self.sent += 1;
    }

    /// The flush of a plain send.
    fn flush_soon(&mut self) {
        let may_defer = self.plan.coalesces && self.send_window.is_nearly_stalled();
        if !(may_defer && self.send_queue.should_defer()) {
            return self.flush();
        }
        let frames = self.writer.seal(&self.device.send_ring);
        self.send_window.defer(&mut self.send_queue, &mut self.writer, frames);
    }

    /// Posts all frames, the deferred ones too.
    fn flush(&mut self) {
        if self.writer.pending() == 0 {
            let request = self.send_queue.send_deferred();
            return self.post(request);
        }
        let frames = self.writer.seal(&self.device.send_ring);
        let is_urgent = std::mem::take(&mut self.has_urgent_frame);
        let Self { send_window, send_queue, writer, .. } = self;
        let request = if send_window.is_nearly_stalled() {
            send_window.send_with_deferred(send_queue, writer, frames, is_urgent)
        } else {
            send_window.send(send_queue, writer, frames, is_urgent)
        };
        self.post(request);
        self.send_window.reopen(&self.send_queue, &mut self.writer);
    }

    /// One call by the receiving half.
    pub(super) fn step_receiver(&mut self) {
        self.receiver = HalfState::Running;
        if let Some((number, place)) = self.borrowed.take() {
            assert_pattern(&self.device.recv_memory, number, &place);
        }
        if self.plan.stops_after == Some(self.received) || self.has_seen_finish {
            self.handler.stop_reading();
            self.update_send_queue();
            self.receiver = HalfState::Closed;
        } else if self.handler.reads.len() > 0 {
            self.prefetch();
            self.poll();
            match self.handler.reads.take() {
                Some(_) => self.received += 1,
                None => self.receiver = HalfState::Asleep,
            }
        } else {
            self.read_frame();
        }
    }

    fn read_frame(&mut self) {
        match self.reader.look(&self.device.recv_memory) {
            Look::Frame(Kind::Data, header) => {
                let place = self.reader.advance(header);
                assert_pattern(&self.device.recv_memory, self.received, &place);
                self.borrowed = Some((self.received, place));
                self.received += 1;
            }
            Look::Frame(Kind::Descriptor, header) => self.start_read(header),
            Look::Pause if self.refill() => {}
            Look::Pause if self.handler.has_peer_finished() => self.has_seen_finish = true,
            Look::Pause => self.receiver = HalfState::Asleep,
            other => panic!("the reader found {other:?}"),
        }
    }

    fn refill(&mut self) -> bool {
        let mut frames = self.recv_window.release(&mut self.handler.recv_queue, &self.reader);
        let should_return_credits = self.handler.recv_queue.should_return_credits();
        if frames.is_some() && should_return_credits && self.chance(50) {
            // As `advance_window` does.
            self.update_send_queue();
        } else if frames.is_none() || should_return_credits {
            self.poll();
            frames = frames.or_else(|| self.handler.recv_queue.next_segment());
        }
        let has_frames = frames.is_some();
        self.recv_window.open(&mut self.reader, frames);
        has_frames
    }

    fn prefetch(&mut self) {
        let can_prefetch = if self.plan.has_landing_buffers {
            Reads::can_prefetch_into_landing_buffer
        } else {
            Reads::can_prefetch
        };
        while can_prefetch(&self.handler.reads) {
            match self.reader.look(&self.device.recv_memory) {
                Look::Frame(Kind::Descriptor, header) => self.start_read(header),
                Look::Pause if self.refill() => {}
                _ => return,
            }
        }
    }

    fn start_read(&mut self, header: Header) {
        let place = self.reader.advance(header);
        let number = self.device.recv_memory.get(place.start);
        let len = self.device.recv_memory.get(place.start + 8) as usize;
        assert_eq!(number, self.received + self.handler.reads.len() as u64, "out of order");
        let is_bounced = len <= MAX_BOUNCED_LEN && self.chance(self.plan.bounce_percent);
        let target = if is_bounced { ReadTarget::BounceBuffer } else { ReadTarget::Payload };
        self.handler.reads.start(len, RemoteAddress { address: 0, key: number as u32 }, target);
        self.update_send_queue();
    }
}
