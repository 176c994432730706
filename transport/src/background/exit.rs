//! Makes a normal exit wait for messages that the background thread is still delivering.

use std::collections::HashMap;
use std::sync::{Arc, Condvar, Once, PoisonError};

use super::TaskHandle;
use crate::sys::linux::process::{PerProcess, at_exit};
use crate::sys::lock;

#[derive(Default)]
struct Holds {
    jobs: HashMap<u64, TaskHandle>,
    exiting: bool,
    released: Arc<Condvar>,
}

static HOLDS: PerProcess<Holds> = PerProcess::new();

/// Holds the exit back until it is dropped. Its job is kicked when the exit begins, and must then
/// let go within a bounded time.
pub(crate) struct ExitHold(u64);

impl ExitHold {
    pub(crate) fn new(task_handle: &TaskHandle) -> Self {
        static HOOK: Once = Once::new();
        HOOK.call_once(|| at_exit(wait_for_holds));
        lock(HOLDS.get()).jobs.insert(task_handle.id, task_handle.clone());
        Self(task_handle.id)
    }
}

impl Drop for ExitHold {
    fn drop(&mut self) {
        let mut holds = lock(HOLDS.get());
        holds.jobs.remove(&self.0);
        holds.released.notify_all();
    }
}

pub(crate) fn is_exiting() -> bool {
    lock(HOLDS.get()).exiting
}

extern "C" fn wait_for_holds() {
    let mut holds = lock(HOLDS.get());
    holds.exiting = true;
    holds.jobs.values().for_each(TaskHandle::schedule);
    let released = holds.released.clone();
    while !holds.jobs.is_empty() {
        holds = released.wait(holds).unwrap_or_else(PoisonError::into_inner);
    }
}
