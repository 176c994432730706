//! One connection of the async server: a task that drives its [`ServerSession`], and a task for each
//! call. Invariant: every call's task reports to the session exactly once, however it ends.

use std::future::poll_fn;
use std::pin::pin;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use ringway::tokio::Connection;
use ringway::{MessageRef, TryRecv};
use tokio::sync::{mpsc, watch};
use tokio::task::{AbortHandle, JoinSet};
use tower_service::Service;

use super::task_sink::TaskSink;
use super::wait::{MESSAGES_PER_TURN, WakeTimer, earliest, now, yield_now};
use crate::clock::Clock;
use crate::error::{Error, Result};
use crate::outgoing::{Body, Response};
use crate::server::caller::{Caller, FinishedCall};
use crate::server::session::{
    Cancel, HandlerOutcome, NextStep, RecvStatus, ServerSession, WaitFor,
};
use crate::server::{Call, ServerOptions};
use crate::shortage::{RETRY_INTERVAL, can_retry_receive};

pub(super) type BoxError = Box<dyn std::error::Error + Send + Sync>;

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

impl Cancel for AbortHandle {
    fn cancel(self) {
        self.abort();
    }
}

/// Reports the end of a call's task when it is dropped. A task that ends with no `answer` has panicked
/// or was aborted. Both are reported as a panic, since the session discards a cancelled call's answer.
struct FinishGuard {
    caller: Caller,
    answer: Option<FinishedCall>,
    finished_tx: mpsc::UnboundedSender<FinishedCall>,
}

impl Drop for FinishGuard {
    fn drop(&mut self) {
        let answer = self.answer.take().unwrap_or_else(|| self.caller.fail_panicked());
        // If the connection has ended, nobody wants the answer.
        let _ = self.finished_tx.send(answer);
    }
}

/// The task of one call.
async fn run_call<S, B>(mut service: S, call: Call, mut guard: FinishGuard)
where
    S: Service<Call, Response = Response<B>, Error: Into<BoxError>>,
    B: Body,
{
    let caller = guard.caller;
    let deadline = call.deadline();
    let work = async move {
        poll_fn(|cx| service.poll_ready(cx)).await.map_err(to_rpc_error)?;
        let response = service.call(call).await.map_err(to_rpc_error)?;
        // If the reply is too large, `answer` is the failure that says so.
        let (answer, _) = caller.reply(response);
        Ok(answer)
    };
    let outcome = match deadline {
        Some(at) => tokio::time::timeout(at.saturating_duration_since(Instant::now()), work)
            .await
            .unwrap_or_else(|_| Err(Error::deadline())),
        None => work.await,
    };
    guard.answer = Some(outcome.unwrap_or_else(|error| caller.fail(&error)));
}

/// Unboxes an [`Error`] that middleware has boxed. Any other error becomes an application's, with code 0.
fn to_rpc_error(error: impl Into<BoxError>) -> Error {
    error.into().downcast().map_or_else(|other| Error::application(0, other), |ours| *ours)
}

/// The task of one connection. It fails only if a shutdown could not finish or deliver its calls.
pub(super) async fn serve_connection<S, B>(
    conn: Connection,
    service: S,
    options: ServerOptions,
    shutdown_rx: ShutdownReceiver,
) -> Result<()>
where
    S: Service<Call, Response = Response<B>, Error: Into<BoxError>, Future: Send>
        + Clone
        + Send
        + 'static,
    B: Body + 'static,
{
    let mut call_tasks = JoinSet::new();
    let (finished_tx, finished_rx) = mpsc::unbounded_channel();
    let session =
        ServerSession::new(conn.info(), conn.pool(), options.max_pending, Clock::current());
    let mut driver =
        ConnDriver { conn: Some(conn), timer: WakeTimer::default(), session, finished_rx };
    let mut shutdown_signal = pin!(wait_for_shutdown(shutdown_rx.clone()));
    let mut shutdown = None;
    let tasks = &mut call_tasks;
    let mut spawn_call = move |call, caller| {
        // Free the tasks that have ended.
        while tasks.try_join_next().is_some() {}
        let guard = FinishGuard { caller, answer: None, finished_tx: finished_tx.clone() };
        tasks.spawn(run_call(service.clone(), call, guard))
    };
    let last_step = poll_fn(|cx| {
        if shutdown.is_none()
            && let Poll::Ready(announced) = shutdown_signal.as_mut().poll(cx)
        {
            shutdown = Some(announced);
            driver.session.start_shutdown(announced.grace_end);
        }
        driver.turn(cx, &mut spawn_call)
    })
    .await;

    let conn_to_close = if last_step == NextStep::Close { driver.conn.take() } else { None };
    // This aborts the connection if it is still there, and cancels the calls that the client waits for.
    drop(driver);
    drop(spawn_call);
    if last_step == NextStep::GraceExpired {
        return Err(options.grace_expired_error());
    }
    let have_calls_finished = join_calls(call_tasks, shutdown_rx).await;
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
    session: ServerSession<AbortHandle>,
    /// Bounded by `ServerOptions::max_pending`.
    finished_rx: mpsc::UnboundedReceiver<FinishedCall>,
}

impl ConnDriver {
    /// Sends the answers that are ready, and reads up to `MESSAGES_PER_TURN` messages. It is ready,
    /// with any step but `Wait`, when the connection is to end.
    fn turn(
        &mut self,
        cx: &mut Context<'_>,
        spawn_call: &mut impl FnMut(Call, Caller) -> AbortHandle,
    ) -> Poll<NextStep> {
        let Self { conn, session, .. } = self;
        let conn = conn.as_mut().expect("taken after the last turn");
        while let Poll::Ready(Some(call)) = self.finished_rx.poll_recv(cx) {
            session.handle_finished(call);
        }
        let status = RecvStatus { is_drained: false, is_arriving: conn.is_arriving() };
        let mut step = session.advance(&mut conn.batch(), status);
        let mut received = 0;
        let mut recv_error = None;
        while let NextStep::Wait { event: WaitFor::Message, .. } = step {
            let is_pending = match poll_message(cx, conn, received) {
                Poll::Ready(Ok(TryRecv::Message(message))) => {
                    session.handle_message(message, |call, caller, outcome| {
                        *outcome =
                            Some(HandlerOutcome::Pending(spawn_call(call.into_owned(), *caller)));
                    });
                    received += 1;
                    false
                }
                Poll::Ready(Ok(TryRecv::Empty)) => return yield_now(cx),
                Poll::Ready(Ok(TryRecv::Closed)) => return Poll::Ready(NextStep::Close),
                Poll::Ready(Err(error)) => {
                    recv_error = Some(Error::from(error));
                    break;
                }
                Poll::Pending => true,
            };
            // A task that has used up its tokio budget gets `Pending` even if messages have arrived.
            let is_drained = is_pending && tokio::task::coop::has_budget_remaining();
            let status = RecvStatus { is_drained, is_arriving: conn.is_arriving() };
            step = session.advance(&mut conn.batch(), status);
            if is_pending {
                break;
            }
        }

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
    conn: &'a mut Connection,
    received: usize,
) -> Poll<ringway::Result<TryRecv<MessageRef<'a>>>> {
    match received {
        0 => conn
            .poll_recv_ref(cx)
            .map_ok(|message| message.map_or(TryRecv::Closed, TryRecv::Message)),
        MESSAGES_PER_TURN => Poll::Ready(Ok(TryRecv::Empty)),
        _ => Poll::Ready(conn.try_recv_ref()),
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
