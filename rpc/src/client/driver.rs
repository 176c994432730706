//! The blocking client's connection, and all its waiting. Invariant: the driver never waits for room
//! without also waiting for replies, since the server stops reading while its replies are not read.
//! A wait for memory cannot be combined with a wait for replies, so it is kept short, and the driver
//! checks for replies in between.

use std::time::{Duration, Instant};

use ringway::{Connecting, Connection, ForkGuard, Interest, MessageRef, Pollable, Pool, TryRecv};
use rustix::event::{PollFd, PollFlags, poll};

use super::dialer::Dialer;
use super::session::{ClientSession, ConnEnd};
use super::table::CallId;
use super::timed_sink::TimedSink;
use crate::error::{Error, Result};
use crate::incoming::PayloadRef;
use crate::send::Limits;
use crate::shortage::{RETRY_INTERVAL, can_retry_receive};
use crate::sink::Stall;

/// Deadlines are checked whenever no message is ready, and at least once in this many messages, which
/// take a few microseconds together.
const MESSAGES_PER_DEADLINE_CHECK: u32 = 256;

/// Whether an operation may wait.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Mode {
    Blocking,
    NonBlocking,
}

/// Does the I/O of a [`ClientSession`] on the caller's thread.
pub(super) struct BlockingDriver {
    /// `None` while the client is disconnected.
    pub(super) conn: Option<Connection>,
    /// The pool of the most recent connection.
    pub(super) pool: Pool,
    /// A reconnect in progress.
    pub(super) connecting: Option<Connecting>,
    /// Messages received, modulo `MESSAGES_PER_DEADLINE_CHECK`.
    received: u32,
    pub(super) fork_guard: ForkGuard,
}

impl BlockingDriver {
    pub(super) fn new(conn: Option<Connection>) -> Self {
        Self {
            pool: conn.as_ref().map_or_else(Pool::new, |conn| conn.pool().clone()),
            conn,
            connecting: None,
            received: 0,
            fork_guard: ForkGuard::new(),
        }
    }

    /// One turn of the client's event loop: sends the backlog, and receives at most one message.
    /// Returns whether it received one. [`ClientSession::deliver_or_handle`] explains the closures.
    #[inline(always)]
    pub(super) fn turn(
        &mut self,
        session: &mut ClientSession,
        mut mode: Mode,
        is_wanted: impl FnOnce(CallId) -> bool,
        deliver: impl FnOnce(CallId, PayloadRef<'_>),
    ) -> bool {
        let Some(conn) = &mut self.conn else {
            self.reconnect(session, mode);
            return false;
        };
        let mut stall = None;
        if session.has_output() {
            let progress = |session: &ClientSession| {
                (
                    session.table.pending(),
                    session.table.streaming,
                    session.multiplexer.drained_count(),
                )
            };
            let before = progress(session);
            stall = try_send_backlog(conn, session);
            if progress(session) != before {
                // A call has just ended or been opened, or items have gone, and the caller may wait for that.
                mode = Mode::NonBlocking;
            }
        }
        if session.is_drained() {
            mode = Mode::NonBlocking;
        }
        let deadline = session.table.next_deadline();
        // After a stall, `wait_out_stall` waits instead, for room and for messages together.
        let receive_mode = if stall.is_none() { mode } else { Mode::NonBlocking };
        let end = match receive(conn, receive_mode, deadline) {
            Ok(TryRecv::Message(message)) => {
                match session.deliver_or_handle(message, is_wanted, deliver) {
                    Ok(()) => {
                        self.received = (self.received + 1) % MESSAGES_PER_DEADLINE_CHECK;
                        if self.received == 0 && deadline.is_some() {
                            session.expire(Instant::now());
                        }
                        return true;
                    }
                    Err(error) => Some(ConnEnd::Failed(error)),
                }
            }
            Ok(TryRecv::Empty) => session.is_drained().then_some(ConnEnd::Closed),
            Ok(TryRecv::Closed) => Some(ConnEnd::Closed),
            Err(error) => Some(ConnEnd::Failed(error.into())),
        };
        match end {
            Some(ConnEnd::Failed(error)) if can_retry_receive(&error, &mut conn.batch()) => {
                self.handle_receive_shortage(session, mode, deadline);
            }
            Some(end) => self.disconnect(session, end),
            None => {
                if mode == Mode::Blocking
                    && let Some(stall) = stall
                {
                    wait_out_stall(conn, session, stall, deadline);
                }
                if deadline.is_some() {
                    session.expire(Instant::now());
                }
            }
        }
        false
    }

    /// Backs off, since the next message cannot be received for lack of a file descriptor or memory.
    #[cold]
    fn handle_receive_shortage(
        &mut self,
        session: &mut ClientSession,
        mode: Mode,
        deadline: Option<Instant>,
    ) {
        if session.is_drained() {
            return self.disconnect(session, ConnEnd::Closed);
        }
        if mode == Mode::Blocking {
            std::thread::sleep(retry_delay(deadline));
        }
        session.expire(Instant::now());
    }

    /// Aborts a connection that has failed. Any other is dropped, which closes it in order.
    #[cold]
    fn disconnect(&mut self, session: &mut ClientSession, end: ConnEnd) {
        match (self.conn.take(), &end) {
            (Some(conn), ConnEnd::Failed(_)) => conn.abort(),
            (conn, _) => drop(conn),
        }
        session.handle_end(end);
    }

    /// Takes one step towards a new connection, if a call waits for one.
    #[cold]
    fn reconnect(&mut self, session: &mut ClientSession, mode: Mode) {
        if let Err(forked) = self.fork_guard.check() {
            // The queued calls belong to the parent process, which sends them itself.
            return session.stop(forked.into());
        }
        let Some(next_attempt) = session.next_reconnect() else { return };
        let deadline = session.table.next_deadline();
        if self.connecting.is_some() || next_attempt <= Instant::now() {
            match self.advance_connect(&session.dialer, mode, deadline) {
                Ok(None) => {}
                Ok(Some(conn)) => {
                    session.handle_reconnected(Limits::of(conn.info()));
                    self.pool = conn.pool().clone();
                    self.conn = Some(conn);
                }
                Err(error) => session.handle_connect_failure(error),
            }
        } else if mode == Mode::Blocking {
            let wake_at = deadline.map_or(next_attempt, |deadline| deadline.min(next_attempt));
            std::thread::sleep(time_until(wake_at));
        }
        session.expire(Instant::now());
    }

    /// Starts or continues an attempt to connect. Returns the connection once it is established.
    fn advance_connect(
        &mut self,
        dialer: &Dialer,
        mode: Mode,
        deadline: Option<Instant>,
    ) -> Result<Option<Connection>> {
        let mut connecting = match self.connecting.take() {
            Some(connecting) => connecting,
            None => Connecting::start_with(dialer.address(), &dialer.config)?,
        };
        let conn = connecting.try_wait().map_err(Error::from_connect)?;
        if conn.is_none() {
            if mode == Mode::Blocking {
                wait_until_ready(&mut connecting, deadline)?;
            }
            self.connecting = Some(connecting);
        }
        Ok(conn)
    }
}

fn time_until(instant: Instant) -> Duration {
    instant.saturating_duration_since(Instant::now())
}

/// How long to wait before retrying after a shortage: `RETRY_INTERVAL`, but not beyond `deadline`.
fn retry_delay(deadline: Option<Instant>) -> Duration {
    deadline.map_or(RETRY_INTERVAL, |deadline| time_until(deadline).min(RETRY_INTERVAL))
}

/// Sends the backlog without waiting, and fails the calls whose memory will never be available.
pub(super) fn try_send_backlog(
    conn: &mut Connection,
    session: &mut ClientSession,
) -> Option<Stall> {
    let stall = session.send_backlog(&mut conn.batch());
    if stall != Some(Stall::Memory) {
        return stall;
    }
    session.send_backlog(&mut TimedSink::new(conn, Duration::ZERO))
}

/// Waits until the stalled send, or a receive, is worth trying again, but not beyond `deadline`.
#[inline(never)]
fn wait_out_stall(
    conn: &mut Connection,
    session: &mut ClientSession,
    stall: Stall,
    deadline: Option<Instant>,
) {
    match stall {
        Stall::Room(_) => {
            if let Err(error) = wait_until_ready(conn, deadline) {
                // The connection works, but there is no file descriptor or memory to poll it with.
                tracing::debug!(%error, "polling for room");
                std::thread::sleep(retry_delay(deadline));
            }
        }
        Stall::Memory => {
            // If this stalls too, the next turn meets the same stall.
            session.send_backlog(&mut TimedSink::new(conn, retry_delay(deadline)));
        }
    }
}

/// Receives one message. A wait that reaches `deadline` returns `TryRecv::Empty`.
#[inline(always)]
fn receive(
    conn: &mut Connection,
    mode: Mode,
    deadline: Option<Instant>,
) -> ringway::Result<TryRecv<MessageRef<'_>>> {
    let received = match (mode, deadline) {
        (Mode::NonBlocking, _) => return conn.try_recv_ref(),
        (Mode::Blocking, None) => conn.recv_ref(),
        (Mode::Blocking, Some(deadline)) => conn.recv_ref_timeout(time_until(deadline)),
    };
    match received {
        Ok(message) => Ok(message.map_or(TryRecv::Closed, TryRecv::Message)),
        Err(error) if error.kind() == ringway::ErrorKind::TimedOut => Ok(TryRecv::Empty),
        Err(error) => Err(error),
    }
}

/// Sleeps until `source` is readable or writable, or until `deadline`. It may return early.
fn wait_until_ready(source: &mut impl Pollable, deadline: Option<Instant>) -> ringway::Result<()> {
    if source.arm(Interest::READABLE | Interest::WRITABLE)?.is_empty() {
        let descriptor = source.descriptor()?;
        let timeout = deadline.and_then(|deadline| time_until(deadline).try_into().ok());
        match poll(&mut [PollFd::new(&descriptor, PollFlags::IN)], timeout.as_ref()) {
            Ok(_) | Err(rustix::io::Errno::INTR) => {}
            Err(cause) => return Err(std::io::Error::from(cause).into()),
        }
    }
    Ok(())
}
