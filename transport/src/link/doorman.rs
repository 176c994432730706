//! The listener's side of the handshake over a stream socket, for shared memory and TCP alike.
//!
//! Invariant: nothing here blocks, and unfinished handshakes are bounded in number and in time, so a
//! client that stalls delays nobody else.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::io::{Errno, fcntl_dupfd_cloexec};
use rustix::net;

use super::stream_handshake::{HandshakeReader, send, turn_away};
use super::{Knock, Lobby};
use crate::config::Config;
use crate::error::{Context, Error, ErrorKind, Result};
use crate::os::closer;
use crate::os::poll::{Epoll, READABLE, WaitSet, earlier, is_ready};
use crate::os::socket::{self, Listening, Stream};
use crate::os::unix::PeerFd;
use crate::service::{Job, Next, Task};
use crate::wire::features::Features;
use crate::wire::handshake::{Greeting, Verdict};

/// The most descriptors that a request passes: the client's ring.
const REQUEST_FDS: usize = 1;
/// Clients taken in one turn, so that a flood of them leaves time for other tasks.
const ACCEPTS_PER_TURN: usize = 64;
/// How long to leave the socket alone when accepting fails and the client cannot even be refused.
const REST: Duration = Duration::from_millis(50);

/// A back end's judgement of a client whose request is whole.
pub(super) type Screen<S> = Box<dyn Fn(&Arc<S>, Greeting, Vec<PeerFd>) -> Result<Knock> + Send>;

struct Pending<S> {
    socket: Arc<S>,
    reader: HandshakeReader,
    /// The request, while its records are awaited.
    knock: Option<Knock>,
    watched: WaitSet,
    deadline: Option<Instant>,
}

impl<S: Stream> Pending<S> {
    /// Reads what has come, and gives the request once it is whole.
    fn advance(&mut self, screen: &Screen<S>) -> Result<Option<Knock>> {
        if self.knock.is_none() {
            let Some(greeting) = self.reader.greeting(&*self.socket)? else { return Ok(None) };
            let knock = screen(&self.socket, greeting.into_request()?, self.reader.take_fds())?;
            if !knock.request.terms.features.contains(Features::RECORDS) {
                return Ok(Some(knock));
            }
            self.knock = Some(knock);
            send(&self.socket, &Greeting::denial(Verdict::Continue, &[]).encode(), &[])?;
        }
        let Some(records) = self.reader.records(&*self.socket)? else { return Ok(None) };
        let mut knock = self.knock.take().expect("set above");
        knock.features = records.features;
        Ok(Some(knock))
    }
}

/// The task that accepts sockets and reads their greetings.
pub(super) struct Doorman<S: Stream> {
    listener: Arc<Listening<S>>,
    screen: Screen<S>,
    lobby: Arc<Lobby>,
    /// By age, oldest first.
    pending: BTreeMap<u64, Pending<S>>,
    epoll: Arc<Epoll>,
    arrivals: u64,
    /// Given up for a moment when descriptors run out, so that the client can be told.
    spare: Option<OwnedFd>,
    /// A client has been left in the queue for want of the spare.
    starved: bool,
    capacity: usize,
    timeout: Duration,
}

impl<S: Stream> Doorman<S> {
    pub(super) fn start(
        listener: OwnedFd,
        screen: Screen<S>,
        config: &Config,
        lobby: &Arc<Lobby>,
        job: &Job,
    ) -> Result<()> {
        job.start(Self {
            spare: Some(fcntl_dupfd_cloexec(&*lobby.signal, 0).cannot("reserve a descriptor")?),
            listener: Arc::new(Listening::new(listener)?),
            screen,
            lobby: lobby.clone(),
            pending: BTreeMap::new(),
            epoll: Arc::new(Epoll::new()?),
            arrivals: 0,
            starved: false,
            capacity: config.backlog,
            timeout: config.connect_timeout,
        });
        Ok(())
    }

    /// Returns false if the listening socket must be left alone for a while.
    fn accept(&mut self) -> bool {
        for _ in 0..ACCEPTS_PER_TURN {
            if closer::is_backed_up() {
                return false;
            }
            match net::accept_with(&self.listener, socket::FLAGS) {
                Ok(socket) => match S::adopt(socket) {
                    Ok(socket) => self.welcome(socket),
                    Err(error) => drop(self.lobby.refuse(error)),
                },
                Err(Errno::AGAIN) => break,
                Err(cause @ (Errno::MFILE | Errno::NFILE)) => {
                    self.spare = None;
                    let accepted = net::accept_with(&self.listener, socket::FLAGS);
                    let failure = accepted.map(|client| {
                        let answer = self.lobby.refuse(Error::os("accept a connection", cause));
                        if let Ok(client) = S::adopt(client) {
                            turn_away(client, &answer);
                        }
                    });
                    self.spare = fcntl_dupfd_cloexec(&*self.lobby.signal, 0).ok();
                    if failure == Err(Errno::AGAIN) || !is_ready(&self.listener, READABLE) {
                        return true;
                    }
                    if failure.is_err() {
                        // Another thread has taken the spare's place. The client must wait for room,
                        // and the application hears why, once.
                        if !std::mem::replace(&mut self.starved, true) {
                            self.lobby.refuse(Error::os("accept a connection", cause));
                        }
                        return false;
                    }
                }
                Err(Errno::CONNABORTED) => {}
                Err(_) => return false,
            }
        }
        true
    }

    fn welcome(&mut self, socket: S) {
        self.arrivals += 1;
        self.starved = false;
        let deadline = Instant::now().checked_add(self.timeout);
        let client = Pending {
            socket: Arc::new(socket),
            reader: HandshakeReader::new(REQUEST_FDS),
            knock: None,
            watched: WaitSet::default(),
            deadline,
        };
        self.listen_to(self.arrivals, client);
        if self.pending.len() > self.capacity {
            self.drop_oldest("too many handshakes were unfinished (Config::backlog)");
        }
    }

    fn listen_to(&mut self, id: u64, mut client: Pending<S>) {
        let outcome = match client.advance(&self.screen).transpose() {
            Some(outcome) => outcome,
            None => {
                let mut waits = WaitSet::default();
                waits.add(client.socket.clone(), READABLE);
                match self.epoll.update(id, &mut client.watched, &waits) {
                    Ok(()) => return drop(self.pending.insert(id, client)),
                    Err(error) => Err(error),
                }
            }
        };
        self.settle(id, client, outcome);
    }

    fn settle(&mut self, id: u64, mut client: Pending<S>, outcome: Result<Knock>) {
        // Watching nothing cannot fail.
        let _ = self.epoll.update(id, &mut client.watched, &WaitSet::default());
        match outcome {
            Ok(knock) => self.lobby.push(Ok(knock)),
            Err(error) => turn_away(&client.socket, &self.lobby.refuse(error)),
        }
    }

    fn drop_oldest(&mut self, why: &str) {
        if let Some((id, client)) = self.pending.pop_first() {
            self.settle(id, client, Err(Error::new(ErrorKind::TimedOut, why)));
        }
    }

    fn next_deadline(&self) -> Option<Instant> {
        self.pending.first_key_value()?.1.deadline
    }
}

impl<S: Stream> Task for Doorman<S> {
    fn run(&mut self, waits: &mut WaitSet) -> Next {
        let mut readable = Vec::new();
        self.epoll.wait(Some(Duration::ZERO), |id| readable.push(id));
        for id in readable {
            if let Some(client) = self.pending.remove(&id) {
                self.listen_to(id, client);
            }
        }
        while self.next_deadline().is_some_and(|deadline| deadline <= Instant::now()) {
            self.drop_oldest("the greeting did not come in time");
        }
        if self.spare.is_none() {
            self.spare = fcntl_dupfd_cloexec(&*self.lobby.signal, 0).ok();
        }
        let rest = if self.accept() {
            waits.add(self.listener.clone(), READABLE);
            None
        } else {
            Some(Instant::now() + REST)
        };
        waits.add(self.epoll.clone(), READABLE);
        Next::Wait(earlier(rest, self.next_deadline()))
    }
}
