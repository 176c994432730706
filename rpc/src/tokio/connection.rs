//! One connection of the async server: the task that drives its [`ServerSession`].

use std::future::poll_fn;
use std::pin::pin;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use ringway::tokio::{Connection, ReceiveHalf};
use ringway::{MessageRef, TryRecv};
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio::task::coop::has_budget_remaining;

use super::call_runner::CallRunner;
use super::call_task::{CallService, CancelHandle};
use super::task_sink::TaskSink;
use super::time_slice::TimeSlice;
use super::wait::{WakeTimer, earliest, now, yield_now};
use crate::clock::Clock;
use crate::error::{Error, Result};
use crate::server::ServerOptions;
use crate::server::caller::FinishedCall;
use crate::server::session::{NextStep, RecvStatus, ServerSession, WaitFor};
use crate::shortage::{RETRY_INTERVAL, can_retry_receive};

/// The most messages that a turn reads. Their replies share a flush. It is a quarter of a default window,
/// so that a busy client has replies to work on while the server handles its other calls.
const MESSAGES_PER_TURN: usize = 64;

/// The server's announcement that it is shutting down.
#[derive(Clone, Copy)]
pub(super) struct Shutdown {
    /// `None` if the grace time overflows an `Instant`.
    pub(super) grace_end: Option<Instant>,
}

/// Holds `None` until the server shuts down.
type ShutdownReceiver = watch::Receiver<Option<Shutdown>>;

/// The least time that a close waits for the last replies to be acknowledged, even if the grace time is
/// over. It allows for one retransmission.
const MIN_CLOSE_TIMEOUT: Duration = Duration::from_millis(500);

/// The task of one connection. It fails only if a shutdown could not finish or deliver its calls.
pub(super) async fn serve_connection(
    conn: Connection,
    service: impl CallService,
    options: ServerOptions,
    shutdown_rx: ShutdownReceiver,
) -> Result<()> {
    let (finished_tx, finished_rx) = mpsc::unbounded_channel();
    let session =
        ServerSession::new(conn.info(), conn.pool(), options.max_pending, Clock::current());
    let mut driver =
        ConnDriver { conn: Some(conn), timer: WakeTimer::default(), session, finished_rx };
    let mut shutdown_signal = pin!(wait_for_shutdown(shutdown_rx.clone()));
    let mut shutdown = None;
    let mut runner = CallRunner::new(service, finished_tx);
    let last_step = poll_fn(|cx| {
        ready!(runner.poll_begin_turn(cx));
        if shutdown.is_none()
            && let Poll::Ready(announced) = shutdown_signal.as_mut().poll(cx)
        {
            shutdown = Some(announced);
            driver.session.start_shutdown(announced.grace_end);
        }
        let polled = driver.turn(cx, &mut runner);
        runner.end_turn(cx);
        polled
    })
    .await;

    let conn_to_close = if last_step == NextStep::Close { driver.conn.take() } else { None };
    // This aborts the connection if it is still there, and cancels the calls that the client waits for.
    drop(driver);
    if last_step == NextStep::GraceExpired {
        return Err(options.grace_expired_error());
    }
    let have_calls_finished = join_calls(runner.into_tasks().await, shutdown_rx).await;
    if !have_calls_finished {
        return Err(options.grace_expired_error());
    }
    let (Some(conn), Some(shutdown)) = (conn_to_close, shutdown) else { return Ok(()) };
    let grace_left =
        shutdown.grace_end.map_or(Duration::MAX, |end| end.saturating_duration_since(now()));
    match conn.close_timeout(grace_left.max(MIN_CLOSE_TIMEOUT)).await {
        Err(error) if error.kind() == ringway::ErrorKind::Undelivered => Err(error.into()),
        _ => Ok(()),
    }
}

/// Waits until the server shuts down. A server that has been dropped gives no grace time.
async fn wait_for_shutdown(mut shutdown_rx: ShutdownReceiver) -> Shutdown {
    match shutdown_rx.wait_for(Option::is_some).await.as_deref() {
        Ok(Some(shutdown)) => *shutdown,
        _ => Shutdown { grace_end: Some(now()) },
    }
}

/// Waits for the tasks that outlive their connection, which run one-way calls. Returns false if the
/// grace time of a shutdown ends first.
async fn join_calls(mut tasks: JoinSet<()>, shutdown_rx: ShutdownReceiver) -> bool {
    let mut grace_expiry = pin!(async {
        let shutdown = wait_for_shutdown(shutdown_rx).await;
        let mut timer = WakeTimer::default();
        poll_fn(|cx| timer.poll(cx, shutdown.grace_end)).await;
    });
    poll_fn(|cx| {
        while let Poll::Ready(task) = tasks.poll_join_next(cx) {
            if task.is_none() {
                return Poll::Ready(true);
            }
        }
        grace_expiry.as_mut().poll(cx).map(|()| false)
    })
    .await
}

/// Does the I/O of a [`ServerSession`] in a task.
struct ConnDriver {
    /// `None` once it has been taken to be closed in order.
    conn: Option<Connection>,
    timer: WakeTimer,
    session: ServerSession<CancelHandle>,
    /// Bounded by `ServerOptions::max_pending`.
    finished_rx: mpsc::UnboundedReceiver<FinishedCall>,
}

impl ConnDriver {
    /// Sends the answers that are ready, and reads up to `MESSAGES_PER_TURN` messages. It is ready,
    /// with any step but `Wait`, when the connection is to end.
    fn turn(
        &mut self,
        cx: &mut Context<'_>,
        runner: &mut CallRunner<impl CallService>,
    ) -> Poll<NextStep> {
        let Self { conn, session, .. } = self;
        let conn = conn.as_mut().expect("taken after the last turn");
        while let Poll::Ready(Some(call)) = self.finished_rx.poll_recv(cx) {
            session.handle_finished(call);
        }
        let (mut tx, mut rx) = conn.split();
        let mut batch = tx.batch();
        let status = RecvStatus { is_drained: false, is_arriving: rx.is_arriving() };
        let mut step = session.advance(&mut batch, status);
        // These answers should not wait while the poll for a message spins. An error stays with the
        // connection.
        let _ = batch.flush();
        let mut slice = TimeSlice::default();
        let mut recv_error = None;
        while let NextStep::Wait { event: WaitFor::Message, .. } = step {
            let mut is_pending = false;
            let can_read_on = match poll_message(cx, &mut rx, slice.steps()) {
                Poll::Ready(Ok(TryRecv::Message(message))) => {
                    session.handle_message(message, |call, caller, outcome| {
                        runner.start(call, caller, &mut batch, outcome);
                    })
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
            if !can_read_on {
                // A task that has used up its tokio budget gets `Pending` even if messages have arrived.
                let is_drained = is_pending && has_budget_remaining();
                let status = RecvStatus { is_drained, is_arriving: rx.is_arriving() };
                step = session.advance(&mut batch, status);
            }
            if is_pending {
                break;
            }
            let has_time = slice.add_step() && has_budget_remaining();
            if !has_time && matches!(step, NextStep::Wait { .. }) {
                return runner.yield_turn(cx);
            }
        }
        drop(batch);

        let mut retry_at = None;
        if let Some(error) = recv_error {
            if !can_retry_receive(&error, &mut conn.batch()) {
                tracing::debug!(%error, "a connection failed");
                return Poll::Ready(NextStep::Abort);
            }
            retry_at = Some(now() + RETRY_INTERVAL);
            // A shutdown must wait for the message that could not be received.
            step = session
                .advance(&mut conn.batch(), RecvStatus { is_drained: false, is_arriving: true });
        }
        if let NextStep::Wait { event: WaitFor::Memory, .. } = step {
            let status = RecvStatus { is_drained: false, is_arriving: conn.is_arriving() };
            step = session.advance(&mut TaskSink { tx: conn, cx }, status);
            if let NextStep::Wait { event: WaitFor::Message, .. } = step {
                return yield_now(cx);
            }
        }

        let NextStep::Wait { event, until } = step else { return Poll::Ready(step) };
        // An error counts as ready, and the next send reports it.
        if let WaitFor::Room(len) = event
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
/// Only the first is polled for, since polling may spin, and the tasks that this turn has spawned
/// should not wait meanwhile.
fn poll_message<'a>(
    cx: &mut Context<'_>,
    rx: &'a mut ReceiveHalf<'_>,
    received: usize,
) -> Poll<ringway::Result<TryRecv<MessageRef<'a>>>> {
    match received {
        0 => {
            rx.poll_recv_ref(cx).map_ok(|message| message.map_or(TryRecv::Closed, TryRecv::Message))
        }
        MESSAGES_PER_TURN => Poll::Ready(Ok(TryRecv::Empty)),
        _ => Poll::Ready(rx.try_recv_ref()),
    }
}

impl Drop for ConnDriver {
    fn drop(&mut self) {
        // An orderly close would tell the client that its unanswered calls never ran.
        if let Some(conn) = self.conn.take() {
            conn.abort();
        }
    }
}
