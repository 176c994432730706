//! Giving work to the cores. Invariant: a core that has ended takes no order, so whoever gives one
//! either gets it back or knows that it will be carried out.

use std::fmt;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use super::handle::Mailbox;
use super::peer::{Peer, Stage};
use super::{Handle, stopped};
use crate::address::Address;
use crate::api::Connecting;
use crate::api::Connection;
use crate::api::Listener;
use crate::config::{Config, Vector};
use crate::error::{Error, Result, Returned};
use crate::poll::Key;
use crate::poll::Waker;
use crate::sys::linux::process::ForkGeneration;
use crate::sys::lock;

/// Which core a new connection goes to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Placement {
    /// One of those with the fewest connections, in turn.
    #[default]
    Spread,
    /// This one, which must be among the reactor's.
    Core(usize),
}

/// A listener, and what its connections start with.
pub(super) struct Acceptor<S> {
    pub(super) listener: Listener,
    pub(super) placement: Placement,
    pub(super) state: Box<dyn FnMut() -> S + Send>,
}

pub(super) enum Command<S> {
    Serve(Box<Peer<S>>),
    Listen(Box<Acceptor<S>>),
    Unlisten(Address),
    /// With the end of the grace period.
    Stop(Option<Instant>),
}

/// Tells a core which connections have mail.
pub(super) struct Doorbell {
    pub(super) keys: Mutex<Vec<Key>>,
    waker: Waker,
}

impl Doorbell {
    pub(super) fn ring(&self, key: Key) {
        lock(&self.keys).push(key);
        self.waker.wake();
    }
}

/// One core, as other threads see it.
pub(super) struct Inbox<S> {
    /// `None` once the core has ended.
    pub(super) orders: Mutex<Option<Vec<Command<S>>>>,
    pub(super) doorbell: Arc<Doorbell>,
    /// Its connections. Only a hint for placing, so every access is relaxed.
    pub(super) load: AtomicUsize,
}

impl<S> Inbox<S> {
    pub(super) fn give(&self, command: Command<S>) -> Result<(), Command<S>> {
        let mut orders = lock(&self.orders);
        let Some(orders) = &mut *orders else { return Err(command) };
        self.load.fetch_add(matches!(command, Command::Serve(_)).into(), Ordering::Relaxed);
        orders.push(command);
        self.doorbell.waker.wake();
        Ok(())
    }
}

struct Shared<S> {
    cores: Arc<[usize]>,
    desks: Vec<Inbox<S>>,
    queue_limit: usize,
    fork_generation: ForkGeneration,
    // These three publish nothing else, so they are relaxed.
    next_id: AtomicU64,
    next_core: AtomicUsize,
    stopping: AtomicBool,
}

/// Starts connections on a [`Reactor`](super::Reactor), from any thread or callback. A clone does not
/// keep the reactor running.
///
/// Once the reactor is shutting down, these calls fail with [`Closed`](crate::ErrorKind::Closed). In a
/// forked child they fail with [`Forked`](crate::ErrorKind::Forked), or do nothing.
pub struct Control<S>(Arc<Shared<S>>);

impl<S> Control<S> {
    pub(super) fn new(cores: &[usize], wakers: Vec<Waker>, queue_limit: usize) -> Self {
        let inbox = |waker| Inbox {
            orders: Mutex::new(Some(Vec::new())),
            doorbell: Arc::new(Doorbell { keys: Mutex::default(), waker }),
            load: AtomicUsize::new(0),
        };
        let (cores, desks) = (cores.into(), wakers.into_iter().map(inbox).collect());
        let (next_id, next_core, stopping) = Default::default();
        let fork_generation = ForkGeneration::current();
        Self(Arc::new(Shared {
            cores,
            desks,
            queue_limit,
            fork_generation,
            next_id,
            next_core,
            stopping,
        }))
    }

    /// The cores that the reactor runs on.
    pub fn cores(&self) -> &[usize] {
        &self.0.cores
    }

    /// Listens at `address`, and returns it with the port or name that was picked. `state` makes each
    /// connection's state before its first event. This blocks only to resolve a host name.
    ///
    /// # Errors
    /// As for [`Listener::bind`].
    pub fn listen(
        &self,
        address: impl AsRef<str>,
        state: impl FnMut() -> S + Send + 'static,
    ) -> Result<Address> {
        self.listen_with(address, &Config::default(), Placement::Spread, state)
    }

    /// Like [`listen`](Self::listen), with settings and a placement for its connections.
    ///
    /// # Errors
    /// As for `listen`, and for a bad setting or a core that is not the reactor's.
    pub fn listen_with(
        &self,
        address: impl AsRef<str>,
        config: &Config,
        placement: Placement,
        state: impl FnMut() -> S + Send + 'static,
    ) -> Result<Address> {
        self.0.fork_generation.check()?;
        let index = if placement == Placement::Spread { 0 } else { self.place(placement)? };
        let listener = Listener::bind_with(address, config)?;
        let address = listener.local_addr();
        let door = Acceptor { listener, placement, state: Box::new(state) };
        self.give(index, Command::Listen(Box::new(door))).map(|()| address).map_err(|_| stopped())
    }

    /// Stops listening at an address that `listen` returned, soon after this call, which never
    /// blocks. Its connections go on.
    pub fn unlisten(&self, address: &Address) {
        if self.0.fork_generation.is_current() {
            // A core that has ended listens nowhere.
            self.0
                .desks
                .iter()
                .for_each(|inbox| _ = inbox.give(Command::Unlisten(address.clone())));
        }
    }

    /// Begins to connect, and never blocks. The handler gets `state` with `Established`, or with
    /// `Closed` and the reason.
    ///
    /// # Errors
    /// As for [`Connecting::start`]. Then there is no event.
    pub fn connect(&self, address: impl AsRef<str>, state: S) -> Result<Handle> {
        self.connect_with(address, &Config::default(), Placement::Spread, state)
    }

    /// Like [`connect`](Self::connect), with settings and a placement.
    ///
    /// # Errors
    /// As for `connect`, and for a bad setting or a core that is not the reactor's.
    pub fn connect_with(
        &self,
        address: impl AsRef<str>,
        config: &Config,
        placement: Placement,
        state: S,
    ) -> Result<Handle> {
        self.0.fork_generation.check()?;
        let (index, mut config) = (self.place(placement)?, config.clone());
        self.choose_vector(&mut config, index);
        let connecting = Connecting::start_with(address, &config)?;
        self.serve(index, Stage::Dialling(Box::new(connecting)), state).map_err(|_| stopped())
    }

    /// Takes over a connection that was made elsewhere, and keeps its completion vector. Its first
    /// event is `Established`.
    ///
    /// # Errors
    /// For a core that is not the reactor's. The connection and the state come back in the error.
    #[expect(clippy::result_large_err, reason = "the connection itself comes back")]
    pub fn adopt(
        &self,
        connection: Connection,
        placement: Placement,
        state: S,
    ) -> Result<Handle, Returned<(Connection, S)>> {
        let index = match self.0.fork_generation.check().and_then(|()| self.place(placement)) {
            Ok(index) => index,
            Err(error) => return Err(Returned::new(error, (connection, state))),
        };
        self.serve(index, Stage::Made(Box::new(connection)), state).map_err(|command| match command
        {
            Command::Serve(peer) => Returned::new(stopped(), peer.into_made()),
            _ => unreachable!("the same order comes back"),
        })
    }

    fn serve(&self, index: usize, stage: Stage, state: S) -> Result<Handle, Command<S>> {
        let peer = self.peer(stage, state);
        let handle = peer.conn_state.handle.clone();
        self.give(index, Command::Serve(peer)).map(|()| handle)
    }

    fn give(&self, index: usize, command: Command<S>) -> Result<(), Command<S>> {
        if self.0.stopping.load(Ordering::Relaxed) {
            Err(command)
        } else {
            self.inbox(index).give(command)
        }
    }

    pub(super) fn peer(&self, stage: Stage, state: S) -> Box<Peer<S>> {
        let id = self.0.next_id.fetch_add(1, Ordering::Relaxed);
        Box::new(Peer::new(stage, Handle(Mailbox::new(id, self.0.queue_limit)), state))
    }

    pub(super) fn fork_generation(&self) -> ForkGeneration {
        self.0.fork_generation
    }

    pub(super) fn inbox(&self, index: usize) -> &Inbox<S> {
        &self.0.desks[index]
    }

    pub(super) fn stop(&self, deadline: Option<Instant>) {
        self.0.stopping.store(true, Ordering::Relaxed);
        self.0.desks.iter().for_each(|inbox| _ = inbox.give(Command::Stop(deadline)));
    }

    pub(super) fn place(&self, placement: Placement) -> Result<usize> {
        if let Placement::Core(core) = placement {
            return self.index_of(core);
        }
        let (first, count) = (self.0.next_core.fetch_add(1, Ordering::Relaxed), self.0.desks.len());
        let in_turn = (0..count).map(|step| (first + step) % count);
        Ok(in_turn.min_by_key(|&index| self.inbox(index).load.load(Ordering::Relaxed)).unwrap_or(0))
    }

    pub(super) fn index_of(&self, core: usize) -> Result<usize> {
        let cores = self.cores();
        cores.iter().position(|&ours| ours == core).ok_or_else(|| {
            Error::invalid(format_args!("core {core} is not one of this reactor's: {cores:?}"))
        })
    }

    /// Leaves a vector that the user has chosen alone.
    pub(super) fn choose_vector(&self, config: &mut Config, index: usize) {
        if matches!(config.vector, Vector::Any) {
            config.vector = Vector::ForCore { cores: self.0.cores.clone(), index };
        }
    }
}

impl<S> Clone for Control<S> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<S> fmt::Debug for Control<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Control").field("cores", &self.cores()).finish()
    }
}
