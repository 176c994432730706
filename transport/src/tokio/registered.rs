//! A descriptor that a runtime watches. Invariant: it is registered for less long than it is open, and
//! only the process that registered it takes it out again.

use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::task::{Context, Poll};

use tokio::io::Interest;
use tokio::io::unix::{AsyncFd, AsyncFdReadyGuard};

use crate::error::{Error, ErrorContext, ErrorKind, Result};
use crate::sys::linux::process::ForkGeneration;

pub(super) struct Registered<T> {
    /// `None` only during the drop.
    registration: Option<AsyncFd<RawFd>>,
    owner: T,
    fork_generation: ForkGeneration,
}

impl<T: AsFd> Registered<T> {
    /// Has the current runtime watch `owner`'s descriptor, which must not change, for input.
    #[allow(deprecated, reason = "its successor needs a newer tokio, and `owner` keeps it open")]
    pub(super) fn new(owner: T) -> Result<Self> {
        let registration = AsyncFd::with_interest(owner.as_fd().as_raw_fd(), Interest::READABLE);
        let registration = Some(registration.cannot("watch a descriptor")?);
        Ok(Self { registration, owner, fork_generation: ForkGeneration::current() })
    }

    pub(super) fn get(&self) -> &T {
        &self.owner
    }

    /// Only the last waker is woken.
    pub(super) fn poll_readable(
        &self,
        context: &mut Context<'_>,
    ) -> Poll<Result<AsyncFdReadyGuard<'_, RawFd>>> {
        self.registration()?.poll_read_ready(context).map_err(no_runtime)
    }

    /// Any number of tasks may wait at once.
    pub(super) async fn readable(&self) -> Result<AsyncFdReadyGuard<'_, RawFd>> {
        self.registration()?.readable().await.map_err(no_runtime)
    }

    fn registration(&self) -> Result<&AsyncFd<RawFd>> {
        self.fork_generation.check()?;
        Ok(self.registration.as_ref().expect("there until the drop"))
    }
}

/// tokio fails a wait for readiness for this reason alone.
fn no_runtime(_: std::io::Error) -> Error {
    Error::new(ErrorKind::Closed, "the runtime that this handle was made in has shut down")
}

impl<T> Drop for Registered<T> {
    fn drop(&mut self) {
        let registration = self.registration.take();
        if !self.fork_generation.is_current() {
            // The runtime's epoll instance is shared with the parent, which would never be woken again.
            std::mem::forget(registration);
        }
    }
}
