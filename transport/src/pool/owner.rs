//! Dropping the owners that the application gives to `Pool::register`. Their drop is the application's
//! code: it may block, panic or call into the pool. So when the library lets go of such a buffer, a
//! thread that does nothing else drops it.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, PoisonError};
use std::time::Duration;

use super::Buf;
use crate::os::lock;
use crate::os::process::{PerProcess, spawn_quiet};

/// How long the thread waits for more before it ends. A stream of such buffers keeps one thread.
const IDLE_EXIT: Duration = Duration::from_secs(1);

#[derive(Default)]
struct State {
    queue: VecDeque<Buf>,
    running: bool,
    wake: Arc<Condvar>,
}

static STATE: PerProcess<State> = PerProcess::new();

#[cold]
pub(super) fn drop_elsewhere(buf: Buf) {
    let mut state = lock(STATE.get());
    state.queue.push_back(buf);
    if state.running {
        state.wake.notify_one();
        return;
    }
    // If the thread cannot start, the buffer stays queued until a later one starts it.
    state.running = spawn_quiet("ringway-drop", drop_all).is_ok();
}

fn drop_all() {
    loop {
        let state = lock(STATE.get());
        let wake = state.wake.clone();
        let waited = wake.wait_timeout_while(state, IDLE_EXIT, |state| state.queue.is_empty());
        let mut state = waited.unwrap_or_else(PoisonError::into_inner).0;
        let Some(buf) = state.queue.pop_front() else {
            state.running = false;
            return;
        };
        drop(state);
        // The panic hook has reported it, and it concerns no connection.
        let _ = catch_unwind(AssertUnwindSafe(|| drop(buf)));
    }
}
