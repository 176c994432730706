//! The event loops that wait on an endpoint: a `Poller`, and one of the user's own.
//!
//! Invariant: a loop is armed and checked under the endpoint's lock, so it misses no change.

use std::sync::Arc;
use std::task::Waker;

use super::engine::Engine;
use crate::conn::Interest;
use crate::sys::linux::poll::EventFd;

#[derive(Default)]
pub(super) struct Watchers {
    /// `Counters::completions` when `Interest::COMPLETED` was last reported.
    reported_completions: u64,
    /// A parked poller. Its waker is the library's own.
    pub(super) poller: Option<(Interest, Waker)>,
    descriptor: Option<Descriptor>,
}

struct Descriptor {
    eventfd: Arc<EventFd>,
    interest: Interest,
    is_raised: bool,
}

impl Descriptor {
    fn raise(&mut self) {
        self.is_raised = true;
        self.eventfd.raise();
    }
}

impl Watchers {
    fn peek(&self, engine: &Engine) -> Interest {
        let has_completions = engine.counters.completions != self.reported_completions;
        engine.readiness() | if has_completions { Interest::COMPLETED } else { Interest::NONE }
    }

    /// What is ready of `interest`. Each completion is reported once.
    pub(super) fn take_ready(&mut self, interest: Interest, engine: &mut Engine) -> Interest {
        let ready = self.peek(engine) & interest;
        if ready.contains(Interest::WRITABLE) {
            engine.forget_met_needs();
        }
        if ready.contains(Interest::COMPLETED) {
            self.reported_completions = engine.counters.completions;
        }
        ready
    }

    /// The descriptor starts readable, so that a loop which has not armed yet is woken to do so.
    pub(super) fn add_descriptor(&mut self, eventfd: Arc<EventFd>) {
        self.descriptor
            .insert(Descriptor { eventfd, interest: Interest::NONE, is_raised: false })
            .raise();
    }

    /// Makes the descriptor readable once something of `interest` is ready, and returns what is ready now.
    pub(super) fn arm(&mut self, interest: Interest, engine: &mut Engine) -> Interest {
        let ready = self.take_ready(interest, engine);
        self.update_descriptor(interest, ready);
        ready
    }

    /// A call has found that it would have to wait for `event`.
    pub(super) fn rearm(&mut self, event: Interest, engine: &Engine) {
        if let Some(descriptor) = &self.descriptor {
            let interest = descriptor.interest | event;
            self.update_descriptor(interest, self.peek(engine) & interest);
        }
    }

    fn update_descriptor(&mut self, interest: Interest, ready: Interest) {
        let Some(descriptor) = &mut self.descriptor else { return };
        descriptor.interest = interest;
        if !ready.is_empty() {
            // Even if it is raised already, which gives an edge-triggered loop its edge.
            descriptor.raise();
        } else if std::mem::take(&mut descriptor.is_raised) {
            descriptor.eventfd.clear();
        }
    }

    /// Wakes the loops for which something is ready.
    pub(super) fn wake_ready(&mut self, engine: &Engine) {
        if self.poller.is_none() && self.descriptor.is_none() {
            return;
        }
        let ready = self.peek(engine);
        if let Some((_, waker)) =
            self.poller.take_if(|(interest, _)| !(*interest & ready).is_empty())
        {
            waker.wake();
        }
        if let Some(descriptor) = &mut self.descriptor
            && !(descriptor.interest & ready).is_empty()
        {
            descriptor.raise();
        }
    }
}
