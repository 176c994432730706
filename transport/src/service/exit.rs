//! Makes a normal exit wait for messages that the background thread is still delivering.

use std::collections::HashMap;
use std::sync::{Arc, Condvar, Once, PoisonError};

use super::Job;
use crate::os::lock;
use crate::os::process::{PerProcess, at_exit};

#[derive(Default)]
struct Holds {
    jobs: HashMap<u64, Job>,
    exiting: bool,
    released: Arc<Condvar>,
}

static HOLDS: PerProcess<Holds> = PerProcess::new();

/// Holds the exit back until it is dropped. Its job is kicked when the exit begins, and must then
/// let go within a bounded time.
pub(crate) struct ExitHold(u64);

impl ExitHold {
    pub(crate) fn new(job: &Job) -> Self {
        static HOOK: Once = Once::new();
        HOOK.call_once(|| at_exit(wait_for_holds));
        lock(HOLDS.get()).jobs.insert(job.id, job.clone());
        Self(job.id)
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
    holds.jobs.values().for_each(Job::kick);
    let released = holds.released.clone();
    while !holds.jobs.is_empty() {
        holds = released.wait(holds).unwrap_or_else(PoisonError::into_inner);
    }
}
