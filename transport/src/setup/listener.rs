//! Binding an address, and waiting for the requests that arrive there.
//!
//! Invariant: the acceptor task holds the address for exactly as long as its [`BoundListener`] lives.

use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Weak};

use super::accept_queue::AcceptQueue;
use super::acceptor::Acceptor;
use super::health::ListenerEntry;
use super::incoming::Incoming;
use super::listener_session::Position;
use super::resolve::resolve_blocking;
use super::{auto, inherited, rdma, shm, tcp};
use crate::address::{Address, Scheme};
use crate::background::TaskHandle;
use crate::config::Config;
use crate::error::{ErrorKind, Result};
use crate::sys::linux::poll::{READABLE, WaitSet};
use crate::sys::linux::process::ForkGeneration;
use crate::timeout::Timeout;

/// A running acceptor task, and the accept queue that it fills.
pub(crate) struct BoundListener {
    accept_queue: Arc<AcceptQueue>,
    acceptor: TaskHandle,
    /// At `auto://`, the acceptors beside the one on TCP.
    side_acceptors: Vec<TaskHandle>,
    /// With the port or the name that was picked.
    pub(crate) address: Address,
    pub(crate) fork_generation: ForkGeneration,
    _entry: Arc<ListenerEntry>,
}

impl BoundListener {
    pub(crate) fn bind(requested: &Address, config: &Config) -> Result<Self> {
        config.check()?;
        let acceptor = TaskHandle::new()?;
        let accept_queue = AcceptQueue::new(config, &acceptor)?;
        let mut side_acceptors = Vec::new();
        let start =
            || start_acceptors(requested, config, &accept_queue, &acceptor, &mut side_acceptors);
        let address = inherited::bind_after_parent(requested, start)
            .map_err(|error| error.with_subject(requested))?;
        tracing::debug!(%address, "listening");
        let entry = ListenerEntry::new(address.clone(), accept_queue.unanswered.clone());
        Ok(Self {
            accept_queue,
            acceptor,
            side_acceptors,
            address,
            fork_generation: ForkGeneration::current(),
            _entry: entry,
        })
    }

    /// Waits for the next request. Returns `None` once `timeout` has expired.
    pub(crate) fn next_incoming(&self, timeout: &mut Timeout) -> Result<Option<Incoming>> {
        self.fork_generation.check()?;
        loop {
            let incoming =
                self.accept_queue.pop().map_err(|error| error.with_subject(&self.address))?;
            if incoming.is_some() || timeout.has_expired() {
                return Ok(incoming);
            }
            self.accept_queue.wait(timeout.deadline())?;
        }
    }

    pub(crate) fn accept_queue(&self) -> Weak<AcceptQueue> {
        Arc::downgrade(&self.accept_queue)
    }

    /// Whether `next_incoming` would return a request or an error at once.
    pub(crate) fn is_ready(&self) -> bool {
        !self.fork_generation.is_current() || self.accept_queue.is_ready()
    }

    /// See [`AcceptQueue::raise_if_ready`].
    pub(crate) fn raise_if_ready(&self) -> bool {
        self.accept_queue.raise_if_ready()
    }

    /// Adds the file descriptor that is readable while the accept queue is ready.
    pub(crate) fn add_waits(&self, waits: &mut WaitSet) {
        waits.add(self.accept_queue.eventfd.clone(), READABLE);
    }
}

impl AsFd for BoundListener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.accept_queue.eventfd.as_fd()
    }
}

impl Drop for BoundListener {
    fn drop(&mut self) {
        if self.fork_generation.is_current() {
            self.acceptor.cancel();
            self.side_acceptors.iter().for_each(TaskHandle::cancel);
        } else {
            self.accept_queue.release_inherited();
            inherited::record_dropped(&self.address);
        }
    }
}

/// Binds, and starts the back end's acceptor as the task `task`. Returns the bound address. The tasks of any
/// side listeners go into `sides`.
fn start_acceptors(
    address: &Address,
    config: &Config,
    accept_queue: &Arc<AcceptQueue>,
    task: &TaskHandle,
    sides: &mut Vec<TaskHandle>,
) -> Result<Address> {
    config.check_address(address)?;
    let only = Acceptor::new(address.backend(), Position::Only, config, accept_queue, task);
    match address.scheme() {
        Scheme::Shm => shm::listen(address, &only),
        Scheme::Tcp | Scheme::Tls => bind_any(address, |at| tcp::listen(address, at, &only)),
        Scheme::Rdma => bind_any(address, |at| rdma::listen(at, &only)),
        Scheme::Auto => bind_any(address, |at| {
            let (bound, tasks) = auto::listen(address, at, config, accept_queue, task)?;
            *sides = tasks;
            Ok(bound)
        }),
    }
}

/// Calls `bind` with each of the host's addresses until one works. If none does, returns the first
/// error.
fn bind_any(
    address: &Address,
    mut bind: impl FnMut(SocketAddr) -> Result<SocketAddr>,
) -> Result<Address> {
    let mut candidates = resolve_blocking(address)?.into_iter();
    let bound = match bind(candidates.next().expect("never empty")) {
        Ok(bound) => bound,
        // Binding the host's next address would hide the conflict, and split the clients between
        // two listeners.
        Err(error) if error.kind() == ErrorKind::InUse => return Err(error),
        Err(error) => candidates.find_map(|at| bind(at).ok()).ok_or(error)?,
    };
    Ok(Address::from_socket(address.scheme(), bound))
}
