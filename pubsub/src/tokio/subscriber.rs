//! The async subscriber: the blocking one's `try_recv`, repeated when its descriptor is readable.

use std::future::poll_fn;
use std::os::fd::OwnedFd;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use ringway::{Error, Result, TryRecv};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::unblock;
use crate::{Delivery, Sample, SubscriberOptions};

/// The async form of [`Subscriber`](crate::Subscriber). It is woken by the runtime that it was made in.
#[derive(Debug)]
pub struct Subscriber {
    inner: crate::Subscriber,
    /// A duplicate of the blocking subscriber's descriptor.
    readiness: AsyncFd<OwnedFd>,
    /// Whether the `Stream` has yielded the error that ended the last subscription.
    has_stream_failed: bool,
}

impl Subscriber {
    /// Subscribes to the topics that start with `prefix`, as the blocking
    /// [`connect`](crate::Subscriber::connect) does.
    ///
    /// # Errors
    /// As for the blocking `connect`.
    pub async fn connect(
        address: impl AsRef<str>,
        prefix: &str,
        delivery: Delivery,
    ) -> Result<Self> {
        Self::connect_with(address, prefix, delivery, &SubscriberOptions::default()).await
    }

    /// Like [`connect`](Self::connect), with a name, reconnecting or other settings.
    ///
    /// # Errors
    /// As for `connect`, and for a bad setting.
    pub async fn connect_with(
        address: impl AsRef<str>,
        prefix: &str,
        delivery: Delivery,
        options: &SubscriberOptions,
    ) -> Result<Self> {
        let mut subscriber =
            Self::try_from(crate::Subscriber::without_publisher(delivery, options)?)?;
        subscriber.add(address, prefix).await?;
        Ok(subscriber)
    }

    /// Follows one more publisher, as the blocking [`add`](crate::Subscriber::add) does. If this is
    /// cancelled, it is not followed.
    ///
    /// # Errors
    /// As for [`connect`](Self::connect).
    pub async fn add(&mut self, address: impl AsRef<str>, prefix: &str) -> Result<usize> {
        let target = self.inner.target(address.as_ref(), prefix)?;
        let mut retry = target.retry();
        let conn = loop {
            let attempt = target.clone();
            match unblock(move || attempt.connect_once()).await {
                Ok(conn) => break conn,
                Err(error) => tokio::time::sleep(retry.delay_after(&error).ok_or(error)?).await,
            }
        };
        self.has_stream_failed = false;
        self.inner.add_connected(target, conn)
    }

    /// Waits for the next sample. `None` means that every publisher has closed. Cancel safe: a receive that
    /// is cancelled has consumed nothing.
    ///
    /// # Errors
    /// As for the blocking [`recv`](crate::Subscriber::recv).
    pub async fn recv(&mut self) -> Result<Option<Sample>> {
        poll_fn(|context| self.poll_recv(context)).await
    }

    /// Like [`recv`](Self::recv), but never waits.
    ///
    /// # Errors
    /// As for `recv`.
    pub fn try_recv(&mut self) -> Result<TryRecv<Sample>> {
        self.inner.try_recv()
    }

    /// Like [`recv`](Self::recv), but waits for at most `timeout`. Cancel safe.
    ///
    /// # Errors
    /// As for `recv`, and [`TimedOut`](ringway::ErrorKind::TimedOut).
    pub async fn recv_timeout(&mut self, timeout: Duration) -> Result<Option<Sample>> {
        match tokio::time::timeout(timeout, self.recv()).await {
            Ok(received) => received,
            // The runtime may not have seen the descriptor's last event yet.
            Err(_) => self.inner.recv_timeout(Duration::ZERO),
        }
    }

    /// [`recv`](Self::recv), for a hand-written future. Only the last waker is woken.
    pub fn poll_recv(&mut self, context: &mut Context<'_>) -> Poll<Result<Option<Sample>>> {
        loop {
            let mut guard = ready!(self.readiness.poll_read_ready(context))?;
            match self.inner.try_recv()? {
                TryRecv::Empty => guard.clear_ready(),
                found => return Poll::Ready(Ok(found.message())),
            }
        }
    }
}

/// The conversion panics outside a runtime, as tokio's own conversions do.
impl TryFrom<crate::Subscriber> for Subscriber {
    type Error = Error;

    fn try_from(mut inner: crate::Subscriber) -> Result<Self> {
        let descriptor = inner.descriptor()?.try_clone_to_owned()?;
        #[allow(
            deprecated,
            reason = "its successor is not in tokio 1.49, and an `OwnedFd` is safe with it"
        )]
        let readiness = AsyncFd::with_interest(descriptor, Interest::READABLE)?;
        Ok(Self { inner, readiness, has_stream_failed: false })
    }
}

/// It ends when every subscription has. The failure of each is one item.
impl futures_core::Stream for Subscriber {
    type Item = Result<Sample>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        if self.has_stream_failed {
            return Poll::Ready(None);
        }
        let received = ready!(self.poll_recv(context));
        self.has_stream_failed = received.is_err() && self.inner.has_ended();
        Poll::Ready(received.transpose())
    }
}
