//! The server's side of the protocol for one connection, shared by the reactor's server and the async
//! one. It never waits: [`ServerSession::advance`] tells its driver what to wait for.
//!
//! Invariant: no call is read or started while a reply waits for room, and none is read while too many are
//! pending, so memory is bounded. That cannot deadlock, since a client reads replies even when it cannot send.

mod advance;
mod dispatch;

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::Arc;
use std::task::Waker;
use std::time::Instant;

use ringway::{Info, Pool};

use super::admission::Admitted;
use super::call::{CallRef, Origin};
use super::caller::{Caller, FinishedCall};
use super::load::{Account, StreamCharge};
use super::scheduler::Scheduler;
use super::state::ServerState;
use super::stats::CallCount;
use super::wait_queue::WaitQueue;
use crate::clock::Clock;
use crate::error::{Error, ErrorKind};
use crate::incoming::Reassembler;
use crate::send::{Limits, QueuedMessage};
use crate::sink::Stall;
use crate::stream::{Channel, Multiplexer};
use crate::wire::{Header, Kind};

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

/// Runs a call's handler, and sets the outcome.
pub(crate) trait Dispatch<C>:
    FnMut(CallRef<'_>, &Caller, &mut Option<HandlerOutcome<C>>)
{
}

impl<C, F: FnMut(CallRef<'_>, &Caller, &mut Option<HandlerOutcome<C>>)> Dispatch<C> for F {}

/// What the driver does next.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum NextStep {
    /// Waits for any of these, for a pending call to finish, or for the session's waker. Then it calls
    /// [`ServerSession::advance`] again.
    Wait {
        /// For a message. Otherwise the driver must not read.
        reads: bool,
        /// For the end of this.
        stall: Option<Stall>,
        until: Option<Instant>,
    },
    /// Closes the connection in order.
    Close,
    Abort,
    /// Aborts the connection, and reports that calls were in flight at the end of the grace time.
    GraceExpired,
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
    waiting: WaitQueue,
    /// The next waiting call cannot start, since the server is at one of its limits.
    is_over_limit: bool,
    /// What [`Account::set_stalled`] was last told.
    is_stalled: bool,
    /// Answers that are yet to be sent.
    outbox: VecDeque<QueuedMessage>,
    /// The pending calls whose answers the client waits for, by id.
    awaited: HashMap<u64, C>,
    /// The number of pending one-way calls.
    pending_one_way: usize,
    /// The number of pending calls without streams: awaited, one-way, and cancelled but not yet finished.
    pending: usize,
    /// The calls with streams, by id, from their arrival until their answers are in the outbox.
    streams: HashMap<u64, (Arc<Channel>, StreamCharge)>,
    /// The cancelled calls with streams whose handlers have not ended yet. No other call may take their ids.
    cancelled_streams: HashSet<u64>,
    /// The one of `streams` that last had a message, which saves hashing the id of the next.
    recent_stream: Option<Arc<Channel>>,
    multiplexer: Multiplexer,
    origin: Arc<Origin>,
    call_count: Arc<CallCount>,
    /// Whether handlers run inside `dispatch`, so that its time is theirs.
    runs_handlers: bool,
    /// How many more calls may take the fast path, before one is timed and checked against the server's limits.
    /// It is zero while anything else needs a check, such as a call that waits.
    fast_calls: u32,
    limits: Limits,
    /// False once a send has shown that the client takes no more messages.
    can_reply: bool,
    /// Whether `stop_replying` has dropped waiting calls. The unread ones are then dropped too, or they would run
    /// after a gap.
    has_dropped_calls: bool,
    must_abort: bool,
    /// `Some` once the server is shutting down.
    shutdown: Option<ShutdownTimes>,
    /// The clock of the driver's timers. The deadline that a handler sees is on the system's clock.
    clock: Clock,
    /// Last, so that its hook runs after the calls are cancelled.
    admitted: Admitted,
}

struct ShutdownTimes {
    /// `None` if the grace time overflows an `Instant`.
    grace_end: Option<Instant>,
    /// While the connection is idle: when it will have been idle for `QUIET_PERIOD`.
    quiet_end: Option<Instant>,
}

impl<C: Cancel> ServerSession<C> {
    /// `waker` is woken when the session has been granted a turn by `scheduler`, or a stream has something to send.
    pub(crate) fn new(
        admitted: Admitted,
        info: &Info,
        pool: &Pool,
        scheduler: &Arc<Scheduler>,
        waker: &Waker,
        clock: Clock,
    ) -> Self {
        let server = &admitted.server;
        let origin = Arc::new(Origin {
            id: admitted.peer.connection_id(),
            info: info.clone(),
            pool: pool.clone(),
            state: admitted.peer.state.clone(),
            account: Account::new(server.clone()),
        });
        Self {
            reassembler: Reassembler::default(),
            waiting: WaitQueue::new(server.clone(), scheduler, waker.clone()),
            is_over_limit: false,
            is_stalled: false,
            outbox: VecDeque::new(),
            awaited: HashMap::new(),
            pending_one_way: 0,
            pending: 0,
            streams: HashMap::new(),
            cancelled_streams: HashSet::new(),
            recent_stream: None,
            multiplexer: Multiplexer::new(server.options.stream_window, waker.clone()),
            call_count: server.counters.add_connection(origin.id),
            runs_handlers: true,
            fast_calls: 0,
            origin,
            limits: Limits::of(info),
            can_reply: true,
            has_dropped_calls: false,
            must_abort: false,
            shutdown: None,
            clock,
            admitted,
        }
    }

    /// For a driver that gives its handlers tasks, and times them there.
    #[cfg(feature = "tokio")]
    pub(crate) fn stop_timing(&mut self) {
        self.runs_handlers = false;
    }

    #[inline]
    fn server(&self) -> &ServerState {
        &self.admitted.server
    }

    #[inline]
    pub(crate) fn account(&self) -> &Arc<Account> {
        &self.origin.account
    }

    /// Whether the connection's calls leave room to read another.
    #[inline]
    fn has_room_to_read(&self) -> bool {
        self.pending + self.waiting.len() < self.server().options.max_pending
            && !self.is_over_limit
            && !self.waiting.is_full()
    }

    /// Records how a handler returned. A driver that runs a handler after `handle_message` gives that
    /// the outcome `Sent`, and calls this before anything else.
    #[inline(never)]
    pub(crate) fn record_outcome(&mut self, caller: Caller, outcome: HandlerOutcome<C>) {
        match outcome {
            HandlerOutcome::Sent => {}
            HandlerOutcome::Finished(finished) => self.queue_answer(finished),
            HandlerOutcome::Pending(call) => {
                self.pending += usize::from(!caller.is_stream());
                if caller.is_one_way() {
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
    pub(crate) fn handle_finished(&mut self, finished: FinishedCall) {
        let caller = finished.caller;
        self.pending -= usize::from(!caller.is_stream());
        if caller.is_one_way() {
            self.pending_one_way -= 1;
        } else if caller.is_stream() != self.streams.contains_key(&caller.id) {
            // It was cancelled, and its id may have been used again.
            self.cancelled_streams.remove(&caller.id);
        } else if self.awaited.remove(&caller.id).is_some() {
            self.queue_answer(finished);
        }
    }

    fn queue_answer(&mut self, FinishedCall { caller, message }: FinishedCall) {
        let Some(mut message) = message else { return };
        let Some((channel, _)) = self.streams.get(&caller.id).filter(|_| caller.is_stream()) else {
            return self.outbox.push_back(message);
        };
        if message.header.kind == Kind::Reply && !channel.has_sender_ended() {
            let error =
                Error::invalid_argument("the service answered without taking the call's streams");
            message = QueuedMessage::failure(caller.id, &error, self.limits.max_message);
        }
        channel.finish(message);
    }

    /// Ends the call `id` with no answer. If it has streams, their handles get `error`.
    fn cancel(&mut self, id: u64, error: impl FnOnce() -> Error) {
        self.waiting.remove(id);
        if let Some(channel) = self.remove_stream(id) {
            channel.end(Err(error()));
            if self.awaited.contains_key(&id) {
                self.cancelled_streams.insert(id);
            }
        }
        if let Some(call) = self.awaited.remove(&id) {
            call.cancel();
        }
    }

    /// Fails a call with streams now, whatever its handler does.
    #[cold]
    fn fail_stream(&mut self, id: u64, error: Error) {
        self.outbox.push_back(QueuedMessage::failure(id, &error, self.limits.max_message));
        self.cancel(id, || error);
    }

    fn remove_stream(&mut self, id: u64) -> Option<Arc<Channel>> {
        let (channel, _) = self.streams.remove(&id)?;
        self.recent_stream = None;
        Some(channel)
    }

    /// Asks the client to send no more calls. Calls that still arrive are served.
    pub(crate) fn start_shutdown(&mut self, grace_end: Option<Instant>) {
        self.shutdown = Some(ShutdownTimes { grace_end, quiet_end: None });
        self.outbox.push_back(QueuedMessage::header_only(Header::new(Kind::Closing, 0)));
    }

    /// Drops the outbox, and cancels the calls that the client was waiting for. One-way calls still
    /// run, also those that are not read yet, since nobody was waiting for them. The streams end with `cause`,
    /// which is the connection's error if it has one.
    pub(crate) fn stop_replying(&mut self, cause: Option<Error>) {
        self.can_reply = false;
        self.outbox.clear();
        let waiting = self.waiting.len();
        self.waiting.keep_only_one_way();
        self.has_dropped_calls |= self.waiting.len() < waiting;
        for id in Vec::from_iter(self.streams.keys().copied()) {
            let ended = || Error::new(ErrorKind::Transport, "the caller's connection has ended");
            self.cancel(id, || cause.clone().unwrap_or_else(ended));
        }
        for (_, call) in self.awaited.drain() {
            call.cancel();
        }
    }

    fn set_stalled(&mut self, is_stalled: bool) {
        if std::mem::replace(&mut self.is_stalled, is_stalled) != is_stalled {
            self.account().set_stalled(is_stalled);
        }
    }
}

impl<C: Cancel> Drop for ServerSession<C> {
    fn drop(&mut self) {
        self.stop_replying(None);
        self.set_stalled(false);
        self.server().counters.remove_connection(self.origin.id);
    }
}
