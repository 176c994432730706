//! The run-to-completion server: listening, and shutting down.

use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use ringway::reactor::{Placement, Reactor};
use ringway::{Address, Config, ForkGuard};

use super::options::ServerOptions;
use super::reactor_conn::{ConnSlot, Core};
use super::router::Router;
use super::scheduler::Scheduler;
use super::state::ServerState;
use super::stats::{Monitor, ServerStats};
use crate::error::Result;

/// How often a shutdown checks whether the one-way calls of clients that have left are finished.
const SHUTDOWN_CHECK_INTERVAL: Duration = Duration::from_millis(1);

/// Serves a [`Router`] on a [`Reactor`]: a call is read, handled and answered on one pinned thread,
/// with no copy and no allocation. See [`Client`](crate::Client) for an example.
///
/// Dropping it is a [`shutdown`](Self::shutdown) with no grace time.
pub struct Server {
    /// `None` once it has stopped.
    reactor: Option<Reactor<ConnSlot>>,
    address: Address,
    state: Arc<ServerState>,
    grace_period: Arc<GracePeriod>,
    fork_guard: ForkGuard,
}

/// What a [`Server`] and its reactor threads tell each other of a shutdown.
#[derive(Default)]
pub(super) struct GracePeriod {
    /// Set when the shutdown starts. It holds `None` if the grace time overflows an `Instant`.
    pub(super) end: OnceLock<Option<Instant>>,
    /// A reactor thread has aborted a connection at the end of the grace time. `Server::stop` reads
    /// this only after joining those threads, so `Relaxed` is enough.
    pub(super) has_expired: AtomicBool,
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
        let state = ServerState::new(options)?;
        let grace_period = Arc::new(GracePeriod::default());
        let reactor = options.reactor.clone().start_per_core(|_| {
            let core = Core {
                router: router.clone(),
                server: state.clone(),
                scheduler: Scheduler::new(1),
                grace_period: grace_period.clone(),
            };
            core.into_handler()
        })?;
        let address =
            listen(&reactor, address.as_ref(), &options.listener_config(&options.config))?;
        Ok(Self {
            reactor: Some(reactor),
            address,
            state,
            grace_period,
            fork_guard: ForkGuard::new(),
        })
    }

    /// Serves at one more address, with the same threads and limits, and returns it with the port or the name
    /// that was picked. It blocks only to resolve a host name.
    ///
    /// # Errors
    /// As for [`bind`](Self::bind).
    pub fn listen(&self, address: impl AsRef<str>) -> Result<Address> {
        self.listen_with(address, &self.state.options.config)
    }

    /// Like [`listen`](Self::listen), with other settings for that address's connections, such as TLS.
    ///
    /// # Errors
    /// As for `listen`, and for a bad setting.
    pub fn listen_with(&self, address: impl AsRef<str>, config: &Config) -> Result<Address> {
        let reactor = self.reactor.as_ref().expect("only a shutdown takes it");
        listen(reactor, address.as_ref(), &self.state.options.listener_config(config))
    }

    /// Where it was bound, with the port or the name that was picked.
    pub fn local_addr(&self) -> Address {
        self.address.clone()
    }

    /// Its counters now.
    pub fn stats(&self) -> ServerStats {
        self.monitor().stats()
    }

    /// A handle with which another thread can read its counters.
    pub fn monitor(&self) -> Monitor {
        Monitor(self.state.clone())
    }

    /// Stops listening, tells the clients, and blocks until the calls in flight are finished, deferred
    /// ones and streams included. Later calls fail with [`ShuttingDown`](crate::ErrorKind::ShuttingDown).
    ///
    /// # Errors
    /// [`DeadlineExceeded`](crate::ErrorKind::DeadlineExceeded) if calls were left after
    /// the [grace](ServerOptions::grace) time, or [`Transport`](crate::ErrorKind::Transport) if replies
    /// could not be delivered. In a forked child it stops nothing, and fails with `Transport` too.
    pub fn shutdown(mut self) -> Result<()> {
        self.stop(self.state.options.grace)
    }

    fn stop(&mut self, grace: Duration) -> Result<()> {
        let Some(reactor) = self.reactor.take() else { return Ok(()) };
        // Set first, so that the sessions' grace time ends before the reactor's. The reactor would close
        // the connections in order, which tells a client that its unanswered calls never ran.
        let grace_end = *self.grace_period.end.get_or_init(|| Instant::now().checked_add(grace));
        let closed = reactor.shutdown(grace);
        self.fork_guard.check()?;
        if self.grace_period.has_expired.load(Relaxed) {
            return Err(self.state.options.grace_expired_error());
        }
        while self.state.load.has_one_way_calls() {
            if grace_end.is_some_and(|end| end <= Instant::now()) {
                return Err(self.state.options.grace_expired_error());
            }
            std::thread::sleep(SHUTDOWN_CHECK_INTERVAL);
        }
        Ok(closed?)
    }
}

fn listen(reactor: &Reactor<ConnSlot>, address: &str, config: &Config) -> Result<Address> {
    Ok(reactor.listen_with(address, config, Placement::Spread, ConnSlot::default)?)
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
