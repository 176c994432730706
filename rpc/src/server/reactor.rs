//! The run-to-completion server. Each connection has a [`ServerSession`], which the reactor's events
//! drive on that connection's thread.

use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, mpsc};
use std::time::{Duration, Instant};

use ringway::Address;
use ringway::reactor::{Context, Event, Placement, Reactor};

use super::answer::{CancelFlag, FinishedSender};
use super::caller::FinishedCall;
use super::options::ServerOptions;
use super::router::Router;
use super::session::{NextStep, RecvStatus, ServerSession, WaitFor};
use crate::clock::Clock;
use crate::error::Result;

/// Serves a [`Router`] on a [`Reactor`]: a call is read, handled and answered on one pinned thread,
/// with no copy and no allocation. See [`Client`](crate::Client) for an example.
///
/// Dropping it is a [`shutdown`](Self::shutdown) with no grace time.
pub struct Server {
    /// `None` once it has stopped.
    reactor: Option<Reactor<ConnSlot>>,
    address: Address,
    shared: Arc<ServerShared>,
}

/// What a [`Server`] shares with its reactor threads.
struct ServerShared {
    options: ServerOptions,
    /// Set when the shutdown starts. It holds `None` if the grace time overflows an `Instant`.
    grace_end: OnceLock<Option<Instant>>,
    /// A reactor thread has aborted a connection at the end of the grace time. `Server::stop` reads
    /// this only after joining those threads, so `Relaxed` is enough.
    has_grace_expired: AtomicBool,
}

/// The reactor's state for one connection: `None` until the connection is established.
type ConnSlot = Option<ReactorConn>;

struct ReactorConn {
    session: ServerSession<CancelFlag>,
    /// Each [`Responder`](super::Responder) gets a clone.
    finished_tx: FinishedSender,
    /// Bounded by `ServerOptions::max_pending`.
    finished_rx: mpsc::Receiver<FinishedCall>,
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
        let shared = Arc::new(ServerShared {
            options: options.clone(),
            grace_end: OnceLock::new(),
            has_grace_expired: AtomicBool::new(false),
        });
        let thread_shared = shared.clone();
        let reactor = options.reactor.clone().start(move |ctx, slot: &mut ConnSlot, event| {
            let Event::Message(message) = event else {
                return handle_other_event(ctx, slot, event, &thread_shared);
            };
            let Some(conn) = slot else { return };
            let can_read_on = conn.session.handle_message(message, |call, caller, outcome| {
                router.dispatch(call, caller, ctx, &conn.finished_tx, outcome);
            });
            if !can_read_on {
                let status = RecvStatus { is_drained: false, is_arriving: ctx.is_arriving() };
                conn.advance(ctx, &thread_shared, status);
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
        // Set first, so that the sessions' grace time ends before the reactor's. The reactor would close
        // the connections in order, which tells a client that its unanswered calls never ran.
        self.shared.grace_end.get_or_init(|| Instant::now().checked_add(grace));
        let closed = reactor.shutdown(grace);
        if self.shared.has_grace_expired.load(Relaxed) {
            return Err(self.shared.options.grace_expired_error());
        }
        Ok(closed?)
    }
}

/// Handles every event but `Event::Message`.
#[inline(never)]
fn handle_other_event(
    ctx: &mut Context<'_, ConnSlot>,
    slot: &mut ConnSlot,
    event: Event<'_>,
    shared: &ServerShared,
) {
    match event {
        Event::Established => *slot = ReactorConn::new(ctx, shared),
        Event::Finished | Event::Closed(Ok(())) => *slot = None,
        Event::Closed(Err(error)) => tracing::debug!(%error, "a connection failed"),
        Event::Stopping | Event::Notified | Event::Writable | Event::Timer => {
            let Some(conn) = slot else { return };
            if matches!(event, Event::Stopping) {
                conn.session.start_shutdown(shared.grace_end.get().copied().flatten());
            }
            // The reactor delivers the messages that have arrived before it fires a timer.
            let is_drained = matches!(event, Event::Timer);
            conn.advance(ctx, shared, RecvStatus { is_drained, is_arriving: ctx.is_arriving() });
        }
        _ => {}
    }
}

impl ReactorConn {
    fn new(ctx: &Context<'_, ConnSlot>, shared: &ServerShared) -> Option<Self> {
        let session =
            ServerSession::new(ctx.info()?, ctx.pool()?, shared.options.max_pending, Clock::System);
        let handle = ctx.handle().clone();
        let (sender, finished_rx) = mpsc::channel();
        let finished_tx = Arc::new(move |call| {
            // If the connection has ended, nobody wants the answer.
            if sender.send(call).is_ok() {
                handle.notify();
            }
        });
        Some(Self { session, finished_tx, finished_rx })
    }

    /// Gives the session the deferred calls that have finished, advances it, and does what it asks.
    #[inline(never)]
    fn advance(
        &mut self,
        ctx: &mut Context<'_, ConnSlot>,
        shared: &ServerShared,
        status: RecvStatus,
    ) {
        for call in self.finished_rx.try_iter() {
            self.session.handle_finished(call);
        }
        match self.session.advance(ctx, status) {
            NextStep::Wait { event, until } => {
                if event == WaitFor::Message {
                    ctx.resume_reading();
                } else {
                    ctx.pause_reading();
                }
                ctx.set_timer(until);
            }
            NextStep::Close => ctx.close(),
            NextStep::Abort => ctx.abort(),
            NextStep::GraceExpired => {
                shared.has_grace_expired.store(true, Relaxed);
                ctx.abort();
            }
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // There is nobody to report an error to here. The clients see their connections end.
        let _ = self.stop(Duration::ZERO);
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Server").field(&self.address).finish()
    }
}
