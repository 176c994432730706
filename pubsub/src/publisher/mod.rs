//! The publisher. This file has its calls, each of which waits for lossless subscribers and then publishes.
//!
//! | File | Its job |
//! |---|---|
//! | `table.rs`, `shared.rs` | The path of a sample to every subscription; the lock around it |
//! | `subscription.rs`, `flow.rs`, `window.rs` | One subscriber's queue; its records and reports; how much may be on its way |
//! | `outgoing.rs`, `history.rs` | A sample, borrowed or stored; those that are kept for later subscribers |
//! | `thread/`, `backlog.rs` | Admitting subscribers and checking on them; serving one that is behind |
//! | `room.rs`, `close.rs`, `wakers.rs` | Waiting for that thread |
//!
//! Invariant: a call waits before it publishes, and nothing can fail after that. So a sample goes to all
//! subscribers or to none.

mod backlog;
mod close;
mod flow;
mod history;
mod options;
mod outgoing;
mod room;
mod shared;
mod status;
mod subscription;
mod table;
mod thread;
mod wakers;
mod window;

use std::fmt;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;

use ringway::{Address, Error, ErrorKind, Listener, Poller, Pool, Result, SharedBuf, Wait};

pub use self::options::PublisherOptions;
use self::outgoing::Payload;
use self::room::TableAccess;
use self::shared::Shared;
pub use self::status::{Monitor, SubscriberStatus};
use self::table::{Phase, Table};
use self::thread::PublisherThread;
use crate::MAX_SAMPLE;
use crate::deadline::Deadline;
use crate::text::check_topic;

/// A longer sample is written once into a pool buffer, and not into each subscriber's ring. It is half of
/// what the default ring takes in one message.
pub(crate) const MAX_SMALL_SAMPLE: usize = 16 << 10;

/// Publishes samples to the subscribers that connect to its address. It has one thread of its own, which
/// admits them and serves those that are behind.
///
/// Dropping it [closes](Self::close) it. During a panic that [aborts](Self::abort) it instead.
pub struct Publisher {
    table: TableAccess,
    address: Address,
    pool: Pool,
    /// Where `publish_in_place` builds a small sample that cannot be built in a ring. `u128` gives it a
    /// slot's alignment.
    scratch: Vec<u128>,
}

impl Publisher {
    /// Listens for subscribers at an [`Address`]. With `auto://` they may be on any mix of back ends.
    ///
    /// # Errors
    /// As for [`Listener::bind`].
    pub fn bind(address: impl AsRef<str>) -> Result<Self> {
        Self::bind_with(address, &PublisherOptions::default())
    }

    /// Like [`bind`](Self::bind), with a history, limits or other settings.
    ///
    /// # Errors
    /// As for `bind`, and for a bad setting.
    pub fn bind_with(address: impl AsRef<str>, options: &PublisherOptions) -> Result<Self> {
        options.check()?;
        let pool = options.pool.clone().unwrap_or_default();
        let listener = Listener::bind_with(address, &options.listener_config(&pool))?;
        let address = listener.local_addr();
        // The thread must not spin on a core that the application or a subscriber needs.
        let poller = Poller::with_wait(Wait::Sleep)?;
        let shared = Arc::new(Shared::new(Table::new(options, &pool, poller.waker())));
        PublisherThread::spawn(shared.clone(), poller, listener)?;
        Ok(Self { table: TableAccess::new(shared), address, pool, scratch: Vec::new() })
    }

    /// Where it listens, with the port or the name that was picked.
    pub fn local_addr(&self) -> Address {
        self.address.clone()
    }

    /// The pool whose buffers [`publish_buf`](Self::publish_buf) takes.
    pub fn pool(&self) -> &Pool {
        &self.pool
    }

    /// Publishes a copy of `payload`, of up to 1 GiB, to the subscribers whose prefix starts `topic`. It
    /// blocks only while a lossless one of them is behind, or a big sample needs a buffer of a full pool.
    /// After `Ok` they get the sample with no further call; after an error none does.
    ///
    /// # Errors
    /// [`InvalidInput`](ErrorKind::InvalidInput) unless the topic has 1 to [`MAX_TOPIC`](crate::MAX_TOPIC)
    /// bytes and no control character; [`TooLarge`](ErrorKind::TooLarge); as for [`Pool::alloc`]. No
    /// subscriber causes an error.
    pub fn publish(&mut self, topic: &str, payload: &[u8]) -> Result<()> {
        self.publish_copy(topic, payload, Deadline::Never)
    }

    /// Like [`publish`](Self::publish), but never waits for a subscriber.
    ///
    /// # Errors
    /// As for `publish`, and [`Full`](ErrorKind::Full), whose text names the subscriber. After
    /// [`PoolExhausted`](ErrorKind::PoolExhausted), pause before trying again: the descriptor does not tell
    /// when the pool has room.
    pub fn try_publish(&mut self, topic: &str, payload: &[u8]) -> Result<()> {
        self.publish_copy(topic, payload, Deadline::Now)
    }

    /// Like [`publish`](Self::publish), but blocks for at most `timeout`.
    ///
    /// # Errors
    /// As for `publish`, and [`TimedOut`](ErrorKind::TimedOut), whose text names the subscriber.
    pub fn publish_timeout(
        &mut self,
        topic: &str,
        payload: &[u8],
        timeout: Duration,
    ) -> Result<()> {
        self.publish_copy(topic, payload, Deadline::after(timeout))
    }

    /// Like [`publish`](Self::publish), for a [`Buf`](ringway::Buf) or a [`SharedBuf`] of the
    /// [`pool`](Self::pool). It reaches all subscribers on shared memory and RDMA with no copy, and goes back
    /// to the pool when the last has dropped it. To keep the bytes after an error, freeze the buffer and pass
    /// a clone.
    ///
    /// # Errors
    /// As for `publish`, and [`ForeignBuffer`](ErrorKind::ForeignBuffer).
    pub fn publish_buf(&mut self, topic: &str, buf: impl Into<SharedBuf>) -> Result<()> {
        self.publish_pooled(topic, &buf.into(), Deadline::Never)
    }

    /// Like [`publish_buf`](Self::publish_buf), but never waits for a subscriber.
    ///
    /// # Errors
    /// As for `publish_buf` and [`try_publish`](Self::try_publish).
    pub fn try_publish_buf(&mut self, topic: &str, buf: impl Into<SharedBuf>) -> Result<()> {
        self.publish_pooled(topic, &buf.into(), Deadline::Now)
    }

    /// Like [`publish_buf`](Self::publish_buf), but blocks for at most `timeout`.
    ///
    /// # Errors
    /// As for `publish_buf` and [`publish_timeout`](Self::publish_timeout).
    pub fn publish_buf_timeout(
        &mut self,
        topic: &str,
        buf: impl Into<SharedBuf>,
        timeout: Duration,
    ) -> Result<()> {
        self.publish_pooled(topic, &buf.into(), Deadline::after(timeout))
    }

    /// Like [`publish`](Self::publish), for a sample of `len` bytes that `fill` builds in place. For one
    /// subscriber that is its ring. For more, a small sample is built once and copied to each.
    ///
    /// The bytes are aligned to 16, and may hold earlier samples, so `fill` must write all of them. It should
    /// be quick, and must not use a [`Monitor`], since it may run under the publisher's lock.
    ///
    /// ```
    /// # let mut publisher = ringway_pubsub::Publisher::bind("shm://")?;
    /// publisher.publish_in_place("ticks/ACME", 8, |bytes| bytes.copy_from_slice(&1234u64.to_le_bytes()))?;
    /// # Ok::<(), ringway_pubsub::Error>(())
    /// ```
    ///
    /// # Errors
    /// As for `publish`.
    #[inline]
    pub fn publish_in_place(
        &mut self,
        topic: &str,
        len: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> Result<()> {
        self.build(topic, len, fill, Deadline::Never)
    }

    /// Transmits at once the end of a burst, which on TCP and RDMA may be waiting to
    /// [share a write](ringway::Config::coalesce_sends). It never waits for a subscriber, and the samples
    /// arrive without it too.
    ///
    /// # Errors
    /// [`Forked`](ErrorKind::Forked).
    pub fn flush(&mut self) -> Result<()> {
        self.table.shared.fork_guard.check()?;
        self.table.shared.lock_to_publish().flush();
        Ok(())
    }

    /// Its subscribers, in the order of joining, each with its lag and losses.
    pub fn subscribers(&self) -> Vec<SubscriberStatus> {
        self.table.shared.subscribers()
    }

    /// A handle with which another thread can list the subscribers.
    pub fn monitor(&self) -> Monitor {
        Monitor::new(&self.table.shared)
    }

    /// A file descriptor for an event loop to watch for input. It is readable except after a `try_` call has
    /// failed with [`Full`](ErrorKind::Full), and becomes readable again when that call is worth repeating.
    /// Never read it.
    ///
    /// # Errors
    /// [`ResourceLimit`](ErrorKind::ResourceLimit) if the process is out of file descriptors, or
    /// [`Forked`](ErrorKind::Forked).
    pub fn descriptor(&mut self) -> Result<BorrowedFd<'_>> {
        self.table.descriptor()
    }

    /// Frees the address, and has each subscriber get what waits for it and then the end. It blocks until the
    /// rest of that is [left to the transport](ringway::Sender::finish), for which a normal exit waits.
    ///
    /// It gives up after 1 s on a lossy subscriber, and after 10 s without progress on a lossless one. They
    /// still get their samples if they receive while this process lives.
    ///
    /// # Errors
    /// [`Undelivered`](ErrorKind::Undelivered), with its name, if it has given up on a lossless subscriber.
    pub fn close(self) -> Result<()> {
        close::close(&self.table.shared, Phase::Closing)
    }

    /// Frees the address, and waits for no subscriber. Each gets a prefix of its samples, and then
    /// [`PeerLost`](ErrorKind::PeerLost).
    pub fn abort(self) {
        // It fails only in a forked child, where the publisher is the parent's.
        let _ = close::close(&self.table.shared, Phase::Aborting);
    }

    #[inline(always)]
    fn publish_copy(&mut self, topic: &str, payload: &[u8], deadline: Deadline) -> Result<()> {
        if payload.len() > MAX_SMALL_SAMPLE {
            return self.publish_big_copy(topic, payload, deadline);
        }
        self.distribute(topic, Payload::Bytes(payload), deadline)
    }

    fn publish_big_copy(&mut self, topic: &str, payload: &[u8], deadline: Deadline) -> Result<()> {
        check_len(payload.len())?;
        let is_wanted = self.table.lock_with_room(topic, deadline)?.is_wanted(topic.as_bytes());
        if !is_wanted {
            return Ok(());
        }
        self.build_in_pool(topic, payload.len(), |bytes| bytes.copy_from_slice(payload), deadline)
    }

    #[inline(always)]
    pub(crate) fn build(
        &mut self,
        topic: &str,
        len: usize,
        fill: impl FnOnce(&mut [u8]),
        deadline: Deadline,
    ) -> Result<()> {
        if len > MAX_SMALL_SAMPLE {
            return self.build_in_pool(topic, len, fill, deadline);
        }
        let mut table = self.table.lock_with_room(topic, deadline)?;
        if let Err(fill) = table.send_in_place(topic.as_bytes(), len, fill) {
            self.scratch.resize(len.div_ceil(size_of::<u128>()), 0);
            let bytes = &mut bytemuck::cast_slice_mut(&mut self.scratch)[..len];
            fill(bytes);
            table.distribute(topic.as_bytes(), Payload::Bytes(bytes), deadline != Deadline::Now);
        }
        Ok(())
    }

    fn build_in_pool(
        &mut self,
        topic: &str,
        len: usize,
        fill: impl FnOnce(&mut [u8]),
        deadline: Deadline,
    ) -> Result<()> {
        check_topic(topic)?;
        check_len(len)?;
        let mut buf = match deadline {
            Deadline::Now => self.pool.try_alloc(len)?,
            Deadline::At(_) => {
                self.pool.alloc_timeout(len, deadline.remaining().unwrap_or_default())?
            }
            Deadline::Never => self.pool.alloc(len)?,
        };
        fill(&mut buf);
        self.publish_pooled(topic, &buf.freeze(), deadline)
    }

    fn publish_pooled(&mut self, topic: &str, buf: &SharedBuf, deadline: Deadline) -> Result<()> {
        if *buf.pool() != self.pool {
            let text = "the buffer is from another pool; allocate from this publisher's `pool()`, or `publish` \
                the bytes, which copies them";
            return Err(Error::new(ErrorKind::ForeignBuffer, text));
        }
        check_len(buf.len())?;
        self.distribute(topic, Payload::Pooled(buf), deadline)
    }

    #[inline(always)]
    fn distribute(&mut self, topic: &str, payload: Payload<'_>, deadline: Deadline) -> Result<()> {
        let mut table = self.table.lock_with_room(topic, deadline)?;
        table.distribute(topic.as_bytes(), payload, deadline != Deadline::Now);
        Ok(())
    }

    #[cfg(feature = "tokio")]
    pub(crate) fn wake_when_room(&self, topic: &str, waker: &std::task::Waker) {
        self.table.wake_when_room(topic, waker);
    }
}

pub(crate) fn check_len(len: usize) -> Result<()> {
    if len <= MAX_SAMPLE {
        return Ok(());
    }
    Err(Error::new(
        ErrorKind::TooLarge,
        format_args!("a sample of {len} bytes is over the limit of 1 GiB"),
    ))
}

impl Drop for Publisher {
    fn drop(&mut self) {
        // A drop cannot report an error.
        let _ = close::close(&self.table.shared, Phase::Closing);
    }
}

impl fmt::Debug for Publisher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Publisher").field(&self.address).finish()
    }
}
