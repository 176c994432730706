//! Peers in a second process.
//!
//! A child is this test binary again, asked to run this same test. It finds a plan in its environment,
//! and calls the function that the plan names in place of the scenario. So a peer's closure captures
//! nothing: pass it an [argument](Launch::arg), or [tell](Peer::tell) it.

use std::fmt::Display;
use std::io::{Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::{env, mem, panic};

use ringway::Connection;
use rustix::process::{self, DumpableBehavior, Pid, Resource, Rlimit, Signal, WaitOptions};

use super::run::PATIENCE;
use super::target::{Kind, Target};

const PLAN: &str = "RINGWAY_TEST_PLAN";
/// The user and the group `nobody`.
const NOBODY: u32 = 65534;

/// Lines of text between a peer and its parent, which do not pass through Ringway.
#[derive(Clone, Debug)]
pub(super) struct Line(Arc<UnixStream>);

impl Line {
    pub(super) fn tell(&self, text: impl Display) {
        (&*self.0).write_all(format!("{text}\n").as_bytes()).expect("the other side has ended");
    }

    pub(super) fn hear(&self) -> String {
        let (mut line, mut byte) = (Vec::new(), [0]);
        loop {
            (&*self.0).read_exact(&mut byte).expect("the other side ended without a word");
            match byte {
                [b'\n'] => return String::from_utf8(line).unwrap(),
                [byte] => line.push(byte),
            }
        }
    }
}

#[derive(Clone, Copy)]
enum Role {
    Plain(fn(&Target)),
    /// Connects to the address that it is told first.
    Client(fn(&Target, Connection)),
}

impl Role {
    /// Code moves as a whole from one process to the next, so distances within it stay.
    fn origin() -> usize {
        serve_if_child as *const () as usize
    }

    fn encode(self) -> String {
        let (client, function) = match self {
            Self::Plain(function) => (0, function as usize),
            Self::Client(function) => (1, function as usize),
        };
        format!("{client} {}", function.wrapping_sub(Self::origin()))
    }

    fn decode(client: usize, distance: usize) -> Self {
        let function = Self::origin().wrapping_add(distance) as *const ();
        // SAFETY: `encode` ran in this same executable, on a function of the type that `client` says.
        unsafe {
            match client {
                0 => Self::Plain(mem::transmute::<*const (), fn(&Target)>(function)),
                _ => Self::Client(mem::transmute::<*const (), fn(&Target, Connection)>(function)),
            }
        }
    }

    fn play(self, t: &Target) {
        match self {
            Self::Plain(function) => function(t),
            Self::Client(function) => {
                function(t, Connection::connect_with(t.hear(), &t.config()).unwrap());
            }
        }
    }
}

/// A peer that has not started yet, from [`Target::peer`]. Limits and users need a process, so on the
/// model they go with [`alone`](Self::alone) only.
#[derive(Debug)]
#[must_use]
pub struct Launch<'a> {
    target: &'a Target,
    arg: String,
    wrapper: Vec<String>,
    unprivileged: bool,
    memlock: Option<u64>,
    nofile: Option<u64>,
}

impl<'a> Launch<'a> {
    pub(super) fn new(target: &'a Target) -> Self {
        let (arg, wrapper) = Default::default();
        Self { target, arg, wrapper, unprivileged: false, memlock: None, nofile: None }
    }

    /// Text that the peer finds in [`Target::arg`].
    pub fn arg(self, arg: impl Display) -> Self {
        Self { arg: arg.to_string(), ..self }
    }

    /// Runs it as `nobody` if this process is root. Both ends of `shm://name` must be one user.
    pub fn unprivileged(self) -> Self {
        Self { unprivileged: true, ..self }
    }

    /// Limits its locked memory. Root ignores that limit, so this makes it unprivileged too.
    pub fn memlock(self, bytes: u64) -> Self {
        Self { memlock: Some(bytes), ..self.unprivileged() }
    }

    /// Limits its descriptors.
    pub fn nofile(self, descriptors: u64) -> Self {
        Self { nofile: Some(descriptors), ..self }
    }

    /// Starts it through a command that ends by executing its arguments, such as `unshare -n`.
    pub fn under(self, command: &[&str]) -> Self {
        Self { wrapper: command.iter().map(|word| word.to_string()).collect(), ..self }
    }

    /// Starts `body`. A process exits normally when it returns.
    pub fn spawn(self, body: fn(&Target)) -> Peer {
        self.start(Role::Plain(body))
    }

    /// Starts `body` with a client end, and returns the server end. Both have the default settings.
    pub fn connect(self, body: fn(&Target, Connection)) -> (Connection, Peer) {
        let listener = self.target.listen();
        let peer = self.start(Role::Client(body));
        peer.tell(listener.local_addr());
        (listener.accept_timeout(PATIENCE).unwrap(), peer)
    }

    /// Like [`Target::alone`], with these settings.
    pub fn alone(self, body: fn(&Target)) {
        self.start_process(Role::Plain(body)).join();
    }

    fn start(self, role: Role) -> Peer {
        if !self.target.is_model() {
            return self.start_process(role);
        }
        let plain = !self.unprivileged && self.nofile.is_none() && self.wrapper.is_empty();
        assert!(plain, "a peer on the model is a thread, with no user or limits of its own");
        let (ours, theirs) = UnixStream::pair().unwrap();
        let mut target = self.target.clone();
        (target.arg, target.parent) = (self.arg, Some(Line(theirs.into())));
        let thread = thread::spawn(move || {
            target.enter();
            role.play(&target);
        });
        Peer { line: Line(ours.into()), child: None, thread: Some(thread) }
    }

    fn start_process(self, role: Role) -> Peer {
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
        let [memlock, nofile] = [self.memlock, self.nofile].map(|limit| limit.unwrap_or(u64::MAX));
        let (role, user) = (role.encode(), u8::from(self.unprivileged));
        command.env(PLAN, format!("{role} {user} {memlock} {nofile} {}", self.arg));
        command.args([self.target.test, "--exact", "--include-ignored", "--nocapture"]);
        let child = command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).spawn().unwrap();
        drop(command);
        let peer = Peer { line: Line(ours.into()), child: Some(child), thread: None };
        // A child that found no such test would otherwise pass.
        assert_eq!(peer.hear(), "started");
        peer
    }
}

/// In a child, carries out the plan and exits.
pub(super) fn serve_if_child(kind: Kind, test: &'static str) {
    let Ok(plan) = env::var(PLAN) else { return };
    let mut words = plan.splitn(6, ' ');
    let [client, distance, unprivileged, memlock, nofile] =
        std::array::from_fn(|_| words.next().unwrap().parse::<u64>().unwrap());
    for (resource, limit) in [(Resource::Memlock, memlock), (Resource::Nofile, nofile)] {
        if limit != u64::MAX {
            let limit = Rlimit { current: Some(limit), maximum: Some(limit) };
            process::setrlimit(resource, limit).unwrap();
        }
    }
    if unprivileged == 1 && process::geteuid().is_root() {
        // SAFETY: no pointer is read, since the list of groups is empty.
        let results = unsafe {
            [libc::setgroups(0, std::ptr::null()), libc::setgid(NOBODY), libc::setuid(NOBODY)]
        };
        assert_eq!(results, [0; 3], "cannot become nobody");
        // The change of user took away /proc/self.
        process::set_dumpable_behavior(DumpableBehavior::Dumpable).unwrap();
    }
    process::set_parent_process_death_signal(Some(Signal::KILL)).unwrap();

    let mut target = Target::new(kind, test);
    let line = UnixStream::from(std::io::stdin().as_fd().try_clone_to_owned().unwrap());
    (target.arg, target.parent) = (words.next().unwrap().into(), Some(Line(line.into())));
    target.tell("started");
    Role::decode(client as usize, distance as usize).play(&target);
    target.check_model();
    std::process::exit(0);
}

/// A running peer. A process is killed when this is dropped, or when the thread that started it ends.
#[derive(Debug)]
#[must_use = "join it, or its failure goes unseen"]
pub struct Peer {
    line: Line,
    child: Option<Child>,
    thread: Option<JoinHandle<()>>,
}

impl Peer {
    /// Sends a line that the peer gets from [`Target::hear`].
    pub fn tell(&self, text: impl Display) {
        self.line.tell(text);
    }

    /// Waits for a line from [`Target::tell`].
    pub fn hear(&self) -> String {
        self.line.hear()
    }

    /// The process's id. This and the calls that signal panic on the model.
    pub fn pid(&self) -> u32 {
        self.child.as_ref().expect("a peer on the model is no process").id()
    }

    /// Sends a signal, such as `libc::SIGUSR1`.
    pub fn signal(&self, signal: i32) {
        // SAFETY: it takes no pointers. The child has not been reaped, so the id is still its own.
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

    /// Waits for the peer to end, and fails if it did.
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
            // It may have ended by itself.
            let _ = child.kill();
            let _ = child.wait();
        }
    }
}
