//! Makes a normal exit wait for messages that the background thread is still delivering.

use std::collections::HashMap;
use std::sync::{Arc, Condvar, Once, PoisonError};

use super::executor::TaskHandle;
use crate::sys::linux::process::{PerProcess, at_exit};
use crate::sys::lock;

#[derive(Default)]
struct ExitHolds {
    /// The tasks that have an `ExitHold`, by id.
    tasks: HashMap<u64, TaskHandle>,
    is_exiting: bool,
    /// Notified whenever a hold is dropped.
    released: Arc<Condvar>,
}

static HOLDS: PerProcess<ExitHolds> = PerProcess::new();

/// Delays the process's exit until this guard is dropped. Its task is scheduled when the exit
/// begins, and must then drop the guard within a bounded time.
pub(crate) struct ExitHold {
    task_id: u64,
}

impl ExitHold {
    pub(crate) fn new(task_handle: &TaskHandle) -> Self {
        static HOOK: Once = Once::new();
        HOOK.call_once(|| at_exit(wait_for_holds));
        lock(HOLDS.get()).tasks.insert(task_handle.id(), task_handle.clone());
        Self { task_id: task_handle.id() }
    }
}

impl Drop for ExitHold {
    fn drop(&mut self) {
        let mut holds = lock(HOLDS.get());
        holds.tasks.remove(&self.task_id);
        holds.released.notify_all();
    }
}

/// Whether the process has begun to exit.
pub(crate) fn is_exiting() -> bool {
    lock(HOLDS.get()).is_exiting
}

/// The `atexit` hook.
extern "C" fn wait_for_holds() {
    let mut holds = lock(HOLDS.get());
    holds.is_exiting = true;
    for task in holds.tasks.values() {
        task.schedule();
    }
    let released = holds.released.clone();
    while !holds.tasks.is_empty() {
        holds = released.wait(holds).unwrap_or_else(PoisonError::into_inner);
    }
}
