//! A test's handle on a running peer. Invariant: no peer's process outlives its test.

use std::fmt::Display;
use std::panic;
use std::process::{Child, ExitStatus};
use std::thread::JoinHandle;

use rustix::process::{self, Pid, WaitOptions};

use super::control::ControlChannel;

/// A running peer. A process is killed when this is dropped, or when the thread that started it ends.
#[derive(Debug)]
#[must_use = "join it, or its failure goes unseen"]
pub struct Peer {
    pub(super) control: ControlChannel,
    /// The peer, unless it is on the model.
    pub(super) child: Option<Child>,
    /// The peer on the model.
    pub(super) thread: Option<JoinHandle<()>>,
}

impl Peer {
    /// Sends a line that the peer gets from [`Target::recv_line`](crate::Target::recv_line).
    pub fn send_line(&self, text: impl Display) {
        self.control.send_line(text);
    }

    /// Waits for a line from [`Target::send_line`](crate::Target::send_line).
    pub fn recv_line(&self) -> String {
        self.control.recv_line()
    }

    /// The process's id. On the model this panics, as does every call that sends a signal.
    pub fn pid(&self) -> u32 {
        self.child.as_ref().expect("a peer on the model is no process").id()
    }

    /// Sends a signal, such as `libc::SIGUSR1`.
    pub fn signal(&self, signal: i32) {
        // SAFETY: `kill` takes no pointers. The child has not been reaped, so the id is still its own.
        assert_eq!(unsafe { libc::kill(self.pid() as i32, signal) }, 0);
    }

    /// Stops the process, and waits until it has stopped.
    pub fn stop(&self) {
        self.signal(libc::SIGSTOP);
        let status = process::waitpid(Pid::from_raw(self.pid() as i32), WaitOptions::UNTRACED);
        assert!(status.unwrap().is_some_and(|(_, status)| status.stopped()), "the peer has ended");
    }

    /// Lets a stopped process go on.
    pub fn resume(&self) {
        self.signal(libc::SIGCONT);
    }

    /// Kills the process, and waits until it is gone.
    pub fn kill(self) {
        self.signal(libc::SIGKILL);
        self.wait();
    }

    /// Waits for the process to end in any way.
    pub fn wait(mut self) -> ExitStatus {
        self.child.take().expect("a peer on the model is no process").wait().unwrap()
    }

    /// Waits for the peer to end, and fails if the peer has failed.
    #[track_caller]
    pub fn join(mut self) {
        if let Some(thread) = self.thread.take() {
            return thread.join().unwrap_or_else(|cause| panic::resume_unwind(cause));
        }
        let status = self.wait();
        assert!(status.success(), "the child failed, as it said on standard error: {status}");
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        if let Some(child) = &mut self.child {
            // These fail if the child has already ended.
            let _ = child.kill();
            let _ = child.wait();
        }
    }
}
