//! Waiting in a task: for a time, and for the other tasks' turns.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Instant;

use tokio::time::Sleep;

/// The most messages that a task reads before it lets others run: a default window.
pub(super) const MESSAGES_PER_TURN: usize = 256;

/// The time on the current runtime's clock.
pub(super) fn now() -> Instant {
    tokio::time::Instant::now().into_std()
}

/// A timer on that clock. It is moved only to an earlier time, so it may ring for nothing.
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
