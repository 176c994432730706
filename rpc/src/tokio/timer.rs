//! The deadline of a call that is awaited outside its client's runtime. The client's task ends calls on
//! time only while that runtime is driven, so such a call also has a timer in the runtime that polls it.

use std::panic::AssertUnwindSafe;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Instant;

use tokio::runtime::{Handle, Id};
use tokio::time::Sleep;

use crate::clock::Clock;

#[derive(Debug)]
pub(super) struct CallTimer {
    /// On the client's clock.
    deadline: Instant,
    /// The timer and its runtime. A panic cannot leave a timer half changed.
    sleep: Option<(AssertUnwindSafe<Pin<Box<Sleep>>>, Id)>,
}

impl CallTimer {
    pub(super) fn new(deadline: Instant) -> Self {
        Self { deadline, sleep: None }
    }

    /// Is ready at the deadline, unless the caller is in the runtime of `clock`, or in none.
    pub(super) fn poll(&mut self, cx: &mut Context<'_>, clock: &Clock) -> Poll<()> {
        let Ok(current) = Handle::try_current().map(|runtime| runtime.id()) else {
            return Poll::Pending;
        };
        if matches!(clock, Clock::Runtime(home) if home.id() == current) {
            return Poll::Pending;
        }
        self.sleep.take_if(|(_, runtime)| *runtime != current);
        let (sleep, _) = self.sleep.get_or_insert_with(|| {
            let left = self.deadline.saturating_duration_since(clock.now());
            (AssertUnwindSafe(Box::pin(tokio::time::sleep(left))), current)
        });
        sleep.as_mut().poll(cx)
    }
}
