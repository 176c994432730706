//! A file descriptor that a runtime watches.
//!
//! Invariant: the file descriptor is deregistered before it is closed, and only by the process that
//! registered it.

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
    /// Registers `owner`'s file descriptor for input with the current runtime. It must never change.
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
        self.registration()?.poll_read_ready(context).map_err(runtime_shut_down)
    }

    /// Any number of tasks may wait at once.
    pub(super) async fn readable(&self) -> Result<AsyncFdReadyGuard<'_, RawFd>> {
        self.registration()?.readable().await.map_err(runtime_shut_down)
    }

    fn registration(&self) -> Result<&AsyncFd<RawFd>> {
        self.fork_generation.check()?;
        Ok(self.registration.as_ref().expect("there until the drop"))
    }
}

/// A runtime's shutdown is the only reason for which tokio fails a wait for readiness.
fn runtime_shut_down(_: std::io::Error) -> Error {
    Error::new(ErrorKind::Closed, "the runtime that this handle was made in has shut down")
}

impl<T> Drop for Registered<T> {
    fn drop(&mut self) {
        let registration = self.registration.take();
        if !self.fork_generation.is_current() {
            // A forked child shares the runtime's epoll instance with its parent. If the child deregistered
            // the file descriptor, the parent would never be woken again.
            std::mem::forget(registration);
        }
    }
}
