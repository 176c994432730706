//! The acceptor task for shared memory and TCP. It takes sockets from the kernel's queue, reads each
//! client's request, and pushes the complete requests onto the accept queue.
//!
//! Invariant: nothing here blocks, and unfinished handshakes are bounded in number and in time. A client
//! for which there is no room yet stays in the kernel's queue, where it costs no file descriptor.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::io::fcntl_dupfd_cloexec;

use super::accept_queue::AcceptQueue;
use super::acceptor::Acceptor;
use super::handshake_socket::HandshakeSocket;
use super::incoming::Incoming;
use super::listener_session::Policy;
use super::pending_handshake::{PendingHandshake, SocketBackend};
use super::stream_handshake::reject;
use crate::background::{Task, TaskStatus};
use crate::error::{Error, ErrorContext, ErrorKind, Result};
use crate::sys::linux::closer;
use crate::sys::linux::descriptors::descriptor_limit;
use crate::sys::linux::poll::{Epoll, READABLE, WaitSet, earlier, is_ready};
use crate::sys::linux::socket::Listening;

/// Sockets accepted in one turn, so that a flood of clients leaves time for other tasks.
const ACCEPTS_PER_TURN: usize = 64;
/// How long to back off when we are short of file descriptors or memory. While a shortage lasts, one
/// client is refused after each back-off. That tells both the client and the application why, and the
/// other clients keep their places in the kernel's queue.
const SHORTAGE_BACKOFF: Duration = Duration::from_millis(100);
/// By default, `max_pending` is an eighth of the limit on file descriptors, within these bounds. Each
/// unfinished handshake holds two at most.
const MAX_PENDING_FLOOR: usize = 16;
const MAX_PENDING_CEILING: usize = 1024;
/// By default, `grace` is a quarter of `Config::connect_timeout`, and at most a quarter of that
/// setting's default.
const MAX_GRACE: Duration = Duration::from_millis(2500);

/// A client whose request has not been read in full.
struct PendingClient<B: SocketBackend> {
    handshake: PendingHandshake<B>,
    /// What is registered for this client in the acceptor's epoll instance.
    registered: WaitSet,
    accepted_at: Instant,
    /// When its socket last had an event, leaving out those after its first grace period.
    heard_at: Instant,
}

/// When to take the next client from the kernel's queue.
enum NextAccept {
    WhenReadable,
    /// The accept queue schedules this task when it has room again.
    WhenScheduled,
    At(Instant),
}

/// What to do with a client that cannot be served because of a shortage on our side.
#[derive(Clone, Copy, PartialEq)]
enum OnShortage {
    /// Leave the client waiting, and try again after `SHORTAGE_BACKOFF`.
    BackOff,
    /// A back-off has just ended and has not helped.
    Refuse,
}

pub(super) struct SocketAcceptor<B: SocketBackend> {
    listener: Arc<Listening<B::Accepted>>,
    backend: B,
    policy: Arc<Policy>,
    accept_queue: Arc<AcceptQueue>,
    /// By id, which is the order of arrival.
    pending: BTreeMap<u64, PendingClient<B>>,
    /// Watches the sockets in `pending`, with their ids as tokens.
    epoll: Arc<Epoll>,
    last_id: u64,
    /// Beyond this many unfinished handshakes, a new one evicts the one that has been silent longest.
    max_pending: usize,
    handshake_timeout: Duration,
    /// A handshake that has been silent for less than this is not evicted; see `full_until`.
    grace: Duration,
    /// Handshakes evicted since the kernel's queue was last empty.
    evictions: usize,
    /// No client is accepted before this time, because of a shortage on our side.
    backoff_until: Option<Instant>,
    /// The ids of the handshakes whose passed file descriptor could not be received, for lack of a
    /// free number. They are read again after the back-off.
    postponed: Vec<u64>,
    /// Closed for a moment when file descriptors run out, so that one client can be accepted and told.
    spare_fd: Option<OwnedFd>,
}

impl<B: SocketBackend> SocketAcceptor<B> {
    pub(super) fn start(
        listener: Listening<B::Accepted>,
        backend: B,
        acceptor: &Acceptor<'_>,
    ) -> Result<()> {
        let Acceptor { config, accept_queue, task_handle, policy } = acceptor;
        let max_pending = config.backlog.unwrap_or_else(|| {
            (descriptor_limit() / 8).clamp(MAX_PENDING_FLOOR, MAX_PENDING_CEILING)
        });
        let grace = match config.backlog {
            Some(_) => Duration::ZERO,
            // A client with an offer would give up while strangers had their grace.
            None if policy.is_side() => Duration::ZERO,
            None => (config.connect_timeout / 4).min(MAX_GRACE),
        };
        let spare_fd =
            fcntl_dupfd_cloexec(&*accept_queue.eventfd, 0).cannot("reserve a descriptor")?;
        let epoll = Arc::new(Epoll::new()?);
        let listener = Arc::new(listener);
        accept_queue.add_listening_fd(listener.clone());
        task_handle.start(Self {
            listener,
            backend,
            policy: policy.clone(),
            accept_queue: Arc::clone(accept_queue),
            pending: BTreeMap::new(),
            epoll,
            last_id: 0,
            max_pending,
            handshake_timeout: config.connect_timeout,
            grace,
            evictions: 0,
            backoff_until: None,
            postponed: Vec::new(),
            spare_fd: Some(spare_fd),
        });
        Ok(())
    }

    /// Takes clients from the kernel's queue while there is room for them.
    fn accept_sockets(&mut self, mut on_shortage: OnShortage) -> NextAccept {
        for _ in 0..ACCEPTS_PER_TURN {
            if closer::is_backed_up() {
                self.back_off();
            }
            if let Some(time) = self.backoff_until.or_else(|| self.full_until()) {
                return NextAccept::At(time);
            }
            // The main acceptor has already let in the clients of a side listener. Left waiting here, they
            // would give up on this back end.
            if !self.policy.is_side() && !self.accept_queue.has_room() {
                return NextAccept::WhenScheduled;
            }
            match self.accept_socket() {
                Ok(Some(socket)) => {
                    on_shortage = OnShortage::BackOff;
                    self.start_handshake(socket);
                }
                // With no free file descriptor, `accept` fails even if the kernel's queue is empty.
                // The error matters only if a client really waits.
                Err(error) if is_ready(&self.listener, READABLE) => {
                    if on_shortage == OnShortage::Refuse {
                        self.refuse_next_client(error);
                    }
                    self.back_off();
                }
                Ok(None) | Err(_) => {
                    self.evictions = 0;
                    break;
                }
            }
        }
        NextAccept::WhenReadable
    }

    fn accept_socket(&self) -> Result<Option<B::Socket>> {
        self.listener.accept()?.map(|accepted| self.backend.adopt(accepted)).transpose()
    }

    fn back_off(&mut self) {
        self.backoff_until.get_or_insert_with(|| Instant::now() + SHORTAGE_BACKOFF);
    }

    /// If `pending` is full and all of its handshakes are in their grace periods, when the first of those ends.
    fn full_until(&self) -> Option<Instant> {
        // After this many evictions, the kernel's queue is probably full of clients that will stall
        // too. The honest clients behind them must not wait out the grace period of each.
        let ignores_grace = self.evictions >= self.max_pending / 2;
        if self.pending.len() < self.max_pending || ignores_grace {
            return None;
        }
        let grace_end = self.pending[&self.longest_silent()?].heard_at + self.grace;
        (grace_end > Instant::now()).then_some(grace_end)
    }

    /// Reports a shortage to the application, and uses `spare_fd` to tell the next client too.
    fn refuse_next_client(&mut self, error: Error) {
        let answer = self.accept_queue.record_refusal(error);
        self.spare_fd = None;
        // This fails if another thread has taken the freed number. The client then goes on waiting.
        if let Ok(Some(client)) = self.accept_socket() {
            reject(&client, &answer);
        }
        self.reopen_spare_fd();
    }

    fn reopen_spare_fd(&mut self) {
        if self.spare_fd.is_none() {
            // If this fails, the next turn tries again.
            self.spare_fd = fcntl_dupfd_cloexec(&*self.accept_queue.eventfd, 0).ok();
        }
    }

    fn start_handshake(&mut self, socket: B::Socket) {
        self.last_id += 1;
        let client = PendingClient {
            handshake: PendingHandshake::new(socket),
            registered: WaitSet::default(),
            accepted_at: Instant::now(),
            heard_at: Instant::now(),
        };
        self.pending.insert(self.last_id, client);
        self.advance_handshake(self.last_id, OnShortage::BackOff);
        if self.pending.len() > self.max_pending {
            self.evictions += 1;
            let id = self.longest_silent().expect("there are too many");
            self.refuse(id, "too many handshakes were unfinished (Config::backlog)");
        }
    }

    /// Reads from one client, and either finishes its handshake or goes on watching its socket.
    fn advance_handshake(&mut self, id: u64, on_shortage: OnShortage) {
        let Some(mut client) = self.pending.remove(&id) else { return };
        // Otherwise a client could renew its grace period for ever, one byte at a time.
        if self.grace.is_zero() || client.accepted_at.elapsed() < self.grace {
            client.heard_at = Instant::now();
        }
        let mut waits = WaitSet::default();
        let socket = client.handshake.socket.clone();
        match client.handshake.read(&self.backend, &self.policy) {
            Ok(Some(incoming)) => return self.finish_handshake(id, client, Ok(incoming)),
            Ok(None) => waits.add(socket.clone(), socket.interest()),
            Err(error)
                if error.raw_os_error() == Some(libc::EMFILE)
                    && on_shortage == OnShortage::BackOff =>
            {
                self.postponed.push(id);
                self.back_off();
            }
            Err(error) => return self.finish_handshake(id, client, Err(error)),
        }
        if let Err(error) = self.epoll.update(id, &mut client.registered, &waits) {
            return self.finish_handshake(id, client, Err(error));
        }
        self.pending.insert(id, client);
    }

    /// Queues the client's request, or refuses the client.
    fn finish_handshake(
        &mut self,
        id: u64,
        mut client: PendingClient<B>,
        outcome: Result<Incoming>,
    ) {
        // Removing a registration cannot fail.
        let _ = self.epoll.update(id, &mut client.registered, &WaitSet::default());
        match outcome {
            Ok(incoming) => self.accept_queue.push(incoming),
            Err(error) if client.handshake.has_left_in_order(&error) => {}
            Err(error) => {
                reject(&*client.handshake.socket, &self.accept_queue.record_refusal(error))
            }
        }
    }

    fn refuse(&mut self, id: u64, why: &str) {
        if let Some(client) = self.pending.remove(&id) {
            self.finish_handshake(id, client, Err(Error::new(ErrorKind::TimedOut, why)));
        }
    }

    /// The id of the client that has been silent longest. One that takes many round trips, as with TLS, thus
    /// keeps its place.
    fn longest_silent(&self) -> Option<u64> {
        self.pending.iter().min_by_key(|(_, client)| client.heard_at).map(|(&id, _)| id)
    }

    /// When the oldest unfinished handshake times out.
    fn next_timeout(&self) -> Option<Instant> {
        self.pending.values().next()?.accepted_at.checked_add(self.handshake_timeout)
    }
}

impl<B: SocketBackend> Task for SocketAcceptor<B> {
    fn run(&mut self, waits: &mut WaitSet) -> TaskStatus {
        self.reopen_spare_fd();
        let mut on_shortage = OnShortage::BackOff;
        if self.backoff_until.is_some_and(|until| until <= Instant::now()) {
            self.backoff_until = None;
            // Only the first client that is tried after a back-off may be refused.
            on_shortage = OnShortage::Refuse;
            for id in std::mem::take(&mut self.postponed) {
                self.advance_handshake(id, on_shortage);
                on_shortage = OnShortage::BackOff;
            }
        }
        let mut readable = Vec::new();
        self.epoll.wait(Some(Duration::ZERO), |id, _| readable.push(id));
        for id in readable {
            self.advance_handshake(id, OnShortage::BackOff);
        }
        while self.next_timeout().is_some_and(|timeout| timeout <= Instant::now()) {
            let oldest = *self.pending.keys().next().expect("it has a timeout");
            self.refuse(oldest, "the handshake was not finished in time");
        }
        let mut next_accept = None;
        match self.accept_sockets(on_shortage) {
            NextAccept::WhenReadable => waits.add(self.listener.clone(), READABLE),
            NextAccept::WhenScheduled => {}
            NextAccept::At(time) => next_accept = Some(time),
        }
        waits.add(self.epoll.clone(), READABLE);
        TaskStatus::Wait(earlier(earlier(next_accept, self.backoff_until), self.next_timeout()))
    }

    fn handle_panic(&mut self, error: Error) -> TaskStatus {
        self.accept_queue.close(error);
        TaskStatus::Done
    }
}
