//! The run-to-completion server: each connection's session, driven by the reactor's events.

use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, mpsc};
use std::time::{Duration, Instant};

use ringway::Address;
use ringway::reactor::{Context, Event, Placement, Reactor};

use super::answer::{Flag, Post, dispatch};
use super::caller::Finished;
use super::options::ServerOptions;
use super::router::Router;
use super::session::{Need, Next, Session};
use crate::clock::Clock;
use crate::error::Result;

/// Serves a [`Router`] on a [`Reactor`]: a call is read, handled and answered on one pinned thread,
/// with no copy and no allocation. See [`Client`](crate::Client) for an example.
///
/// Dropping it is a [`shutdown`](Self::shutdown) with no grace time.
pub struct Server {
    /// `None` once it has stopped.
    reactor: Option<Reactor<State>>,
    address: Address,
    shared: Arc<Shared>,
}

struct Shared {
    options: ServerOptions,
    grace_end: OnceLock<Option<Instant>>,
    /// Read only after the threads have been joined, so it needs no ordering.
    evicted: AtomicBool,
}

/// `None` until the connection is established.
type State = Option<Peer>;

struct Peer {
    session: Session<Flag>,
    post: Post,
    /// Bounded by `ServerOptions::max_pending`.
    finished: mpsc::Receiver<Finished>,
}

impl Server {
    /// Starts to serve at `address`, on threads of its own. It blocks only to resolve a host name.
    ///
    /// # Errors
    /// What [`ringway::Listener::bind`] or [`Reactor::start`] gave, in
    /// [`Error::transport`](crate::Error::transport).
    pub fn bind(address: impl AsRef<str>, router: Router) -> Result<Self> {
        Self::bind_with(address, router, &ServerOptions::default())
    }

    /// Like [`bind`](Self::bind), with settings.
    ///
    /// # Errors
    /// As for `bind`, and for a bad setting.
    pub fn bind_with(
        address: impl AsRef<str>,
        router: Router,
        options: &ServerOptions,
    ) -> Result<Self> {
        options.check()?;
        let (grace_end, evicted) = Default::default();
        let shared = Arc::new(Shared { options: options.clone(), grace_end, evicted });
        let theirs = shared.clone();
        let reactor = options.reactor.clone().start(move |conn, state: &mut State, event| {
            let Event::Message(message) = event else {
                return attend(conn, state, event, &theirs);
            };
            let Some(peer) = state else { return };
            let Peer { session, post, .. } = peer;
            if !session
                .read(message, |call, to, fate| dispatch(&router, post, call, to, conn, fate))
            {
                peer.settle(conn, &theirs, false);
            }
        })?;
        let address = reactor.listen_with(address, &options.config, Placement::Spread, || None)?;
        Ok(Self { reactor: Some(reactor), address, shared })
    }

    /// Where it listens, with the port or the name that was picked.
    pub fn local_addr(&self) -> Address {
        self.address.clone()
    }

    /// Stops listening, tells the clients, and blocks until the calls in flight are answered, deferred
    /// ones included, but not deferred one-way calls of a client that has left. Later calls fail with
    /// [`ShuttingDown`](crate::ErrorKind::ShuttingDown).
    ///
    /// # Errors
    /// [`DeadlineExceeded`](crate::ErrorKind::DeadlineExceeded) if connections had to be aborted after
    /// the [grace](ServerOptions::grace) time, or [`Transport`](crate::ErrorKind::Transport) if replies
    /// could not be delivered. In a forked child it stops nothing, and fails with `Transport` too.
    pub fn shutdown(mut self) -> Result<()> {
        self.stop(self.shared.options.grace)
    }

    fn stop(&mut self, grace: Duration) -> Result<()> {
        let Some(reactor) = self.reactor.take() else { return Ok(()) };
        // This end comes before the reactor's, which would close in order and so tell clients that
        // their unanswered calls never ran.
        self.shared.grace_end.get_or_init(|| Instant::now().checked_add(grace));
        let closed = reactor.shutdown(grace);
        if self.shared.evicted.load(Relaxed) {
            return Err(self.shared.options.grace_over());
        }
        Ok(closed?)
    }
}

/// Handles every event but a message.
#[inline(never)]
fn attend(conn: &mut Context<'_, State>, state: &mut State, event: Event<'_>, shared: &Shared) {
    let is_timer = matches!(event, Event::Timer);
    let peer = match (event, state) {
        (Event::Established, state) => return *state = Peer::new(conn, shared),
        (Event::Finished, state) | (Event::Closed(Ok(())), state) => return *state = None,
        (Event::Closed(Err(error)), _) => return tracing::debug!(%error, "a connection failed"),
        (Event::Stopping, Some(peer)) => {
            peer.session.close(shared.grace_end.get().copied().flatten());
            peer
        }
        (Event::Notified | Event::Writable | Event::Timer, Some(peer)) => peer,
        _ => return,
    };
    // The reactor shows the messages that have come before it rings a timer.
    peer.settle(conn, shared, is_timer);
}

impl Peer {
    fn new(conn: &Context<'_, State>, shared: &Shared) -> Option<Self> {
        let session =
            Session::new(conn.info()?, conn.pool()?, shared.options.max_pending, Clock::System);
        let (handle, (sender, finished)) = (conn.handle().clone(), mpsc::channel());
        let post = Arc::new(move |call| {
            // If the connection has ended, nobody wants the answer.
            if sender.send(call).is_ok() {
                handle.notify();
            }
        });
        Some(Self { session, post, finished })
    }

    #[inline(never)]
    fn settle(&mut self, conn: &mut Context<'_, State>, shared: &Shared, drained: bool) {
        self.finished.try_iter().for_each(|call| self.session.finish(call));
        let arriving = conn.is_arriving();
        match self.session.settle(conn, drained, arriving) {
            Next::Wait(need, alarm) => {
                if need == Need::Message {
                    conn.resume_reading()
                } else {
                    conn.pause_reading()
                }
                conn.set_timer(alarm);
            }
            Next::Close => conn.close(),
            Next::Abort => conn.abort(),
            Next::Evict => {
                shared.evicted.store(true, Relaxed);
                conn.abort();
            }
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // The clients hear of it.
        let _ = self.stop(Duration::ZERO);
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Server").field(&self.address).finish()
    }
}
