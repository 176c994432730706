//! Sending the answer that accepts a client, with its file descriptors.
//!
//! The kernel counts the file descriptors that a user has passed, and that nobody has read yet, against
//! the sender's `ulimit -n`. Many clients at once can reach that limit for a moment. The answer is then
//! sent later, from the background thread, and until then the accept queue is suspended.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use crate::background::{ExitHold, Task, TaskHandle, TaskStatus};
use crate::error::Result;
use crate::setup::accept_queue::{AcceptQueue, Suspension};
use crate::setup::stream_handshake::{is_too_many_passed_fds, reject, send};
use crate::sys::linux::log;
use crate::sys::linux::poll::WaitSet;
use crate::sys::linux::unix::UnixSocket;
use crate::wire::handshake::Handshake;

/// No event tells when the kernel's count falls, so the send is tried again this often. A client that
/// is running reads its file descriptors within this time.
const RETRY_PERIOD: Duration = Duration::from_millis(5);
/// The default of `Config::connect_timeout`. It also bounds how long the process's exit is held back.
const MAX_RETRY_TIME: Duration = Duration::from_secs(10);

pub(super) struct Answer {
    pub(super) socket: Arc<UnixSocket>,
    pub(super) bytes: Vec<u8>,
    /// Our ring, the page of shared words, and the socket for the direction from listener to client.
    pub(super) fds: [OwnedFd; 3],
}

impl Answer {
    /// Sends the answer now, or else starts a task that sends it within `timeout`. If that task fails,
    /// the connection that was accepted sees its peer as lost.
    pub(super) fn deliver(self, accept_queue: &Weak<AcceptQueue>, timeout: Duration) -> Result<()> {
        match self.try_send() {
            Err(error) if is_too_many_passed_fds(&error) => {
                let task_handle = TaskHandle::new()?;
                task_handle.start(RetrySend {
                    answer: self,
                    deadline: Instant::now() + timeout.min(MAX_RETRY_TIME),
                    _suspension: accept_queue.upgrade().map(AcceptQueue::suspend),
                    _exit_hold: ExitHold::new(&task_handle),
                });
                Ok(())
            }
            sent => sent,
        }
    }

    fn try_send(&self) -> Result<()> {
        send(&*self.socket, &self.bytes, &self.fds.each_ref().map(AsFd::as_fd))
    }
}

/// The task that sends an answer which the kernel did not take at first.
struct RetrySend {
    answer: Answer,
    deadline: Instant,
    _suspension: Option<Suspension>,
    /// Delays the process's exit: the application may have sent messages and closed already.
    _exit_hold: ExitHold,
}

impl Task for RetrySend {
    fn run(&mut self, _: &mut WaitSet) -> TaskStatus {
        let Err(error) = self.answer.try_send() else { return TaskStatus::Done };
        if is_too_many_passed_fds(&error) && Instant::now() < self.deadline {
            return TaskStatus::Wait(Some(Instant::now() + RETRY_PERIOD));
        }
        reject(&*self.answer.socket, &Handshake::refusal(&error));
        log::defer(tracing::Level::INFO, move || tracing::info!(%error, "cannot accept"));
        TaskStatus::Done
    }
}
