//! Watching an [`Endpoint`] from a `Poller`, or from an event loop of the user's own.

use std::os::fd::{AsFd, BorrowedFd};

use super::endpoint::Endpoint;
use super::shared::State;
use crate::backend::Parking;
use crate::conn::{Interest, Source};
use crate::error::Result;
use crate::poll::Pollable;
use crate::sys::linux::poll::EventFd;

impl Endpoint {
    /// In a forked child all is ready, so that the next call reports the fork.
    fn ready_after(&self, interest: Interest, prepare: impl FnOnce(&mut State)) -> Interest {
        let Ok(mut state) = self.shared.lock() else { return interest };
        prepare(&mut state);
        let State { watchers, engine, .. } = &mut *state;
        watchers.take_ready(interest, engine)
    }
}

impl Source for Endpoint {
    fn ready(&mut self, interest: Interest) -> Interest {
        self.ready_after(interest, |_| {})
    }

    fn park(&mut self, interest: Interest, parking: &mut Parking<'_>) -> Interest {
        let poller = Some((interest, parking.waker.clone()));
        self.ready_after(interest, |state| state.watchers.poller = poller)
    }

    fn unpark(&mut self) {
        self.ready_after(Interest::NONE, |state| state.watchers.poller = None);
    }

    /// The endpoint's thread finds the events, and needs a core for that.
    fn is_cheap(&self) -> bool {
        false
    }
}

/// | Interest | It is ready when |
/// |---|---|
/// | `READABLE` | A notice waits |
/// | `WRITABLE` | A transfer or a notice that was refused would now be taken. If none was, a transfer would |
/// | `COMPLETED` | A transfer or a revocation has completed, or a grant has arrived, since it was last reported |
impl Pollable for Endpoint {
    fn descriptor(&mut self) -> Result<BorrowedFd<'_>> {
        let mut state = self.shared.lock()?;
        let eventfd = match &mut self.descriptor {
            Some(eventfd) => eventfd,
            none => {
                let eventfd = none.insert(EventFd::new()?);
                state.watchers.add_descriptor(eventfd.clone());
                eventfd
            }
        };
        Ok(EventFd::as_fd(eventfd))
    }

    fn arm(&mut self, interest: Interest) -> Result<Interest> {
        self.descriptor()?;
        let State { watchers, engine, .. } = &mut *self.shared.lock()?;
        Ok(watchers.arm(interest, engine))
    }
}
