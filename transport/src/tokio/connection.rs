//! An async connection: both halves in one.

use std::fmt;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use super::gate::Gate;
use super::outbound::Outbound;
use super::receiver::Inbound;
use super::{Blocked, Listener, ReceiveHalf, Receiver, SendHalf, Sender};
use crate::api::{Connecting, Message, MessageRef, Preview, Slot};
use crate::config::{Config, Wait};
use crate::conn::{Interest, TryRecv};
use crate::error::Result;
use crate::stats::Stats;
use crate::sys::linux::poll::EventFd;
use crate::timeout::Timeout;

/// The async twin of [`Connection`](crate::Connection), with the same contract. Dropping it never
/// blocks, and what was sent is still delivered.
pub struct Connection {
    pub(super) outbound: Outbound,
    pub(super) inbound: Inbound,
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

    /// Like [`connect`](Self::connect), cancelling included, with settings.
    ///
    /// # Errors
    /// As for `connect`.
    pub async fn connect_with(address: impl AsRef<str>, config: &Config) -> Result<Self> {
        let (mut connecting, mut gate) =
            (Connecting::start_with(address, config)?, Gate::new(Wait::Sleep));
        let made = poll_fn(|context| {
            gate.poll(context, &mut connecting, Interest::READABLE, Connecting::try_wait)
        });
        let made = made.await?;
        drop((gate, connecting));
        Self::prepared(made)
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
        let stranger = || crate::Error::invalid("another listener answered at the pair's address");
        Ok((client, server.ok_or_else(stranger)?))
    }

    /// Connects two equals, as the blocking [`rendezvous`](crate::Connection::rendezvous) does, on one
    /// of the runtime's blocking threads.
    ///
    /// Cancelling gives the attempt up, and frees `local` soon after.
    ///
    /// # Errors
    /// As for the blocking `rendezvous`.
    pub async fn rendezvous(local: impl AsRef<str>, remote: impl AsRef<str>) -> Result<Self> {
        Self::rendezvous_with(local, remote, &Config::default()).await
    }

    /// Like [`rendezvous`](Self::rendezvous), cancelling included, with settings.
    ///
    /// # Errors
    /// As for `rendezvous`.
    pub async fn rendezvous_with(
        local: impl AsRef<str>,
        remote: impl AsRef<str>,
        config: &Config,
    ) -> Result<Self> {
        struct Cancel(Arc<EventFd>);
        impl Drop for Cancel {
            fn drop(&mut self) {
                self.0.raise();
            }
        }
        let (local, remote) = (local.as_ref().to_owned(), remote.as_ref().to_owned());
        let (config, signal) = (config.clone(), EventFd::new()?);
        let _cancel = Cancel(signal.clone());
        let meet =
            move || crate::Connection::rendezvous_until(&local, &remote, &config, Some(signal));
        Self::prepared(tokio::task::spawn_blocking(meet).await.outcome()?)
    }

    /// Converts, and takes both halves' descriptors at once.
    pub(super) fn prepared(connection: crate::Connection) -> Result<Self> {
        let mut twin = Self::from(connection);
        let prepared = twin.inbound.gate.prepare().and_then(|()| twin.outbound.gate.prepare());
        prepared.inspect_err(|_| twin.outbound.tx.end.abort()).map(|()| twin)
    }

    async_sending_calls!();
    async_receiving_calls!();

    /// The counters of both halves.
    pub fn stats(&self) -> Stats {
        self.inbound.rx.add_stats(self.outbound.tx.stats())
    }

    /// Lends the two halves, to send and receive at once, or to send while a message is borrowed.
    #[inline]
    pub fn split(&mut self) -> (SendHalf<'_>, ReceiveHalf<'_>) {
        (SendHalf { outbound: &mut self.outbound }, ReceiveHalf { inbound: &mut self.inbound })
    }

    /// Gives the two halves away, for two tasks.
    pub fn into_split(self) -> (Sender, Receiver) {
        (Sender { outbound: self.outbound }, Receiver { inbound: self.inbound })
    }

    /// Finishes sending, discards input, and waits until the peer can read everything without us. If
    /// it is cancelled, delivery goes on in the background, within the linger time.
    ///
    /// # Errors
    /// As for the blocking [`close`](crate::Connection::close).
    pub async fn close(self) -> Result<()> {
        drop(self.inbound);
        self.outbound.close(None).await
    }

    /// Like [`close`](Self::close), cancelling included, but gives up after `timeout`.
    ///
    /// # Errors
    /// As for `close`.
    pub async fn close_timeout(self, timeout: Duration) -> Result<()> {
        drop(self.inbound);
        self.outbound.close(Some(timeout)).await
    }

    /// Ends the connection at once; see the blocking [`abort`](crate::Connection::abort).
    pub fn abort(self) {
        self.outbound.tx.end.abort();
    }
}

/// It needs no runtime. Each half belongs to the one in which it first waits.
impl From<crate::Connection> for Connection {
    fn from(connection: crate::Connection) -> Self {
        Self { outbound: Outbound::new(connection.tx), inbound: Inbound::new(connection.rx) }
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Connection").field(&self.info().peer_addr).finish()
    }
}
