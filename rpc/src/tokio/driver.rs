//! The driver task of an async client. It reads replies, sends the backlog, and reconnects. Callers
//! send their own calls, under the lock, when there is no backlog. The [`Coalescer`] may leave their flush
//! to the driver.
//!
//! Invariant: when the task ends, for any reason, every call has ended and no more can start.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::{Context, Poll, Waker};
use std::time::Instant;

use ringway::tokio::{Connection, Receiver, Sender};
use ringway::{ForkGuard, MessageRef, Pool, Stats, TryRecv};

use super::coalescer::Coalescer;
use super::task_sink::TaskSink;
use super::wait::{WakeTimer, now, yield_now};
use crate::client::dialer::Dialer;
use crate::client::session::{ClientSession, ConnEnd};
use crate::client::table::CallState;
use crate::client::{CallId, ClientOptions};
use crate::clock::{Clock, earliest};
use crate::error::{Error, ErrorKind, Result};
use crate::outgoing::{Body, Request};
use crate::send::Limits;
use crate::shortage::{RETRY_INTERVAL, can_retry_receive};
use crate::sink::{Stall, flush_later, flush_sender};
use crate::stream::Channel;
use crate::wire::Kind;

/// The most messages that the driver reads before it lets other tasks run: a default window.
const MESSAGES_PER_TURN: usize = 256;

/// The state that the driver task shares with the callers.
pub(super) struct ClientState {
    pub(super) session: ClientSession,
    /// `None` while the client is disconnected.
    pub(super) tx: Option<Sender>,
    /// A copy of the counters of the receiving half, which the driver owns.
    pub(super) recv_stats: Stats,
    /// The pool of the most recent connection.
    pub(super) pool: Pool,
    /// The tasks that wait in `poll_ready` for room in the window.
    pub(super) ready_wakers: Vec<Waker>,
    pub(super) coalescer: Coalescer,
    /// `None` while the driver is scheduled.
    driver_waker: Option<Waker>,
    /// The earliest call deadline that the driver has set its timer for.
    driver_deadline: Option<Instant>,
    is_stopped: bool,
}

/// A handle to the [`ClientState`] and its lock.
#[derive(Clone)]
pub(super) struct SharedState {
    state: Arc<Mutex<ClientState>>,
    fork_guard: ForkGuard,
}

impl SharedState {
    /// Fails only in a forked child, which has no driver task and may have inherited the lock while it
    /// was held. Poisoning is ignored, since a panic in `Body::write_to` leaves the state unchanged.
    pub(super) fn lock(&self) -> Result<MutexGuard<'_, ClientState>> {
        self.fork_guard.check()?;
        Ok(crate::lock(&self.state))
    }
}

impl ClientState {
    /// Starts a call, and flushes it unless the [`Coalescer`] expects more.
    pub(super) fn start_call(
        &mut self,
        kind: Kind,
        request: Request<impl Body>,
        deadline: Option<Instant>,
    ) -> CallId {
        if kind == Kind::Call && !self.session.has_backlog() && self.coalescer.add_to_burst() {
            return self.session.start_with_deadline(self.tx.as_mut(), kind, request, deadline);
        }
        let mut batch = self.tx.as_mut().map(Sender::batch);
        let id = self.session.start_with_deadline(batch.as_mut(), kind, request, deadline);
        let table = &self.session.table;
        if table.state(id) == CallState::Sent && self.coalescer.add_call(table.sent) {
            flush_later(batch.expect("the call was written to it"));
        } else {
            drop(batch);
            self.coalescer.record_flush();
        }
        id
    }

    pub(super) fn open(&mut self, request: Request<impl Body>) -> Arc<Channel> {
        let channel = self.session.open(self.tx.as_mut().map(Sender::batch).as_mut(), request);
        self.coalescer.record_flush();
        self.wake_driver_if_needed();
        channel
    }

    /// Wakes the driver if a caller has left it something to do.
    pub(super) fn wake_driver_if_needed(&mut self) {
        let is_earlier = |deadline| self.driver_deadline.is_none_or(|known| deadline < known);
        let has_work = self.session.table.next_deadline().is_some_and(is_earlier)
            || self.session.has_output()
            || self.coalescer.has_unflushed_calls()
            || self.coalescer.is_in_burst()
            || self.session.is_drained()
            || !self.ready_wakers.is_empty();
        if has_work {
            self.wake_driver();
        }
    }

    fn wake_driver(&mut self) {
        if let Some(waker) = self.driver_waker.take() {
            waker.wake();
        }
    }

    fn wake_ready_waiters(&mut self) {
        for waker in self.ready_wakers.drain(..) {
            waker.wake();
        }
    }

    /// Fails every call with `reason`, and ends the driver. Returns the sending half, to be closed.
    pub(super) fn stop(&mut self, reason: &str) -> Option<Sender> {
        self.is_stopped = true;
        self.session.stop(Error::new(ErrorKind::Transport, reason));
        self.wake_ready_waiters();
        self.wake_driver();
        self.tx.take()
    }
}

type ConnectFuture = Pin<Box<dyn Future<Output = ringway::Result<Connection>> + Send>>;

/// Spawns the driver task.
pub(super) fn spawn(
    conn: Option<Connection>,
    dialer: Dialer,
    options: &ClientOptions,
) -> SharedState {
    let (tx, rx) = conn.map(Connection::into_split).unzip();
    let limits = tx.as_ref().map(|tx| Limits::of(tx.info()));
    let state = Arc::new(Mutex::new(ClientState {
        session: ClientSession::new(options, dialer, limits, Clock::current()),
        pool: tx.as_ref().map_or_else(Pool::new, |tx| tx.pool().clone()),
        tx,
        recv_stats: Stats::default(),
        ready_wakers: Vec::new(),
        coalescer: Coalescer::default(),
        driver_waker: None,
        driver_deadline: None,
        is_stopped: false,
    }));
    let shared = SharedState { state, fork_guard: ForkGuard::new() };
    let driver =
        AsyncDriver { shared: shared.clone(), rx, connecting: None, timer: WakeTimer::default() };
    tokio::spawn(async {
        let waker = poll_fn(|cx| Poll::Ready(cx.waker().clone())).await;
        if let Ok(state) = driver.shared.lock() {
            state.session.multiplexer.set_waker(&waker);
        }
        driver.await;
    });
    shared
}

/// The task that does the I/O of a [`ClientSession`]. Each poll is one bounded turn.
struct AsyncDriver {
    shared: SharedState,
    /// `None` while the client is disconnected. It is outside the lock, since polling it may spin.
    rx: Option<Receiver>,
    /// A reconnect in progress.
    connecting: Option<ConnectFuture>,
    /// For the earliest deadline or retry.
    timer: WakeTimer,
}

/// When the driver takes its next turn, apart from deadlines.
enum NextTurn {
    /// As soon as the other tasks have run.
    Now,
    /// When it is woken.
    OnWake,
    /// When it is woken, or at this time to retry a receive or a connect.
    OnWakeOr(Instant),
}

impl Future for AsyncDriver {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let Self { shared, rx, .. } = &mut *self;
        let shared = shared.clone();
        let first = rx.as_mut().map_or(Poll::Pending, |rx| rx.poll_recv_ref(cx));
        let Ok(mut state) = shared.lock() else { return Poll::Ready(()) };
        let state = &mut *state;
        if state.is_stopped {
            return Poll::Ready(());
        }
        let first = first.map(|received| handle_received(&mut state.session, received));
        let next_turn = if let (Some(tx), Some(rx)) = (&mut state.tx, rx) {
            let outcome = receive_and_send(cx, first, tx, rx, &mut state.session);
            state.recv_stats = rx.stats();
            state.coalescer.add_woken_callers(std::mem::take(&mut state.session.table.wakes));
            flush_calls(tx, &mut state.coalescer);
            outcome.unwrap_or_else(|end| {
                self.disconnect(state, end);
                NextTurn::Now
            })
        } else {
            self.reconnect(cx, state)
        };

        let retry_at = match next_turn {
            NextTurn::OnWakeOr(time) => Some(time),
            NextTurn::Now | NextTurn::OnWake => None,
        };
        state.driver_deadline = state.session.table.next_deadline();
        let has_timer_fired =
            self.timer.poll(cx, earliest(state.driver_deadline, retry_at)).is_ready();
        if has_timer_fired {
            state.session.expire(now());
        }
        if state.session.has_room() {
            state.wake_ready_waiters();
        }
        if has_timer_fired
            || matches!(next_turn, NextTurn::Now)
            || state.coalescer.has_unflushed_calls()
        {
            state.driver_waker = None;
            return yield_now(cx);
        }
        state.driver_waker = Some(cx.waker().clone());
        Poll::Pending
    }
}

impl AsyncDriver {
    /// Aborts a connection that has failed. Any other is dropped, which closes it in order.
    fn disconnect(&mut self, state: &mut ClientState, end: ConnEnd) {
        match (state.tx.take(), &end) {
            (Some(tx), ConnEnd::Failed(_)) => tx.abort(),
            (tx, _) => drop(tx),
        }
        self.rx = None;
        state.coalescer = Coalescer::default();
        state.session.handle_end(end);
    }

    /// Takes one step towards a new connection, if a call waits for one.
    fn reconnect(&mut self, cx: &mut Context<'_>, state: &mut ClientState) -> NextTurn {
        let connecting = match &mut self.connecting {
            Some(connecting) => connecting,
            None => {
                let Some(next_attempt) = state.session.next_reconnect() else {
                    return NextTurn::OnWake;
                };
                if now() < next_attempt {
                    return NextTurn::OnWakeOr(next_attempt);
                }
                let address = state.session.dialer.address().to_owned();
                let config = state.session.dialer.config.clone();
                let connect = async move { Connection::connect_with(address, &config).await };
                self.connecting.insert(Box::pin(connect))
            }
        };
        match connecting.as_mut().poll(cx) {
            Poll::Pending => return NextTurn::OnWake,
            Poll::Ready(Ok(conn)) => {
                state.session.handle_reconnected(Limits::of(conn.info()));
                let (tx, rx) = conn.into_split();
                state.pool = tx.pool().clone();
                state.tx = Some(tx);
                self.rx = Some(rx);
            }
            Poll::Ready(Err(error)) => {
                state.session.handle_connect_failure(Error::from_connect(error))
            }
        }
        self.connecting = None;
        NextTurn::Now
    }
}

impl Drop for AsyncDriver {
    fn drop(&mut self) {
        if let Ok(mut state) = self.shared.lock() {
            state.stop("the runtime that the client was made in has shut down");
        }
    }
}

/// Flushes the calls that need not wait for another turn. An error stays with the connection, and a
/// receive reports it.
fn flush_calls(tx: &mut Sender, coalescer: &mut Coalescer) {
    let is_batch_due = coalescer.has_unflushed_calls() && !coalescer.expects_more_calls();
    if coalescer.end_burst() || is_batch_due {
        let _ = flush_sender(tx);
        coalescer.record_flush();
    }
}

/// Gives the session the result of one receive.
fn handle_received(
    session: &mut ClientSession,
    received: ringway::Result<Option<MessageRef<'_>>>,
) -> Result<(), ConnEnd> {
    match received {
        Ok(Some(message)) => session.handle_message(message).map_err(ConnEnd::Failed),
        Ok(None) => Err(ConnEnd::Closed),
        Err(error) => Err(ConnEnd::Failed(error.into())),
    }
}

/// Receives the rest of a turn's messages, and sends the backlog. `first` is the result of polling for
/// the turn's first message, and handling it.
fn receive_and_send(
    cx: &mut Context<'_>,
    first: Poll<Result<(), ConnEnd>>,
    tx: &mut Sender,
    rx: &mut Receiver,
    session: &mut ClientSession,
) -> Result<NextTurn, ConnEnd> {
    let next_turn = match receive_more(first, rx, session) {
        Err(ConnEnd::Failed(error)) if can_retry_receive(&error, &mut tx.batch()) => {
            if session.is_drained() {
                return Err(ConnEnd::Closed);
            }
            NextTurn::OnWakeOr(now() + RETRY_INTERVAL)
        }
        outcome => outcome?,
    };
    // A batch flushes when it is dropped, so make none without need.
    let mut stall = if session.has_output() { session.send_backlog(&mut tx.batch()) } else { None };
    if stall == Some(Stall::Memory) {
        stall = session.send_backlog(&mut TaskSink { tx, cx });
    }
    let has_room = match stall {
        // An error counts as ready, and the next send reports it.
        Some(Stall::Room(len)) => tx.poll_writable(cx, len).is_ready(),
        Some(Stall::Memory) | None => false,
    };
    Ok(if has_room || session.is_drained() { NextTurn::Now } else { next_turn })
}

/// Handles the messages that have arrived behind the first, without waiting.
fn receive_more(
    first: Poll<Result<(), ConnEnd>>,
    rx: &mut Receiver,
    session: &mut ClientSession,
) -> Result<NextTurn, ConnEnd> {
    if first?.is_pending() && !session.is_drained() {
        return Ok(NextTurn::OnWake);
    }
    for _ in 0..MESSAGES_PER_TURN {
        match rx.try_recv_ref() {
            Ok(TryRecv::Empty) if session.is_drained() => return Err(ConnEnd::Closed),
            Ok(TryRecv::Empty) => break,
            received => handle_received(session, received.map(TryRecv::message))?,
        }
    }
    // Only a `poll_recv_ref` that returns `Pending` registers the waker, so poll once more.
    Ok(NextTurn::Now)
}
