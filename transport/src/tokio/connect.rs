//! The constructors of [`Connection`]. They are not in `connection.rs` because `pair` uses [`Listener`],
//! which itself produces connections.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;

use super::connection::Connection;
use super::listener::Listener;
use super::runtime::run_blocking;
use super::task_waiter::TaskWaiter;
use crate::api::Connecting;
use crate::config::{Config, Wait};
use crate::conn::{Interest, Waiter};
use crate::error::{Error, Result};
use crate::sys::linux::poll::EventFd;

/// Raises its eventfd when it is dropped, which tells a blocking thread to give up.
struct CancelOnDrop(Arc<EventFd>);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        self.0.raise();
    }
}

impl Connection {
    /// Connects to a listener. Host names are resolved off the runtime.
    ///
    /// Cancelling gives the attempt up.
    ///
    /// # Errors
    /// As for the blocking [`connect`](crate::Connection::connect).
    pub async fn connect(address: impl AsRef<str>) -> Result<Self> {
        Self::connect_with(address, &Config::default()).await
    }

    /// Like [`connect`](Self::connect), with settings.
    /// Cancelling it is like cancelling `connect`.
    ///
    /// # Errors
    /// As for `connect`.
    pub async fn connect_with(address: impl AsRef<str>, config: &Config) -> Result<Self> {
        let mut connecting = Connecting::start_with(address, config)?;
        let mut waiter = TaskWaiter::new(Waiter::new(Wait::Sleep, 0));
        let connected = poll_fn(|context| {
            waiter.poll(context, &mut connecting, Interest::READABLE, Connecting::try_wait)
        });
        let connection = connected.await?;
        // `waiter` keeps the runtime's poller alive, so this needs no further file descriptor.
        Self::register(connection)
    }

    /// Makes two connected ends, as the blocking [`pair`](crate::Connection::pair) does. Cancel safe.
    ///
    /// # Errors
    /// As for the blocking `pair`.
    pub async fn pair(address: impl AsRef<str>) -> Result<(Self, Self)> {
        Self::pair_with(address, &Config::default()).await
    }

    /// Like [`pair`](Self::pair), with the same settings for both ends. Cancel safe.
    ///
    /// # Errors
    /// As for `pair`.
    pub async fn pair_with(address: impl AsRef<str>, config: &Config) -> Result<(Self, Self)> {
        let listener = Listener::bind_with(address, config).await?;
        let mut client = std::pin::pin!(Self::connect_with(listener.local_addr(), config));
        let mut server = None;
        let client = poll_fn(|context| {
            if server.is_none()
                && let Poll::Ready(accepted) = listener.poll_accept(context)
            {
                server = Some(accepted?);
            }
            client.as_mut().poll(context)
        });
        let client = client.await?;
        let Some(server) = server else {
            return Err(Error::invalid("another listener answered at the pair's address"));
        };
        Ok((client, server))
    }

    /// Connects two peers, as the blocking [`rendezvous`](crate::Connection::rendezvous) does, on one
    /// of the runtime's blocking threads.
    ///
    /// Cancelling gives the attempt up, and frees `local` soon after.
    ///
    /// # Errors
    /// As for the blocking `rendezvous`.
    pub async fn rendezvous(local: impl AsRef<str>, remote: impl AsRef<str>) -> Result<Self> {
        Self::rendezvous_with(local, remote, &Config::default()).await
    }

    /// Like [`rendezvous`](Self::rendezvous), with settings.
    /// Cancelling it is like cancelling `rendezvous`.
    ///
    /// # Errors
    /// As for `rendezvous`.
    pub async fn rendezvous_with(
        local: impl AsRef<str>,
        remote: impl AsRef<str>,
        config: &Config,
    ) -> Result<Self> {
        let local = local.as_ref().to_owned();
        let remote = remote.as_ref().to_owned();
        let config = config.clone();
        let cancel = EventFd::new()?;
        let _cancel_on_drop = CancelOnDrop(cancel.clone());
        let rendezvous =
            move || crate::Connection::rendezvous_until(&local, &remote, &config, Some(cancel));
        Self::register(run_blocking(rendezvous).await?)
    }
}
