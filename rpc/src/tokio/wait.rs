//! Waiting in a task: for one of Ringway's descriptors, and for a time.

use std::os::fd::OwnedFd;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Instant;

use ringway::{Interest, Pollable};
use tokio::io::unix::AsyncFd;
use tokio::time::Sleep;

use crate::error::{Error, Result};

/// The most messages that a task reads before it lets others run: a default window.
pub(super) const MESSAGES_PER_TURN: usize = 256;

/// One source's place in the runtime. It has a descriptor of its own, so either may be dropped first.
pub(super) struct Watch(AsyncFd<OwnedFd>);

fn system(cause: std::io::Error) -> Error {
    ringway::Error::from(cause).into()
}

impl Watch {
    #[allow(deprecated, reason = "tokio's concern is a descriptor that the `AsyncFd` does not own")]
    pub(super) fn new(source: &mut impl Pollable) -> Result<Self> {
        let descriptor = source.descriptor()?.try_clone_to_owned().map_err(system)?;
        AsyncFd::with_interest(descriptor, tokio::io::Interest::READABLE).map(Self).map_err(system)
    }

    /// Is ready when something of `interest` is.
    pub(super) fn poll(
        &self,
        cx: &mut Context<'_>,
        source: &mut impl Pollable,
        interest: Interest,
    ) -> Poll<Result<()>> {
        while source.arm(interest)?.is_empty() {
            ready!(self.0.poll_read_ready(cx)).map_err(system)?.clear_ready();
        }
        Poll::Ready(Ok(()))
    }
}

/// A timer that is moved only to an earlier time, so it may ring for nothing.
#[derive(Default)]
pub(super) struct Alarm(Option<Pin<Box<Sleep>>>);

impl Alarm {
    pub(super) fn poll(&mut self, cx: &mut Context<'_>, when: Option<Instant>) -> Poll<()> {
        let Some(when) = when.map(Into::into) else { return Poll::Pending };
        let sleep = self.0.get_or_insert_with(|| Box::pin(tokio::time::sleep_until(when)));
        if when < sleep.deadline() {
            sleep.as_mut().reset(when);
        }
        ready!(sleep.as_mut().poll(cx));
        self.0 = None;
        Poll::Ready(())
    }
}

/// Has the task polled again after the others.
pub(super) fn again<T>(cx: &Context<'_>) -> Poll<T> {
    cx.waker().wake_by_ref();
    Poll::Pending
}
