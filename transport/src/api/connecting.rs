//! A connection that is being made: a `Connector` that an event loop can watch.

use std::fmt;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Instant;

use ringway_ring::Half;

use super::connection::Connection;
use crate::address::Address;
use crate::config::Config;
use crate::conn::ReadinessFd;
use crate::error::{Error, Result};
use crate::setup::Connector;
use crate::sys::linux::poll::{READABLE, TimerFd, WaitSet};
use crate::sys::linux::process::ForkGeneration;

enum ConnectingState {
    /// The mutex is never locked. It only makes `Connecting` `Sync`.
    InProgress(Mutex<Connector>),
    Finished(Box<Result<Connection>>),
    /// `try_wait` has returned the outcome.
    Taken,
}

/// What an event loop watches. The connector's own file descriptors change from step to step, so they
/// are registered in `readiness_fd`, which stays the same.
struct ConnectingFds {
    readiness_fd: Arc<ReadinessFd>,
    /// Makes `readiness_fd` readable when the connector must be stepped even without an event.
    timer: Arc<TimerFd>,
}

/// A connect that does not block, name resolution included. It makes progress only inside its own calls, so
/// watch it for [`READABLE`](crate::Interest::READABLE) as any [`Pollable`](crate::Pollable). Dropping
/// it gives up.
///
/// ```
/// use ringway::{Connecting, Listener};
///
/// let listener = Listener::bind("tcp://127.0.0.1:0")?;
/// let mut connecting = Connecting::start(listener.local_addr())?;
/// let mut accepted = None;
/// let connected = loop {
///     if let Some(connection) = connecting.try_wait()? {
///         break connection;
///     }
///     accepted = accepted.or(listener.try_accept()?);
/// };
/// assert_eq!(connected.info().peer_addr, listener.local_addr());
/// # Ok::<(), ringway::Error>(())
/// ```
pub struct Connecting {
    state: ConnectingState,
    address: Address,
    config: Config,
    /// Made on first use.
    fds: Option<ConnectingFds>,
    fork_generation: ForkGeneration,
}

impl Connecting {
    /// Begins to connect, with default settings. It never blocks.
    ///
    /// # Errors
    /// Only [`InvalidInput`](crate::ErrorKind::InvalidInput), for a malformed address. All else is
    /// reported by the waiting calls.
    pub fn start(address: impl AsRef<str>) -> Result<Self> {
        Self::start_with(address, &Config::default())
    }

    /// Like [`start`](Self::start), with settings.
    ///
    /// # Errors
    /// As for `start`, and for a bad setting.
    pub fn start_with(address: impl AsRef<str>, config: &Config) -> Result<Self> {
        let address: Address = address.as_ref().parse()?;
        config.check()?;
        let connector = Connector::new(address.clone(), config.clone());
        let mut connecting = Self {
            state: ConnectingState::InProgress(Mutex::new(connector)),
            address,
            config: config.clone(),
            fds: None,
            fork_generation: ForkGeneration::current(),
        };
        connecting.step(&mut WaitSet::default());
        Ok(connecting)
    }

    /// Goes as far as it can without blocking, and gives the connection if it is made.
    ///
    /// # Errors
    /// As for [`Connection::connect`], or [`InvalidInput`](crate::ErrorKind::InvalidInput) if the
    /// outcome has been taken already.
    pub fn try_wait(&mut self) -> Result<Option<Connection>> {
        self.fork_generation.check()?;
        self.advance();
        if !self.is_finished() {
            return Ok(None);
        }
        match std::mem::replace(&mut self.state, ConnectingState::Taken) {
            ConnectingState::Finished(outcome) => outcome.map(Some),
            _ => Err(Error::invalid("this connect has finished already")),
        }
    }

    /// Blocks until the connection is made, or [`Config::connect_timeout`] has run out.
    ///
    /// # Errors
    /// As for [`try_wait`](Self::try_wait).
    pub fn wait(mut self) -> Result<Connection> {
        loop {
            if let Some(connection) = self.step_or_sleep(WaitSet::default())? {
                return Ok(connection);
            }
        }
    }

    /// Steps once, and returns the outcome if there is one. Otherwise sleeps until the next step is due,
    /// or one of `waits` has an event.
    pub(super) fn step_or_sleep(&mut self, mut waits: WaitSet) -> Result<Option<Connection>> {
        let next_step = self.step(&mut waits);
        if self.is_finished() {
            return self.try_wait();
        }
        waits.wait(next_step);
        Ok(None)
    }

    /// Steps the connector, unless it has finished. If it has to wait, adds its file descriptors to
    /// `waits`, and returns when to step again at the latest.
    fn step(&mut self, waits: &mut WaitSet) -> Option<Instant> {
        let ConnectingState::InProgress(connector) = &mut self.state else { return None };
        let connector = connector.get_mut().unwrap_or_else(PoisonError::into_inner);
        let Some(outcome) = connector.step().transpose() else {
            return connector.add_waits(waits);
        };
        let outcome = outcome.map(|parts| Connection::new(parts, &self.config));
        self.state = ConnectingState::Finished(Box::new(outcome));
        None
    }

    /// Steps, and brings the readiness descriptor up to date if there is one.
    pub(crate) fn advance(&mut self) {
        let mut waits = WaitSet::default();
        let next_step = self.step(&mut waits);
        let Some(ConnectingFds { readiness_fd, timer }) = &self.fds else { return };
        waits.add(timer.clone(), READABLE);
        let updated = timer
            .set(next_step)
            .and_then(|()| readiness_fd.update(Half::Receive, waits, self.is_finished()));
        if let Err(error) = updated {
            self.fail(error);
        }
    }

    pub(crate) fn is_finished(&self) -> bool {
        !matches!(self.state, ConnectingState::InProgress(_))
    }

    /// Makes `error` the outcome, unless there is one already.
    pub(crate) fn fail(&mut self, error: Error) {
        if !self.is_finished() {
            self.state =
                ConnectingState::Finished(Box::new(Err(error.with_subject(&self.address))));
        }
    }

    pub(crate) fn readiness_fd(&mut self) -> Result<&Arc<ReadinessFd>> {
        self.fork_generation.check()?;
        let fds = match self.fds.take() {
            Some(fds) => fds,
            None => ConnectingFds { readiness_fd: ReadinessFd::new()?, timer: TimerFd::new()? },
        };
        Ok(&self.fds.insert(fds).readiness_fd)
    }
}

impl fmt::Debug for Connecting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Connecting").field(&self.address).finish()
    }
}
