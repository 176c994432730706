//! Starts a client's calls, and sends those that had to wait, and the items of its streams.
//!
//! Invariant: calls are sent in the order in which they were started, at most once each.

use std::sync::Arc;
use std::time::Instant;

use ringway::SharedBuf;

use super::{ClientSession, ConnStatus};
use crate::client::table::{CallId, QueuedCall};
use crate::clock::Clock;
use crate::error::{Error, Result};
use crate::feature;
use crate::metadata::Metadata;
use crate::outgoing::{Body, Deadline, Request, Response};
use crate::send::{QueuedMessage, message_len, send_in_place, to_vec};
use crate::shedding::refused_by_client;
use crate::sink::{MessageSink, SendError, Stall};
use crate::stream::{Channel, MultiplexerEvent, Role};
use crate::trace;
use crate::wire::{HEADER_LEN, Header, Kind};

impl ClientSession {
    /// The deadline of `request` on the session's clock, if its call starts now.
    #[inline(always)]
    pub(crate) fn deadline_of<B>(&self, request: &Request<B>) -> Option<Instant> {
        match request.deadline {
            Deadline::ClientDefault => {
                self.default_timeout.and_then(|timeout| self.clock.now().checked_add(timeout))
            }
            Deadline::At(deadline) => self.clock.convert(deadline),
            Deadline::Never => None,
        }
    }

    /// Starts a call. It is sent at once if there is a `sink` and nothing holds the call back, and is
    /// queued otherwise. Any failure is stored as the call's result.
    #[inline(always)]
    pub(crate) fn start<B: Body>(
        &mut self,
        sink: Option<&mut impl MessageSink>,
        kind: Kind,
        request: Request<B>,
    ) -> CallId {
        let deadline = self.deadline_of(&request);
        self.start_with_deadline(sink, kind, request, deadline)
    }

    /// Like [`start`](Self::start), for a caller that has called [`deadline_of`](Self::deadline_of).
    #[inline(always)]
    pub(crate) fn start_with_deadline<B: Body>(
        &mut self,
        sink: Option<&mut impl MessageSink>,
        kind: Kind,
        request: Request<B>,
        deadline: Option<Instant>,
    ) -> CallId {
        let header = Header { kind, code: request.method, detail: 0, id: self.table.next_id().0 };
        if trace::is_enabled() {
            self.table.set_next_span(trace::client_span(kind, header.code, header.id));
        }
        // Taken apart, so that the fast path can keep its parts in registers.
        let Request { body, attachment, metadata, .. } = request;
        let Some(sink) = sink else {
            return self.enqueue(header, body, attachment, metadata, deadline);
        };
        // The fast path builds the message in the connection.
        let sent = if attachment.is_none()
            && metadata.is_empty()
            && kind != Kind::Open
            && !self.has_backlog()
            && self.may_send(kind)
            && let Some(header) = with_time_left(header, deadline, &self.clock)
            && let Ok(slot) = sink.try_reserve(message_len(&body))
        {
            send_in_place(slot, header, body)
        } else {
            let id = self.enqueue(header, body, attachment, metadata, deadline);
            self.send_backlog(sink);
            return id;
        };
        match sent.and_then(|()| flush_one_way(sink, kind)) {
            Ok(()) if kind == Kind::Call => self.table.add_sent(deadline),
            Ok(()) => self.table.add_ended(Ok(None)),
            Err(error) => self.add_unsent(header, deadline, error),
        }
    }

    /// Starts a call with streams. Its outcome goes to the channel.
    pub(crate) fn open(
        &mut self,
        sink: Option<&mut impl MessageSink>,
        request: Request<impl Body>,
    ) -> Arc<Channel> {
        // The body is written first, since the table must stay unchanged if that panics.
        let deadline = self.deadline_of(&request);
        let Request { method, body, attachment, metadata, .. } = request;
        let body = to_vec(0, body, self.limits.max_message);
        self.read_notices();
        let channel = self.multiplexer.new_channel(self.table.next_id().0, Role::Client);
        self.table.set_next_channel(channel.clone());
        match body {
            Ok(body) => {
                let request = Request { attachment, metadata, ..Request::new(method, body) };
                self.start_with_deadline(sink, Kind::Open, request, deadline)
            }
            Err(error) => self.table.add_ended(Err(error.unsent())),
        };
        channel
    }

    /// Adds a call whose body was built in the connection, and whose send then failed with `error`.
    #[cold]
    fn add_unsent(
        &mut self,
        header: Header,
        deadline: Option<Instant>,
        error: ringway::Error,
    ) -> CallId {
        let SendError::Disconnected(cause) = SendError::from(error.clone()) else {
            return self.table.add_ended(Err(error.into()));
        };
        // The call stays queued until the server's last messages have been read, since a `Closing`
        // among them changes its error. `is_partly_sent` makes `handle_end` fail it.
        self.conn_status = ConnStatus::Draining(cause);
        let mut message = QueuedMessage::header_only(header);
        message.is_partly_sent = true;
        self.table.add_queued(QueuedCall { message, deadline, queued_at: None })
    }

    /// Copies a call to the heap and queues it, or fails it if it can never be sent.
    #[inline(never)]
    fn enqueue(
        &mut self,
        header: Header,
        body: impl Body,
        attachment: Option<SharedBuf>,
        metadata: Metadata,
        deadline: Option<Instant>,
    ) -> CallId {
        let message = match &self.conn_status {
            ConnStatus::Down(error) | ConnStatus::Draining(error) if !self.reconnects() => {
                Err(error.clone())
            }
            _ => QueuedMessage::new(
                header,
                Response { body, attachment, metadata },
                self.limits.max_message,
            ),
        };
        let queued_at = (deadline.is_some() && header.kind == Kind::Call).then(|| self.clock.now());
        match message {
            Ok(message) => self.table.add_queued(QueuedCall { message, deadline, queued_at }),
            Err(error) => self.table.add_ended(Err(error.unsent())),
        }
    }

    /// Whether the connection's state and the window allow a call of `kind` to be sent now.
    #[inline]
    fn may_send(&self, kind: Kind) -> bool {
        matches!(self.conn_status, ConnStatus::Open)
            && (self.table.sent < self.window || kind != Kind::Call)
    }

    /// Whether a new call would be sent, or fail, without waiting for others.
    #[cfg(feature = "tokio")]
    pub(crate) fn has_room(&self) -> bool {
        self.table.queued == 0 && self.table.sent < self.window
    }

    /// Whether calls or cancellations are yet to be sent.
    #[inline]
    pub(crate) fn has_backlog(&self) -> bool {
        self.table.queued > 0 || !self.table.unsent_cancels.is_empty()
    }

    /// Whether [`send_backlog`](Self::send_backlog) has anything to do.
    #[inline]
    pub(crate) fn has_output(&self) -> bool {
        self.has_backlog() || self.multiplexer.has_output()
    }

    /// Sends queued cancellations and calls, as far as the window allows, and then what the streams have.
    /// Returns the stall if it stops early for lack of room or memory.
    pub(crate) fn send_backlog(&mut self, sink: &mut impl MessageSink) -> Option<Stall> {
        loop {
            self.read_notices();
            // Cancellations go first, since their places in the window have been given to other calls.
            let stall = self.send_cancels(sink).or_else(|| self.send_calls(sink));
            if stall.is_some() || !self.multiplexer.has_output() {
                return stall;
            }
            match self.multiplexer.send(sink, self.limits) {
                // Sending the calls may have left notices.
                MultiplexerEvent::Idle if self.multiplexer.has_output() => {}
                MultiplexerEvent::Idle => return None,
                MultiplexerEvent::Stalled(stall) => return Some(stall),
                MultiplexerEvent::Rejected(id, error) if self.table.is_pending(CallId(id)) => {
                    self.table.abandon(CallId(id), error);
                }
                MultiplexerEvent::Rejected(..) => {}
                // A receive reports the end, after the server's last messages.
                MultiplexerEvent::Disconnected(error) => {
                    self.conn_status = ConnStatus::Draining(error)
                }
                MultiplexerEvent::Answer(_) => unreachable!("only a server's channel has one"),
            }
        }
    }

    /// Ends the calls whose receivers have been dropped, and has the multiplexer forget those that have ended.
    fn read_notices(&mut self) {
        loop {
            let cancelled = self.multiplexer.read_notices();
            if cancelled.is_empty() {
                return;
            }
            for id in cancelled {
                self.table.cancel(CallId(id));
            }
        }
    }

    fn send_cancels(&mut self, sink: &mut impl MessageSink) -> Option<Stall> {
        while let Some(id) = self.table.unsent_cancels.front() {
            let sent = sink.try_send(&Header::new(Kind::Cancel, id.0).encode());
            match sent.map_err(|error| sink.classify_error(error)) {
                Err(SendError::Full) => return Some(Stall::Room(HEADER_LEN)),
                Err(SendError::NoMemory) => return Some(Stall::Memory),
                // If the `Cancel` is lost, the call runs for nothing, and its reply is ignored.
                _ => self.table.unsent_cancels.pop_front(),
            };
        }
        None
    }

    fn send_calls(&mut self, sink: &mut impl MessageSink) -> Option<Stall> {
        while let Some(header) = self.table.first_queued().map(|call| call.message.header) {
            if !self.may_send(header.kind) {
                break;
            }
            let id = CallId(header.id);
            if let Err(error) = self.check_first_queued(id) {
                self.table.abandon(id, error);
                continue;
            }
            let QueuedCall { message, deadline, .. } =
                self.table.first_queued().expect("just seen");
            let Some(header) = with_time_left(header, *deadline, &self.clock) else {
                self.table.abandon(id, Error::deadline());
                continue;
            };
            message.header = header;
            let sent = message.send(sink, self.limits);
            match sent.and_then(|()| Ok(flush_one_way(sink, header.kind)?)) {
                Ok(()) if header.kind == Kind::OneWay => self.table.end(id, Ok(None)),
                Ok(()) => {
                    self.table.mark_sent(id);
                    if let Some(channel) = self.table.channel(id) {
                        channel.start(self.limits);
                    }
                }
                Err(SendError::Full) => return Some(Stall::Room(message.room_needed())),
                Err(SendError::NoMemory) => return Some(Stall::Memory),
                Err(SendError::Rejected(error)) => self.table.abandon(id, error),
                Err(SendError::Disconnected(error)) => {
                    self.conn_status = ConnStatus::Draining(error);
                    break;
                }
            }
            self.is_conn_unproven = false;
        }
        None
    }

    /// Checks that the first queued call, `id`, is still worth sending.
    fn check_first_queued(&mut self, id: CallId) -> Result<()> {
        if self.table.channel(id).is_some() {
            return self
                .limits
                .peer_stream_window
                .map(drop)
                .ok_or_else(|| feature::missing("streams"));
        }
        // It is checked once. If it then waits for room or memory, it is not behind other calls.
        let call = self.table.first_queued().expect("it is queued");
        let (Some(deadline), Some(queued_at)) = (call.deadline, call.queued_at.take()) else {
            return Ok(());
        };
        // A wait for a connection tells nothing of the server's load.
        let start = queued_at.max(self.connected_at);
        let now = self.clock.now();
        if now < deadline && self.shedder.refuses(now - start, deadline - start, now) {
            return Err(refused_by_client());
        }
        Ok(())
    }
}

/// No reply will show that a one-way call was lost, so it counts as sent only once it is flushed.
#[inline]
fn flush_one_way(sink: &mut impl MessageSink, kind: Kind) -> ringway::Result<()> {
    if kind == Kind::OneWay { sink.flush() } else { Ok(()) }
}

/// `header` with the time left until `deadline` as its timeout, or `None` if the deadline has passed.
#[inline(always)]
fn with_time_left(mut header: Header, deadline: Option<Instant>, clock: &Clock) -> Option<Header> {
    if let Some(deadline) = deadline {
        let time_left = deadline.saturating_duration_since(clock.now());
        if time_left.is_zero() {
            return None;
        }
        header.set_timeout(time_left);
    }
    Some(header)
}
