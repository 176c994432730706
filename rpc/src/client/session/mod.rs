//! The client's side of the protocol, shared by the blocking client and the async one. It never waits.
//! A driver does the waiting, and reports messages and the connection's end to the session.

mod sending;

use std::task::Waker;
use std::time::{Duration, Instant};

use ringway::MessageRef;

use super::dialer::{Dialer, Failed};
use super::options::ClientOptions;
use super::table::{CallId, CallState, CallTable};
use crate::clock::Clock;
use crate::error::{Error, ErrorKind, Result};
use crate::incoming::{PayloadRef, Reassembler};
use crate::send::Limits;
use crate::shedding::Shedder;
use crate::stream::Multiplexer;
use crate::wire::{Header, Kind, Malformed};

enum ConnStatus {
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

/// A client's calls and the state of its connection. It outlives a reconnect.
pub(crate) struct ClientSession {
    pub(crate) table: CallTable,
    /// The clock of every `Instant` in the session and its table.
    pub(crate) clock: Clock,
    reassembler: Reassembler,
    conn_status: ConnStatus,
    window: usize,
    default_timeout: Option<Duration>,
    limits: Limits,
    pub(crate) multiplexer: Multiplexer,
    shedder: Shedder,
    pub(crate) dialer: Dialer,
    connected_at: Instant,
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
    /// `limits` are those of the connection, if there is one yet.
    pub(crate) fn new(
        options: &ClientOptions,
        dialer: Dialer,
        limits: Option<Limits>,
        clock: Clock,
    ) -> Self {
        let unconnected =
            || ConnStatus::Down(Error::new(ErrorKind::Transport, "it is still being made"));
        Self {
            table: CallTable::default(),
            reassembler: Reassembler::default(),
            conn_status: limits.map_or_else(unconnected, |_| ConnStatus::Open),
            window: options.window,
            default_timeout: options.timeout,
            limits: limits.unwrap_or(Limits::UNKNOWN),
            multiplexer: Multiplexer::new(options.stream_window, Waker::noop().clone()),
            shedder: Shedder::default(),
            dialer,
            connected_at: clock.now(),
            clock,
            is_conn_unproven: false,
            is_server_closing: false,
        }
    }

    fn reconnects(&self) -> bool {
        self.dialer.next_attempt().is_some()
    }

    /// Fails the pending calls whose deadlines have passed.
    pub(crate) fn expire(&mut self, now: Instant) {
        let no_connection = match &self.conn_status {
            ConnStatus::Down(error) => Some(error),
            ConnStatus::Open | ConnStatus::Draining(_) => None,
        };
        self.table.expire(now, no_connection);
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
        if header.kind == Kind::Reply
            && self.table.state(id) == CallState::Sent
            && is_wanted(id)
            && !self.reassembler.awaits_body()
        {
            self.table.remove(id);
            deliver(id, PayloadRef::of_one(message));
            return Ok(());
        }
        self.handle_message(message)
    }

    /// Handles a message from the server. A reply or a failure is stored in the table, as the result
    /// of its call. After an error the driver must end the connection.
    #[inline(never)]
    pub(crate) fn handle_message(&mut self, message: MessageRef<'_>) -> Result<()> {
        let header = Reassembler::parse_header(&message)?;
        self.limits.check_kind(header.kind)?;
        let id = CallId(header.id);
        match header.kind {
            Kind::Attachment | Kind::Metadata => self.reassembler.store(header, message)?,
            Kind::Items | Kind::ItemAttachment | Kind::Credit => {
                // The call may have been cancelled, or have expired.
                if self.table.state(id) == CallState::Streaming
                    && let Some(channel) = self.table.channel(id)
                {
                    channel.handle_message(header, message)?;
                }
            }
            Kind::Reply | Kind::Failure => self.handle_answer(header, message),
            Kind::Closing => self.handle_closing(),
            _ => return Err(Malformed("a message that only a client may send").into()),
        }
        Ok(())
    }

    #[inline]
    fn handle_answer(&mut self, header: Header, message: MessageRef<'_>) {
        let id = CallId(header.id);
        let payload = self.reassembler.assemble(header, message);
        if !matches!(self.table.state(id), CallState::Sent | CallState::Streaming) {
            // The call has been cancelled, or has expired.
            return;
        }
        let result = match header.kind {
            Kind::Reply => payload.check_metadata().map(|()| Some(payload.into_owned())),
            _ => Err(Error::from_wire(header, &payload)),
        };
        self.table.end(id, result);
    }

    #[cold]
    fn handle_closing(&mut self) {
        self.conn_status = ConnStatus::Draining(shutting_down());
        self.is_server_closing = true;
        if !self.reconnects() {
            self.table.fail_all(CallState::Queued, &shutting_down());
        }
    }

    /// Whether the connection takes no more calls and owes no more replies, though it has not ended.
    /// The driver should read any last messages, drop it, and call [`handle_end`](Self::handle_end).
    #[inline]
    pub(crate) fn is_drained(&self) -> bool {
        matches!(self.conn_status, ConnStatus::Draining(_))
            && self.table.sent + self.table.streaming == 0
    }

    /// Fails the calls that depend on the connection, which the driver has closed or aborted.
    #[cold]
    pub(crate) fn handle_end(&mut self, end: ConnEnd) {
        let error = match (end, &self.conn_status) {
            (ConnEnd::Failed(error), _) => error,
            // A server that shuts down in order has answered every call that it read.
            (ConnEnd::Closed, _) if self.is_server_closing => shutting_down(),
            (ConnEnd::Closed, ConnStatus::Draining(error)) => error.clone(),
            (ConnEnd::Closed, _) => {
                Error::new(ErrorKind::Transport, "the server closed the connection")
            }
        };
        // Queued calls wait for a reconnect if the server announced its shutdown, or if no call was in
        // flight: then they have merely found an idle connection dead.
        let was_idle = self.table.sent + self.table.streaming == 0;
        let keeps_queued_calls = self.reconnects() && (was_idle || self.is_server_closing);
        self.table.fail_all(CallState::Sent, &error);
        self.table.fail_all(CallState::Streaming, &error);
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
        if self.reconnects() && self.is_conn_unproven {
            return self.handle_connect_failure(error);
        }
        self.dialer.reset();
        if !keeps_queued_calls {
            self.table.fail_all(CallState::Queued, &error);
        }
        self.conn_status = ConnStatus::Down(error);
    }

    /// Fails every pending call with `error`, and lets no more start.
    pub(crate) fn stop(&mut self, error: Error) {
        self.dialer.stop_reconnecting();
        if !matches!(self.conn_status, ConnStatus::Down(_)) || self.table.queued > 0 {
            self.handle_end(ConnEnd::Failed(error));
        }
    }

    /// When to connect again, or `None` if no call waits for a reconnect.
    pub(crate) fn next_reconnect(&self) -> Option<Instant> {
        self.dialer.next_attempt().filter(|_| self.table.queued > 0)
    }

    /// Records a failed attempt to reconnect. After the last attempt the queued calls fail.
    pub(crate) fn handle_connect_failure(&mut self, error: Error) {
        let error = match self.dialer.record_failure(error, self.clock.now()) {
            Failed::ForNow(error) => error,
            Failed::Finally(error) => {
                self.table.fail_all(CallState::Queued, &error);
                error
            }
        };
        self.conn_status = ConnStatus::Down(error);
        self.is_conn_unproven = false;
    }

    pub(crate) fn handle_reconnected(&mut self, limits: Limits) {
        self.conn_status = ConnStatus::Open;
        self.limits = limits;
        self.connected_at = self.clock.now();
        self.is_conn_unproven = self.table.queued > 0;
    }
}
