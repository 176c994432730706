//! The client's side of the protocol, shared by the blocking client and the async one. It never waits.
//! A driver does the waiting, and reports messages and the connection's end to the session.
//!
//! Invariant: calls are sent in the order in which they were started, at most once each.

use std::time::{Duration, Instant};

use ringway::MessageRef;

use super::options::{ClientOptions, ReconnectSchedule};
use super::table::{CallId, CallState, CallTable, QueuedCall};
use crate::clock::Clock;
use crate::error::{Error, ErrorKind, Result};
use crate::incoming::{PayloadRef, Reassembler};
use crate::outgoing::{Body, Deadline, Request};
use crate::send::{Limits, QueuedMessage, message_len, send_in_place};
use crate::sink::{MessageSink, SendError};
use crate::wire::{HEADER_LEN, Header, Kind, Malformed};

enum ConnState {
    Open,
    /// The server takes no more calls, for this reason, though replies may still come.
    Draining(Error),
    /// There is no connection, for this reason.
    Down(Error),
}

/// How a connection has ended.
pub(crate) enum ConnEnd {
    /// In order: the server closed it, or it [is drained](ClientSession::is_drained).
    Closed,
    /// With an error. The driver aborts the connection.
    Failed(Error),
}

/// What keeps the next message from being sent.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Stall {
    /// The connection has no room for this many bytes.
    Room(usize),
    /// See [`SendError::NoMemory`].
    Memory,
}

/// A client's calls and the state of its connection. It outlives a reconnect.
pub(crate) struct ClientSession {
    pub(crate) table: CallTable,
    /// The clock of every `Instant` in the session and its table.
    pub(crate) clock: Clock,
    reassembler: Reassembler,
    conn_state: ConnState,
    window: usize,
    default_timeout: Option<Duration>,
    limits: Limits,
    /// `None` if the client does not reconnect.
    reconnect: Option<ReconnectSchedule>,
    /// The connection comes from a reconnect, and has not taken a call yet. If it ends now, that
    /// counts as a failed attempt to connect.
    is_conn_unproven: bool,
    /// The server has sent [`Kind::Closing`].
    is_server_closing: bool,
}

fn shutting_down() -> Error {
    Error::from_outgoing_call(
        ErrorKind::ShuttingDown,
        "the server is shutting down; the call did not run",
    )
}

impl ClientSession {
    pub(crate) fn new(options: &ClientOptions, limits: Limits, clock: Clock) -> Self {
        Self {
            table: CallTable::default(),
            reassembler: Reassembler::default(),
            conn_state: ConnState::Open,
            window: options.window,
            default_timeout: options.timeout,
            limits,
            reconnect: options.backoff.map(|backoff| ReconnectSchedule::new(backoff, clock.now())),
            clock,
            is_conn_unproven: false,
            is_server_closing: false,
        }
    }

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
        let Request { body, attachment, .. } = request;
        let Some(sink) = sink else { return self.enqueue(header, body, attachment, deadline) };
        // The fast path builds the message in the connection.
        let sent = if attachment.is_none()
            && !self.has_backlog()
            && self.may_send(kind)
            && let Some(header) = with_time_left(header, deadline, &self.clock)
            && let Ok(slot) = sink.try_reserve(message_len(&body))
        {
            send_in_place(slot, header, body)
        } else {
            let id = self.enqueue(header, body, attachment, deadline);
            self.send_backlog(sink);
            return id;
        };
        match sent.and_then(|()| flush_one_way(sink, kind)) {
            Ok(()) if kind == Kind::Call => self.table.add_sent(deadline),
            Ok(()) => self.table.add_ended(Ok(None)),
            Err(error) => self.add_unsent(header, deadline, error),
        }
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
        self.conn_state = ConnState::Draining(cause);
        let mut message = QueuedMessage::header_only(header);
        message.is_partly_sent = true;
        self.table.add_queued(message, deadline)
    }

    /// Copies a call to the heap and queues it, or fails it if it can never be sent.
    #[inline(never)]
    fn enqueue(
        &mut self,
        header: Header,
        body: impl Body,
        attachment: Option<ringway::SharedBuf>,
        deadline: Option<Instant>,
    ) -> CallId {
        let message = match &self.conn_state {
            ConnState::Down(error) | ConnState::Draining(error) if self.reconnect.is_none() => {
                Err(error.clone())
            }
            _ => QueuedMessage::new(header, body, attachment, self.limits.max_message),
        };
        match message {
            Ok(message) => self.table.add_queued(message, deadline),
            Err(error) => self.table.add_ended(Err(error)),
        }
    }

    /// Whether the connection's state and the window allow a call of `kind` to be sent now.
    #[inline]
    fn may_send(&self, kind: Kind) -> bool {
        matches!(self.conn_state, ConnState::Open)
            && (self.table.sent < self.window || kind == Kind::OneWay)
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

    /// Sends queued cancellations and calls, as far as the window allows. Returns the stall if it
    /// stops early for lack of room or memory.
    pub(crate) fn send_backlog(&mut self, sink: &mut impl MessageSink) -> Option<Stall> {
        // Cancellations go first, since their places in the window have been given to other calls.
        while let Some(id) = self.table.unsent_cancels.front() {
            let sent = sink.try_send(&Header::new(Kind::Cancel, id.0).encode());
            match sent.map_err(|error| sink.classify_error(error)) {
                Err(SendError::Full) => return Some(Stall::Room(HEADER_LEN)),
                Err(SendError::NoMemory) => return Some(Stall::Memory),
                // If the `Cancel` is lost, the call runs for nothing, and its reply is ignored.
                _ => self.table.unsent_cancels.pop_front(),
            };
        }
        while let Some(header) = self.table.first_queued().map(|call| call.message.header) {
            if !self.may_send(header.kind) {
                break;
            }
            let id = CallId(header.id);
            let QueuedCall { message, deadline } = self.table.first_queued().expect("just seen");
            let Some(header) = with_time_left(header, *deadline, &self.clock) else {
                self.table.abandon(id, Error::deadline());
                continue;
            };
            message.header = header;
            let sent = message.send(sink, self.limits);
            match sent.and_then(|()| Ok(flush_one_way(sink, header.kind)?)) {
                Ok(()) if header.kind == Kind::Call => self.table.mark_sent(id),
                Ok(()) => self.table.end(id, Ok(None)),
                Err(SendError::Full) => return Some(Stall::Room(message.room_needed())),
                Err(SendError::NoMemory) => return Some(Stall::Memory),
                Err(SendError::Rejected(error)) => self.table.abandon(id, error),
                Err(SendError::Disconnected(error)) => {
                    self.conn_state = ConnState::Draining(error);
                    break;
                }
            }
            self.is_conn_unproven = false;
        }
        None
    }

    /// Handles a message from the server. If it is the reply to a call for which `is_wanted` holds, the
    /// call is removed and `deliver` borrows the reply. Any other message goes to
    /// [`handle_message`](Self::handle_message). After an error the driver must end the connection.
    #[inline(always)]
    pub(crate) fn deliver_or_handle<'a>(
        &mut self,
        message: MessageRef<'a>,
        is_wanted: impl FnOnce(CallId) -> bool,
        deliver: impl FnOnce(CallId, PayloadRef<'a>),
    ) -> Result<()> {
        let header = Reassembler::parse_header(&message)?;
        let id = CallId(header.id);
        if header.kind == Kind::Reply && self.table.state(id) == CallState::Sent && is_wanted(id) {
            self.table.remove(id);
            deliver(id, self.reassembler.assemble(header, message));
            return Ok(());
        }
        self.handle_message(message)
    }

    /// Handles a message from the server. A reply or a failure is stored in the table, as the result
    /// of its call. After an error the driver must end the connection.
    #[inline(never)]
    pub(crate) fn handle_message(&mut self, message: MessageRef<'_>) -> Result<()> {
        let header = Reassembler::parse_header(&message)?;
        if header.kind == Kind::Attachment {
            return Ok(self.reassembler.store_attachment(header.id, message)?);
        }
        let id = CallId(header.id);
        let payload = self.reassembler.assemble(header, message);
        match header.kind {
            // The call has been cancelled, or has expired.
            Kind::Reply | Kind::Failure if self.table.state(id) != CallState::Sent => {}
            Kind::Reply => self.table.end(id, Ok(Some(payload.into_owned()))),
            Kind::Failure => self.table.end(id, Err(Error::from_wire(header, &payload))),
            Kind::Closing => self.handle_closing(),
            _ => return Err(Malformed("a message that only a client may send").into()),
        }
        Ok(())
    }

    #[cold]
    fn handle_closing(&mut self) {
        self.conn_state = ConnState::Draining(shutting_down());
        self.is_server_closing = true;
        if self.reconnect.is_none() {
            self.table.fail_all(CallState::Queued, &shutting_down());
        }
    }

    /// Whether the connection takes no more calls and owes no more replies, though it has not ended.
    /// The driver should read any last messages, drop it, and call [`handle_end`](Self::handle_end).
    #[inline]
    pub(crate) fn is_drained(&self) -> bool {
        matches!(self.conn_state, ConnState::Draining(_)) && self.table.sent == 0
    }

    /// Fails the calls that depend on the connection, which the driver has closed or aborted.
    #[cold]
    pub(crate) fn handle_end(&mut self, end: ConnEnd) {
        let error = match (end, &self.conn_state) {
            (ConnEnd::Failed(error), _) => error,
            // A server that shuts down in order has answered every call that it read.
            (ConnEnd::Closed, _) if self.is_server_closing => shutting_down(),
            (ConnEnd::Closed, ConnState::Draining(error)) => error.clone(),
            (ConnEnd::Closed, _) => {
                Error::new(ErrorKind::Transport, "the server closed the connection")
            }
        };
        // Queued calls wait for a reconnect if the server announced its shutdown, or if no call was in
        // flight: then they have merely found an idle connection dead.
        let keeps_queued_calls =
            self.reconnect.is_some() && (self.table.sent == 0 || self.is_server_closing);
        self.table.fail_all(CallState::Sent, &error);
        if let Some(call) = self.table.first_queued()
            && call.message.is_partly_sent
        {
            // Its attachment or its body was lost with the connection.
            let id = CallId(call.message.header.id);
            self.table.end(id, Err(error.clone()));
        }
        self.table.unsent_cancels.clear();
        self.reassembler = Reassembler::default();
        self.is_server_closing = false;
        if let Some(schedule) = &mut self.reconnect {
            if self.is_conn_unproven {
                return self.handle_connect_failure(error);
            }
            schedule.reset();
        }
        if !keeps_queued_calls {
            self.table.fail_all(CallState::Queued, &error);
        }
        self.conn_state = ConnState::Down(error);
    }

    /// Fails every pending call with `error`, and lets no more start.
    pub(crate) fn stop(&mut self, error: Error) {
        self.reconnect = None;
        if !matches!(self.conn_state, ConnState::Down(_)) || self.table.queued > 0 {
            self.handle_end(ConnEnd::Failed(error));
        }
    }

    /// When to connect again, or `None` if no call waits for a reconnect.
    pub(crate) fn next_reconnect(&self) -> Option<Instant> {
        let schedule = self.reconnect.as_ref()?;
        (self.table.queued > 0).then_some(schedule.next_attempt)
    }

    /// Records a failed attempt to reconnect. After the last attempt the queued calls fail.
    pub(crate) fn handle_connect_failure(&mut self, error: Error) {
        let may_retry = match &mut self.reconnect {
            Some(schedule) => schedule.record_failure(self.clock.now()),
            None => false,
        };
        if !may_retry {
            self.table.fail_all(CallState::Queued, &error);
        }
        self.conn_state = ConnState::Down(error);
        self.is_conn_unproven = false;
    }

    pub(crate) fn handle_reconnected(&mut self, limits: Limits) {
        self.conn_state = ConnState::Open;
        self.limits = limits;
        self.is_conn_unproven = self.table.queued > 0;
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
