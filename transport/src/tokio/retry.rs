//! Waking a task after a pause, with no descriptor and none of the runtime's timers.

use std::sync::{Arc, Mutex};
use std::task::Waker;
use std::time::{Duration, Instant};

use crate::background::{Task, TaskHandle, TaskStatus, wake};
use crate::error::Result;
use crate::sys::linux::poll::WaitSet;
use crate::sys::lock;

/// How often a source is looked at while it cannot be watched, as in a poller.
const PAUSE: Duration = Duration::from_millis(10);

/// It holds a waker exactly while the background thread is due to wake it.
#[derive(Default)]
pub(super) struct Retry(Option<Arc<Mutex<Option<Waker>>>>);

impl Retry {
    /// Has `waker` woken within [`PAUSE`], in place of any earlier one.
    #[cold]
    pub(super) fn schedule(&mut self, waker: &Waker) -> Result<()> {
        let task_handle = TaskHandle::new()?;
        let slot = self.0.get_or_insert_default();
        // The background thread takes this lock, so wakers are cloned and dropped outside it.
        let waker = waker.clone();
        let earlier = lock(slot).replace(waker);
        if earlier.is_none() {
            task_handle.start(WakeUp { at: Instant::now() + PAUSE, slot: slot.clone() });
        }
        Ok(())
    }
}

struct WakeUp {
    at: Instant,
    slot: Arc<Mutex<Option<Waker>>>,
}

impl Task for WakeUp {
    fn run(&mut self, _: &mut WaitSet) -> TaskStatus {
        if Instant::now() < self.at {
            return TaskStatus::Wait(Some(self.at));
        }
        let waker = lock(&self.slot).take();
        if let Some(waker) = waker {
            wake(waker);
        }
        TaskStatus::Done
    }
}
