//! Async listening.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::io::unix::AsyncFd;

use super::gate::{Raw, register};
use super::{Blocked, Connection, within};
use crate::address::Address;
use crate::config::Config;
use crate::error::{Context as _, Error, Result};

/// The async twin of [`Listener`](crate::Listener). Several tasks may accept at once.
pub struct Listener(AsyncFd<Raw<crate::Listener>>);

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
        let named = address.host().is_some() && address.literal().is_none();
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
    /// As for the blocking [`accept`](crate::Listener::accept).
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
            let mut news = ready!(self.0.poll_read_ready(context)).cannot("wait in the runtime")?;
            match self.try_accept().transpose() {
                Some(accepted) => return Poll::Ready(accepted),
                None => news.clear_ready(),
            }
        }
    }

    /// Waits for the next client, and shows its request before it is answered. No call of the request
    /// blocks, and what it accepts converts with `into`. Cancel safe: no client is lost.
    ///
    /// # Errors
    /// As for [`accept`](Self::accept).
    pub async fn request(&self) -> Result<crate::Request> {
        self.next(Self::try_request).await
    }

    /// Like [`request`](Self::request), but gives `None` in place of waiting.
    ///
    /// # Errors
    /// As for [`accept`](Self::accept).
    pub fn try_request(&self) -> Result<Option<crate::Request>> {
        self.inner().try_request()
    }

    async fn next<T>(&self, take: impl Fn(&Self) -> Result<Option<T>>) -> Result<T> {
        loop {
            tokio::task::coop::consume_budget().await;
            let mut news = self.0.readable().await.cannot("wait in the runtime")?;
            match take(self).transpose() {
                Some(taken) => return taken,
                None => news.clear_ready(),
            }
        }
    }

    fn inner(&self) -> &crate::Listener {
        &self.0.get_ref().0
    }
}

/// It panics outside a runtime, as tokio's own conversions do.
impl TryFrom<crate::Listener> for Listener {
    type Error = Error;

    fn try_from(listener: crate::Listener) -> Result<Self> {
        register(listener).map(Self)
    }
}

/// The connections that it accepts, without end.
impl futures_core::Stream for Listener {
    type Item = Result<Connection>;

    fn poll_next(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.poll_accept(context).map(Some)
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.inner().fmt(f)
    }
}
