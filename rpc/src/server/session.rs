//! The server's side of the protocol for one connection, shared by the reactor's server and the async
//! one. It never waits: [`ServerSession::advance`] tells its driver what to wait for.
//!
//! Invariant: no call is read while a reply waits for room or too many calls are pending, so memory
//! is bounded. That cannot deadlock, since a client reads replies even when it cannot send.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use ringway::{Info, MessageRef, Pool};

use super::call::{CallRef, Origin};
use super::caller::{Caller, FinishedCall};
use crate::clock::Clock;
use crate::incoming::Reassembler;
use crate::send::{Limits, QueuedMessage};
use crate::sink::{MessageSink, SendError};
use crate::wire::{Header, Kind, Malformed};

/// How long a connection must be idle before a shutdown closes it. Calls that the client sent before
/// it received `Closing` arrive in this time: it is many round trips on any back end, and too short
/// for a person to notice.
const QUIET_PERIOD: Duration = Duration::from_millis(20);

/// How often a connection that is not being read is checked for its client's death.
const PROBE_INTERVAL: Duration = Duration::from_secs(1);

/// Tells a pending call's handler that nobody waits for its answer.
pub(crate) trait Cancel {
    fn cancel(self);
}

/// The state of a call when its handler returns.
pub(crate) enum HandlerOutcome<C> {
    /// The reply is in the connection.
    Sent,
    /// The answer is ready, and yet to be sent.
    Finished(FinishedCall),
    /// The call goes on elsewhere, and `C` cancels it. Even if it is cancelled, its end is reported
    /// to [`ServerSession::handle_finished`].
    Pending(C),
    /// The handler asks for the connection to be aborted.
    Abort,
}

/// What the driver does next.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum NextStep {
    /// Waits for `event`, for a pending call to finish, or for the time `until`, whichever is first.
    /// Then it calls [`ServerSession::advance`] again.
    Wait {
        event: WaitFor,
        until: Option<Instant>,
    },
    /// Closes the connection in order.
    Close,
    Abort,
    /// Aborts the connection, and reports that calls were in flight at the end of the grace time.
    GraceExpired,
}

/// The event on the connection that a session waits for. The driver reads only for `Message`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum WaitFor {
    Message,
    /// Room to send this many bytes.
    Room(usize),
    /// See [`SendError::NoMemory`].
    Memory,
    /// None: `max_pending` calls are pending, and one must finish first.
    Nothing,
}

/// What the driver knows of incoming messages. A shutdown needs it to tell when the connection is idle.
#[derive(Clone, Copy)]
pub(crate) struct RecvStatus {
    /// If the session was waiting for a message, the driver has just checked and found none.
    pub(crate) is_drained: bool,
    /// A message has begun to arrive, and cannot be received yet.
    pub(crate) is_arriving: bool,
}

pub(crate) struct ServerSession<C: Cancel> {
    reassembler: Reassembler,
    /// Messages that are yet to be sent.
    outbox: VecDeque<QueuedMessage>,
    /// The pending calls whose answers the client waits for, by id.
    awaited: HashMap<u64, C>,
    /// The number of pending one-way calls.
    pending_one_way: usize,
    /// The number of all pending calls: awaited, one-way, and cancelled but not yet finished.
    pending: usize,
    max_pending: usize,
    origin: Arc<Origin>,
    limits: Limits,
    /// False once a send has shown that the client takes no more messages.
    can_reply: bool,
    must_abort: bool,
    /// `Some` once the server is shutting down.
    shutdown: Option<ShutdownTimes>,
    /// The clock of the driver's timers. The deadline that a handler sees is on the system's clock.
    clock: Clock,
}

struct ShutdownTimes {
    /// `None` if the grace time overflows an `Instant`.
    grace_end: Option<Instant>,
    /// While the connection is idle: when it will have been idle for `QUIET_PERIOD`.
    quiet_end: Option<Instant>,
}

impl<C: Cancel> ServerSession<C> {
    pub(crate) fn new(info: &Info, pool: &Pool, max_pending: usize, clock: Clock) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        // `Relaxed`, since the id only has to be unique.
        let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
        Self {
            reassembler: Reassembler::default(),
            outbox: VecDeque::new(),
            awaited: HashMap::new(),
            pending_one_way: 0,
            pending: 0,
            max_pending,
            origin: Arc::new(Origin { id, info: info.clone(), pool: pool.clone() }),
            limits: Limits::of(info),
            can_reply: true,
            must_abort: false,
            shutdown: None,
            clock,
        }
    }

    /// Handles a message from the client. A new call goes to `dispatch`, which must set the outcome.
    /// Returns whether the driver may read the next message without calling [`advance`](Self::advance).
    #[inline(always)]
    pub(crate) fn handle_message(
        &mut self,
        message: MessageRef<'_>,
        dispatch: impl FnOnce(CallRef<'_>, &Caller, &mut Option<HandlerOutcome<C>>),
    ) -> bool {
        match Reassembler::parse_header(&message) {
            Ok(header) if self.is_new_call(header) => {
                let caller = Caller {
                    id: header.id,
                    is_one_way: header.kind == Kind::OneWay,
                    max_message: self.limits.max_message,
                };
                let call = CallRef {
                    method: header.code,
                    deadline: header.timeout().map(|timeout| Instant::now() + timeout),
                    payload: self.reassembler.assemble(header, message),
                    origin: &self.origin,
                };
                let mut outcome = None;
                dispatch(call, &caller, &mut outcome);
                if matches!(outcome, Some(HandlerOutcome::Sent)) && self.shutdown.is_none() {
                    return true;
                }
                self.record_outcome(caller, outcome.expect("the handler gives one"));
            }
            _ => self.handle_other_message(message),
        }
        if let Some(shutdown) = &mut self.shutdown {
            shutdown.quiet_end = None;
            return false;
        }
        self.outbox.is_empty() && self.pending < self.max_pending && !self.must_abort
    }

    #[inline]
    fn is_new_call(&self, header: Header) -> bool {
        // `is_empty` saves hashing the id when no call is deferred.
        matches!(header.kind, Kind::Call | Kind::OneWay)
            && (self.awaited.is_empty() || !self.awaited.contains_key(&header.id))
    }

    /// Handles a message that is not a new call: an attachment, a cancellation or a protocol error.
    #[cold]
    fn handle_other_message(&mut self, message: MessageRef<'_>) {
        let handled = Reassembler::parse_header(&message).and_then(|header| match header.kind {
            Kind::Attachment => self.reassembler.store_attachment(header.id, message),
            Kind::Cancel => {
                // This drops the call's attachment, if that came and its body did not.
                drop(self.reassembler.assemble(header, message));
                if let Some(call) = self.awaited.remove(&header.id) {
                    call.cancel();
                }
                Ok(())
            }
            _ => Err(Malformed("a server's message, or the id of a pending call")),
        });
        if let Err(Malformed(what)) = handled {
            tracing::warn!(peer = %self.origin.info.peer_addr, "ending a connection whose client sent {what}");
            self.must_abort = true;
        }
    }

    /// Records how a handler returned. A driver that runs a handler after `handle_message` gives that
    /// the outcome `Sent`, and calls this before anything else.
    #[inline(never)]
    pub(crate) fn record_outcome(&mut self, caller: Caller, outcome: HandlerOutcome<C>) {
        match outcome {
            HandlerOutcome::Sent => {}
            HandlerOutcome::Finished(finished) => self.outbox.extend(finished.message),
            HandlerOutcome::Pending(call) => {
                self.pending += 1;
                if caller.is_one_way {
                    self.pending_one_way += 1;
                } else if self.can_reply {
                    self.awaited.insert(caller.id, call);
                } else {
                    call.cancel();
                }
            }
            HandlerOutcome::Abort => self.must_abort = true,
        }
    }

    /// Handles the end of a pending call. Unless the call was cancelled, the next
    /// [`advance`](Self::advance) sends its answer.
    pub(crate) fn handle_finished(&mut self, FinishedCall { caller, message }: FinishedCall) {
        self.pending -= 1;
        if caller.is_one_way {
            self.pending_one_way -= 1;
            return;
        }
        let was_awaited = self.awaited.remove(&caller.id).is_some();
        if was_awaited {
            self.outbox.extend(message);
        }
    }

    /// Asks the client to send no more calls. Calls that still arrive are served.
    pub(crate) fn start_shutdown(&mut self, grace_end: Option<Instant>) {
        self.shutdown = Some(ShutdownTimes { grace_end, quiet_end: None });
        self.outbox.push_back(QueuedMessage::header_only(Header::new(Kind::Closing, 0)));
    }

    /// Sends what is in the outbox, and decides what the driver does next.
    #[inline(never)]
    pub(crate) fn advance(&mut self, sink: &mut impl MessageSink, status: RecvStatus) -> NextStep {
        let event = self.send_outbox(sink);
        if self.must_abort {
            return NextStep::Abort;
        }
        let needs_probe = event == WaitFor::Nothing && self.can_reply;
        let next_probe = needs_probe.then(|| self.clock.now() + PROBE_INTERVAL);
        let Some(ShutdownTimes { grace_end, quiet_end }) = &mut self.shutdown else {
            return NextStep::Wait { event, until: next_probe };
        };

        let is_idle = event == WaitFor::Message
            && !status.is_arriving
            && !self.reassembler.awaits_body()
            && self.awaited.is_empty()
            && self.pending_one_way == 0;
        let now = self.clock.now();
        *quiet_end = is_idle.then(|| quiet_end.unwrap_or(now + QUIET_PERIOD));
        let has_passed = |time: Option<Instant>| time.is_some_and(|time| time <= now);
        if has_passed(*grace_end) {
            return if is_idle { NextStep::Close } else { NextStep::GraceExpired };
        }
        if status.is_drained && has_passed(*quiet_end) {
            return NextStep::Close;
        }
        let until = [next_probe, *grace_end, *quiet_end].into_iter().flatten().min();
        NextStep::Wait { event, until }
    }

    fn send_outbox(&mut self, sink: &mut impl MessageSink) -> WaitFor {
        while !self.must_abort
            && let Some(message) = self.outbox.front_mut()
        {
            match message.send(sink, self.limits) {
                Ok(()) => {
                    self.outbox.pop_front();
                }
                Err(SendError::Full) => return WaitFor::Room(message.room_needed()),
                Err(SendError::NoMemory) => return WaitFor::Memory,
                Err(SendError::Rejected(error)) if message.header.kind == Kind::Reply => {
                    *message =
                        QueuedMessage::failure(message.header.id, &error, self.limits.max_message);
                }
                Err(SendError::Rejected(error)) => {
                    // A failure that fits in the ring needs no pool memory. If even that is rejected,
                    // only an abort keeps the caller from waiting for ever.
                    let was_truncated = message.truncate_text(self.limits.max_ring_message);
                    if !was_truncated {
                        tracing::warn!(%error, "ending a connection that cannot report a failure");
                        self.must_abort = true;
                    }
                }
                Err(SendError::Disconnected(_)) => self.stop_replying(),
            }
        }
        if self.pending < self.max_pending {
            return WaitFor::Message;
        }
        // The driver is not reading, so only a send can find that the client has died.
        let probe = sink.try_reserve(0).map(drop).map_err(SendError::from);
        if let Err(SendError::Disconnected(_)) = probe {
            self.stop_replying();
        }
        WaitFor::Nothing
    }

    /// Drops the outbox, and cancels the calls that the client was waiting for. One-way calls still
    /// run, also those that are not read yet, since nobody was waiting for them.
    fn stop_replying(&mut self) {
        self.can_reply = false;
        self.outbox.clear();
        for (_, call) in self.awaited.drain() {
            call.cancel();
        }
    }
}

impl<C: Cancel> Drop for ServerSession<C> {
    fn drop(&mut self) {
        self.stop_replying();
    }
}
