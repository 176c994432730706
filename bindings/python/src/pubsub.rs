//! Publishers, subscribers and their samples.

use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;
use std::time::Duration;

use pyo3::prelude::*;
use pyo3::types::PyString;
use ringway::{Buf, ErrorKind, Result, SharedBuf};
use ringway_pubsub::{Delivery, Monitor, PublisherOptions, SubscriberOptions};

use crate::buffer::Buffer;
use crate::error::{OrRaise, invalid};
use crate::exit::{self, End, Ending};
use crate::handle::Handle;
use crate::job::Job;
use crate::kept::Kept;
use crate::message::Message;
use crate::outgoing::{Bytes, Outgoing};
use crate::pool::Pool;
use crate::records;
use crate::settings::{Config, Size, choose};
use crate::wait::{Seconds, Timeout, is_zero, received, try_then_wait, wait, wait_to_copy};

/// A longer sample goes in a pool buffer. It is the most that the publisher copies into rings.
const MAX_SMALL_SAMPLE: usize = 16 << 10;

/// The publisher takes only consecutive bytes, which it copies once its subscribers have room.
fn is_joined_in_pool(parts: &Bytes<'_>) -> bool {
    parts.len() > MAX_SMALL_SAMPLE && parts.as_slice().is_none()
}

impl End for Handle<ringway_pubsub::Publisher> {
    fn end(&self, ending: Ending) {
        match (self.take(), ending) {
            (Some(publisher), Ending::Abort) => publisher.abort(),
            (publisher, _) => drop(publisher),
        }
    }
}

#[pyclass(frozen, module = "ringway._native")]
pub(crate) struct Publisher {
    publisher: Arc<Handle<ringway_pubsub::Publisher>>,
    #[pyo3(get)]
    address: String,
    pool: ringway::Pool,
    monitor: Monitor,
}

#[pyfunction]
pub(crate) fn publish(
    address: String,
    config: &Bound<'_, Config>,
    history: Size,
    evict_after: Option<Seconds>,
    evict_at_bytes: Option<Size>,
    max_queue_bytes: Option<Size>,
    max_subscribers: Option<Size>,
) -> PyResult<Job> {
    let mut options = PublisherOptions::default().config(&config.get().inner).history(history.0);
    if let Some(pool) = &config.get().pool {
        options = options.pool(pool);
    }
    if let Some(Seconds(time)) = evict_after {
        options = options.evict_after(time);
    }
    if let Some(Size(bytes)) = evict_at_bytes {
        options = options.evict_at_bytes(bytes);
    }
    if let Some(Size(bytes)) = max_queue_bytes {
        options = options.max_queue_bytes(bytes);
    }
    if let Some(Size(count)) = max_subscribers {
        options = options.max_subscribers(count);
    }
    let bind = move || ringway_pubsub::Publisher::bind_with(address, &options);
    Job::spawn_then(config.py(), bind, |py, publisher| Publisher {
        address: publisher.local_addr().to_string(),
        pool: publisher.pool().clone(),
        monitor: publisher.monitor(),
        publisher: exit::register(py, Handle::new("publisher", publisher)),
    })
}

impl Publisher {
    fn publish_bytes(
        &self,
        py: Python<'_>,
        topic: &str,
        bytes: &[u8],
        timeout: Timeout,
    ) -> PyResult<()> {
        wait_to_copy(py, bytes.len(), timeout, |time| {
            self.publisher.with(time, |publisher, time| {
                // Even with no time, a timed call may wait briefly for a subscriber. But only a timed call tells
                // whether a full pool is worth waiting for.
                if time.is_zero() {
                    match publisher.try_publish(topic, bytes) {
                        Err(error) if error.kind() == ErrorKind::PoolExhausted => {}
                        outcome => return outcome,
                    }
                }
                publisher.publish_timeout(topic, bytes, time)
            })
        })
    }

    fn publish_parts(
        &self,
        py: Python<'_>,
        topic: &str,
        parts: &Bytes<'_>,
        timeout: Timeout,
    ) -> PyResult<()> {
        if is_joined_in_pool(parts) {
            let shared = self.join_in_pool(py, parts, timeout)?.freeze();
            return self.publish_shared(py, topic, &shared, timeout);
        }
        if let Some(bytes) = parts.as_slice() {
            return self.publish_bytes(py, topic, bytes, timeout);
        }
        let mut joined = vec![0; parts.len()];
        parts.copy_to(&mut joined);
        self.publish_bytes(py, topic, &joined, timeout)
    }

    fn publish_shared(
        &self,
        py: Python<'_>,
        topic: &str,
        shared: &SharedBuf,
        timeout: Timeout,
    ) -> PyResult<()> {
        wait_to_copy(py, shared.len(), timeout, |time| {
            self.publisher.with(time, |publisher, time| match time {
                Duration::ZERO => publisher.try_publish_buf(topic, shared.clone()),
                time => publisher.publish_buf_timeout(topic, shared.clone(), time),
            })
        })
    }

    fn join_in_pool(&self, py: Python<'_>, parts: &Bytes<'_>, timeout: Timeout) -> PyResult<Buf> {
        self.publisher.check_open().or_raise(py)?;
        wait_to_copy(py, parts.len(), timeout, |time| {
            let mut buf = self.pool.alloc_timeout(parts.len(), time)?;
            parts.copy_to(&mut buf);
            Ok(buf)
        })
    }
}

#[pymethods]
impl Publisher {
    fn publish(
        &self,
        py: Python<'_>,
        topic: &str,
        data: &Bound<'_, PyAny>,
        timeout: Timeout,
    ) -> PyResult<()> {
        let outgoing = Outgoing::new(data)?;
        match &outgoing {
            Outgoing::Pooled(claim) => self.publish_shared(py, topic, &claim.shared, timeout),
            Outgoing::Copied(parts) => self.publish_parts(py, topic, parts, timeout),
        }?;
        outgoing.mark_sent();
        Ok(())
    }

    /// For a task that will try `publish` several times: `data`, joined once if that takes a pool buffer.
    fn stage<'py>(&self, data: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        match Outgoing::new(data)? {
            Outgoing::Copied(parts) if is_joined_in_pool(&parts) => {
                let buf = self.join_in_pool(data.py(), &parts, Some(Seconds(Duration::ZERO)))?;
                Bound::new(data.py(), Buffer::from(buf)).map(Bound::into_any)
            }
            _ => Ok(data.clone()),
        }
    }

    fn flush(&self, py: Python<'_>) -> PyResult<()> {
        self.publisher.call(py, ringway_pubsub::Publisher::flush)
    }

    fn subscribers<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyAny>>> {
        self.publisher.check_open().or_raise(py)?;
        let subscribers = py.detach(|| self.monitor.subscribers());
        subscribers.iter().map(|status| records::subscriber_status(py, status)).collect()
    }

    #[getter]
    fn pool(&self) -> Pool {
        Pool(self.pool.clone())
    }

    fn fileno(&self, py: Python<'_>) -> PyResult<RawFd> {
        self.publisher.call(py, |publisher| Ok(publisher.descriptor()?.as_raw_fd()))
    }

    fn close(&self, py: Python<'_>) -> PyResult<Job> {
        self.publisher.mark_closed();
        let publisher = self.publisher.clone();
        Job::spawn(py, move || publisher.take().map_or(Ok(()), ringway_pubsub::Publisher::close))
    }

    fn abort(&self, py: Python<'_>) {
        py.detach(|| self.publisher.end(Ending::Abort));
    }
}

impl Drop for Publisher {
    fn drop(&mut self) {
        if !self.publisher.is_closed() {
            exit::end_on_drop(&*self.publisher);
        }
    }
}

/// A published sample. It is a `Message`, whose bytes are the payload.
#[pyclass(frozen, extends = Message, module = "ringway.pubsub")]
pub(crate) struct Sample(Arc<ringway_pubsub::Sample>);

#[pymethods]
impl Sample {
    /// The topic that it was published under.
    #[getter]
    fn topic<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyString>> {
        this.as_super().get().check_not_forked(this.py())?;
        Ok(PyString::new(this.py(), this.get().0.topic()))
    }

    /// How many samples were dropped since the previous one, or with `"latest"` the previous one of this topic.
    #[getter]
    fn missed(&self) -> u64 {
        self.0.missed()
    }

    /// Which subscription it came by. They count from 0, through each address's prefixes in turn.
    #[getter]
    fn subscription(&self) -> usize {
        self.0.subscription()
    }

    /// Whether its publisher was away just before it, so that samples may be lost.
    #[getter]
    fn follows_reconnect(&self) -> bool {
        self.0.follows_reconnect()
    }
}

#[pyclass(frozen, module = "ringway._native")]
pub(crate) struct Subscriber {
    subscriber: Handle<ringway_pubsub::Subscriber>,
    delivery: Delivery,
    kept: Kept<Option<ringway_pubsub::Sample>>,
}

#[pyfunction]
pub(crate) fn subscribe(
    subscriptions: Vec<(String, String)>,
    config: &Config,
    delivery: &Bound<'_, PyAny>,
    name: &str,
    reconnect: Option<Seconds>,
    max_queue_bytes: Option<Size>,
) -> PyResult<Job> {
    let py = delivery.py();
    let delivery = match delivery.extract() {
        Ok(Size(count)) => Delivery::Newest(count),
        Err(_) => {
            choose(delivery, &[("lossless", Delivery::Lossless), ("latest", Delivery::Latest)])
                .map_err(|_| {
                    invalid(py, "delivery must be \"lossless\", \"latest\" or a number of samples")
                })?
        }
    };
    let mut options =
        SubscriberOptions::default().config(&config.inner).name(name).wait(config.wait);
    if let Some(Seconds(time)) = reconnect {
        options = options.reconnect(time);
    }
    if let Some(Size(bytes)) = max_queue_bytes {
        options = options.max_queue_bytes(bytes);
    }
    let mut subscriptions = subscriptions.into_iter();
    let (address, prefix) = subscriptions
        .next()
        .ok_or_else(|| invalid(py, "a subscriber needs an address and a prefix"))?;
    Job::spawn(py, move || -> Result<_> {
        let mut subscriber =
            ringway_pubsub::Subscriber::connect_with(address, &prefix, delivery, &options)?;
        for (address, prefix) in subscriptions {
            subscriber.add(address, &prefix)?;
        }
        Ok(Subscriber {
            subscriber: Handle::new("subscriber", subscriber),
            delivery,
            kept: Kept::default(),
        })
    })
}

#[pymethods]
impl Subscriber {
    fn recv(&self, py: Python<'_>, timeout: Timeout) -> PyResult<Option<Py<Sample>>> {
        let receive = |time| {
            self.subscriber.with(time, |subscriber, time| match time {
                Duration::ZERO => received(subscriber.try_recv()?),
                time => subscriber.recv_timeout(time),
            })
        };
        // A lossy subscriber may first have to fetch the newest samples. It needs time for that, or it gives an
        // older one.
        let sample = self.kept.or_receive(py, || {
            if self.delivery == Delivery::Lossless || is_zero(timeout) {
                try_then_wait(py, timeout, receive)
            } else {
                wait(py, timeout, receive)
            }
        })?;
        let Some(sample) = sample.map(Arc::new) else { return Ok(None) };
        let message = PyClassInitializer::from(Message::part_of(&sample, |sample| sample));
        Py::new(py, message.add_subclass(Sample(sample))).map(Some)
    }

    fn fileno(&self, py: Python<'_>) -> PyResult<RawFd> {
        self.subscriber.call(py, |subscriber| Ok(subscriber.descriptor()?.as_raw_fd()))
    }

    fn close(&self, py: Python<'_>) {
        py.detach(|| drop(self.subscriber.take()));
    }
}
