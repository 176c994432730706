//! Waiting for the blocking client in an event loop of the user's own.

use std::os::fd::BorrowedFd;
use std::time::Instant;

use ringway::{Interest, Pollable};

use super::blocking::Client;
use super::driver::try_send_backlog;
use crate::error::Result;
use crate::shortage::RETRY_INTERVAL;
use crate::sink::Stall;

/// When a [`Client`] next has work to do; from [`Client::arm`].
#[derive(Debug)]
#[non_exhaustive]
pub struct Wakeup<'a> {
    /// When this is readable. It is another one after a reconnect. Never read it.
    pub descriptor: Option<BorrowedFd<'a>>,
    /// At this time at the latest, for a call's deadline or an attempt to reconnect.
    pub deadline: Option<Instant>,
}

impl Client {
    /// Tells an event loop what to wait for before it calls [`try_drain`](Self::try_drain) again. Call it after
    /// each `try_drain` that leaves calls open, and after starting a call. It never blocks.
    ///
    /// ```
    /// use ringway_rpc::{Client, Request, Router, Server};
    /// use rustix::event::{PollFd, PollFlags, poll};
    ///
    /// let server = Server::bind("shm://", Router::new().raw(1, |call, answer| answer.send(call.body())))?;
    /// let mut client = Client::connect(server.local_addr())?;
    /// client.start(Request::new(1, b"one"));
    /// while client.try_drain(|_id, reply| assert_eq!(&reply.unwrap()[..], b"one")) == 0 {
    ///     let wakeup = client.arm()?;
    ///     if let (Some(descriptor), None) = (wakeup.descriptor, wakeup.deadline) {
    ///         poll(&mut [PollFd::new(&descriptor, PollFlags::IN)], None).unwrap();
    ///     }
    /// }
    /// # Ok::<(), ringway_rpc::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Transport`](crate::ErrorKind::Transport) if the process is out of file descriptors, or in a forked child.
    pub fn arm(&mut self) -> Result<Wakeup<'_>> {
        let Self { driver, session } = self;
        driver.fork_guard.check()?;
        let (descriptor, retry_at) = match (&mut driver.conn, &mut driver.connecting) {
            (Some(conn), _) => {
                let stall = session.has_output().then(|| try_send_backlog(conn, session)).flatten();
                conn.arm(match stall {
                    Some(Stall::Room(_)) => Interest::READABLE | Interest::WRITABLE,
                    _ => Interest::READABLE,
                })?;
                // No file descriptor reports that other connections have released memory.
                let lacks_memory = stall == Some(Stall::Memory);
                (Some(conn.descriptor()?), lacks_memory.then(|| Instant::now() + RETRY_INTERVAL))
            }
            (None, Some(connecting)) if session.next_reconnect().is_some() => {
                connecting.arm(Interest::READABLE)?;
                (Some(connecting.descriptor()?), None)
            }
            (None, _) => (None, session.next_reconnect()),
        };
        let has_ended_call = session.table.first_ended().map(|_| Instant::now());
        let times = [has_ended_call, retry_at, session.table.next_deadline()];
        Ok(Wakeup { descriptor, deadline: times.into_iter().flatten().min() })
    }
}
