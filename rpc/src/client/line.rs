//! The blocking client's connection, and all its waiting. Invariant: it never waits for room without
//! also waiting for replies, since the server stops reading while its replies are not read. A wait
//! for memory cannot be joined with that, so it is cut short to look for them.

use std::time::{Duration, Instant};

use ringway::{
    Config, Connecting, Connection, ForkGuard, Interest, MessageRef, Pollable, Pool, TryRecv,
};
use rustix::event::{PollFd, PollFlags, poll};

use super::calls::{Calls, Stall};
use super::table::CallId;
use super::timed_port::TimedPort;
use crate::error::{Error, Result};
use crate::frame::Limits;
use crate::incoming::PayloadRef;
use crate::shortage::{RETRY, can_retry_receive};

/// Deadlines are checked whenever no message waits, and at least once in this many turns, which take
/// a few microseconds together.
const TURNS_PER_CLOCK: u32 = 256;

pub(super) struct Line {
    pub(super) conn: Option<Connection>,
    /// That of the latest connection.
    pub(super) pool: Pool,
    pub(super) address: String,
    config: Config,
    dialling: Option<Connecting>,
    turns: u32,
    pub(super) process: ForkGuard,
}

impl Line {
    pub(super) fn new(conn: Connection, config: Config, address: String) -> Self {
        Self {
            pool: conn.pool().clone(),
            conn: Some(conn),
            address,
            config,
            dialling: None,
            turns: 0,
            process: ForkGuard::new(),
        }
    }

    /// Sends what can go, and takes at most one message, for which it waits if `wait` is set and no
    /// call has just ended. See [`Calls::receive`] for the rest. Returns whether a message was taken.
    #[inline(always)]
    pub(super) fn turn(
        &mut self,
        calls: &mut Calls,
        mut wait: bool,
        wanted: impl FnOnce(CallId) -> bool,
        deliver: impl FnOnce(CallId, PayloadRef<'_>),
    ) -> bool {
        let Some(conn) = &mut self.conn else {
            self.redial(calls, wait);
            return false;
        };
        let mut stall = None;
        if calls.has_backlog() {
            let pending = calls.table.sent + calls.table.waiting;
            stall = send_backlog(conn, calls);
            wait &= calls.table.sent + calls.table.waiting == pending;
        }
        wait &= !calls.is_spent();
        let deadline = calls.table.next_deadline();
        let waits_here = wait && stall.is_none();
        let end = match receive(conn, waits_here, deadline) {
            Ok(TryRecv::Message(message)) => match calls.receive(message, wanted, deliver) {
                Ok(()) => {
                    self.turns = (self.turns + 1) % TURNS_PER_CLOCK;
                    if self.turns == 0 && deadline.is_some() {
                        calls.table.expire(Instant::now());
                    }
                    return true;
                }
                Err(error) => Some(Some(error)),
            },
            Ok(TryRecv::Empty) => calls.is_spent().then_some(None),
            Ok(TryRecv::Closed) => Some(None),
            Err(error) => Some(Some(error.into())),
        };
        match end {
            Some(Some(error)) if can_retry_receive(&error, &mut conn.batch()) => {
                self.pause_receiving(calls, wait, deadline);
            }
            Some(failure) => self.hang_up(calls, failure),
            None => self.idle(calls, stall.filter(|_| wait), deadline),
        }
        false
    }

    /// The next message cannot be received for now.
    #[cold]
    fn pause_receiving(&mut self, calls: &mut Calls, wait: bool, deadline: Option<Instant>) {
        if calls.is_spent() {
            return self.hang_up(calls, None);
        }
        if wait {
            std::thread::sleep(pause(deadline));
        }
        calls.table.expire(Instant::now());
    }

    #[cold]
    fn hang_up(&mut self, calls: &mut Calls, failure: Option<Error>) {
        self.conn.take().filter(|_| failure.is_some()).into_iter().for_each(Connection::abort);
        calls.hang_up(failure);
    }

    #[inline(never)]
    fn idle(&mut self, calls: &mut Calls, awaited: Option<Stall>, deadline: Option<Instant>) {
        let conn = self.conn.as_mut().expect("checked by the turn");
        match awaited {
            Some(Stall::Room(_)) => {
                if let Err(error) = sleep_on(conn, deadline) {
                    // The connection is sound, but there is no descriptor or memory to watch it with.
                    tracing::debug!(%error, "polling for room");
                    std::thread::sleep(pause(deadline));
                }
            }
            // The next turn finds what is still left.
            Some(Stall::Memory) => _ = calls.pump(&mut TimedPort::new(conn, pause(deadline))),
            None => {}
        }
        if deadline.is_some() {
            calls.table.expire(Instant::now());
        }
    }

    /// Takes one step towards a new connection, if a call waits for one.
    #[cold]
    fn redial(&mut self, calls: &mut Calls, wait: bool) {
        if let Err(forked) = self.process.check() {
            // The calls that wait are the parent's, which sends them itself.
            return calls.stop(forked.into());
        }
        let Some(at) = calls.next_dial() else { return };
        let deadline = calls.table.next_deadline();
        if self.dialling.is_none() && Instant::now() < at {
            let until = deadline.map_or(at, |deadline| deadline.min(at));
            std::thread::sleep(if wait { left(until) } else { Duration::ZERO });
        } else {
            match self.dial(wait, deadline) {
                Ok(None) => {}
                Ok(Some(conn)) => {
                    calls.connected(Limits::of(conn.info()));
                    (self.pool, self.conn) = (conn.pool().clone(), Some(conn));
                }
                Err(error) => calls.dial_failed(error),
            }
        }
        calls.table.expire(Instant::now());
    }

    fn dial(&mut self, wait: bool, deadline: Option<Instant>) -> Result<Option<Connection>> {
        let start = || Connecting::start_with(&self.address, &self.config);
        let mut dialling = self.dialling.take().map_or_else(start, Ok)?;
        let conn = dialling.try_wait()?;
        if conn.is_none() {
            if wait {
                sleep_on(&mut dialling, deadline)?;
            }
            self.dialling = Some(dialling);
        }
        Ok(conn)
    }
}

fn left(until: Instant) -> Duration {
    until.saturating_duration_since(Instant::now())
}

/// How long to wait before another attempt at what a shortage has stopped.
fn pause(deadline: Option<Instant>) -> Duration {
    deadline.map_or(RETRY, |deadline| left(deadline).min(RETRY))
}

/// Sends what can go, and fails the calls whose memory will never come. It does not wait.
fn send_backlog(conn: &mut Connection, calls: &mut Calls) -> Option<Stall> {
    let stall = calls.pump(&mut conn.batch());
    if stall != Some(Stall::Memory) {
        return stall;
    }
    calls.pump(&mut TimedPort::new(conn, Duration::ZERO))
}

#[inline(always)]
fn receive(
    conn: &mut Connection,
    wait: bool,
    deadline: Option<Instant>,
) -> ringway::Result<TryRecv<MessageRef<'_>>> {
    let received = match (wait, deadline) {
        (false, _) => return conn.try_recv_ref(),
        (true, None) => conn.recv_ref(),
        (true, Some(deadline)) => conn.recv_ref_timeout(left(deadline)),
    };
    match received {
        Ok(message) => Ok(message.map_or(TryRecv::Closed, TryRecv::Message)),
        Err(error) if error.kind() == ringway::ErrorKind::TimedOut => Ok(TryRecv::Empty),
        Err(error) => Err(error),
    }
}

/// Sleeps until `source` can be read or written, or a little less.
fn sleep_on(source: &mut impl Pollable, deadline: Option<Instant>) -> ringway::Result<()> {
    if source.arm(Interest::READABLE | Interest::WRITABLE)?.is_empty() {
        let descriptor = source.descriptor()?;
        let timeout = deadline.and_then(|deadline| left(deadline).try_into().ok());
        match poll(&mut [PollFd::new(&descriptor, PollFlags::IN)], timeout.as_ref()) {
            Ok(_) | Err(rustix::io::Errno::INTR) => {}
            Err(cause) => return Err(std::io::Error::from(cause).into()),
        }
    }
    Ok(())
}
