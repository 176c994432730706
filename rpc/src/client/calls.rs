//! The client's side of the protocol, for the blocking client and the async one. It never waits: its
//! owner does, and tells it what has happened.
//!
//! Invariant: calls are sent in the order in which they were started, at most once each.

use std::time::{Duration, Instant};

use ringway::MessageRef;

use super::options::{ClientOptions, Redial};
use super::table::{CallId, Stage, Table};
use crate::clock::Clock;
use crate::error::{Error, ErrorKind, Result};
use crate::frame::{Frame, Limits, message_len, send_in_place};
use crate::incoming::{Inbox, PayloadRef};
use crate::outgoing::{Body, Request};
use crate::port::{Port, Refusal};
use crate::wire::{HEADER_LEN, Header, Kind, Malformed};

enum Link {
    Open,
    /// The server takes no more calls, though replies may still come.
    Halted(Error),
    Down(Error),
}

/// What keeps the next message from being sent.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Stall {
    /// The connection has no room for so many bytes.
    Room(usize),
    /// See [`Refusal::NoMemory`].
    Memory,
}

pub(crate) struct Calls {
    pub(crate) table: Table,
    /// What every instant here is read from.
    pub(crate) clock: Clock,
    inbox: Inbox,
    link: Link,
    window: usize,
    timeout: Option<Duration>,
    limits: Limits,
    redial: Option<Redial>,
    /// The connection is a reconnected one that has not taken a call yet.
    untried: bool,
    /// The server has announced its shutdown.
    closing: bool,
}

fn shutting_down() -> Error {
    Error::of_own_call(ErrorKind::ShuttingDown, "the server is shutting down; the call did not run")
}

impl Calls {
    pub(crate) fn new(options: &ClientOptions, limits: Limits, clock: Clock) -> Self {
        Self {
            table: Table::default(),
            inbox: Inbox::default(),
            link: Link::Open,
            window: options.window,
            timeout: options.timeout,
            limits,
            redial: options.backoff.map(|backoff| Redial::new(backoff, clock.now())),
            clock,
            untried: false,
            closing: false,
        }
    }

    /// When a call that starts now must end.
    #[inline(always)]
    pub(crate) fn deadline_of<B>(&self, request: &Request<B>) -> Option<Instant> {
        match request.deadline {
            Some(own) => self.clock.convert(own?),
            None => self.timeout.and_then(|timeout| self.clock.now().checked_add(timeout)),
        }
    }

    /// Opens a call, and sends it if `out` is given and it need not wait. Any failure is its outcome.
    #[inline(always)]
    pub(crate) fn start<B: Body>(
        &mut self,
        out: Option<&mut impl Port>,
        kind: Kind,
        request: Request<B>,
    ) -> CallId {
        let deadline = self.deadline_of(&request);
        self.start_until(out, kind, request, deadline)
    }

    /// Like [`start`](Self::start), for an owner that has asked for the [deadline](Self::deadline_of).
    #[inline(always)]
    pub(crate) fn start_until<B: Body>(
        &mut self,
        out: Option<&mut impl Port>,
        kind: Kind,
        request: Request<B>,
        deadline: Option<Instant>,
    ) -> CallId {
        let mut header =
            Header { kind, code: request.method, detail: 0, id: self.table.next_id().0 };
        let Request { body, attachment, .. } = request;
        let Some(out) = out else { return self.enqueue(header, body, attachment, deadline) };
        let sent = if attachment.is_none()
            && !self.has_backlog()
            && self.admits(kind)
            && stamp(&mut header, deadline, &self.clock)
            && let Ok(slot) = out.try_reserve(message_len(&body))
        {
            send_in_place(slot, header, body)
        } else {
            let id = self.enqueue(header, body, attachment, deadline);
            self.pump(out);
            return id;
        };
        match sent.and_then(|()| flush_one_way(out, kind)) {
            Ok(()) if kind == Kind::Call => self.table.add_sent(deadline),
            Ok(()) => self.table.add_ended(Ok(None)),
            Err(error) => self.add_unsent(header, deadline, error),
        }
    }

    /// Opens a call whose body was built in the connection, which then refused it.
    #[cold]
    fn add_unsent(
        &mut self,
        header: Header,
        deadline: Option<Instant>,
        error: ringway::Error,
    ) -> CallId {
        let Refusal::Ended(ending) = Refusal::from(error.clone()) else {
            return self.table.add_ended(Err(error.into()));
        };
        // It fails when the server's last messages have been read, since they may tell of a shutdown.
        self.link = Link::Halted(ending);
        let mut frame = Frame::bare(header);
        frame.begun = true;
        self.table.add_waiting(frame, deadline)
    }

    #[inline(never)]
    fn enqueue(
        &mut self,
        header: Header,
        body: impl Body,
        attachment: Option<ringway::SharedBuf>,
        deadline: Option<Instant>,
    ) -> CallId {
        let frame = match &self.link {
            Link::Down(error) | Link::Halted(error) if self.redial.is_none() => Err(error.clone()),
            _ => Frame::new(header, body, attachment, self.limits.message),
        };
        match frame {
            Ok(frame) => self.table.add_waiting(frame, deadline),
            Err(error) => self.table.add_ended(Err(error)),
        }
    }

    #[inline]
    fn admits(&self, kind: Kind) -> bool {
        matches!(self.link, Link::Open) && (self.table.sent < self.window || kind == Kind::OneWay)
    }

    /// Whether a new call would be sent, or fail, without waiting for others.
    #[cfg(feature = "tokio")]
    pub(crate) fn has_room(&self) -> bool {
        self.table.waiting == 0 && self.table.sent < self.window
    }

    /// Whether calls or cancellations are yet to be sent.
    #[inline]
    pub(crate) fn has_backlog(&self) -> bool {
        self.table.waiting > 0 || !self.table.cancelled.is_empty()
    }

    /// Sends what can go. If more could but for want of room or memory, it says so.
    pub(crate) fn pump(&mut self, out: &mut impl Port) -> Option<Stall> {
        // These first, since their places in the window have been given to other calls.
        while let Some(id) = self.table.cancelled.front() {
            let sent = out.try_send(&Header::bare(Kind::Cancel, id.0).encode());
            match sent.map_err(|error| out.refusal(error)) {
                Err(Refusal::Full) => return Some(Stall::Room(HEADER_LEN)),
                Err(Refusal::NoMemory) => return Some(Stall::Memory),
                // After an error the call runs for nothing, and its reply is ignored.
                _ => self.table.cancelled.pop_front(),
            };
        }
        while let Some(header) = self.table.first_waiting().map(|(frame, _)| frame.header) {
            if !self.admits(header.kind) {
                break;
            }
            let id = CallId(header.id);
            let (frame, deadline) = self.table.first_waiting().expect("just seen");
            if !stamp(&mut frame.header, *deadline, &self.clock) {
                self.table.give_up(id, Error::deadline());
                continue;
            }
            match frame.send(out, self.limits).and_then(|()| Ok(flush_one_way(out, header.kind)?)) {
                Ok(()) if header.kind == Kind::Call => self.table.mark_sent(id),
                Ok(()) => self.table.end(id, Ok(None)),
                Err(Refusal::Full) => return Some(Stall::Room(frame.room())),
                Err(Refusal::NoMemory) => return Some(Stall::Memory),
                Err(Refusal::Unfit(error)) => self.table.give_up(id, error),
                Err(Refusal::Ended(error)) => {
                    self.link = Link::Halted(error);
                    break;
                }
            }
            self.untried = false;
        }
        None
    }

    /// Takes a message from the server. If it is the reply to a call that is `wanted`, the call is
    /// forgotten and the reply lent to `deliver`; all else is [kept](Self::keep). An error ends the connection.
    #[inline(always)]
    pub(crate) fn receive<'a>(
        &mut self,
        message: MessageRef<'a>,
        wanted: impl FnOnce(CallId) -> bool,
        deliver: impl FnOnce(CallId, PayloadRef<'a>),
    ) -> Result<()> {
        let header = Inbox::header(&message)?;
        let id = CallId(header.id);
        if header.kind == Kind::Reply && self.table.stage(id) == Stage::Sent && wanted(id) {
            self.table.remove(id);
            deliver(id, self.inbox.open(header, message));
            return Ok(());
        }
        self.keep(message)
    }

    /// Takes a message from the server, and keeps a call's outcome until it is asked for.
    #[inline(never)]
    pub(crate) fn keep(&mut self, message: MessageRef<'_>) -> Result<()> {
        let header = Inbox::header(&message)?;
        if header.kind == Kind::Attachment {
            return Ok(self.inbox.keep(header.id, message)?);
        }
        let (id, payload) = (CallId(header.id), self.inbox.open(header, message));
        match header.kind {
            Kind::Reply | Kind::Failure if self.table.stage(id) != Stage::Sent => {}
            Kind::Reply => self.table.end(id, Ok(Some(payload.into_owned()))),
            Kind::Failure => self.table.end(id, Err(Error::from_wire(header, &payload))),
            Kind::Closing => self.note_closing(),
            _ => return Err(Malformed("a message that only a client may send").into()),
        }
        Ok(())
    }

    #[cold]
    fn note_closing(&mut self) {
        (self.link, self.closing) = (Link::Halted(shutting_down()), true);
        if self.redial.is_none() {
            self.table.fail_all(Stage::Waiting, &shutting_down());
        }
    }

    /// Whether the connection is of no more use, though it has not ended: its owner should look for
    /// last messages, and then [hang up](Self::hang_up).
    #[inline]
    pub(crate) fn is_spent(&self) -> bool {
        matches!(self.link, Link::Halted(_)) && self.table.sent == 0
    }

    /// Ends the calls that depend on a connection which the owner has closed, or aborted for `failure`.
    #[cold]
    pub(crate) fn hang_up(&mut self, failure: Option<Error>) {
        let error = match (failure, &self.link) {
            (Some(failure), _) => failure,
            // A server that shuts down in order has answered every call that it read.
            (None, _) if self.closing => shutting_down(),
            (None, Link::Halted(error)) => error.clone(),
            (None, _) => Error::new(ErrorKind::Transport, "the server closed the connection"),
        };
        // With nothing in flight, the calls that wait have only found it dead.
        let may_wait = self.table.sent == 0 || self.closing;
        self.table.fail_all(Stage::Sent, &error);
        if let Some((frame, _)) = self.table.first_waiting().filter(|(frame, _)| frame.begun) {
            // Its attachment or its body went with the connection.
            let id = CallId(frame.header.id);
            self.table.end(id, Err(error.clone()));
        }
        self.table.cancelled.clear();
        (self.inbox, self.closing) = (Inbox::default(), false);
        match &mut self.redial {
            Some(_) if self.untried => return self.dial_failed(error),
            Some(redial) => redial.reset(),
            None => {}
        }
        if !may_wait || self.redial.is_none() {
            self.table.fail_all(Stage::Waiting, &error);
        }
        self.link = Link::Down(error);
    }

    /// Ends every call, and lets no more start.
    pub(crate) fn stop(&mut self, error: Error) {
        self.redial = None;
        if !matches!(self.link, Link::Down(_)) || self.table.waiting > 0 {
            self.hang_up(Some(error));
        }
    }

    /// When to connect again, if a call waits for that.
    pub(crate) fn next_dial(&self) -> Option<Instant> {
        self.redial.as_ref().filter(|_| self.table.waiting > 0).map(|redial| redial.at)
    }

    pub(crate) fn dial_failed(&mut self, error: Error) {
        if !self.redial.as_mut().is_some_and(|redial| redial.fail(self.clock.now())) {
            self.table.fail_all(Stage::Waiting, &error);
        }
        (self.link, self.untried) = (Link::Down(error), false);
    }

    pub(crate) fn connected(&mut self, limits: Limits) {
        self.link = Link::Open;
        self.limits = limits;
        self.untried = self.table.waiting > 0;
    }
}

/// No answer will tell that a one-way call was lost, so it counts as sent only once it is flushed.
#[inline]
fn flush_one_way(out: &mut impl Port, kind: Kind) -> ringway::Result<()> {
    if kind == Kind::OneWay { out.flush() } else { Ok(()) }
}

/// Writes the time that is left into a header. Returns false if there is none.
#[inline]
fn stamp(header: &mut Header, deadline: Option<Instant>, clock: &Clock) -> bool {
    deadline.is_none_or(|deadline| {
        let left = deadline.saturating_duration_since(clock.now());
        header.set_timeout(left);
        !left.is_zero()
    })
}
