//! The async server: accepting, and shutting down.

use std::fmt;
use std::future::{pending, poll_fn};
use std::pin::pin;
use std::sync::Arc;
use std::task::{Poll, ready};

use ringway::tokio::Listener;
use ringway::{Address, Config};
use tokio::runtime::{Handle, RuntimeFlavor};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tower_service::Service;

use super::acceptor::Acceptor;
use super::conn_driver::ConnDriver;
use super::connection::serve_connection;
use super::shutdown::Shutdown;
use super::wait::{now, yield_now};
use super::watchdog::Watchdog;
use crate::error::{BoxError, Error, ErrorKind, Result};
use crate::outgoing::{Body, Response};
use crate::server::scheduler::Scheduler;
use crate::server::state::ServerState;
use crate::server::{Call, Monitor, ServerOptions};

/// Serves a [`Service`], such as a [`Router`](super::Router), with a task for each call that needs one.
///
/// Each call gets a clone of the service, and waits for that to be ready. Its future is dropped when
/// the client cancels or leaves, or at its deadline. The errors of tower's timeout and load-shed layers reach the
/// caller as [`DeadlineExceeded`](ErrorKind::DeadlineExceeded) and [`Overloaded`](ErrorKind::Overloaded), and any other
/// that is not this crate's as an [application's](crate::Error::application), with code 0. A panic fails that call alone.
///
/// A call's first poll may be made in its connection's task, so an answer that is ready at once costs no
/// task. On a runtime with several threads that is done only for methods that have been quick. If such a
/// call keeps its thread after all, another task takes the connection over within about 2 ms.
pub struct Server {
    /// There is at least one.
    listeners: Vec<Listener>,
    state: Arc<ServerState>,
}

impl Server {
    /// Listens at `address`. Clients wait until it serves. Cancelling it leaves nothing behind.
    ///
    /// # Errors
    /// What [`Listener::bind`] gave, in [`Error::transport`](crate::Error::transport).
    pub async fn bind(address: impl AsRef<str>) -> Result<Self> {
        Self::bind_with(address, &ServerOptions::default()).await
    }

    /// Like [`bind`](Self::bind), with settings.
    ///
    /// # Errors
    /// As for `bind`, and for a bad setting.
    pub async fn bind_with(address: impl AsRef<str>, options: &ServerOptions) -> Result<Self> {
        let mut server = Self { listeners: Vec::new(), state: ServerState::new(options)? };
        server.listen(address).await?;
        Ok(server)
    }

    /// Listens at one more address, under the same limits, and returns it with the port or the name that was picked.
    ///
    /// # Errors
    /// As for [`bind`](Self::bind).
    pub async fn listen(&mut self, address: impl AsRef<str>) -> Result<Address> {
        let config = self.state.options.config.clone();
        self.listen_with(address, &config).await
    }

    /// Like [`listen`](Self::listen), with other settings for that address's connections, such as TLS.
    ///
    /// # Errors
    /// As for `listen`, and for a bad setting.
    pub async fn listen_with(
        &mut self,
        address: impl AsRef<str>,
        config: &Config,
    ) -> Result<Address> {
        let listener =
            Listener::bind_with(address, &self.state.options.listener_config(config)).await?;
        let address = listener.local_addr();
        self.listeners.push(listener);
        Ok(address)
    }

    /// Where it was bound, with the port or the name that was picked.
    pub fn local_addr(&self) -> Address {
        self.listeners[0].local_addr()
    }

    /// A handle with which another task can read its counters while it serves.
    pub fn monitor(&self) -> Monitor {
        Monitor(self.state.clone())
    }

    /// Serves for ever. Cancelling it aborts every connection and every call.
    ///
    /// # Errors
    /// [`Transport`](crate::ErrorKind::Transport) if the device of its last listener is removed, or the runtime that
    /// it was bound in has shut down.
    pub async fn serve<S, B>(self, service: S) -> Result<()>
    where
        S: Service<Call, Response = Response<B>, Error: Into<BoxError>, Future: Send>,
        S: Clone + Send + 'static,
        B: Body + 'static,
    {
        self.serve_with_shutdown(service, pending()).await
    }

    /// Serves until `signal` is ready, and then shuts down as the reactor's
    /// [`shutdown`](crate::Server::shutdown) does. Cancelling it aborts every connection and every call.
    ///
    /// # Errors
    /// As for [`serve`](Self::serve) and for that `shutdown`; [`Internal`](ErrorKind::Internal) if the
    /// service's `clone` panicked meanwhile.
    pub async fn serve_with_shutdown<S, B>(
        self,
        service: S,
        signal: impl Future<Output = ()>,
    ) -> Result<()>
    where
        S: Service<Call, Response = Response<B>, Error: Into<BoxError>, Future: Send>,
        S: Clone + Send + 'static,
        B: Body + 'static,
    {
        let mut signal = pin!(signal);
        let mut connections = JoinSet::new();
        let (shutdown_tx, shutdown_rx) = watch::channel(None);
        let grace = self.state.options.grace;
        let has_one_thread = Handle::current().runtime_flavor() == RuntimeFlavor::CurrentThread;
        let watchdog = (!has_one_thread).then(Watchdog::default);
        let scheduler = Scheduler::new(Handle::current().metrics().num_workers());
        let tasks = &mut connections;
        let mut acceptor = Acceptor::new(self.listeners, self.state);
        // This future owns the listeners, so they are closed as soon as it ends.
        let accept_loop = poll_fn(move |cx| {
            if signal.as_mut().poll(cx).is_ready() {
                return Poll::Ready(Ok(()));
            }
            // Free the tasks of connections that have ended.
            while let Poll::Ready(Some(_)) = tasks.poll_join_next(cx) {}
            if let Some((conn, admitted)) = ready!(acceptor.poll_accept(cx))? {
                let driver = ConnDriver::new(
                    conn,
                    service.clone(),
                    admitted,
                    scheduler.clone(),
                    shutdown_rx.clone(),
                    watchdog.clone(),
                );
                tasks.spawn(serve_connection(Box::new(driver), shutdown_rx.clone()));
            }
            yield_now(cx)
        });
        let mut outcome = accept_loop.await;
        shutdown_tx.send_replace(Some(Shutdown { grace_end: now().checked_add(grace) }));
        while let Some(joined) = connections.join_next().await {
            let served = joined.unwrap_or_else(|_| {
                let text = "a connection's task panicked, and its calls were not finished";
                Err(Error::new(ErrorKind::Internal, text))
            });
            outcome = outcome.and(served);
        }
        outcome
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Server").field(&self.local_addr()).finish()
    }
}
