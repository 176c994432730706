//! Makes a normal exit wait for messages that the background thread is still delivering.

use std::collections::HashMap;
use std::sync::{Arc, Condvar, PoisonError};
use std::time::Duration;

use super::executor::TaskHandle;
use crate::sys::linux::process::{PerProcess, at_exit};
use crate::sys::lock;

/// The exit goes ahead after this many seconds in which the background thread has run no task. It is then
/// stuck on a lock of the exiting thread, which has called `exit` from a signal handler.
const MAX_STUCK_SECONDS: u32 = 5;

#[derive(Default)]
struct ExitHolds {
    /// The task of each `ExitHold`, by the hold's id.
    tasks: HashMap<u64, TaskHandle>,
    last_id: u64,
    is_exiting: bool,
    /// Whether `wait_for_holds` is registered, and has not returned yet.
    is_hooked: bool,
    /// Notified whenever a hold is dropped.
    released: Arc<Condvar>,
}

static HOLDS: PerProcess<ExitHolds> = PerProcess::new();

/// Delays the process's exit until this guard is dropped. Its task is scheduled when the exit
/// begins, and must then drop the guard within a bounded time.
pub(crate) struct ExitHold {
    id: u64,
}

impl ExitHold {
    pub(crate) fn new(task_handle: &TaskHandle) -> Self {
        let mut holds = lock(HOLDS.get());
        // An exit handler that runs after ours may drop a connection, as the destructor of a global in C++
        // does. Ours is then registered again, and runs when that one has returned.
        if !holds.is_hooked {
            holds.is_hooked = true;
            at_exit(wait_for_holds);
        }
        holds.last_id += 1;
        let id = holds.last_id;
        holds.tasks.insert(id, task_handle.clone());
        Self { id }
    }
}

impl Drop for ExitHold {
    fn drop(&mut self) {
        let mut holds = lock(HOLDS.get());
        holds.tasks.remove(&self.id);
        holds.released.notify_all();
    }
}

/// Whether the process has begun to exit.
pub(crate) fn is_exiting() -> bool {
    lock(HOLDS.get()).is_exiting
}

/// Does what a normal exit does for Ringway: it blocks until the end of every burst has left, and all that
/// finished, closed and dropped connections have sent is delivered. It gives up on a peer that makes no progress.
///
/// Call it just before `_exit` or `exec`, which skip that. Afterwards the process counts as exiting, so make
/// no further use of Ringway.
pub fn prepare_exit() {
    wait_for_holds();
}

/// The `atexit` hook.
extern "C" fn wait_for_holds() {
    let mut holds = lock(HOLDS.get());
    holds.is_exiting = true;
    for task in holds.tasks.values() {
        task.schedule();
    }
    let released = holds.released.clone();
    let mut stuck_seconds = 0;
    while stuck_seconds < MAX_STUCK_SECONDS
        && let Some(task) = holds.tasks.values().next().cloned()
    {
        let runs = task.thread_runs();
        let waited = released.wait_timeout(holds, Duration::from_secs(1));
        let (guard, outcome) = waited.unwrap_or_else(PoisonError::into_inner);
        holds = guard;
        let is_stuck = outcome.timed_out() && task.thread_runs() == runs;
        stuck_seconds = if is_stuck { stuck_seconds + 1 } else { 0 };
    }
    holds.is_hooked = false;
}
