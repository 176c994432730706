//! One connection of the async server: its session, and a task for each of its calls.

use std::future::poll_fn;
use std::pin::pin;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use ringway::tokio::Connection;
use ringway::{MessageRef, TryRecv};
use tokio::sync::{mpsc, watch};
use tokio::task::{AbortHandle, JoinSet};
use tower_service::Service;

use super::task_port::TaskPort;
use super::wait::{Alarm, MESSAGES_PER_TURN, again, now};
use crate::clock::Clock;
use crate::error::{Error, Result};
use crate::outgoing::{Body, Response};
use crate::server::caller::{Caller, Finished};
use crate::server::session::{Cancel, Fate, Need, Next, Session};
use crate::server::{Call, ServerOptions};
use crate::shortage::{RETRY, can_retry_receive};

pub(super) type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// `Some` once the server is shutting down, with the end of the grace time if that can be counted.
pub(super) type Stopping = watch::Receiver<Option<Option<Instant>>>;

/// How long the last replies may take to be acknowledged after the grace time: a retransmission's time.
const LAST_WORD: Duration = Duration::from_millis(500);

impl Cancel for AbortHandle {
    fn cancel(self) {
        self.abort();
    }
}

/// Reports the end of a call's task exactly once. One that ends without an answer has panicked, or else
/// it was cancelled and its report is not sent on.
struct Report {
    to: Caller,
    answer: Option<Finished>,
    finished: mpsc::UnboundedSender<Finished>,
}

impl Drop for Report {
    fn drop(&mut self) {
        // If the connection has ended, nobody wants the answer.
        let _ = self.finished.send(self.answer.take().unwrap_or_else(|| self.to.panicked()));
    }
}

async fn answer<S, B>(mut service: S, call: Call, mut report: Report)
where
    S: Service<Call, Response = Response<B>, Error: Into<BoxError>>,
    B: Body,
{
    let (to, deadline) = (report.to, call.deadline());
    let work = async move {
        poll_fn(|cx| service.poll_ready(cx)).await.map_err(own_error)?;
        let response = service.call(call).await.map_err(own_error)?;
        // An error is in the answer too.
        Ok(to.reply(response).0)
    };
    let outcome = match deadline {
        Some(at) => tokio::time::timeout(at.saturating_duration_since(Instant::now()), work)
            .await
            .unwrap_or_else(|_| Err(Error::deadline())),
        None => work.await,
    };
    report.answer = Some(outcome.unwrap_or_else(|error| to.fail(&error)));
}

/// Middleware boxes our errors, and adds its own.
fn own_error(error: impl Into<BoxError>) -> Error {
    error.into().downcast().map_or_else(|other| Error::application(0, other), |ours| *ours)
}

/// Serves one connection. An error says that a shutdown did not finish its calls.
pub(super) async fn serve<S, B>(
    conn: Connection,
    service: S,
    options: ServerOptions,
    stopping: Stopping,
) -> Result<()>
where
    S: Service<Call, Response = Response<B>, Error: Into<BoxError>, Future: Send>
        + Clone
        + Send
        + 'static,
    B: Body + 'static,
{
    let (mut tasks, (reports, finished)) = (JoinSet::new(), mpsc::unbounded_channel());
    let session = Session::new(conn.info(), conn.pool(), options.max_pending, Clock::current());
    let mut peer = Peer { conn: Some(conn), alarm: Alarm::default(), session, finished };
    let (mut stop, mut grace_end) = (pin!(stopped(stopping.clone())), None);
    let running = &mut tasks;
    let mut spawn = move |call, to| {
        while running.try_join_next().is_some() {}
        let report = Report { to, answer: None, finished: reports.clone() };
        running.spawn(answer(service.clone(), call, report))
    };
    let next = poll_fn(|cx| {
        if grace_end.is_none()
            && let Poll::Ready(end) = stop.as_mut().poll(cx)
        {
            grace_end = Some(end);
            peer.session.close(end);
        }
        peer.turn(cx, &mut spawn)
    });
    let next = next.await;
    // Dropping the rest cancels the calls that the client was waiting for.
    let conn = peer.conn.take_if(|_| next == Next::Close);
    drop((peer, spawn));
    if next == Next::Evict || !finish(tasks, stopping).await {
        return Err(options.grace_over());
    }
    let (Some(conn), Some(end)) = (conn, grace_end) else { return Ok(()) };
    let left = end.map_or(Duration::MAX, |end| end.saturating_duration_since(now()));
    match conn.close_timeout(left.max(LAST_WORD)).await {
        Err(error) if error.kind() == ringway::ErrorKind::Undelivered => Err(error.into()),
        _ => Ok(()),
    }
}

/// Waits for the shutdown, and gives the end of its grace time.
async fn stopped(mut stopping: Stopping) -> Option<Instant> {
    stopping.wait_for(Option::is_some).await.map_or(Some(now()), |end| end.flatten())
}

/// Waits for the one-way calls of a client that has left. Returns false if the grace time ends first.
async fn finish(mut tasks: JoinSet<()>, stopping: Stopping) -> bool {
    let mut over = pin!(async {
        let (end, mut alarm) = (stopped(stopping).await, Alarm::default());
        poll_fn(|cx| alarm.poll(cx, end)).await;
    });
    poll_fn(|cx| {
        while let Poll::Ready(task) = tasks.poll_join_next(cx) {
            if task.is_none() {
                return Poll::Ready(true);
            }
        }
        over.as_mut().poll(cx).map(|()| false)
    })
    .await
}

struct Peer {
    /// `None` once it has been taken to be closed in order.
    conn: Option<Connection>,
    alarm: Alarm,
    session: Session<AbortHandle>,
    /// Bounded by `ServerOptions::max_pending`.
    finished: mpsc::UnboundedReceiver<Finished>,
}

impl Peer {
    /// Takes one turn. It is ready when the connection is over.
    fn turn(
        &mut self,
        cx: &mut Context<'_>,
        spawn: &mut impl FnMut(Call, Caller) -> AbortHandle,
    ) -> Poll<Next> {
        let Self { conn, session, .. } = self;
        let conn = conn.as_mut().expect("taken after the last turn");
        while let Poll::Ready(Some(call)) = self.finished.poll_recv(cx) {
            session.finish(call);
        }
        let settle = |session: &mut Session<_>, conn: &mut Connection, drained| {
            let arriving = conn.is_arriving();
            session.settle(&mut conn.batch(), drained, arriving)
        };
        let (mut next, mut count) = (settle(session, conn, false), 0);
        let mut failure = None;
        while let Next::Wait(Need::Message, _) = next {
            let empty = match poll_next(cx, conn, count) {
                Poll::Ready(Ok(TryRecv::Message(message))) => {
                    session.read(message, |call, to, fate| {
                        *fate = Some(Fate::Pending(spawn(call.into_owned(), *to)));
                    });
                    false
                }
                Poll::Ready(Ok(TryRecv::Empty)) => return again(cx),
                Poll::Ready(Ok(TryRecv::Closed)) => return Poll::Ready(Next::Close),
                Poll::Ready(Err(error)) => {
                    failure = Some(Error::from(error));
                    break;
                }
                Poll::Pending => true,
            };
            // A task that has used up its share is kept waiting even if messages have come.
            next = settle(session, conn, empty && tokio::task::coop::has_budget_remaining());
            if empty {
                break;
            }
            count += 1;
        }
        let mut retry = None;
        if let Some(error) = failure {
            if !can_retry_receive(&error, &mut conn.batch()) {
                tracing::debug!(%error, "a connection failed");
                return Poll::Ready(Next::Abort);
            }
            retry = Some(now() + RETRY);
            // A shutdown waits for the message as for one that is on its way.
            next = session.settle(&mut conn.batch(), false, true);
        }
        if let Next::Wait(Need::Memory, _) = next {
            let arriving = conn.is_arriving();
            next = session.settle(&mut TaskPort { tx: conn, cx }, false, arriving);
            if let Next::Wait(Need::Message, _) = next {
                return again(cx);
            }
        }
        let Next::Wait(need, alarm) = next else { return Poll::Ready(next) };
        let alarm = alarm.into_iter().chain(retry).min();
        // A failure is met again by the next send.
        let has_room = matches!(need, Need::Room(len) if conn.poll_writable(cx, len).is_ready());
        if has_room || self.alarm.poll(cx, alarm).is_ready() { again(cx) } else { Poll::Pending }
    }
}

/// Only a turn's first message is waited for: the tasks of calls that were read should not wait while
/// this one spins.
fn poll_next<'a>(
    cx: &mut Context<'_>,
    conn: &'a mut Connection,
    count: usize,
) -> Poll<ringway::Result<TryRecv<MessageRef<'a>>>> {
    match count {
        0 => conn.poll_recv_ref(cx).map_ok(|got| got.map_or(TryRecv::Closed, TryRecv::Message)),
        MESSAGES_PER_TURN => Poll::Ready(Ok(TryRecv::Empty)),
        _ => Poll::Ready(conn.try_recv_ref()),
    }
}

/// An orderly close would tell a client that its unanswered calls never ran.
impl Drop for Peer {
    fn drop(&mut self) {
        self.conn.take().into_iter().for_each(Connection::abort);
    }
}
