//! Waking a task after a pause. The background thread does it, since no file descriptor may be free, and the
//! runtime's timers may be disabled.

use std::sync::{Arc, Mutex};
use std::task::Waker;
use std::time::{Duration, Instant};

use crate::background::{Task, TaskHandle, TaskStatus, wake};
use crate::error::Result;
use crate::sys::linux::poll::WaitSet;
use crate::sys::lock;

/// How often a source is polled while it cannot be watched. A poller uses the same interval.
const RETRY_INTERVAL: Duration = Duration::from_millis(10);

/// Holds a waker exactly while a `WakeUp` task is scheduled to wake it. It allocates on first use.
#[derive(Default)]
pub(super) struct RetryTimer(Option<Arc<Mutex<Option<Waker>>>>);

impl RetryTimer {
    /// Wakes `waker` within [`RETRY_INTERVAL`], in place of any earlier waker.
    #[cold]
    pub(super) fn schedule(&mut self, waker: &Waker) -> Result<()> {
        let task_handle = TaskHandle::new()?;
        let shared_waker = self.0.get_or_insert_default();
        // The background thread takes this lock, so wakers are cloned and dropped outside it.
        let waker = waker.clone();
        let earlier = lock(shared_waker).replace(waker);
        if earlier.is_none() {
            task_handle.start(WakeUp {
                at: Instant::now() + RETRY_INTERVAL,
                shared_waker: shared_waker.clone(),
            });
        }
        Ok(())
    }
}

struct WakeUp {
    at: Instant,
    shared_waker: Arc<Mutex<Option<Waker>>>,
}

impl Task for WakeUp {
    fn run(&mut self, _: &mut WaitSet) -> TaskStatus {
        if Instant::now() < self.at {
            return TaskStatus::Wait(Some(self.at));
        }
        let waker = lock(&self.shared_waker).take();
        if let Some(waker) = waker {
            wake(waker);
        }
        TaskStatus::Done
    }
}
