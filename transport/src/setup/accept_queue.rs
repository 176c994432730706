//! Where finished requests wait for the application. Invariant: the signal is raised exactly while
//! there is something to take, and every request is answered, if only by being dropped.

use std::collections::VecDeque;
use std::os::fd::AsFd;
use std::panic::AssertUnwindSafe;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use tracing::Level;

use crate::address::Address;
use crate::backend::ConnParts;
use crate::background::TaskHandle;
use crate::config::Config;
use crate::error::{Error, ErrorKind, Result};
use crate::sys::linux::log;
use crate::sys::linux::poll::{EventFd, SharedFd};
use crate::sys::linux::process::ForkGeneration;
use crate::sys::linux::socket;
use crate::sys::lock;
use crate::wire::handshake::{Handshake, HandshakeKind, RdmaMode};
use crate::wire::named_features::{NamedFeatures, check_requirements};

/// A back end's hold on a client that waits for its answer.
pub(super) trait Door: Send + Sync {
    /// Sets up this end, and sends `answer` with the back end's own fields filled in, and
    /// `features` unless the client has them already.
    fn admit(
        &mut self,
        request: &Handshake,
        answer: Handshake,
        features: NamedFeatures,
        config: &Config,
    ) -> Result<ConnParts>;
    fn deny(&mut self, answer: &Handshake);
}

/// One request.
pub(crate) struct Incoming {
    pub(crate) request: Handshake,
    /// What the client offered in its records.
    pub(super) features: NamedFeatures,
    pub(crate) peer: Address,
    /// `None` once answered.
    door: Option<Box<dyn Door>>,
    pub(crate) fork_generation: ForkGeneration,
}

impl Incoming {
    pub(super) fn new(request: Handshake, peer: Address, door: impl Door + 'static) -> Self {
        Self {
            request,
            features: NamedFeatures::default(),
            peer,
            door: Some(Box::new(door)),
            fork_generation: ForkGeneration::current(),
        }
    }

    /// Says yes, for a listener that has `features`.
    pub(crate) fn admit(
        mut self,
        reply: &[u8],
        features: &NamedFeatures,
        config: &Config,
    ) -> Result<ConnParts> {
        self.fork_generation.check()?;
        let offer = self.request.params;
        let params = config.params(self.peer.backend(), offer.mode).meet(offer);
        let admitted = if params.mode == offer.mode {
            let door = self.door.as_mut().expect("answered once");
            let answer = Handshake::new(HandshakeKind::Accept, params, reply);
            check_requirements(&self.features, features).and_then(|()| {
                door.admit(&self.request, answer, features.shared_with(&self.features), config)
            })
        } else {
            debug_assert_eq!(offer.mode, RdmaMode::WriteRing);
            self.deny(&Handshake::denial(HandshakeKind::WrongMode, &[]));
            let text = "the client was told to ask again in send/receive mode";
            Err(Error::new(ErrorKind::PeerLost, text))
        };
        match admitted {
            Ok(mut parts) => {
                parts.info.peer_features = self.features.shared_with(features);
                self.door = None;
                Ok(parts)
            }
            Err(error) => {
                tracing::info!(peer = %self.peer, %error, "cannot accept");
                self.deny(&Handshake::refusal(&error));
                Err(error.about(&self.peer))
            }
        }
    }

    pub(crate) fn deny(&mut self, answer: &Handshake) {
        if let Some(mut door) = self.door.take().filter(|_| self.fork_generation.is_current()) {
            door.deny(answer);
        }
    }
}

impl Drop for Incoming {
    fn drop(&mut self) {
        self.deny(&Handshake::denial(HandshakeKind::Refuse, b"it dropped the request"));
    }
}

/// By default a socket listener takes in this many requests: as many as a reactor answers in one turn.
/// Each holds two descriptors at most.
const TAKEN_IN: usize = 64;
/// The most failures that wait to be reported. Further ones are only logged.
const MOST_FAILURES: usize = 16;

pub(crate) struct AcceptQueue {
    state: Mutex<State>,
    pub(crate) signal: Arc<EventFd>,
    /// With this many waiting, a further request is refused.
    capacity: usize,
    /// With this many waiting, a socket listener takes no further client.
    enough: usize,
    /// The task that brings the requests, and the descriptor that holds its address.
    task_handle: TaskHandle,
    listening: OnceLock<AssertUnwindSafe<Weak<dyn AsFd + Send + Sync>>>,
}

#[derive(Default)]
struct State {
    requests: VecDeque<Incoming>,
    /// Each stands for a connection that failed for lack of something on our side.
    failures: VecDeque<Error>,
    /// How many [`Suspension`]s live.
    suspensions: usize,
    /// Why no request will ever come again.
    closed: Option<Error>,
}

impl State {
    fn is_ready(&self) -> bool {
        let has_request = self.suspensions == 0 && !self.requests.is_empty();
        has_request || !self.failures.is_empty() || self.closed.is_some()
    }
}

impl AcceptQueue {
    pub(crate) fn new(config: &Config, task_handle: &TaskHandle) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            state: Mutex::default(),
            signal: EventFd::new()?,
            capacity: config.most_waiting(),
            enough: if config.backlog.is_some() { usize::MAX } else { TAKEN_IN },
            task_handle: task_handle.clone(),
            listening: OnceLock::new(),
        }))
    }

    /// Called when the listener has been set up.
    pub(super) fn note_listening(&self, fd: SharedFd) {
        self.listening.get_or_init(|| AssertUnwindSafe(Arc::downgrade(&fd)));
    }

    /// In a forked child, where the task neither runs nor is dropped, lets go of the parent's address
    /// and of the clients that wait.
    pub(crate) fn release_inherited(&self) {
        if let Some(fd) = self.listening.get().and_then(|fd| fd.upgrade()) {
            socket::release_inherited(fd.as_fd(), &self.signal);
        }
        // One of the parent's threads may have held the lock at the fork.
        if let Ok(mut state) = self.state.try_lock() {
            state.requests.clear();
        }
    }

    /// Whether to take another client from the kernel's queue. The task is kicked when that changes.
    pub(super) fn has_room(&self) -> bool {
        lock(&self.state).requests.len() < self.enough
    }

    pub(super) fn push(&self, mut incoming: Incoming) {
        let mut state = lock(&self.state);
        if state.requests.len() < self.capacity {
            state.requests.push_back(incoming);
            // For every entry, which gives an edge-triggered loop its edge.
            self.show(&state);
        } else {
            drop(state);
            let text = format!("{} requests wait already (Config::backlog)", self.capacity);
            incoming.deny(&Handshake::denial(HandshakeKind::Refuse, text.as_bytes()));
        }
    }

    /// The answer for a client that cannot be let in. Only what is wrong on our side reaches the
    /// application: a stranger must not end its loop.
    pub(super) fn refuse(&self, error: Error) -> Handshake {
        let logged = error.clone();
        log::defer(Level::INFO, move || tracing::info!(error = %logged, "refused a client"));
        let answer = Handshake::refusal(&error);
        if error.kind() == ErrorKind::ResourceLimit {
            self.report(error);
        }
        answer
    }

    /// Makes one `take` fail.
    pub(super) fn report(&self, error: Error) {
        let mut state = lock(&self.state);
        if state.failures.len() < MOST_FAILURES {
            state.failures.push_back(error);
            self.show(&state);
        }
    }

    /// Drops the requests that wait, and makes `take` fail from now on.
    pub(super) fn close(&self, error: Error) {
        let mut state = lock(&self.state);
        let dropped = std::mem::take(&mut state.requests);
        state.closed = Some(error);
        self.show(&state);
        drop(state);
        drop(dropped);
    }

    pub(super) fn suspend(self: Arc<Self>) -> Suspension {
        let mut state = lock(&self.state);
        state.suspensions += 1;
        self.show(&state);
        drop(state);
        Suspension(Arc::downgrade(&self))
    }

    pub(crate) fn is_ready(&self) -> bool {
        lock(&self.state).is_ready()
    }

    /// Gives an edge-triggered loop a new edge, if there is something to take.
    pub(crate) fn raise_if_ready(&self) -> bool {
        let state = lock(&self.state);
        state.is_ready().then(|| self.signal.raise()).is_some()
    }

    pub(crate) fn take(&self) -> Result<Option<Incoming>> {
        let mut state = lock(&self.state);
        if let Some(error) = &state.closed {
            return Err(error.clone());
        }
        if !state.is_ready() {
            return Ok(None);
        }
        let taken = match state.failures.pop_front() {
            Some(error) => Err(error),
            None => {
                if state.requests.len() == self.enough {
                    self.task_handle.schedule();
                }
                Ok(state.requests.pop_front())
            }
        };
        if !state.is_ready() {
            self.signal.clear();
        }
        taken
    }

    fn show(&self, state: &State) {
        if state.is_ready() {
            self.signal.raise();
        } else {
            self.signal.clear();
        }
    }
}

/// While one lives, the lobby keeps its requests to itself, since they could not be answered.
pub(super) struct Suspension(Weak<AcceptQueue>);

impl Drop for Suspension {
    fn drop(&mut self) {
        if let Some(accept_queue) = self.0.upgrade() {
            let mut state = lock(&accept_queue.state);
            state.suspensions -= 1;
            accept_queue.show(&state);
        }
    }
}
