//! The task behind an async client: it reads replies, sends what had to wait, and reconnects.
//!
//! Invariant: when it ends, for any reason, every call has ended and no more can start.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Waker, ready};
use std::time::Instant;

use ringway::{Config, Connecting, Connection, Interest, Pool, TryRecv};

use super::wait::{Alarm, MESSAGES_PER_TURN, Watch, again};
use crate::client::ClientOptions;
use crate::client::calls::Calls;
use crate::error::{Error, ErrorKind, Result};

/// What the task shares with the callers, who send for themselves when nothing waits.
pub(super) struct State {
    pub(super) calls: Calls,
    pub(super) conn: Option<Connection>,
    pub(super) pool: Pool,
    /// Tasks that wait for room in the window.
    pub(super) unready: Vec<Waker>,
    task: Option<Waker>,
    /// The earliest deadline that the task knows of.
    deadline: Option<Instant>,
    stopped: bool,
}

#[derive(Clone)]
pub(super) struct Shared(Arc<Mutex<State>>);

impl Shared {
    /// A body that panics while it is written leaves the state as it was.
    pub(super) fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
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

    /// Ends every call and the task, and gives the connection.
    pub(super) fn stop(&mut self, why: &str) -> Option<Connection> {
        self.stopped = true;
        self.calls.stop(Error::new(ErrorKind::Transport, why));
        self.unready.drain(..).chain(self.task.take()).for_each(Waker::wake);
        self.conn.take()
    }
}

type Link = (Connection, Watch);
type Dialling = Pin<Box<dyn Future<Output = Result<Link>> + Send>>;

async fn dial(address: String, config: Config) -> Result<Link> {
    let mut connecting = Connecting::start_with(address, &config)?;
    let watch = Watch::new(&mut connecting)?;
    loop {
        if let Some(mut conn) = connecting.try_wait()? {
            return Watch::new(&mut conn).map(|watch| (conn, watch));
        }
        poll_fn(|cx| watch.poll(cx, &mut connecting, Interest::READABLE)).await?;
    }
}

/// Connects, and starts the task.
pub(super) async fn start(address: &str, options: &ClientOptions) -> Result<Shared> {
    options.check()?;
    let (address, config) = (address.to_owned(), options.config.clone());
    let (conn, watch) = dial(address.clone(), config.clone()).await?;
    let shared = Shared(Arc::new(Mutex::new(State {
        calls: Calls::new(options, conn.info().max_message_size),
        pool: conn.pool().clone(),
        conn: Some(conn),
        unready: Vec::new(),
        task: None,
        deadline: None,
        stopped: false,
    })));
    let (watch, dialling, alarm) = (Some(watch), None, Alarm::default());
    tokio::spawn(Driver { shared: shared.clone(), address, config, watch, dialling, alarm });
    Ok(shared)
}

struct Driver {
    shared: Shared,
    address: String,
    config: Config,
    /// There while the connection is.
    watch: Option<Watch>,
    dialling: Option<Dialling>,
    alarm: Alarm,
}

impl Future for Driver {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let shared = self.shared.clone();
        let state = &mut *shared.lock();
        if state.stopped {
            return Poll::Ready(());
        }
        let (mut busy, mut redial) = (false, None);
        if let (Some(conn), Some(watch)) = (&mut state.conn, &self.watch) {
            match exchange(cx, conn, watch, &mut state.calls) {
                Poll::Pending => {}
                Poll::Ready(failure) => {
                    self.watch = None;
                    state.calls.hang_up(state.conn.take(), failure);
                    busy = true;
                }
            }
        } else {
            busy = self.redial(cx, state).is_ready();
            redial = state.calls.next_dial().filter(|_| self.dialling.is_none());
        }
        state.deadline = state.calls.table.next_deadline();
        if self.alarm.poll(cx, state.deadline.into_iter().chain(redial).min()).is_ready() {
            state.calls.table.expire(Instant::now());
            busy = true;
        }
        if state.calls.has_room() {
            state.unready.drain(..).for_each(Waker::wake);
        }
        state.task = Some(cx.waker().clone());
        if busy { again(cx) } else { Poll::Pending }
    }
}

impl Driver {
    /// Is ready when an attempt has ended.
    fn redial(&mut self, cx: &mut Context<'_>, state: &mut State) -> Poll<()> {
        if self.dialling.is_none() && state.calls.next_dial().is_some_and(|at| at <= Instant::now())
        {
            self.dialling = Some(Box::pin(dial(self.address.clone(), self.config.clone())));
        }
        let Some(dialling) = &mut self.dialling else { return Poll::Pending };
        match ready!(dialling.as_mut().poll(cx)) {
            Ok((conn, watch)) => {
                state.calls.connected(conn.info().max_message_size);
                (state.pool, state.conn, self.watch) =
                    (conn.pool().clone(), Some(conn), Some(watch));
            }
            Err(error) => state.calls.dial_failed(error),
        }
        self.dialling = None;
        Poll::Ready(())
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        self.shared.lock().stop("the runtime that the client was made in has shut down");
    }
}

/// Takes one turn. It is ready when the connection is over, with the failure if there was one.
fn exchange(
    cx: &mut Context<'_>,
    conn: &mut Connection,
    watch: &Watch,
    calls: &mut Calls,
) -> Poll<Option<Error>> {
    let mut drained = false;
    for _ in 0..MESSAGES_PER_TURN {
        match conn.try_recv_ref() {
            Ok(TryRecv::Message(message)) => match calls.receive(message) {
                Ok(arrival) => arrival.into_iter().for_each(|arrival| calls.keep(arrival)),
                Err(error) => return Poll::Ready(Some(error)),
            },
            Ok(TryRecv::Empty) => {
                drained = true;
                break;
            }
            Ok(TryRecv::Closed) => return Poll::Ready(None),
            Err(error) => return Poll::Ready(Some(error.into())),
        }
    }
    if drained && calls.is_spent() {
        return Poll::Ready(None);
    }
    let room = if calls.pump(&mut conn.batch()) { Interest::WRITABLE } else { Interest::NONE };
    if !drained || calls.is_spent() {
        return again(cx);
    }
    match ready!(watch.poll(cx, conn, Interest::READABLE | room)) {
        Ok(()) => again(cx),
        Err(error) => Poll::Ready(Some(error)),
    }
}
