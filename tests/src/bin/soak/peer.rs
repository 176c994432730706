//! The second process, and the socket over which the two exchange lines.

use std::fmt::Display;
use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Command};
use std::sync::Mutex;

use ringway_tests::certificates::Certificates;
use rustix::process::{Signal, set_parent_process_death_signal};

/// Set in the second process, to the certificates.
pub(crate) const PEER_VARIABLE: &str = "RINGWAY_SOAK_PEER";

/// One end of the socket between the processes.
pub(crate) struct Control(Mutex<BufReader<UnixStream>>);

impl Control {
    fn new(socket: UnixStream) -> Self {
        Self(Mutex::new(BufReader::new(socket)))
    }

    /// The second process's end. From now on that process cannot outlive the first.
    pub(crate) fn to_parent() -> io::Result<Self> {
        set_parent_process_death_signal(Some(Signal::KILL))?;
        Ok(Self::new(io::stdin().as_fd().try_clone_to_owned()?.into()))
    }

    pub(crate) fn send(&self, line: impl Display) {
        let sent = self.0.lock().unwrap().get_mut().write_all(format!("{line}\n").as_bytes());
        sent.expect("the other process has ended");
    }

    pub(crate) fn recv(&self) -> String {
        let mut line = String::new();
        let _ = self.0.lock().unwrap().read_line(&mut line);
        assert_eq!(line.pop(), Some('\n'), "the other process has ended");
        line
    }
}

pub(crate) struct Peer {
    pub(crate) child: Child,
    pub(crate) control: Control,
}

impl Peer {
    /// Starts this program again, with the same arguments.
    pub(crate) fn spawn(certificates: &Certificates) -> io::Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        let child = Command::new(std::env::current_exe()?)
            .args(std::env::args_os().skip(1))
            .env(PEER_VARIABLE, certificates.encode())
            .stdin(OwnedFd::from(theirs))
            .spawn()?;
        Ok(Self { child, control: Control::new(ours) })
    }
}
