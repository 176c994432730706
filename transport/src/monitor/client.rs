//! Finding the processes that have opted in, and asking one for its snapshot.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::{self, AddressFamily};
use rustix::process::{Pid, geteuid, test_kill_process};

use super::format::{self, Answer};
use super::process_status::ProcessStatus;
use super::socket_name::{OWN_TABLE, SocketName};
use super::types::Snapshot;
use super::users::{ROOT, UserCheck};
use crate::error::{Error, ErrorKind, Result};
use crate::sys::linux::poll::{READABLE, WaitSet};
use crate::sys::linux::socket::{self, Stream};
use crate::sys::linux::unix::UnixSocket;

/// The most bytes of an answer that one read takes: about a quarter of a socket's buffer.
const READ_LEN: usize = 64 << 10;

/// The ids of the processes that have opted in, in ascending order. It finds those of every user, but only in the
/// caller's network namespace, and only if the caller's PID namespace shows them.
///
/// # Errors
/// If /proc cannot be read, or [`ResourceLimit`](ErrorKind::ResourceLimit) if no file descriptor is free.
pub fn processes() -> Result<Vec<u32>> {
    let mut pids = BTreeSet::new();
    for name in SocketName::list(OWN_TABLE)? {
        match dial(name)? {
            Dialed::Process(server) => pids.extend(server.is_named(name).then_some(server.pid)),
            // Nothing else tells whose the socket is. A stopped process accepts nobody, so its queue fills up.
            Dialed::QueueFull => pids.extend(is_stopped(name.pid).then_some(name.pid)),
            Dialed::Nobody | Dialed::OtherPidNamespace => {}
        }
    }
    Ok(pids.into_iter().collect())
}

/// Asks process `pid` for its [snapshot](super::snapshot), and waits for at most `timeout`. The process must have
/// [opted in](super::start), and the caller must be the same user or root.
///
/// # Errors
/// | Kind | When |
/// |---|---|
/// | [`InvalidInput`](ErrorKind::InvalidInput) | There is no such process |
/// | [`Refused`](ErrorKind::Refused) | It has not opted in |
/// | [`Unreachable`](ErrorKind::Unreachable) | It is in another network namespace |
/// | [`PermissionDenied`](ErrorKind::PermissionDenied) | It is another user's |
/// | [`TimedOut`](ErrorKind::TimedOut) | It is stopped, or has not answered in time |
/// | [`PeerLost`](ErrorKind::PeerLost) | It hung up before the end of its answer |
/// | [`Incompatible`](ErrorKind::Incompatible), [`Protocol`](ErrorKind::Protocol) | Its answer is not a snapshot |
pub fn query(pid: u32, timeout: Duration) -> Result<Snapshot> {
    let deadline = Instant::now().checked_add(timeout);
    ask(pid, deadline).map_err(|error| error.with_subject(format_args!("process {pid}")))
}

fn ask(pid: u32, deadline: Option<Instant>) -> Result<Snapshot> {
    let server = find(pid)?;
    let uid = server.current_uid;
    if !geteuid().is_root() && !UserCheck::new().is_same_user_or_root(server.listening_uid) {
        return Err(other_user(uid));
    }
    if is_stopped(pid) {
        return Err(no_answer(pid));
    }
    // A process that refuses us may have hung up already, and its answer says so.
    let _ = socket::send(&server.socket, &format::REQUEST);
    match format::decode(&server.read_answer(deadline)?)? {
        Answer::Snapshot(snapshot) => Ok(Snapshot { pid, uid, ..snapshot }),
        Answer::Refusal => Err(other_user(uid)),
    }
}

/// A connection to a process, and what the kernel says about that.
struct Server {
    socket: Arc<UnixSocket>,
    pid: u32,
    /// Its user when it called `listen`.
    listening_uid: u32,
    /// Differs from `listening_uid` if it has given up root since.
    current_uid: u32,
}

enum Dialed {
    Process(Server),
    Nobody,
    QueueFull,
    /// The listener has no id in the caller's PID namespace.
    OtherPidNamespace,
}

/// Connects to `name` without waiting, and finds out whose socket it is.
fn dial(name: SocketName) -> Result<Dialed> {
    let socket = UnixSocket::adopt(socket::stream(AddressFamily::UNIX)?)?;
    match net::connect(&socket, &name.address()) {
        Ok(()) => {}
        Err(Errno::AGAIN) => return Ok(Dialed::QueueFull),
        // The last two come from a security module, for a socket that the caller may not reach.
        Err(Errno::CONNREFUSED | Errno::PROTOTYPE | Errno::ACCESS | Errno::PERM) => {
            return Ok(Dialed::Nobody);
        }
        Err(cause) => return Err(Error::os("connect", cause)),
    }
    let peer = socket::peer_credentials(&socket)?;
    let pid = peer.pid as u32;
    if pid == 0 {
        return Ok(Dialed::OtherPidNamespace);
    }
    // A socket can outlive the process that listened on it, whose id then goes to any user's process.
    let current_uid = ProcessStatus::read(pid).map_or(peer.uid, |status| status.uid);
    if !exists(pid) || (peer.uid != current_uid && peer.uid != ROOT) {
        return Ok(Dialed::Nobody);
    }
    Ok(Dialed::Process(Server {
        socket: Arc::new(socket),
        pid,
        listening_uid: peer.uid,
        current_uid,
    }))
}

/// Connects to the socket of process `pid`.
fn find(pid: u32) -> Result<Server> {
    let status = ProcessStatus::read(pid);
    let inner_pid = status.as_ref().map_or(pid, |status| status.inner_pid);
    let usual = dial(SocketName::usual(inner_pid))?;
    let mut is_queue_full = matches!(usual, Dialed::QueueFull);
    let is_hidden = matches!(usual, Dialed::OtherPidNamespace);
    if let Dialed::Process(server) = usual
        && server.pid == pid
    {
        return Ok(server);
    }
    // Without a status, the process's own id for itself is unknown.
    let may_be_its = |name: &SocketName| status.is_none() || name.pid == inner_pid;
    if exists(pid) {
        for name in SocketName::list(OWN_TABLE)?.into_iter().filter(may_be_its) {
            match dial(name)? {
                Dialed::Process(server) if server.pid == pid => return Ok(server),
                Dialed::QueueFull if name.pid == inner_pid => is_queue_full = true,
                _ => {}
            }
        }
    }
    if is_queue_full && exists(pid) {
        return Err(no_answer(pid));
    }
    let error = why_not_found(pid, inner_pid);
    if is_hidden {
        let advice =
            "if you mean the one in another PID namespace, ask from there or from the host";
        return Err(error.clone().with_advice(error.kind(), advice));
    }
    Err(error)
}

impl Server {
    /// Whether `name` is one that this process would take, as far as /proc tells.
    fn is_named(&self, name: SocketName) -> bool {
        ProcessStatus::read(self.pid).is_none_or(|status| status.inner_pid == name.pid)
    }

    fn read_answer(&self, deadline: Option<Instant>) -> Result<Vec<u8>> {
        let mut waits = WaitSet::default();
        waits.add(self.socket.clone(), READABLE);
        let mut answer = Vec::new();
        let mut buffer = vec![0; READ_LEN];
        while answer.len() < format::expected_len(&answer)? {
            match self.socket.receive_bytes(&mut buffer) {
                Ok(0) | Err(Errno::CONNRESET) => {
                    return Err(Error::new(
                        ErrorKind::PeerLost,
                        "it hung up before it had answered",
                    ));
                }
                Ok(len) => answer.extend(&buffer[..len]),
                Err(Errno::AGAIN) if deadline.is_some_and(|time| time <= Instant::now()) => {
                    return Err(no_answer(self.pid));
                }
                Err(Errno::AGAIN) => waits.wait(deadline),
                Err(cause) => return Err(Error::os("read its answer", cause)),
            }
        }
        Ok(answer)
    }
}

/// This sends no signal, and works where /proc hides other users' processes.
fn exists(pid: u32) -> bool {
    let pid = i32::try_from(pid).ok().and_then(Pid::from_raw);
    pid.is_some_and(|pid| test_kill_process(pid) != Err(Errno::SRCH))
}

fn is_stopped(pid: u32) -> bool {
    ProcessStatus::read(pid).is_some_and(|status| status.is_stopped)
}

fn why_not_found(pid: u32, inner_pid: u32) -> Error {
    let status = ProcessStatus::read(pid);
    if !exists(pid) || status.as_ref().is_some_and(|status| status.has_exited) {
        return Error::invalid(
            "there is no such process; `ringway stat` lists those that have opted in",
        );
    }
    if let Some(ProcessStatus { thread_group, .. }) = status
        && thread_group != pid
    {
        return Error::invalid(format_args!(
            "that is a thread; ask for its process, {thread_group}"
        ));
    }
    let [ours, theirs] = [OWN_TABLE, &format!("/proc/{pid}/net/unix")].map(|table| {
        let names = SocketName::list(table).unwrap_or_default();
        names.into_iter().filter(|name| name.pid == inner_pid).collect::<BTreeSet<_>>()
    });
    if status.is_some() && !theirs.is_subset(&ours) {
        let text = format!(
            "it is in another network namespace; ask from there, as with \
             `sudo nsenter -t {pid} -n ringway stat {pid}`"
        );
        return Error::new(ErrorKind::Unreachable, text);
    }
    let text = "it has not opted in; have it call `ringway::monitor::start`, or start it with \
                RINGWAY_STAT=1, which takes effect at its first listener or connection";
    Error::new(ErrorKind::Refused, text)
}

fn other_user(uid: u32) -> Error {
    let text = format!("it runs as user {uid}; ask as that user or as root");
    Error::new(ErrorKind::PermissionDenied, text)
}

fn no_answer(pid: u32) -> Error {
    let text = if is_stopped(pid) {
        format!("it is stopped, and cannot answer; `kill -CONT {pid}` lets it go on")
    } else {
        "it does not answer; it may be held by a debugger, paused with its container, or overloaded"
            .into()
    };
    Error::new(ErrorKind::TimedOut, text)
}
