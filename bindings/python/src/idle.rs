//! Waking a thread that sleeps in `wait_idly` with a handle's lock, when another needs that lock.
//!
//! Invariant: a thread starts a long sleep only after it has stored its interrupter and found no request, under
//! the lock that a request takes. So each request is either seen by that thread, or interrupts it.

use std::sync::Mutex;
use std::time::Duration;

use ringway::{ForkGuard, Interrupter};

use crate::handle::lock;
use crate::wait::SLICE;

#[derive(Default)]
struct State {
    /// It is made for the first long sleep, since on TCP it costs a file descriptor.
    interrupter: Option<Interrupter>,
    requests: usize,
}

#[derive(Default)]
pub(crate) struct IdleWait {
    state: Mutex<State>,
    /// In a forked child the lock may be held for good.
    fork_guard: ForkGuard,
}

impl IdleWait {
    /// How much of `time` the holder of the handle's lock may sleep.
    #[inline]
    pub(crate) fn allow(
        &self,
        time: Duration,
        interrupter: impl FnOnce() -> Interrupter,
    ) -> Duration {
        if time <= SLICE {
            return time;
        }
        let mut state = lock(&self.state);
        state.interrupter.get_or_insert_with(interrupter);
        if state.requests > 0 { SLICE } else { time }
    }

    /// Runs `call`, which takes the handle's lock, with no long sleep in its way.
    pub(crate) fn keep_awake<T>(&self, call: impl FnOnce() -> T) -> T {
        if self.fork_guard.check().is_err() {
            return call();
        }
        let mut state = lock(&self.state);
        state.requests += 1;
        state.interrupter.iter().for_each(Interrupter::interrupt);
        drop(state);
        let outcome = call();
        lock(&self.state).requests -= 1;
        outcome
    }
}
