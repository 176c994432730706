//! [`Control`]: starting listeners and connections from any thread, and choosing their cores. The work
//! reaches a core as a `Command` in its `Inbox`.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::time::Instant;

use super::conn_entry::{ConnEntry, ConnStage};
use super::handle::Handle;
use super::inbox::{Command, Inbox, ListenerEntry, Placement, shutting_down};
use super::mailbox::Mailbox;
use crate::address::Address;
use crate::api::{Connecting, Connection, Listener};
use crate::completions::CompletionGroup;
use crate::config::{Config, Vector};
use crate::error::{Error, Result, Returned};
use crate::poll::Waker;
use crate::sys::linux::process::ForkGeneration;

struct ControlInner<S> {
    /// The cores' numbers in the system. A *core index* is a position in this list and in `inboxes`.
    cores: Arc<[usize]>,
    inboxes: Vec<Inbox<S>>,
    /// The completion queues of each core.
    groups: Vec<CompletionGroup>,
    queue_limit: usize,
    fork_generation: ForkGeneration,
    // These three publish no other data, so every access is relaxed.
    next_conn_id: AtomicU64,
    /// Where `choose_core` starts its search, so that equally loaded cores take turns.
    next_core_index: AtomicUsize,
    is_stopping: AtomicBool,
}

/// Starts connections on a [`Reactor`](super::Reactor), from any thread or callback. A clone does not
/// keep the reactor running.
///
/// Once the reactor is shutting down, these calls fail with [`Closed`](crate::ErrorKind::Closed). In a
/// forked child they fail with [`Forked`](crate::ErrorKind::Forked), or do nothing.
pub struct Control<S>(Arc<ControlInner<S>>);

impl<S> Control<S> {
    pub(super) fn new(
        cores: &[usize],
        wakers: Vec<Waker>,
        groups: Vec<CompletionGroup>,
        queue_limit: usize,
    ) -> Self {
        Self(Arc::new(ControlInner {
            cores: cores.into(),
            inboxes: wakers.into_iter().map(Inbox::new).collect(),
            groups,
            queue_limit,
            fork_generation: ForkGeneration::current(),
            next_conn_id: AtomicU64::new(0),
            next_core_index: AtomicUsize::new(0),
            is_stopping: AtomicBool::new(false),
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
        // The listener lives with its connections, or on the first core if those are spread.
        let core_index = match placement {
            Placement::Spread => 0,
            Placement::Core(core) => self.index_of(core)?,
        };
        let listener = Listener::bind_with(address, config)?;
        let address = listener.local_addr();
        let entry = ListenerEntry { listener, placement, make_user_state: Box::new(state) };
        self.send(core_index, Command::Listen(Box::new(entry))).map_err(|_| shutting_down())?;
        Ok(address)
    }

    /// Stops listening at an address that `listen` returned, soon after this call, which never
    /// blocks. Its connections go on.
    pub fn unlisten(&self, address: &Address) {
        if self.0.fork_generation.is_current() {
            for inbox in &self.0.inboxes {
                // This fails only for a core that has ended, which has no listeners.
                let _ = inbox.send(Command::Unlisten(address.clone()));
            }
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
        let core_index = self.choose_core(placement)?;
        let mut config = config.clone();
        self.place_completions(&mut config, core_index);
        let connecting = Connecting::start_with(address, &config)?;
        let stage = ConnStage::Connecting(Box::new(connecting));
        self.serve(core_index, stage, state).map_err(|_| shutting_down())
    }

    /// Takes over a connection that was made elsewhere. On RDMA it keeps its completion queue and vector.
    /// Its first event is `Established`.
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
        let chosen = self.0.fork_generation.check().and_then(|()| self.choose_core(placement));
        let core_index = match chosen {
            Ok(core_index) => core_index,
            Err(error) => return Err(Returned::new(error, (connection, state))),
        };
        match self.serve(core_index, ConnStage::Adopted(Box::new(connection)), state) {
            Ok(handle) => Ok(handle),
            Err(Command::Serve(conn)) => Err(Returned::new(shutting_down(), conn.into_adopted())),
            Err(_) => unreachable!("the same command comes back"),
        }
    }

    fn serve(&self, core_index: usize, stage: ConnStage, state: S) -> Result<Handle, Command<S>> {
        let conn = self.new_conn(stage, state);
        let handle = conn.conn_state.handle.clone();
        self.send(core_index, Command::Serve(conn))?;
        Ok(handle)
    }

    /// Sends `command` to a core, or gives it back if the reactor is shutting down.
    fn send(&self, core_index: usize, command: Command<S>) -> Result<(), Command<S>> {
        if self.0.is_stopping.load(Ordering::Relaxed) {
            return Err(command);
        }
        self.inbox(core_index).send(command)
    }

    pub(super) fn new_conn(&self, stage: ConnStage, user_state: S) -> Box<ConnEntry<S>> {
        let id = self.0.next_conn_id.fetch_add(1, Ordering::Relaxed);
        let handle = Handle(Mailbox::new(id, self.0.queue_limit));
        Box::new(ConnEntry::new(stage, handle, user_state))
    }

    pub(super) fn fork_generation(&self) -> ForkGeneration {
        self.0.fork_generation
    }

    pub(super) fn inbox(&self, core_index: usize) -> &Inbox<S> {
        &self.0.inboxes[core_index]
    }

    pub(super) fn stop(&self, grace_end: Option<Instant>) {
        self.0.is_stopping.store(true, Ordering::Relaxed);
        for inbox in &self.0.inboxes {
            // This fails only for a core that has ended already.
            let _ = inbox.send(Command::Stop { grace_end });
        }
    }

    /// The index of the core for a new connection.
    pub(super) fn choose_core(&self, placement: Placement) -> Result<usize> {
        if let Placement::Core(core) = placement {
            return self.index_of(core);
        }
        let first = self.0.next_core_index.fetch_add(1, Ordering::Relaxed);
        let count = self.0.inboxes.len();
        let candidates = (0..count).map(|step| (first + step) % count);
        let conn_count = |&index: &usize| self.inbox(index).conn_count.load(Ordering::Relaxed);
        Ok(candidates.min_by_key(conn_count).unwrap_or(0))
    }

    pub(super) fn index_of(&self, core: usize) -> Result<usize> {
        let cores = self.cores();
        cores.iter().position(|&ours| ours == core).ok_or_else(|| {
            Error::invalid(format_args!("core {core} is not one of this reactor's: {cores:?}"))
        })
    }

    /// Has an RDMA connection use its core's completion queue. That is on the core's vector, unless the user
    /// has chosen one.
    pub(super) fn place_completions(&self, config: &mut Config, core_index: usize) {
        config.completion_group = Some(self.0.groups[core_index].clone());
        if matches!(config.vector, Vector::Any) {
            config.vector = Vector::ForCore { cores: self.0.cores.clone(), index: core_index };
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
