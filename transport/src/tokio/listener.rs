//! Async listening.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use super::registered::Registered;
use super::{Blocked, Connection, within};
use crate::address::Address;
use crate::config::Config;
use crate::error::{Error, ErrorKind, Result};

/// The async twin of [`Listener`](crate::Listener). Several tasks may accept at once.
pub struct Listener {
    watched: Registered<crate::Listener>,
    /// As a `Stream`, it has given its last error.
    ended: bool,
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
        let (address, config) = (address.as_ref().parse::<Address>()?, config.clone());
        let named = address.host().is_some() && address.socket_addr().is_none();
        let bind = move || crate::Listener::bind_with(address, &config);
        if named { tokio::task::spawn_blocking(bind).await.outcome() } else { bind() }?.try_into()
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
        self.next(Self::try_accept).await
    }

    /// Like [`accept`](Self::accept), but gives `None` in place of waiting.
    ///
    /// # Errors
    /// As for `accept`.
    pub fn try_accept(&self) -> Result<Option<Connection>> {
        self.inner().try_accept()?.map(Connection::prepared).transpose()
    }

    /// Like [`accept`](Self::accept), but waits for at most `timeout`. Cancel safe.
    ///
    /// # Errors
    /// As for `accept`, and [`TimedOut`](crate::ErrorKind::TimedOut).
    pub async fn accept_timeout(&self, timeout: Duration) -> Result<Connection> {
        within(timeout, self.accept()).await
    }

    /// [`accept`](Self::accept), for a future of one's own. Only the last waker is woken.
    pub fn poll_accept(&self, context: &mut Context<'_>) -> Poll<Result<Connection>> {
        loop {
            let mut news = ready!(self.watched.poll_readable(context))?;
            match self.try_accept().transpose() {
                Some(accepted) => return Poll::Ready(accepted),
                None => news.clear_ready(),
            }
        }
    }

    /// Waits for the next client, and shows its request before it is answered. Cancel safe: no client
    /// is lost.
    ///
    /// # Errors
    /// As for [`accept`](Self::accept).
    pub async fn request(&self) -> Result<Request> {
        self.next(Self::try_request).await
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
        within(timeout, self.request()).await
    }

    async fn next<T>(&self, take: impl Fn(&Self) -> Result<Option<T>>) -> Result<T> {
        loop {
            tokio::task::coop::consume_budget().await;
            let mut news = self.watched.readable().await?;
            match take(self).transpose() {
                Some(taken) => return taken,
                None => news.clear_ready(),
            }
        }
    }

    fn inner(&self) -> &crate::Listener {
        self.watched.get()
    }
}

/// It panics outside a runtime, as tokio's own conversions do.
impl TryFrom<crate::Listener> for Listener {
    type Error = Error;

    fn try_from(listener: crate::Listener) -> Result<Self> {
        listener.bound.fork_generation.check()?;
        Registered::new(listener).map(|watched| Self { watched, ended: false })
    }
}

/// The connections that it accepts. It ends only after [`DeviceRemoved`](ErrorKind::DeviceRemoved),
/// [`Forked`](ErrorKind::Forked) or [`Closed`](ErrorKind::Closed).
impl futures_core::Stream for Listener {
    type Item = Result<Connection>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        if self.ended {
            return Poll::Ready(None);
        }
        let accepted = ready!(self.poll_accept(context));
        self.ended = accepted.as_ref().is_err_and(|error| match error.kind() {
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

/// The twin of [`Request`](crate::Request) that accepts to an async connection. No call waits, and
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

    /// Gives this connection other settings than the listener's.
    #[must_use]
    pub fn config(self, config: &Config) -> Self {
        Self(self.0.config(config))
    }

    /// Says yes.
    ///
    /// # Errors
    /// As for the blocking [`accept`](crate::Request::accept).
    pub fn accept(self) -> Result<Connection> {
        self.accept_with(&[])
    }

    /// Says yes, with a reply.
    ///
    /// # Errors
    /// As for the blocking [`accept_with`](crate::Request::accept_with).
    pub fn accept_with(self, reply: &[u8]) -> Result<Connection> {
        Connection::prepared(self.0.accept_with(reply)?)
    }

    /// Says no, with a reason.
    ///
    /// # Errors
    /// As for the blocking [`reject`](crate::Request::reject).
    pub fn reject(self, reason: &[u8]) -> Result<()> {
        self.0.reject(reason)
    }
}
