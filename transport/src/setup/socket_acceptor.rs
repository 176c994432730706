//! The listener's side of the handshake over a stream socket, for shared memory and TCP alike.
//!
//! Invariant: nothing here blocks, and unfinished handshakes are bounded in number and in time. A client
//! for which there is no room yet stays in the kernel's queue, where it costs no descriptor.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::io::fcntl_dupfd_cloexec;

use super::stream_handshake::{HandshakeReader, send, turn_away};
use super::{AcceptQueue, Incoming};
use crate::background::{Task, TaskHandle, TaskStatus};
use crate::config::Config;
use crate::error::{Error, ErrorContext, ErrorKind, Result};
use crate::sys::linux::closer;
use crate::sys::linux::descriptors::descriptor_limit;
use crate::sys::linux::poll::{Epoll, READABLE, WaitSet, earlier, is_ready};
use crate::sys::linux::socket::{Listening, Stream};
use crate::sys::linux::unix::PeerFd;
use crate::wire::features::Features;
use crate::wire::handshake::{Handshake, HandshakeKind};

/// The most descriptors that a request passes: the client's ring.
const REQUEST_FDS: usize = 1;
/// Clients taken in one turn, so that a flood of them leaves time for other tasks.
const ACCEPTS_PER_TURN: usize = 64;
/// How long to wait for a shortage to pass. One that lasts refuses one client after each wait, so that
/// both it and the application hear why, and the other clients keep their places.
const REST: Duration = Duration::from_millis(100);
/// By default, unfinished handshakes are an eighth of the limit on descriptors, within these bounds.
/// Each holds two at most.
const FEWEST_PENDING: usize = 16;
const MOST_PENDING: usize = 1024;
/// By default, a handshake counts as stalled after a quarter of `Config::connect_timeout`, and after a
/// quarter of that setting's default at the latest.
const LONGEST_GRACE: Duration = Duration::from_millis(2500);

/// A back end's judgement of a client whose greeting is whole.
pub(super) type Screen<S> = Box<dyn Fn(&Arc<S>, Handshake, Vec<PeerFd>) -> Result<Incoming> + Send>;

/// An unfinished handshake.
struct Pending<S> {
    socket: Arc<S>,
    reader: HandshakeReader,
    /// The request, while its records are awaited.
    incoming: Option<Incoming>,
    watched: WaitSet,
    arrived: Instant,
}

impl<S: Stream> Pending<S> {
    /// Reads what has come, and gives the request once it is whole.
    fn advance(&mut self, screen: &Screen<S>) -> Result<Option<Incoming>> {
        if self.incoming.is_none() {
            let Some(handshake) = self.reader.handshake(&*self.socket)? else { return Ok(None) };
            let incoming = screen(&self.socket, handshake.into_request()?, self.reader.take_fds())?;
            if !incoming.request.params.features.contains(Features::RECORDS) {
                return Ok(Some(incoming));
            }
            self.incoming = Some(incoming);
            send(&self.socket, &Handshake::denial(HandshakeKind::Continue, &[]).encode(), &[])?;
        }
        let Some(records) = self.reader.records(&*self.socket)? else { return Ok(None) };
        let mut incoming = self.incoming.take().expect("set above");
        incoming.features = records.features;
        Ok(Some(incoming))
    }
}

/// When to take the next client from the kernel's queue.
enum NextClient {
    WhenOneComes,
    /// The lobby kicks the task when it has room.
    WhenKicked,
    At(Instant),
}

/// The task that accepts sockets and reads their greetings.
pub(super) struct SocketAcceptor<S: Stream> {
    listener: Arc<Listening<S>>,
    screen: Screen<S>,
    accept_queue: Arc<AcceptQueue>,
    /// By age, oldest first.
    pending: BTreeMap<u64, Pending<S>>,
    epoll: Arc<Epoll>,
    arrivals: u64,
    capacity: usize,
    timeout: Duration,
    /// For how long a handshake cannot be displaced.
    grace: Duration,
    /// Handshakes displaced since the kernel's queue was last empty.
    displaced: usize,
    /// No client is taken before this time, for want of something on our side.
    rest_until: Option<Instant>,
    /// The handshakes whose passed descriptor found no room. They are tried again after the rest.
    postponed: Vec<u64>,
    /// Given up for a moment when descriptors run out, so that a client can be told.
    spare: Option<OwnedFd>,
}

impl<S: Stream> SocketAcceptor<S> {
    pub(super) fn start(
        listener: Listening<S>,
        screen: Screen<S>,
        config: &Config,
        accept_queue: &Arc<AcceptQueue>,
        task_handle: &TaskHandle,
    ) -> Result<()> {
        let (capacity, grace) = match config.backlog {
            Some(backlog) => (backlog, Duration::ZERO),
            None => (
                (descriptor_limit() / 8).clamp(FEWEST_PENDING, MOST_PENDING),
                (config.connect_timeout / 4).min(LONGEST_GRACE),
            ),
        };
        let spare = fcntl_dupfd_cloexec(&*accept_queue.signal, 0).cannot("reserve a descriptor")?;
        let epoll = Arc::new(Epoll::new()?);
        let listener = Arc::new(listener);
        accept_queue.note_listening(listener.clone());
        task_handle.start(Self {
            spare: Some(spare),
            listener,
            screen,
            accept_queue: accept_queue.clone(),
            pending: BTreeMap::new(),
            epoll,
            arrivals: 0,
            capacity,
            timeout: config.connect_timeout,
            grace,
            displaced: 0,
            rest_until: None,
            postponed: Vec::new(),
        });
        Ok(())
    }

    /// Takes clients while there is room. `may_refuse` says that a shortage has been waited for.
    fn accept(&mut self, mut may_refuse: bool) -> NextClient {
        for _ in 0..ACCEPTS_PER_TURN {
            if closer::is_backed_up() {
                self.rest();
            }
            if let Some(time) = self.rest_until.or_else(|| self.full_until()) {
                return NextClient::At(time);
            }
            if !self.accept_queue.has_room() {
                return NextClient::WhenKicked;
            }
            match self.listener.accept() {
                Ok(Some(socket)) => {
                    may_refuse = false;
                    self.welcome(socket);
                }
                // The kernel wants a free descriptor before it looks whether a client waits.
                Err(error) if is_ready(&self.listener, READABLE) => {
                    if may_refuse {
                        self.refuse_next(error);
                    }
                    self.rest();
                }
                Ok(None) | Err(_) => {
                    self.displaced = 0;
                    break;
                }
            }
        }
        NextClient::WhenOneComes
    }

    fn rest(&mut self) {
        self.rest_until.get_or_insert_with(|| Instant::now() + REST);
    }

    /// If no further handshake fits now, when the oldest can be displaced.
    fn full_until(&self) -> Option<Instant> {
        // Once so many have stalled, more of their kind may fill the kernel's queue. Honest clients
        // behind those must not wait out the grace of each.
        if self.pending.len() < self.capacity || self.displaced >= self.capacity / 2 {
            return None;
        }
        let stalled = self.pending.first_key_value()?.1.arrived + self.grace;
        (stalled > Instant::now()).then_some(stalled)
    }

    /// Tells the application why no client can be taken, and the next client too.
    fn refuse_next(&mut self, error: Error) {
        let answer = self.accept_queue.refuse(error);
        self.spare = None;
        // This fails if another thread has taken the spare's place. The client then waits on.
        if let Ok(Some(client)) = self.listener.accept() {
            turn_away(client, &answer);
        }
        self.renew_spare();
    }

    fn renew_spare(&mut self) {
        if self.spare.is_none() {
            // If this fails, the next turn tries again.
            self.spare = fcntl_dupfd_cloexec(&*self.accept_queue.signal, 0).ok();
        }
    }

    fn welcome(&mut self, socket: S) {
        self.arrivals += 1;
        let client = Pending {
            socket: Arc::new(socket),
            reader: HandshakeReader::new(REQUEST_FDS),
            incoming: None,
            watched: WaitSet::default(),
            arrived: Instant::now(),
        };
        self.pending.insert(self.arrivals, client);
        self.listen_to(self.arrivals, false);
        if self.pending.len() > self.capacity {
            self.displaced += 1;
            self.drop_oldest("too many handshakes were unfinished (Config::backlog)");
        }
    }

    /// Moves one handshake on. `may_refuse` says that a shortage has been waited for.
    fn listen_to(&mut self, id: u64, may_refuse: bool) {
        let Some(mut client) = self.pending.remove(&id) else { return };
        let mut waits = WaitSet::default();
        match client.advance(&self.screen) {
            Ok(Some(incoming)) => return self.settle(id, client, Ok(incoming)),
            Ok(None) => waits.add(client.socket.clone(), READABLE),
            Err(error) if error.raw_os_error() == Some(libc::EMFILE) && !may_refuse => {
                self.postponed.push(id);
                self.rest();
            }
            Err(error) => return self.settle(id, client, Err(error)),
        }
        match self.epoll.update(id, &mut client.watched, &waits) {
            Ok(()) => drop(self.pending.insert(id, client)),
            Err(error) => self.settle(id, client, Err(error)),
        }
    }

    fn settle(&mut self, id: u64, mut client: Pending<S>, outcome: Result<Incoming>) {
        // Watching nothing cannot fail.
        let _ = self.epoll.update(id, &mut client.watched, &WaitSet::default());
        match outcome {
            Ok(incoming) => self.accept_queue.push(incoming),
            Err(error) => turn_away(&client.socket, &self.accept_queue.refuse(error)),
        }
    }

    fn drop_oldest(&mut self, why: &str) {
        if let Some((id, client)) = self.pending.pop_first() {
            self.settle(id, client, Err(Error::new(ErrorKind::TimedOut, why)));
        }
    }

    fn next_deadline(&self) -> Option<Instant> {
        self.pending.first_key_value()?.1.arrived.checked_add(self.timeout)
    }
}

impl<S: Stream> Task for SocketAcceptor<S> {
    fn run(&mut self, waits: &mut WaitSet) -> TaskStatus {
        self.renew_spare();
        let mut may_refuse = self.rest_until.take_if(|until| *until <= Instant::now()).is_some();
        if may_refuse {
            for id in std::mem::take(&mut self.postponed) {
                self.listen_to(id, may_refuse);
                may_refuse = false;
            }
        }
        let mut readable = Vec::new();
        self.epoll.wait(Some(Duration::ZERO), |id| readable.push(id));
        for id in readable {
            self.listen_to(id, false);
        }
        while self.next_deadline().is_some_and(|deadline| deadline <= Instant::now()) {
            self.drop_oldest("the handshake was not finished in time");
        }
        let mut wake = None;
        match self.accept(may_refuse) {
            NextClient::WhenOneComes => waits.add(self.listener.clone(), READABLE),
            NextClient::WhenKicked => {}
            NextClient::At(time) => wake = Some(time),
        }
        waits.add(self.epoll.clone(), READABLE);
        TaskStatus::Wait(earlier(earlier(wake, self.rest_until), self.next_deadline()))
    }

    fn handle_panic(&mut self, error: Error) -> TaskStatus {
        self.accept_queue.close(error);
        TaskStatus::Done
    }
}
