//! The task behind an async client: it reads replies, sends what had to wait, and reconnects.
//!
//! Invariant: when it ends, for any reason, every call has ended and no more can start.

use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Waker, ready};
use std::time::Instant;

use ringway::tokio::{Connection, Receiver, Sender};
use ringway::{Config, ForkGuard, MessageRef, Pool, Stats, TryRecv};

use super::task_port::TaskPort;
use super::wait::{Alarm, MESSAGES_PER_TURN, again, now};
use crate::client::ClientOptions;
use crate::client::calls::{Calls, Stall};
use crate::clock::Clock;
use crate::error::{Error, ErrorKind, Result};
use crate::frame::Limits;
use crate::shortage::{RETRY, can_retry_receive};

/// What the task shares with the callers, who send for themselves when nothing waits.
pub(super) struct State {
    pub(super) calls: Calls,
    pub(super) tx: Option<Sender>,
    /// The counters of the receiving half, which the task has.
    pub(super) received: Stats,
    pub(super) pool: Pool,
    /// Tasks that wait for room in the window.
    pub(super) unready: Vec<Waker>,
    task: Option<Waker>,
    /// The earliest deadline that the task knows of.
    deadline: Option<Instant>,
    stopped: bool,
}

#[derive(Clone)]
pub(super) struct Shared {
    state: Arc<Mutex<State>>,
    process: ForkGuard,
}

impl Shared {
    /// A body that panics while it is written leaves the state as it was. It fails only in a forked
    /// child, which has no task and may have inherited the lock in a locked state.
    pub(super) fn lock(&self) -> Result<MutexGuard<'_, State>> {
        self.process.check()?;
        Ok(self.state.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

impl State {
    /// Wakes the task if a caller has left it something to do.
    pub(super) fn tell_task(&mut self) {
        let earlier = |deadline| self.deadline.is_none_or(|known| deadline < known);
        if self.calls.table.next_deadline().is_some_and(earlier)
            || self.calls.has_backlog()
            || self.calls.is_spent()
            || !self.unready.is_empty()
        {
            self.task.take().into_iter().for_each(Waker::wake);
        }
    }

    /// Ends every call and the task, and gives the sending half.
    pub(super) fn stop(&mut self, why: &str) -> Option<Sender> {
        self.stopped = true;
        self.calls.stop(Error::new(ErrorKind::Transport, why));
        self.unready.drain(..).chain(self.task.take()).for_each(Waker::wake);
        self.tx.take()
    }
}

type Dialling = Pin<Box<dyn Future<Output = ringway::Result<Connection>> + Send>>;

/// Connects, and starts the task.
pub(super) async fn start(address: &str, options: &ClientOptions) -> Result<Shared> {
    options.check()?;
    let (address, config) = (address.to_owned(), options.config.clone());
    let (tx, rx) = Connection::connect_with(&address, &config).await?.into_split();
    let state = Arc::new(Mutex::new(State {
        calls: Calls::new(options, Limits::of(tx.info()), Clock::current()),
        pool: tx.pool().clone(),
        tx: Some(tx),
        received: Stats::default(),
        unready: Vec::new(),
        task: None,
        deadline: None,
        stopped: false,
    }));
    let shared = Shared { state, process: ForkGuard::new() };
    let (rx, dialling, alarm) = (Some(rx), None, Alarm::default());
    tokio::spawn(Driver { shared: shared.clone(), address, config, rx, dialling, alarm });
    Ok(shared)
}

struct Driver {
    shared: Shared,
    address: String,
    config: Config,
    /// There while the connection is. It is waited on without the lock, since that may spin.
    rx: Option<Receiver>,
    dialling: Option<Dialling>,
    alarm: Alarm,
}

/// How a connection has ended: in order, or with this failure.
type End = Option<Error>;

impl Future for Driver {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let Self { shared, rx, .. } = &mut *self;
        let shared = shared.clone();
        let first = rx.as_mut().map_or(Poll::Pending, |rx| rx.poll_recv_ref(cx));
        let Ok(mut state) = shared.lock() else { return Poll::Ready(()) };
        let state = &mut *state;
        if state.stopped {
            return Poll::Ready(());
        }
        let first = first.map(|got| take(&mut state.calls, got));
        let busy;
        // When to try again to receive, or to connect.
        let mut retry = None;
        if let (Some(tx), Some(rx)) = (&mut state.tx, rx) {
            let outcome = exchange(cx, first, (tx, rx), &mut state.calls);
            state.received = rx.stats();
            busy = matches!(outcome, Ok(Next::Turn) | Err(_));
            if let Ok(Next::Pause) = outcome {
                retry = Some(now() + RETRY);
            }
            if let Err(failure) = outcome {
                state.tx.take().filter(|_| failure.is_some()).into_iter().for_each(Sender::abort);
                self.rx = None;
                state.calls.hang_up(failure);
            }
        } else {
            busy = self.redial(cx, state).is_ready();
            retry = state.calls.next_dial().filter(|_| self.dialling.is_none());
        }
        state.deadline = state.calls.table.next_deadline();
        let rang = self.alarm.poll(cx, state.deadline.into_iter().chain(retry).min()).is_ready();
        if rang {
            state.calls.table.expire(now());
        }
        if state.calls.has_room() {
            state.unready.drain(..).for_each(Waker::wake);
        }
        state.task = Some(cx.waker().clone());
        if busy || rang { again(cx) } else { Poll::Pending }
    }
}

impl Driver {
    /// Is ready when an attempt has ended.
    fn redial(&mut self, cx: &mut Context<'_>, state: &mut State) -> Poll<()> {
        if self.dialling.is_none() && state.calls.next_dial().is_some_and(|at| at <= now()) {
            let (address, config) = (self.address.clone(), self.config.clone());
            self.dialling =
                Some(Box::pin(async move { Connection::connect_with(address, &config).await }));
        }
        let Some(dialling) = &mut self.dialling else { return Poll::Pending };
        match ready!(dialling.as_mut().poll(cx)) {
            Ok(conn) => {
                state.calls.connected(Limits::of(conn.info()));
                let (tx, rx) = conn.into_split();
                (state.pool, state.tx, self.rx) = (tx.pool().clone(), Some(tx), Some(rx));
            }
            Err(error) => state.calls.dial_failed(error.into()),
        }
        self.dialling = None;
        Poll::Ready(())
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        if let Ok(mut state) = self.shared.lock() {
            state.stop("the runtime that the client was made in has shut down");
        }
    }
}

fn take(calls: &mut Calls, got: ringway::Result<Option<MessageRef<'_>>>) -> Result<(), End> {
    let message = got.map_err(|error| Some(error.into()))?.ok_or(None)?;
    calls.keep(message).map_err(Some)
}

/// What the task does after a turn on a connection that goes on.
enum Next {
    Turn,
    /// Waits to be woken.
    Wait,
    /// Waits too, but no longer than [`RETRY`]: the next message cannot be received for now.
    Pause,
}

/// The rest of a turn, after the wait for its first message.
fn exchange(
    cx: &mut Context<'_>,
    first: Poll<Result<(), End>>,
    (tx, rx): (&mut Sender, &mut Receiver),
    calls: &mut Calls,
) -> Result<Next, End> {
    let next = match read(first, rx, calls) {
        Err(Some(error)) if can_retry_receive(&error, &mut tx.batch()) => {
            if calls.is_spent() {
                return Err(None);
            }
            Next::Pause
        }
        outcome => outcome?,
    };
    let mut stall = calls.pump(&mut tx.batch());
    if stall == Some(Stall::Memory) {
        stall = calls.pump(&mut TaskPort { tx, cx });
    }
    // A failure is met again by the next send.
    let has_room = matches!(stall, Some(Stall::Room(len)) if tx.poll_writable(cx, len).is_ready());
    Ok(if has_room || calls.is_spent() { Next::Turn } else { next })
}

/// Takes the messages that have come behind the first.
fn read(first: Poll<Result<(), End>>, rx: &mut Receiver, calls: &mut Calls) -> Result<Next, End> {
    if first?.is_pending() && !calls.is_spent() {
        return Ok(Next::Wait);
    }
    for _ in 0..MESSAGES_PER_TURN {
        match rx.try_recv_ref() {
            Ok(TryRecv::Empty) if calls.is_spent() => return Err(None),
            Ok(TryRecv::Empty) => break,
            got => take(calls, got.map(TryRecv::message))?,
        }
    }
    // Nothing is armed once a message has been taken.
    Ok(Next::Turn)
}
