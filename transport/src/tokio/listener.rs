//! Async listening. The runtime watches the blocking listener's file descriptor, which is readable while a
//! request waits.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use super::connection::Connection;
use super::registered::Registered;
use super::runtime::{run_blocking, with_timeout};
use crate::address::Address;
use crate::backend::Credentials;
use crate::config::Config;
use crate::error::{Error, ErrorKind, Result};

/// The async counterpart of [`Listener`](crate::Listener). Several tasks may accept at once.
pub struct Listener {
    registered: Registered<crate::Listener>,
    /// Whether the `Stream` has yielded its final error.
    has_stream_ended: bool,
}

impl Listener {
    /// Listens at an [`Address`]. A host name is resolved off the runtime. Cancel safe.
    ///
    /// # Errors
    /// As for the blocking [`bind`](crate::Listener::bind).
    pub async fn bind(address: impl AsRef<str>) -> Result<Self> {
        Self::bind_with(address, &Config::default()).await
    }

    /// Like [`bind`](Self::bind), with settings for every connection that it accepts. Cancel safe.
    ///
    /// # Errors
    /// As for `bind`, and for a bad setting.
    pub async fn bind_with(address: impl AsRef<str>, config: &Config) -> Result<Self> {
        let address: Address = address.as_ref().parse()?;
        let config = config.clone();
        let needs_lookup = address.host().is_some() && address.socket_addr().is_none();
        let bind = move || crate::Listener::bind_with(address, &config);
        let listener = if needs_lookup { run_blocking(bind).await? } else { bind()? };
        listener.try_into()
    }

    /// Where it listens, with the port or the name that was picked.
    pub fn local_addr(&self) -> Address {
        self.inner().local_addr()
    }

    /// Waits for the next client, and accepts it. Cancel safe: no client is lost.
    ///
    /// # Errors
    /// As for the blocking [`accept`](crate::Listener::accept), and [`Closed`](ErrorKind::Closed) once
    /// the runtime that it was made in has shut down.
    pub async fn accept(&self) -> Result<Connection> {
        self.wait_for(Self::try_accept).await
    }

    /// Like [`accept`](Self::accept), but gives `None` in place of waiting.
    ///
    /// # Errors
    /// As for `accept`.
    pub fn try_accept(&self) -> Result<Option<Connection>> {
        self.inner().try_accept()?.map(Connection::register).transpose()
    }

    /// Like [`accept`](Self::accept), but waits for at most `timeout`. Cancel safe.
    ///
    /// # Errors
    /// As for `accept`, and [`TimedOut`](crate::ErrorKind::TimedOut).
    pub async fn accept_timeout(&self, timeout: Duration) -> Result<Connection> {
        with_timeout(timeout, self.accept()).await
    }

    /// [`accept`](Self::accept), for a hand-written future. Only the last waker is woken.
    pub fn poll_accept(&self, context: &mut Context<'_>) -> Poll<Result<Connection>> {
        loop {
            let mut ready_guard = ready!(self.registered.poll_readable(context))?;
            match self.try_accept().transpose() {
                Some(accepted) => return Poll::Ready(accepted),
                None => ready_guard.clear_ready(),
            }
        }
    }

    /// Waits for the next client, and shows its request before it is answered. Cancel safe: no client
    /// is lost.
    ///
    /// # Errors
    /// As for [`accept`](Self::accept).
    pub async fn request(&self) -> Result<Request> {
        self.wait_for(Self::try_request).await
    }

    /// Like [`request`](Self::request), but gives `None` in place of waiting.
    ///
    /// # Errors
    /// As for [`accept`](Self::accept).
    pub fn try_request(&self) -> Result<Option<Request>> {
        Ok(self.inner().try_request()?.map(Request))
    }

    /// Like [`request`](Self::request), but waits for at most `timeout`. Cancel safe.
    ///
    /// # Errors
    /// As for [`accept_timeout`](Self::accept_timeout).
    pub async fn request_timeout(&self, timeout: Duration) -> Result<Request> {
        with_timeout(timeout, self.request()).await
    }

    /// Repeats `attempt` whenever the listener is readable, until it returns a value or an error.
    async fn wait_for<T>(&self, attempt: impl Fn(&Self) -> Result<Option<T>>) -> Result<T> {
        loop {
            tokio::task::coop::consume_budget().await;
            let mut ready_guard = self.registered.readable().await?;
            match attempt(self).transpose() {
                Some(result) => return result,
                None => ready_guard.clear_ready(),
            }
        }
    }

    fn inner(&self) -> &crate::Listener {
        self.registered.get()
    }
}

/// The conversion panics outside a runtime, as tokio's own conversions do.
impl TryFrom<crate::Listener> for Listener {
    type Error = Error;

    fn try_from(listener: crate::Listener) -> Result<Self> {
        listener.bound.fork_generation.check()?;
        Registered::new(listener).map(|registered| Self { registered, has_stream_ended: false })
    }
}

/// The connections that it accepts. It ends only after [`DeviceRemoved`](ErrorKind::DeviceRemoved),
/// [`Forked`](ErrorKind::Forked) or [`Closed`](ErrorKind::Closed).
impl futures_core::Stream for Listener {
    type Item = Result<Connection>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        if self.has_stream_ended {
            return Poll::Ready(None);
        }
        let accepted = ready!(self.poll_accept(context));
        self.has_stream_ended = accepted.as_ref().is_err_and(|error| match error.kind() {
            // These end the stream only if they are the listener's own, and so keep it ready for ever.
            ErrorKind::DeviceRemoved | ErrorKind::Forked => self.inner().bound.is_ready(),
            kind => kind == ErrorKind::Closed,
        });
        Poll::Ready(Some(accepted))
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.inner().fmt(f)
    }
}

/// The counterpart of [`Request`](crate::Request) that accepts to an async connection. No call waits, and
/// dropping it refuses the client.
#[derive(Debug)]
pub struct Request(crate::Request);

impl Request {
    /// Exactly the bytes that the client set with [`Config::user_data`].
    pub fn user_data(&self) -> &[u8] {
        self.0.user_data()
    }

    /// The client's address; see [`Info::peer_addr`](crate::Info::peer_addr).
    pub fn peer_addr(&self) -> &Address {
        self.0.peer_addr()
    }

    /// Who the client is, on shared memory; see [`Info::peer_credentials`](crate::Info::peer_credentials).
    pub fn peer_credentials(&self) -> Option<Credentials> {
        self.0.peer_credentials()
    }

    /// The client's certificates; see [`Info::peer_certificates`](crate::Info::peer_certificates).
    pub fn peer_certificates(&self) -> &[Vec<u8>] {
        self.0.peer_certificates()
    }

    /// Gives this connection other settings than the listener's.
    #[must_use]
    pub fn config(self, config: &Config) -> Self {
        Self(self.0.config(config))
    }

    /// Accepts the client.
    ///
    /// # Errors
    /// As for the blocking [`accept`](crate::Request::accept).
    pub fn accept(self) -> Result<Connection> {
        self.accept_with(&[])
    }

    /// Accepts the client, with a reply.
    ///
    /// # Errors
    /// As for the blocking [`accept_with`](crate::Request::accept_with).
    pub fn accept_with(self, reply: &[u8]) -> Result<Connection> {
        Connection::register(self.0.accept_with(reply)?)
    }

    /// Rejects the client, with a reason.
    ///
    /// # Errors
    /// As for the blocking [`reject`](crate::Request::reject).
    pub fn reject(self, reason: &[u8]) -> Result<()> {
        self.0.reject(reason)
    }
}
