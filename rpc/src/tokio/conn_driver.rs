//! The I/O of one connection of the async server, in bounded turns.
//!
//! Invariant: the replies that a turn has written are flushed by its end, or by the beginning of the
//! next turn if another task has taken the connection over.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use ringway::tokio::{Connection, ReceiveHalf};
use ringway::{MessageRef, TryRecv};
use tokio::sync::mpsc;
use tokio::task::coop::has_budget_remaining;
use tokio::task::{AbortHandle, JoinSet};

use super::call_runner::{CallRunner, Outcome};
use super::call_task::{CallService, ConnEvent, Reporter, waker_for};
use super::shutdown::{Shutdown, ShutdownReceiver, wait_for_shutdown};
use super::task_sink::TaskSink;
use super::wait::{WakeTimer, now, yield_now};
use super::watchdog::Watchdog;
use super::watched_call::{PolledCall, WatchedCall};
use crate::clock::{Clock, earliest};
use crate::error::Error;
use crate::server::admission::Admitted;
use crate::server::caller::Caller;
use crate::server::scheduler::Scheduler;
use crate::server::session::{NextStep, RecvStatus, ServerSession};
use crate::shortage::{RETRY_INTERVAL, can_retry_receive};
use crate::sink::{Stall, flush_later};
use crate::time_slice::TimeSlice;

/// The most messages that a turn reads. Their replies share a flush. It is a quarter of a default window,
/// so that a busy client has replies to work on while the server handles its other calls.
const MESSAGES_PER_TURN: usize = 64;

/// Does the I/O of a [`ServerSession`] in a task.
pub(super) struct ConnDriver<S: CallService> {
    /// `None` once it has been taken to be closed in order.
    pub(super) conn: Option<Connection>,
    timer: WakeTimer,
    session: ServerSession<AbortHandle>,
    /// Bounded by the calls that are pending.
    events: mpsc::UnboundedReceiver<ConnEvent>,
    pub(super) runner: CallRunner<S>,
    shutdown_signal: Pin<Box<dyn Future<Output = Shutdown> + Send>>,
    /// What `shutdown_signal` gave.
    pub(super) shutdown: Option<Shutdown>,
    /// Each message of the current turn is a step.
    slice: TimeSlice,
    has_time: bool,
    /// The session had its turn when the last turn began, so the runtime has polled for I/O since.
    has_let_others_read: bool,
}

impl<S: CallService> ConnDriver<S> {
    /// `watchdog` is `None` on a runtime with one thread.
    pub(super) fn new(
        conn: Connection,
        service: S,
        admitted: Admitted,
        scheduler: Arc<Scheduler>,
        shutdown_rx: ShutdownReceiver,
        watchdog: Option<Watchdog>,
    ) -> Self {
        let (events_tx, events) = mpsc::unbounded_channel();
        let waker = waker_for(events_tx.clone());
        let mut session = ServerSession::new(
            admitted,
            conn.info(),
            conn.pool(),
            &scheduler,
            &waker,
            Clock::current(),
        );
        if watchdog.is_some() {
            session.stop_timing();
        }
        let reporter = Reporter { events: events_tx, account: session.account().clone() };
        Self {
            session,
            conn: Some(conn),
            timer: WakeTimer::default(),
            events,
            runner: CallRunner::new(service, reporter, scheduler, watchdog),
            shutdown_signal: Box::pin(wait_for_shutdown(shutdown_rx)),
            shutdown: None,
            slice: TimeSlice::default(),
            has_time: true,
            has_let_others_read: false,
        }
    }

    /// Tells the session of a shutdown, and of the calls that have finished. Starts the calls whose turn has come.
    pub(super) fn begin_turn(&mut self, cx: &mut Context<'_>) {
        if self.shutdown.is_none()
            && let Poll::Ready(announced) = self.shutdown_signal.as_mut().poll(cx)
        {
            self.shutdown = Some(announced);
            self.session.start_shutdown(announced.grace_end);
        }
        while let Poll::Ready(Some(event)) = self.events.poll_recv(cx) {
            if let ConnEvent::Finished(call) = event {
                self.session.handle_finished(call);
            }
        }
        self.slice = TimeSlice::default();
        self.has_time = true;
        // With one thread the calls run right here, so first the other connections must be read.
        let has_turn = self.session.has_turn();
        let may_run = has_turn && (self.has_let_others_read || self.runner.parallel.is_some());
        self.has_let_others_read = has_turn && !may_run;
        if may_run {
            let Self { conn, session, runner, .. } = self;
            let mut batch = conn.as_mut().expect("taken after the last turn").batch();
            session.run_waiting_calls(|call, caller, outcome| {
                runner.start(call, caller, &mut batch, outcome, None);
            });
        }
    }

    /// Starts the one-way calls that still wait when the connection ends.
    pub(super) fn run_last_calls(&mut self) {
        let Self { conn, session, runner, .. } = self;
        let mut batch = conn.as_mut().expect("taken after the last turn").batch();
        session.run_last_calls(|call, caller, outcome| {
            runner.start(call, caller, &mut batch, outcome, None);
        });
    }

    /// Sends the answers that are ready, and reads the turn's messages. It is ready, with any step but
    /// `Wait`, when the connection is to end.
    ///
    /// If it leaves a call in `watched`, the turn is not over: poll that call, pass it to
    /// [`complete_call`](Self::complete_call), and call this again.
    pub(super) fn continue_turn(
        &mut self,
        cx: &mut Context<'_>,
        watched: &mut Option<WatchedCall<S>>,
    ) -> Poll<NextStep> {
        let Self { conn, session, runner, slice, has_time, .. } = self;
        let (mut tx, mut rx) = conn.as_mut().expect("taken after the last turn").split();
        let mut batch = tx.batch();
        let status = RecvStatus { is_drained: false, is_arriving: rx.is_arriving() };
        let mut step = session.advance(&mut batch, status);
        if slice.steps() == 0 {
            // The poll for the first message may spin. An error stays with the connection.
            let _ = batch.flush();
        }
        let mut recv_error = None;
        while let NextStep::Wait { reads: true, .. } = step {
            let mut is_pending = false;
            let may_wait = slice.steps() == 0 && !session.has_turn();
            let can_read_on = match poll_message(cx, &mut rx, may_wait, slice.steps(), *has_time) {
                Poll::Ready(Ok(TryRecv::Message(message))) => {
                    let can_read_on = match session.usual_call(&message) {
                        Some(usual) => {
                            session.handle_usual_call(usual, message, |call, caller, outcome| {
                                runner.start(
                                    call,
                                    caller,
                                    &mut batch,
                                    outcome,
                                    Some(&mut *watched),
                                );
                            })
                        }
                        None => session.handle_message(message, |call, caller, outcome| {
                            runner.start(call, caller, &mut batch, outcome, Some(&mut *watched));
                        }),
                    };
                    *has_time = slice.add_step(now);
                    can_read_on
                }
                Poll::Ready(Ok(TryRecv::Empty)) => return runner.yield_turn(cx),
                Poll::Ready(Ok(TryRecv::Closed)) => return Poll::Ready(NextStep::Close),
                Poll::Ready(Err(error)) => {
                    recv_error = Some(Error::from(error));
                    break;
                }
                Poll::Pending => {
                    is_pending = true;
                    false
                }
            };
            if watched.is_some() {
                flush_later(batch);
                return Poll::Pending;
            }
            if !can_read_on {
                // A task that has used up its tokio budget gets `Pending` even if messages have arrived.
                let is_drained = is_pending && has_budget_remaining();
                let status = RecvStatus { is_drained, is_arriving: rx.is_arriving() };
                step = session.advance(&mut batch, status);
            }
            if is_pending {
                break;
            }
        }
        drop(batch);
        self.end_turn(cx, step, recv_error)
    }

    /// Records a watched call that returned in time.
    #[inline]
    pub(super) fn complete_call(&mut self, polled: PolledCall<S>, caller: Caller) {
        let mut batch = self.conn.as_mut().expect("taken after the last turn").batch();
        let mut outcome = None;
        self.runner.complete(polled, &caller, &mut batch, &mut outcome);
        flush_later(batch);
        match outcome.expect("`complete` sets it") {
            Outcome::Sent => {}
            outcome => self.session.record_outcome(caller, outcome),
        }
    }

    /// Records a watched call that goes on in `task`, which has lost the connection.
    pub(super) fn record_pending(&mut self, caller: Caller, task: AbortHandle) {
        self.session.record_outcome(caller, Outcome::Pending(task));
    }

    /// Aborts the connection if it is still there, and cancels the calls that the client waits for.
    /// Returns the tasks of all calls.
    pub(super) fn into_tasks(mut self) -> JoinSet<()> {
        std::mem::take(&mut self.runner.tasks)
    }

    /// Handles a failed receive, and has the task woken for what `step` waits for.
    fn end_turn(
        &mut self,
        cx: &mut Context<'_>,
        mut step: NextStep,
        recv_error: Option<Error>,
    ) -> Poll<NextStep> {
        let Self { conn, session, runner, .. } = self;
        let conn = conn.as_mut().expect("taken after the last turn");
        let mut retry_at = None;
        if let Some(error) = recv_error {
            if !can_retry_receive(&error, &mut conn.batch()) {
                tracing::debug!(%error, "a connection failed");
                session.stop_replying(Some(error));
                return Poll::Ready(NextStep::Abort);
            }
            retry_at = Some(now() + RETRY_INTERVAL);
            // A shutdown must wait for the message that could not be received.
            step = session
                .advance(&mut conn.batch(), RecvStatus { is_drained: false, is_arriving: true });
        }
        if let NextStep::Wait { stall: Some(Stall::Memory), reads: was_reading, .. } = step {
            let status = RecvStatus { is_drained: false, is_arriving: conn.is_arriving() };
            step = session.advance(&mut TaskSink { tx: conn, cx }, status);
            if !was_reading && matches!(step, NextStep::Wait { reads: true, .. }) {
                return yield_now(cx);
            }
        }

        let NextStep::Wait { stall, until, .. } = step else { return Poll::Ready(step) };
        if session.has_turn() {
            return runner.yield_turn(cx);
        }
        // An error counts as ready, and the next send reports it.
        if let Some(Stall::Room(len)) = stall
            && conn.poll_writable(cx, len).is_ready()
        {
            return yield_now(cx);
        }
        ready!(self.timer.poll(cx, earliest(until, retry_at)));
        yield_now(cx)
    }
}

/// The next message of a turn that has read `received` so far. `Empty` ends the turn.
///
/// It is polled for only if the task `may_wait`, since polling may spin, and neither the tasks that this turn
/// has spawned nor the calls whose turn has come should wait meanwhile.
fn poll_message<'a>(
    cx: &mut Context<'_>,
    rx: &'a mut ReceiveHalf<'_>,
    may_wait: bool,
    received: usize,
    has_time: bool,
) -> Poll<ringway::Result<TryRecv<MessageRef<'a>>>> {
    match received {
        _ if may_wait => {
            rx.poll_recv_ref(cx).map_ok(|message| message.map_or(TryRecv::Closed, TryRecv::Message))
        }
        // With no tokio budget left, the next handler would have to wait for no reason of its own.
        ..MESSAGES_PER_TURN if has_time && has_budget_remaining() => Poll::Ready(rx.try_recv_ref()),
        _ => Poll::Ready(Ok(TryRecv::Empty)),
    }
}

impl<S: CallService> Drop for ConnDriver<S> {
    fn drop(&mut self) {
        // An orderly close would tell the client that its unanswered calls never ran.
        if let Some(conn) = self.conn.take() {
            conn.abort();
        }
    }
}
