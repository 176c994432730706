//! A connection that is being made.

use std::fmt;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Instant;

use ringway_ring::Half;

use super::{Connection, Listener};
use crate::address::Address;
use crate::config::Config;
use crate::conn::ReadinessFd;
use crate::error::{Error, Result};
use crate::setup::Connector;
use crate::sys::linux::poll::{READABLE, TimerFd, WaitSet};
use crate::sys::linux::process::ForkGeneration;

enum Stage {
    /// In a mutex only to be `Sync`.
    Dialling(Mutex<Connector>),
    Done(Box<Result<Connection>>),
    Received,
}

/// A connect that does not block, name resolution included. It moves on only inside its own calls, so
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
    stage: Stage,
    address: Address,
    config: Config,
    /// One descriptor for all stages, and the timer behind it.
    watch: Option<(Arc<ReadinessFd>, Arc<TimerFd>)>,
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
        let stage = Stage::Dialling(Mutex::new(Connector::new(address.clone(), config.clone())));
        let mut connecting = Self {
            stage,
            address,
            config: config.clone(),
            watch: None,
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
        if !self.advance() {
            return Ok(None);
        }
        match std::mem::replace(&mut self.stage, Stage::Received) {
            Stage::Done(outcome) => outcome.map(Some),
            _ => Err(Error::invalid("this connect has finished already")),
        }
    }

    /// Blocks until the connection is made, or [`Config::connect_timeout`] has run out.
    ///
    /// # Errors
    /// As for [`try_wait`](Self::try_wait).
    pub fn wait(mut self) -> Result<Connection> {
        loop {
            if let Some(connection) = self.turn(WaitSet::default())? {
                return Ok(connection);
            }
        }
    }

    /// Finishes while also doing the listener's part.
    pub(crate) fn wait_with(mut self, listener: &Listener) -> Result<(Connection, Connection)> {
        loop {
            if let Some(accepted) = listener.try_accept()? {
                return Ok((self.wait()?, accepted));
            }
            let mut waits = WaitSet::default();
            listener.watch(&mut waits);
            if self.turn(waits)?.is_some() {
                return Err(Error::invalid("another listener answered at the pair's address"));
            }
        }
    }

    /// One step, and if that does not finish, one sleep.
    fn turn(&mut self, mut waits: WaitSet) -> Result<Option<Connection>> {
        match self.step(&mut waits) {
            None => self.try_wait(),
            Some(deadline) => {
                waits.wait(deadline);
                Ok(None)
            }
        }
    }

    /// Returns `None` once there is an outcome, else when to step again at the latest.
    fn step(&mut self, waits: &mut WaitSet) -> Option<Option<Instant>> {
        let Stage::Dialling(connector) = &mut self.stage else { return None };
        let connector = connector.get_mut().unwrap_or_else(PoisonError::into_inner);
        let Some(outcome) = connector.step().transpose() else {
            return Some(connector.watch(waits));
        };
        self.stage =
            Stage::Done(Box::new(outcome.map(|parts| Connection::new(parts, &self.config))));
        None
    }

    /// Steps, and keeps the descriptor true. Returns whether there is an outcome.
    pub(crate) fn advance(&mut self) -> bool {
        let mut waits = WaitSet::default();
        let pending = self.step(&mut waits);
        if let Some((readiness_fd, alarm)) = &self.watch {
            waits.add(alarm.clone(), READABLE);
            let shown = alarm
                .set(pending.flatten())
                .and_then(|()| readiness_fd.show(Half::Receive, waits, pending.is_none()));
            if let (Err(error), Some(_)) = (shown, pending) {
                self.fail(error);
            }
        }
        !matches!(self.stage, Stage::Dialling(_))
    }

    pub(crate) fn fail(&mut self, error: Error) {
        if matches!(self.stage, Stage::Dialling(_)) {
            self.stage = Stage::Done(Box::new(Err(error.about(&self.address))));
        }
    }

    pub(crate) fn readiness_fd(&mut self) -> Result<&Arc<ReadinessFd>> {
        self.fork_generation.check()?;
        let watch = &mut self.watch;
        match watch {
            Some((readiness_fd, _)) => Ok(readiness_fd),
            None => Ok(&watch.insert((ReadinessFd::new()?, TimerFd::new()?)).0),
        }
    }
}

impl fmt::Debug for Connecting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Connecting").field(&self.address).finish()
    }
}
