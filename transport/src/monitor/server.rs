//! The thread that answers queries.
//!
//! Invariant: it holds no lock and no connection while it waits for a client, so a client can hold up nothing
//! but other clients, and those for `CLIENT_TIMEOUT` at most.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily};

use super::collect::snapshot;
use super::format;
use super::socket_name::SocketName;
use super::users::UserCheck;
use crate::error::{ErrorContext, Result};
use crate::sys::linux::close_on_fork::CloseOnFork;
use crate::sys::linux::closer;
use crate::sys::linux::poll::{EventFd, READABLE, WRITABLE, is_ready, remaining};
use crate::sys::linux::process::spawn_background;
use crate::sys::linux::socket::{self, Listening};
use crate::sys::linux::unix::UnixSocket;

/// The most clients that are served at once. Each holds a file descriptor and an answer.
const MAX_CLIENTS: usize = 8;
/// The most clients that wait in the kernel. One that has given up keeps its place while the process is
/// stopped, so this lasts for minutes of `ringway stat --watch`.
const QUEUE_LEN: usize = 1024;
/// The time that a client has to ask and to read the answer. The longest answer takes under a second.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(5);
/// No event tells when a shortage of file descriptors or memory is over, so accepting pauses this long.
const SHORTAGE_PAUSE: Duration = Duration::from_millis(100);

/// Binds this process's socket, and starts the thread.
pub(super) fn spawn() -> Result<()> {
    let users = UserCheck::new();
    let listener = socket::stream(AddressFamily::UNIX)?;
    let pid = std::process::id();
    let mut bound = net::bind(&listener, &SocketName::usual(pid).address());
    if bound == Err(Errno::ADDRINUSE) {
        bound = net::bind(&listener, &SocketName::random(pid).address());
    }
    bound.cannot("bind the socket for `ringway stat`")?;
    let server = Server {
        listener: CloseOnFork::new(Listening::new(listener, QUEUE_LEN)?),
        users,
        clients: Vec::new(),
        spare_fd: EventFd::new().ok(),
        paused_until: None,
    };
    spawn_background("ringway-stat", move || server.run())
}

struct Server {
    listener: CloseOnFork<Listening<UnixSocket>>,
    users: UserCheck,
    clients: Vec<Client>,
    /// Closed to make room for a client, since a process that is out of fds is one that people ask about.
    spare_fd: Option<Arc<EventFd>>,
    paused_until: Option<Instant>,
}

impl Server {
    fn run(mut self) {
        loop {
            self.wait();
            self.paused_until.take_if(|time| *time <= Instant::now());
            if self.is_accepting() && is_ready(self.listener.get(), READABLE) {
                self.accept();
            }
            self.clients.retain_mut(Client::advance);
            if self.spare_fd.is_none() {
                self.spare_fd = EventFd::new().ok();
            }
        }
    }

    fn is_accepting(&self) -> bool {
        self.clients.len() < MAX_CLIENTS && self.paused_until.is_none()
    }

    fn wait(&self) {
        let mut fds: Vec<_> = self
            .clients
            .iter()
            .map(|client| PollFd::new(&client.socket, client.events()))
            .collect();
        if self.is_accepting() {
            fds.push(PollFd::new(self.listener.get(), READABLE));
        }
        let deadline =
            self.clients.iter().map(|client| client.deadline).chain(self.paused_until).min();
        let timeout = remaining(deadline).and_then(|timeout| timeout.try_into().ok());
        if poll(&mut fds, timeout.as_ref()).is_err() {
            std::thread::sleep(SHORTAGE_PAUSE);
        }
    }

    fn accept(&mut self) {
        // Any user can connect, and pass files whose closing blocks.
        if closer::is_backed_up() {
            return self.pause();
        }
        let mut accepted = self.listener.get().accept();
        if accepted.is_err() && self.spare_fd.take().is_some() {
            accepted = self.listener.get().accept();
        }
        match accepted {
            Ok(Some(socket)) => self.admit(socket),
            Ok(None) => {}
            Err(_) => self.pause(),
        }
    }

    fn pause(&mut self) {
        self.paused_until = Some(Instant::now() + SHORTAGE_PAUSE);
    }

    /// Another user is refused at once, and so never takes a place among the clients.
    fn admit(&mut self, socket: UnixSocket) {
        let peer = socket::peer_credentials(&socket);
        if peer.is_ok_and(|peer| self.users.is_same_user_or_root(peer.uid)) {
            let deadline = Instant::now() + CLIENT_TIMEOUT;
            self.clients.push(Client { socket, deadline, answer: None, sent: 0 });
        } else {
            // A new socket has room for it, so this fails only if the client has gone.
            let _ = socket::send(&socket, &format::encode_refusal());
        }
    }
}

struct Client {
    socket: UnixSocket,
    deadline: Instant,
    /// `None` until the request has come.
    answer: Option<Vec<u8>>,
    /// How much of `answer` the socket has taken.
    sent: usize,
}

impl Client {
    fn events(&self) -> PollFlags {
        if self.answer.is_some() { WRITABLE } else { READABLE }
    }

    /// Does what needs no waiting, and returns whether more is left to do.
    fn advance(&mut self) -> bool {
        if self.answer.is_none() {
            let mut request = [0];
            match self.socket.receive_bytes(&mut request) {
                Ok(1) if request == format::REQUEST && !self.has_given_up() => {
                    self.answer = Some(format::encode(&snapshot()));
                }
                Err(Errno::AGAIN) => {}
                _ => return false,
            }
        }
        if let Some(answer) = &self.answer {
            match socket::send(&self.socket, &answer[self.sent..]) {
                Ok(len) if self.sent + len == answer.len() => return false,
                Ok(len) => self.sent += len,
                Err(Errno::AGAIN) => {}
                Err(_) => return false,
            }
        }
        Instant::now() < self.deadline
    }

    fn has_given_up(&self) -> bool {
        is_ready(&self.socket, PollFlags::HUP)
    }
}
