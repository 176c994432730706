//! The deadline of a call that is awaited outside its client's runtime. The driver task expires calls
//! only while the client's runtime is driven, so such a call also has a timer in the runtime that polls it.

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
    /// The timer, and the runtime that it belongs to. `AssertUnwindSafe` keeps `ResponseFuture`
    /// unwind-safe, which is right since a panic cannot leave a timer half changed.
    sleep: Option<(AssertUnwindSafe<Pin<Box<Sleep>>>, Id)>,
}

impl CallTimer {
    pub(super) fn new(deadline: Instant) -> Self {
        Self { deadline, sleep: None }
    }

    /// Is ready at the deadline. It stays pending in the runtime of `clock`, where the driver task
    /// expires the call, and outside any runtime, where there is no timer.
    pub(super) fn poll(&mut self, cx: &mut Context<'_>, clock: &Clock) -> Poll<()> {
        let Ok(current) = Handle::try_current().map(|runtime| runtime.id()) else {
            return Poll::Pending;
        };
        if matches!(clock, Clock::Runtime(home) if home.id() == current) {
            return Poll::Pending;
        }
        // A future that has moved to another runtime needs a timer in that one.
        self.sleep.take_if(|(_, runtime)| *runtime != current);
        let (sleep, _) = self.sleep.get_or_insert_with(|| {
            let left = self.deadline.saturating_duration_since(clock.now());
            (AssertUnwindSafe(Box::pin(tokio::time::sleep(left))), current)
        });
        sleep.as_mut().poll(cx)
    }
}
