//! Where finished requests wait for the application. Invariant: the signal is raised exactly while
//! there is something to take, and every request is answered, if only by being dropped.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use super::Link;
use crate::address::Address;
use crate::config::Config;
use crate::error::{Error, ErrorKind, Result};
use crate::os::lock;
use crate::os::poll::Signal;
use crate::os::process::Birth;
use crate::wire::handshake::{Greeting, RdmaMode, Verdict};
use crate::wire::named_features::{NamedFeatures, check_requirements};

/// A back end's hold on a client that waits for its answer.
pub(super) trait Door: Send + Sync {
    /// Sets up this end, and sends `answer` with the back end's own fields filled in, and
    /// `features` unless the client has them already.
    fn admit(
        &mut self,
        request: &Greeting,
        answer: Greeting,
        features: NamedFeatures,
        config: &Config,
    ) -> Result<Link>;
    fn deny(&mut self, answer: &Greeting);
}

/// One request.
pub(crate) struct Knock {
    pub(crate) request: Greeting,
    /// What the client offered in its records.
    pub(super) features: NamedFeatures,
    pub(crate) peer: Address,
    /// `None` once answered.
    door: Option<Box<dyn Door>>,
    pub(crate) birth: Birth,
}

impl Knock {
    pub(super) fn new(request: Greeting, peer: Address, door: impl Door + 'static) -> Self {
        Self {
            request,
            features: NamedFeatures::default(),
            peer,
            door: Some(Box::new(door)),
            birth: Birth::here(),
        }
    }

    /// Says yes, for a listener that has `features`.
    pub(crate) fn admit(
        mut self,
        reply: &[u8],
        features: &NamedFeatures,
        config: &Config,
    ) -> Result<Link> {
        self.birth.check()?;
        let offer = self.request.terms;
        let terms = config.terms(self.peer.backend(), offer.mode).meet(offer);
        let admitted = if terms.mode == offer.mode {
            let door = self.door.as_mut().expect("answered once");
            let answer = Greeting::new(Verdict::Accept, terms, reply);
            check_requirements(&self.features, features).and_then(|()| {
                door.admit(&self.request, answer, features.shared_with(&self.features), config)
            })
        } else {
            debug_assert_eq!(offer.mode, RdmaMode::WriteRing);
            self.deny(&Greeting::denial(Verdict::WrongMode, &[]));
            let text = "the client was told to ask again in send/receive mode";
            Err(Error::new(ErrorKind::PeerLost, text))
        };
        match admitted {
            Ok(mut link) => {
                link.info.peer_features = self.features.shared_with(features);
                self.door = None;
                Ok(link)
            }
            Err(error) => {
                tracing::info!(peer = %self.peer, %error, "cannot accept");
                self.deny(&Greeting::refusal(&error));
                Err(error.about(&self.peer))
            }
        }
    }

    pub(crate) fn deny(&mut self, answer: &Greeting) {
        if let Some(mut door) = self.door.take().filter(|_| self.birth.is_here()) {
            door.deny(answer);
        }
    }
}

impl Drop for Knock {
    fn drop(&mut self) {
        self.deny(&Greeting::denial(Verdict::Refuse, b"it dropped the request"));
    }
}

pub(crate) struct Lobby {
    state: Mutex<State>,
    pub(crate) signal: Arc<Signal>,
    capacity: usize,
}

#[derive(Default)]
struct State {
    /// An error stands for one connection that failed for lack of something on our side.
    queue: VecDeque<Result<Knock>>,
    /// Why no request will ever come again.
    closed: Option<Error>,
}

impl State {
    fn has_news(&self) -> bool {
        !self.queue.is_empty() || self.closed.is_some()
    }
}

impl Lobby {
    pub(crate) fn new(capacity: usize) -> Result<Arc<Self>> {
        Ok(Arc::new(Self { state: Mutex::default(), signal: Signal::new()?, capacity }))
    }

    pub(super) fn push(&self, entry: Result<Knock>) {
        let mut state = lock(&self.state);
        if state.queue.len() < self.capacity {
            state.queue.push_back(entry);
            // For every entry, which gives an edge-triggered loop its edge.
            self.signal.raise();
        } else if let Ok(mut knock) = entry {
            drop(state);
            let text = format!("{} requests wait already (Config::backlog)", self.capacity);
            knock.deny(&Greeting::denial(Verdict::Refuse, text.as_bytes()));
        }
    }

    /// The answer for a client that cannot be let in. Only what is wrong on our side reaches the
    /// application: a stranger must not end its loop.
    pub(super) fn refuse(&self, error: Error) -> Greeting {
        tracing::info!(%error, "refused a client");
        let answer = Greeting::refusal(&error);
        if error.kind() == ErrorKind::ResourceLimit {
            self.push(Err(error));
        }
        answer
    }

    /// Drops the requests that wait, and makes `take` fail from now on.
    pub(super) fn close(&self, error: Error) {
        let dropped = std::mem::replace(
            &mut *lock(&self.state),
            State { queue: VecDeque::new(), closed: Some(error) },
        );
        self.signal.raise();
        drop(dropped);
    }

    pub(crate) fn has_news(&self) -> bool {
        lock(&self.state).has_news()
    }

    /// Gives an edge-triggered loop a new edge, if there is something to take.
    pub(crate) fn remind(&self) -> bool {
        let state = lock(&self.state);
        state.has_news().then(|| self.signal.raise()).is_some()
    }

    pub(crate) fn take(&self) -> Result<Option<Knock>> {
        let mut state = lock(&self.state);
        if let Some(error) = &state.closed {
            return Err(error.clone());
        }
        let entry = state.queue.pop_front();
        if entry.is_some() && state.queue.is_empty() {
            self.signal.clear();
        }
        entry.transpose()
    }
}
