//! The interface between the background thread and the work that it runs.

use std::time::Instant;

use crate::error::Error;
use crate::sys::linux::poll::WaitSet;

/// Work that never blocks. `run` may be called spuriously and is not told why it was called, so a
/// task must check for itself what there is to do.
pub(crate) trait Task: Send + 'static {
    /// Does what can be done now, and adds to `waits` the file descriptors that the task waits for.
    fn run(&mut self, waits: &mut WaitSet) -> TaskStatus;

    /// Called after `run` has panicked. The task must pass `error` to whoever depends on it.
    fn handle_panic(&mut self, _error: Error) -> TaskStatus {
        TaskStatus::Done
    }
}

/// What the background thread does with a task after running it.
pub(crate) enum TaskStatus {
    /// Run again on an event, on `TaskHandle::schedule`, or at this deadline.
    Wait(Option<Instant>),
    /// Drop the task.
    Done,
}
