//! The async publisher: the blocking one's `try_` calls, repeated when its thread wakes the task.

use std::future::poll_fn;
use std::task::Poll;
use std::time::Duration;

use ringway::{Address, ErrorKind, Pool, Result, SharedBuf};

use super::unblock;
use crate::deadline::Deadline;
use crate::publisher::{MAX_SMALL_SAMPLE, check_len};
use crate::text::check_topic;
use crate::{Monitor, PublisherOptions, SubscriberStatus};

/// The async form of [`Publisher`](crate::Publisher). Each call that publishes is cancel safe: if it is
/// cancelled, no subscriber gets the sample.
///
/// Dropping it closes it on one of the runtime's blocking threads, for which the runtime's shutdown waits.
#[derive(Debug)]
pub struct Publisher {
    /// `None` only while it is being closed or dropped.
    inner: Option<crate::Publisher>,
}

impl Publisher {
    /// Listens for subscribers at an [`Address`].
    ///
    /// # Errors
    /// As for the blocking [`bind`](crate::Publisher::bind).
    pub async fn bind(address: impl AsRef<str>) -> Result<Self> {
        Self::bind_with(address, &PublisherOptions::default()).await
    }

    /// Like [`bind`](Self::bind), with a history, limits or other settings.
    ///
    /// # Errors
    /// As for `bind`, and for a bad setting.
    pub async fn bind_with(address: impl AsRef<str>, options: &PublisherOptions) -> Result<Self> {
        let address = address.as_ref().to_owned();
        let options = options.clone();
        unblock(move || crate::Publisher::bind_with(address, &options)).await.map(Self::from)
    }

    /// Where it listens, with the port or the name that was picked.
    pub fn local_addr(&self) -> Address {
        self.inner().local_addr()
    }

    /// The pool whose buffers [`publish_buf`](Self::publish_buf) takes. Get them with
    /// [`ringway::tokio::alloc`].
    pub fn pool(&self) -> &Pool {
        self.inner().pool()
    }

    /// Publishes a copy of `payload`. It waits only while a lossless subscriber of `topic` is behind, or the
    /// pool is full. The copy is made on this thread, so fill very big samples elsewhere and use
    /// [`publish_buf`](Self::publish_buf).
    ///
    /// # Errors
    /// As for the blocking [`publish`](crate::Publisher::publish).
    pub async fn publish(&mut self, topic: &str, payload: &[u8]) -> Result<()> {
        if payload.len() > MAX_SMALL_SAMPLE {
            return self
                .publish_in_place(topic, payload.len(), |bytes| bytes.copy_from_slice(payload))
                .await;
        }
        self.repeat(topic, |inner| inner.try_publish(topic, payload)).await
    }

    /// Like [`publish`](Self::publish), but never waits.
    ///
    /// # Errors
    /// As for the blocking [`try_publish`](crate::Publisher::try_publish).
    pub fn try_publish(&mut self, topic: &str, payload: &[u8]) -> Result<()> {
        self.inner_mut().try_publish(topic, payload)
    }

    /// Like [`publish`](Self::publish), but waits for at most `timeout`.
    ///
    /// # Errors
    /// As for the blocking [`publish_timeout`](crate::Publisher::publish_timeout).
    pub async fn publish_timeout(
        &mut self,
        topic: &str,
        payload: &[u8],
        timeout: Duration,
    ) -> Result<()> {
        match tokio::time::timeout(timeout, self.publish(topic, payload)).await {
            Ok(published) => published,
            // This gives the error that names the subscriber.
            Err(_) => self.inner_mut().publish_timeout(topic, payload, Duration::ZERO),
        }
    }

    /// Like [`publish`](Self::publish), for a buffer of the [`pool`](Self::pool), with no copy.
    ///
    /// # Errors
    /// As for the blocking [`publish_buf`](crate::Publisher::publish_buf).
    pub async fn publish_buf(&mut self, topic: &str, buf: impl Into<SharedBuf>) -> Result<()> {
        let buf = buf.into();
        self.repeat(topic, |inner| inner.try_publish_buf(topic, buf.clone())).await
    }

    /// Like [`publish_buf`](Self::publish_buf), but never waits.
    ///
    /// # Errors
    /// As for the blocking [`try_publish_buf`](crate::Publisher::try_publish_buf).
    pub fn try_publish_buf(&mut self, topic: &str, buf: impl Into<SharedBuf>) -> Result<()> {
        self.inner_mut().try_publish_buf(topic, buf)
    }

    /// Like [`publish_buf`](Self::publish_buf), but waits for at most `timeout`.
    ///
    /// # Errors
    /// As for the blocking [`publish_buf_timeout`](crate::Publisher::publish_buf_timeout).
    pub async fn publish_buf_timeout(
        &mut self,
        topic: &str,
        buf: impl Into<SharedBuf>,
        timeout: Duration,
    ) -> Result<()> {
        let buf = buf.into();
        match tokio::time::timeout(timeout, self.publish_buf(topic, buf.clone())).await {
            Ok(published) => published,
            Err(_) => self.inner_mut().publish_buf_timeout(topic, buf, Duration::ZERO),
        }
    }

    /// Like [`publish`](Self::publish), for a sample that `fill` builds, as for the blocking
    /// [`publish_in_place`](crate::Publisher::publish_in_place).
    ///
    /// # Errors
    /// As for `publish`.
    pub async fn publish_in_place(
        &mut self,
        topic: &str,
        len: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> Result<()> {
        if len > MAX_SMALL_SAMPLE {
            check_topic(topic)?;
            check_len(len)?;
            let mut buf = ringway::tokio::alloc(self.pool(), len).await?;
            fill(&mut buf);
            return self.publish_buf(topic, buf).await;
        }
        // An attempt that finds no room does not call it.
        let mut fill = Some(fill);
        let mut fill_once = |bytes: &mut [u8]| fill.take().expect("a sample is built once")(bytes);
        self.repeat(topic, |inner| inner.build(topic, len, &mut fill_once, Deadline::Now)).await
    }

    /// Transmits the end of a burst at once. It never waits.
    ///
    /// # Errors
    /// As for the blocking [`flush`](crate::Publisher::flush).
    pub fn flush(&mut self) -> Result<()> {
        self.inner_mut().flush()
    }

    /// Its subscribers, in the order of joining, each with its lag and losses.
    pub fn subscribers(&self) -> Vec<SubscriberStatus> {
        self.inner().subscribers()
    }

    /// A handle with which another task can list the subscribers.
    pub fn monitor(&self) -> Monitor {
        self.inner().monitor()
    }

    /// Closes as the blocking [`close`](crate::Publisher::close) does. If this is cancelled, closing goes on.
    ///
    /// # Errors
    /// As for the blocking `close`.
    pub async fn close(mut self) -> Result<()> {
        let inner = self.inner.take().expect("present until now");
        unblock(|| inner.close()).await
    }

    /// Aborts as the blocking [`abort`](crate::Publisher::abort) does.
    pub fn abort(mut self) {
        self.inner.take().expect("present until now").abort();
    }

    /// Repeats `attempt` while it fails with `Full`.
    async fn repeat(
        &mut self,
        topic: &str,
        mut attempt: impl FnMut(&mut crate::Publisher) -> Result<()>,
    ) -> Result<()> {
        // A loop that never has to wait must still let the runtime's other tasks run.
        tokio::task::coop::consume_budget().await;
        poll_fn(|context| match attempt(self.inner_mut()) {
            Err(error) if error.kind() == ErrorKind::Full => {
                self.inner().wake_when_room(topic, context.waker());
                Poll::Pending
            }
            done => Poll::Ready(done),
        })
        .await
    }

    fn inner(&self) -> &crate::Publisher {
        self.inner.as_ref().expect("present until it is closed")
    }

    fn inner_mut(&mut self) -> &mut crate::Publisher {
        self.inner.as_mut().expect("present until it is closed")
    }
}

impl From<crate::Publisher> for Publisher {
    fn from(inner: crate::Publisher) -> Self {
        Self { inner: Some(inner) }
    }
}

impl Drop for Publisher {
    fn drop(&mut self) {
        // During a panic the blocking publisher must be dropped on this thread, so that it aborts. That takes
        // no time.
        if !std::thread::panicking()
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
            && let Some(inner) = self.inner.take()
        {
            runtime.spawn_blocking(|| drop(inner));
        }
    }
}
