//! Sending a listener's yes, with its descriptors.
//!
//! The kernel counts the descriptors that a user has passed and that nobody has read yet against the
//! sender's `ulimit -n`. A crowd of clients can reach that for a moment, so an answer that does not fit
//! is sent from the background thread once it does. Meanwhile the listener hands out no request.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use crate::background::{ExitHold, Task, TaskHandle, TaskStatus};
use crate::error::Result;
use crate::setup::accept_queue::{AcceptQueue, Suspension};
use crate::setup::stream_handshake::{is_too_many_in_flight, send, turn_away};
use crate::sys::linux::log;
use crate::sys::linux::poll::WaitSet;
use crate::sys::linux::unix::UnixSocket;
use crate::wire::handshake::Handshake;

/// No descriptor tells when the count falls. A client that is running reads within this time.
const RETRY_PERIOD: Duration = Duration::from_millis(5);
/// The default of `Config::connect_timeout`. It also bounds how long the process's exit is held back.
const LONGEST_WAIT: Duration = Duration::from_secs(10);

pub(super) struct Answer {
    pub(super) socket: Arc<UnixSocket>,
    pub(super) bytes: Vec<u8>,
    pub(super) fds: [OwnedFd; 3],
}

impl Answer {
    /// Sends it now, or within `timeout`. If that later attempt fails, the connection loses its peer.
    pub(super) fn deliver(self, accept_queue: &Weak<AcceptQueue>, timeout: Duration) -> Result<()> {
        match self.try_send() {
            Err(error) if is_too_many_in_flight(&error) => {
                let task_handle = TaskHandle::new()?;
                task_handle.start(Retry {
                    answer: self,
                    deadline: Instant::now() + timeout.min(LONGEST_WAIT),
                    _suspension: accept_queue.upgrade().map(AcceptQueue::suspend),
                    _exit: ExitHold::new(&task_handle),
                });
                Ok(())
            }
            sent => sent,
        }
    }

    fn try_send(&self) -> Result<()> {
        send(&self.socket, &self.bytes, &self.fds.each_ref().map(AsFd::as_fd))
    }
}

struct Retry {
    answer: Answer,
    deadline: Instant,
    _suspension: Option<Suspension>,
    /// The application may have sent messages and closed already.
    _exit: ExitHold,
}

impl Task for Retry {
    fn run(&mut self, _: &mut WaitSet) -> TaskStatus {
        let Err(error) = self.answer.try_send() else { return TaskStatus::Done };
        if is_too_many_in_flight(&error) && Instant::now() < self.deadline {
            return TaskStatus::Wait(Some(Instant::now() + RETRY_PERIOD));
        }
        turn_away(&self.answer.socket, &Handshake::refusal(&error));
        log::defer(tracing::Level::INFO, move || tracing::info!(%error, "cannot accept"));
        TaskStatus::Done
    }
}
