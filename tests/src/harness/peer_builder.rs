//! Starting a peer: a second process, or on the card model a thread, since both ends of a model
//! connection must be in one process.
//!
//! A peer's body is a function pointer, so its closure captures nothing: pass the peer an
//! [argument](PeerBuilder::arg), or [send it a line](Peer::send_line).

use std::fmt::Display;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};
use std::{env, thread};

use ringway::Connection;

use super::control::ControlChannel;
use super::peer::Peer;
use super::peer_main::{self, PeerBody, PeerSpec, Restrictions};
use super::settings::HANG_TIMEOUT;
use super::target::{CERTIFICATES_VARIABLE, Target};
use crate::limits::ONE_HEAP;

impl Target {
    /// Prepares a peer: a second process, or a thread on the model.
    pub fn peer(&self) -> PeerBuilder<'_> {
        PeerBuilder {
            target: self,
            arg: String::new(),
            wrapper: Vec::new(),
            has_one_heap: false,
            restrictions: Restrictions::default(),
        }
    }

    /// Runs `scenario` in a process where nothing else runs, on the model too, and waits for it. This
    /// is for counting file descriptors, allocations or CPU time, and for changing limits.
    pub fn alone(&self, scenario: fn(&Target)) {
        self.peer().alone(scenario);
    }
}

/// A peer that has not started yet, from [`Target::peer`]. Limits and users need a process, so on the
/// model they go with [`alone`](Self::alone) only.
#[derive(Debug)]
#[must_use]
pub struct PeerBuilder<'a> {
    target: &'a Target,
    arg: String,
    wrapper: Vec<String>,
    has_one_heap: bool,
    restrictions: Restrictions,
}

impl PeerBuilder<'_> {
    /// Text that the peer finds in [`Target::arg`].
    pub fn arg(self, arg: impl Display) -> Self {
        Self { arg: arg.to_string(), ..self }
    }

    /// Runs the peer as `nobody` if this process is root. Both ends of `shm://name` must be one user.
    pub fn unprivileged(mut self) -> Self {
        self.restrictions.is_unprivileged = true;
        self
    }

    /// Limits the peer's locked memory. Root ignores that limit, so the peer becomes unprivileged too.
    pub fn memlock(mut self, bytes: u64) -> Self {
        self.restrictions.memlock = Some(bytes);
        self.unprivileged()
    }

    /// Limits the peer's file descriptors.
    pub fn nofile(mut self, count: u64) -> Self {
        self.restrictions.nofile = Some(count);
        self
    }

    /// Gives the peer one malloc arena, reserved at the start, so that it can limit its address
    /// space exactly.
    pub fn one_heap(self) -> Self {
        Self { has_one_heap: true, ..self }
    }

    /// Starts the peer through a command that ends by executing its arguments, such as `unshare -n`.
    pub fn under(self, command: &[&str]) -> Self {
        Self { wrapper: command.iter().map(|word| word.to_string()).collect(), ..self }
    }

    /// Starts `body`. A process exits normally when `body` returns.
    pub fn spawn(self, body: fn(&Target)) -> Peer {
        self.start(PeerBody::Plain(body))
    }

    /// Starts `body` with a client end, and returns the server end. Both have the default settings.
    pub fn connect(self, body: fn(&Target, Connection)) -> (Connection, Peer) {
        let listener = self.target.listen();
        let peer = self.start(PeerBody::Client(body));
        peer.send_line(listener.local_addr());
        (listener.accept_timeout(HANG_TIMEOUT).unwrap(), peer)
    }

    /// Like [`Target::alone`], with these settings.
    pub fn alone(self, body: fn(&Target)) {
        self.start_process(PeerBody::Plain(body)).join();
    }

    fn start(self, body: PeerBody) -> Peer {
        if self.target.is_model() { self.start_thread(body) } else { self.start_process(body) }
    }

    fn start_thread(self, body: PeerBody) -> Peer {
        let is_plain = self.restrictions == Restrictions::default()
            && self.wrapper.is_empty()
            && !self.has_one_heap;
        assert!(is_plain, "a peer on the model is a thread, with no user or limits of its own");
        let (ours, theirs) = UnixStream::pair().unwrap();
        let mut target = self.target.clone();
        target.arg = self.arg;
        target.parent = Some(ControlChannel::new(theirs));
        let thread = thread::spawn(move || {
            target.enter();
            body.run(&target);
        });
        Peer { control: ControlChannel::new(ours), child: None, thread: Some(thread) }
    }

    fn start_process(self, body: PeerBody) -> Peer {
        let (ours, theirs) = UnixStream::pair().unwrap();
        let mut command = match &self.wrapper[..] {
            // This name also works for a user who may not enter the binary's folder.
            [] => Command::new("/proc/self/exe"),
            [program, words @ ..] => {
                let mut command = Command::new(program);
                command.args(words).arg(env::current_exe().unwrap());
                command
            }
        };
        if self.has_one_heap {
            command.envs(ONE_HEAP);
        }
        if self.target.is_tls() {
            command.env(CERTIFICATES_VARIABLE, self.target.certificates().encode());
        }
        let spec = PeerSpec { body, restrictions: self.restrictions, arg: self.arg };
        command.env(peer_main::SPEC_VARIABLE, spec.encode());
        command.args([self.target.test, "--exact", "--include-ignored", "--nocapture"]);
        let child = command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).spawn().unwrap();
        // Closes our copy of `theirs`, so that `ours` sees the end of the file if the child dies.
        drop(command);
        let peer = Peer { control: ControlChannel::new(ours), child: Some(child), thread: None };
        // A child that found no such test would otherwise pass.
        assert_eq!(peer.recv_line(), peer_main::STARTED);
        peer
    }
}
