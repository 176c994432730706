//! Sending a listener's yes, with its descriptors.
//!
//! The kernel counts the descriptors that a user has passed and that nobody has read yet against the
//! sender's `ulimit -n`. A crowd of clients can reach that for a moment, so an answer that does not fit
//! is sent from the background thread once it does. Meanwhile the listener hands out no request.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use crate::error::Result;
use crate::link::lobby::{Lobby, Suspension};
use crate::link::stream_handshake::{is_too_many_in_flight, send, turn_away};
use crate::os::log;
use crate::os::poll::WaitSet;
use crate::os::unix::UnixSocket;
use crate::service::{ExitHold, Job, Next, Task};
use crate::wire::handshake::Greeting;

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
    pub(super) fn deliver(self, lobby: &Weak<Lobby>, timeout: Duration) -> Result<()> {
        match self.try_send() {
            Err(error) if is_too_many_in_flight(&error) => {
                let job = Job::new()?;
                job.start(Retry {
                    answer: self,
                    deadline: Instant::now() + timeout.min(LONGEST_WAIT),
                    _suspension: lobby.upgrade().map(Lobby::suspend),
                    _exit: ExitHold::new(&job),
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
    fn run(&mut self, _: &mut WaitSet) -> Next {
        let Err(error) = self.answer.try_send() else { return Next::Done };
        if is_too_many_in_flight(&error) && Instant::now() < self.deadline {
            return Next::Wait(Some(Instant::now() + RETRY_PERIOD));
        }
        turn_away(&self.answer.socket, &Greeting::refusal(&error));
        log::defer(tracing::Level::INFO, move || tracing::info!(%error, "cannot accept"));
        Next::Done
    }
}
