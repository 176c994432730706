//! The async server: accepting, and shutting down.

use std::fmt;
use std::future::{pending, poll_fn};
use std::pin::pin;
use std::task::{Context, Poll, ready};

use ringway::Address;
use ringway::tokio::{Connection, Listener};
use tokio::runtime::{Handle, RuntimeFlavor};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tower_service::Service;

use super::call_task::BoxError;
use super::connection::serve_connection;
use super::shutdown::Shutdown;
use super::wait::{now, yield_now};
use super::watchdog::Watchdog;
use crate::error::{Error, ErrorKind, Result};
use crate::outgoing::{Body, Response};
use crate::server::{Call, ServerOptions};

/// Serves a [`Service`], such as a [`Router`](super::Router), with a task for each call that needs one.
///
/// Each call gets a clone of the service, and waits for that to be ready. Its future is dropped when
/// the client cancels or leaves, or at its deadline. An error that is not this crate's reaches the
/// caller as an [application's](crate::Error::application), with code 0. A panic fails that call alone.
///
/// A call's first poll may be made in its connection's task, so an answer that is ready at once costs no
/// task. On a runtime with several threads that is done only for methods that have been quick. If such a
/// call keeps its thread after all, another task takes the connection over within about 2 ms.
pub struct Server {
    listener: Listener,
    options: ServerOptions,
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
        options.check()?;
        let listener = Listener::bind_with(address, &options.config).await?;
        Ok(Self { listener, options: options.clone() })
    }

    /// Where it listens, with the port or the name that was picked.
    pub fn local_addr(&self) -> Address {
        self.listener.local_addr()
    }

    /// Serves for ever. Cancelling it aborts every connection and every call.
    ///
    /// # Errors
    /// [`Transport`](crate::ErrorKind::Transport) if the listener's device is removed, or the runtime that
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
        let grace = self.options.grace;
        let has_one_thread = Handle::current().runtime_flavor() == RuntimeFlavor::CurrentThread;
        let watchdog = (!has_one_thread).then(Watchdog::default);
        let tasks = &mut connections;
        // This future owns `self`, so the listener is closed as soon as it ends.
        let accept_loop = poll_fn(move |cx| {
            if signal.as_mut().poll(cx).is_ready() {
                return Poll::Ready(Ok(()));
            }
            // Free the tasks of connections that have ended.
            while let Poll::Ready(Some(_)) = tasks.poll_join_next(cx) {}
            let conn = ready!(self.poll_accept(cx))?;
            tasks.spawn(serve_connection(
                conn,
                service.clone(),
                self.options.clone(),
                shutdown_rx.clone(),
                watchdog.clone(),
            ));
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

    /// Fails only if the listener has ended. Any other error is logged, and accepting goes on.
    fn poll_accept(&self, cx: &mut Context<'_>) -> Poll<Result<Connection>> {
        match ready!(self.listener.poll_accept(cx)) {
            Ok(conn) => return Poll::Ready(Ok(conn)),
            Err(error) => {
                use ringway::ErrorKind::{Closed, DeviceRemoved, Forked};
                if matches!(error.kind(), Closed | DeviceRemoved | Forked) {
                    return Poll::Ready(Err(error.into()));
                }
                tracing::warn!(%error, "cannot accept a client");
            }
        }
        yield_now(cx)
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Server").field(&self.local_addr()).finish()
    }
}
