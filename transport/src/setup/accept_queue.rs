//! The queue between a listener's acceptor task, which pushes complete requests, and the application,
//! which pops them.
//!
//! Invariant: `eventfd` is readable exactly while `pop` would return a request or an error, or a sleeping call has
//! been interrupted.

use std::collections::VecDeque;
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex, Weak};
use std::time::Instant;

use tracing::Level;

use super::health::Unanswered;
use super::incoming::Incoming;
use crate::background::TaskHandle;
use crate::config::Config;
use crate::error::{Error, ErrorKind, Result};
use crate::sys::linux::log;
use crate::sys::linux::poll::{EventFd, READABLE, SharedFd, WaitSet};
use crate::sys::linux::socket;
use crate::sys::lock;
use crate::wire::handshake::{Handshake, HandshakeKind};

/// `high_water_mark` when `Config::backlog` is not set: as many requests as a reactor answers in one
/// turn. Each holds two file descriptors at most.
const DEFAULT_HIGH_WATER_MARK: usize = 64;
/// The most errors that wait for the application. Further ones are only logged.
const MAX_QUEUED_ERRORS: usize = 16;

pub(crate) struct AcceptQueue {
    state: Mutex<AcceptQueueState>,
    pub(super) eventfd: Arc<EventFd>,
    pub(super) unanswered: Arc<Unanswered>,
    /// With this many requests queued, a further one is refused.
    capacity: usize,
    /// With this many requests queued, a `SocketAcceptor` leaves further clients in the kernel's queue.
    high_water_mark: usize,
    /// The task that stops at the high-water mark.
    acceptor: TaskHandle,
    /// The acceptors' listening sockets and rdma_cm channels, for `release_inherited`. Only `bind` adds to them.
    listening_fds: Mutex<Vec<Weak<dyn AsFd + Send + Sync>>>,
}

#[derive(Default)]
struct AcceptQueueState {
    requests: VecDeque<Incoming>,
    /// One for each connection that failed for lack of something on our side.
    errors: VecDeque<Error>,
    /// How many [`Suspension`]s exist.
    suspensions: usize,
    /// Why no request will ever come again.
    fatal_error: Option<Error>,
    /// How many threads are in `wait`.
    sleepers: usize,
    interruption: Option<Interruption>,
}

/// Which calls of [`AcceptQueue::wait`] fail.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Interruption {
    /// The one that is waiting, or else the next.
    One,
    All,
}

impl AcceptQueueState {
    fn is_ready(&self) -> bool {
        let has_request = self.suspensions == 0 && !self.requests.is_empty();
        has_request || !self.errors.is_empty() || self.fatal_error.is_some()
    }
}

impl AcceptQueue {
    pub(super) fn new(config: &Config, acceptor: &TaskHandle) -> Result<Arc<Self>> {
        let high_water_mark =
            if config.backlog.is_some() { usize::MAX } else { DEFAULT_HIGH_WATER_MARK };
        Ok(Arc::new(Self {
            state: Mutex::default(),
            eventfd: EventFd::new()?,
            unanswered: Arc::default(),
            capacity: config.max_queued(),
            high_water_mark,
            acceptor: acceptor.clone(),
            listening_fds: Mutex::default(),
        }))
    }

    pub(super) fn add_listening_fd(&self, fd: SharedFd) {
        lock(&self.listening_fds).push(Arc::downgrade(&fd));
    }

    /// For a forked child, where the acceptor task neither runs nor is dropped: closes the child's
    /// copies of the listening file descriptors and of the queued clients' sockets.
    pub(super) fn release_inherited(&self) {
        for fd in lock(&self.listening_fds).iter().filter_map(Weak::upgrade) {
            socket::release_inherited(fd.as_fd(), &self.eventfd);
        }
        // One of the parent's threads may have held the lock at the fork.
        if let Ok(mut state) = self.state.try_lock() {
            state.requests.clear();
        }
    }

    /// Whether the acceptor should take another client from the kernel's queue. `pop` schedules the
    /// acceptor when this becomes true again.
    pub(super) fn has_room(&self) -> bool {
        lock(&self.state).requests.len() < self.high_water_mark
    }

    /// Queues a request, or refuses it if the queue is full.
    pub(super) fn push(&self, mut incoming: Incoming) {
        let mut state = lock(&self.state);
        if state.requests.len() < self.capacity {
            incoming.unanswered = Some(self.unanswered.add());
            state.requests.push_back(incoming);
            // Also if the queue was not empty, which gives an edge-triggered loop a new edge.
            self.update_eventfd(&state);
        } else {
            drop(state);
            let text = format!("{} requests wait already (Config::backlog)", self.capacity);
            incoming
                .send_rejection(&Handshake::without_params(HandshakeKind::Refuse, text.as_bytes()));
        }
    }

    /// Logs that a client's handshake has failed, and returns the refusal to send to the client. Only
    /// a shortage on our side is also reported to the application: a bad client must not be able to
    /// end the application's accept loop.
    pub(super) fn record_refusal(&self, error: Error) -> Handshake {
        let logged = error.clone();
        log::defer(Level::INFO, move || tracing::info!(error = %logged, "refused a client"));
        let answer = Handshake::refusal(&error);
        if error.kind() == ErrorKind::ResourceLimit {
            self.push_error(error);
        }
        answer
    }

    /// Makes one `pop` fail.
    pub(super) fn push_error(&self, error: Error) {
        let mut state = lock(&self.state);
        if state.errors.len() < MAX_QUEUED_ERRORS {
            state.errors.push_back(error);
            self.update_eventfd(&state);
        }
    }

    /// Refuses the queued requests, and makes every `pop` fail from now on.
    pub(super) fn close(&self, error: Error) {
        let mut state = lock(&self.state);
        let requests = std::mem::take(&mut state.requests);
        state.fatal_error = Some(error);
        self.update_eventfd(&state);
        drop(state);
        // Dropping a request sends its refusal, so that happens outside the lock.
        drop(requests);
    }

    pub(super) fn suspend(self: Arc<Self>) -> Suspension {
        let mut state = lock(&self.state);
        state.suspensions += 1;
        self.update_eventfd(&state);
        drop(state);
        Suspension(Arc::downgrade(&self))
    }

    pub(super) fn is_ready(&self) -> bool {
        lock(&self.state).is_ready()
    }

    /// Returns `is_ready`, and if that is true gives an edge-triggered loop a new edge.
    pub(super) fn raise_if_ready(&self) -> bool {
        let state = lock(&self.state);
        let is_ready = state.is_ready();
        if is_ready {
            self.eventfd.raise();
        }
        is_ready
    }

    /// Takes the oldest error, or else the oldest request. It never blocks.
    pub(super) fn pop(&self) -> Result<Option<Incoming>> {
        let mut state = lock(&self.state);
        if let Some(error) = &state.fatal_error {
            return Err(error.clone());
        }
        if !state.is_ready() {
            return Ok(None);
        }
        let popped = match state.errors.pop_front() {
            Some(error) => Err(error),
            None => {
                if state.requests.len() == self.high_water_mark {
                    self.acceptor.schedule();
                }
                Ok(state.requests.pop_front())
            }
        };
        if !state.is_ready() {
            self.update_eventfd(&state);
        }
        popped
    }

    /// Sleeps until `pop` may have something, or until `deadline`. Fails if it is interrupted.
    pub(super) fn wait(&self, deadline: Option<Instant>) -> Result<()> {
        let mut state = lock(&self.state);
        if state.interruption.is_none() {
            state.sleepers += 1;
            drop(state);
            let mut waits = WaitSet::default();
            waits.add(self.eventfd.clone(), READABLE);
            waits.wait(deadline);
            state = lock(&self.state);
            state.sleepers -= 1;
        }
        let error = match state.interruption {
            None => return Ok(()),
            Some(Interruption::All) => Error::new(ErrorKind::Aborted, "the listener was aborted"),
            Some(Interruption::One) => {
                state.interruption = None;
                Error::INTERRUPTED
            }
        };
        self.update_eventfd(&state);
        Err(error)
    }

    pub(crate) fn interrupt(&self, interruption: Interruption) {
        let mut state = lock(&self.state);
        state.interruption = state.interruption.max(Some(interruption));
        self.update_eventfd(&state);
    }

    fn update_eventfd(&self, state: &AcceptQueueState) {
        if state.is_ready() || (state.interruption.is_some() && state.sleepers > 0) {
            self.eventfd.raise();
        } else {
            self.eventfd.clear();
        }
    }
}

/// While one exists, `pop` returns no request. `shm/answer.rs` holds one while answers cannot be sent.
pub(super) struct Suspension(Weak<AcceptQueue>);

impl Drop for Suspension {
    fn drop(&mut self) {
        if let Some(accept_queue) = self.0.upgrade() {
            let mut state = lock(&accept_queue.state);
            state.suspensions -= 1;
            accept_queue.update_eventfd(&state);
        }
    }
}
