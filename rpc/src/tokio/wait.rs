//! Timers and yielding, for the tasks of the async client and server.

use std::pin::{Pin, pin};
use std::task::{Context, Poll, ready};
use std::time::Instant;

use tokio::time::Sleep;

pub(super) use crate::time_slice::yield_now;

/// The time on the current runtime's clock.
pub(super) fn now() -> Instant {
    tokio::time::Instant::now().into_std()
}

/// A timer on the current runtime's clock. Once set, it is only ever moved to an earlier time, so it
/// may fire before the time that it was last polled with.
#[derive(Default)]
pub(super) struct WakeTimer(Option<Pin<Box<Sleep>>>);

impl WakeTimer {
    /// Is ready at `when`, or earlier. With `None` it is never ready.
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

/// Like [`yield_now`], but the runtime also checks its timers and its I/O first. Otherwise it does that
/// only once in 61 polls, which is too seldom if they are long.
pub(super) fn yield_to_runtime<T>(cx: &mut Context<'_>) -> Poll<T> {
    let _ = pin!(tokio::task::yield_now()).poll(cx);
    Poll::Pending
}
