//! A publisher's settings.

use std::time::Duration;

use ringway::{Config, Pool, Result};

use crate::queue::{DEFAULT_MAX_BYTES, check_max_bytes, max_in_flight_for};
use crate::{MAX_SAMPLE, handshake, invalid_input};

/// Settings for a [`Publisher`](crate::Publisher). They are checked when it binds, and a bad one gives
/// [`InvalidInput`](ringway::ErrorKind::InvalidInput).
///
/// ```
/// use std::time::Duration;
/// use ringway_pubsub::{Publisher, PublisherOptions};
///
/// let options = PublisherOptions::default().history(1).evict_after(Duration::from_millis(200));
/// let publisher = Publisher::bind_with("shm://", &options)?;
/// # Ok::<(), ringway_pubsub::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct PublisherOptions {
    config: Config,
    pub(super) pool: Option<Pool>,
    pub(super) history: usize,
    pub(super) max_subscribers: usize,
    pub(super) max_queue_bytes: usize,
    pub(super) evict_after: Option<Duration>,
    pub(super) evict_at_bytes: Option<usize>,
}

impl Default for PublisherOptions {
    fn default() -> Self {
        Self {
            config: Config::default(),
            pool: None,
            history: 0,
            max_subscribers: 4096,
            max_queue_bytes: DEFAULT_MAX_BYTES,
            evict_after: None,
            evict_at_bytes: None,
        }
    }
}

impl PublisherOptions {
    /// The settings of the listener and its connections, such as a secret. The publisher sets their pool,
    /// `max_in_flight` and `max_message_size` itself, and the linger time for lossy subscribers. So a pool's
    /// settings go on the pool that is given to [`pool`](Self::pool).
    pub fn config(self, config: &Config) -> Self {
        Self { config: config.clone(), ..self }
    }

    /// The pool for big samples, in place of a new one. Subscribers on shared memory and RDMA can read all of
    /// it.
    pub fn pool(self, pool: &Pool) -> Self {
        Self { pool: Some(pool.clone()), ..self }
    }

    /// How many samples of each topic are kept for subscribers that join later: none by default. The oldest are
    /// forgotten beyond [`max_queue_bytes`](Self::max_queue_bytes), or a quarter of the pool's limit.
    pub fn history(self, samples: usize) -> Self {
        Self { history: samples, ..self }
    }

    /// The most subscribers at once: 4,096 by default. A further one gets
    /// [`Rejected`](ringway::ErrorKind::Rejected).
    pub fn max_subscribers(self, count: usize) -> Self {
        Self { max_subscribers: count, ..self }
    }

    /// The most bytes that wait here for one lossy subscriber, whatever it has asked for: 256 MiB by default.
    /// Beyond that its oldest samples are dropped, but never its last. A sample counts as 192 bytes more than
    /// its topic and payload, where a pool buffer counts with its whole capacity.
    pub fn max_queue_bytes(self, bytes: usize) -> Self {
        Self { max_queue_bytes: bytes, ..self }
    }

    /// Evicts a lossless subscriber for which samples have been waiting here for this long without a break.
    /// That bounds how long one `publish` can block. By default the publisher waits for ever.
    ///
    /// A connection frees its room in steps: an eighth of the ring, and on TCP up to a megabyte. So choose a
    /// time in which a subscriber that is only slow reads that much.
    pub fn evict_after(self, time: Duration) -> Self {
        Self { evict_after: Some(time), ..self }
    }

    /// Has the publisher never wait for a lossless subscriber. What such a subscriber's connection cannot
    /// take is queued, and the subscriber is evicted when that is over `bytes`, or with big samples over a
    /// quarter of the pool's limit. A single sample never evicts it, and its history does not count.
    pub fn evict_at_bytes(self, bytes: usize) -> Self {
        Self { evict_at_bytes: Some(bytes), ..self }
    }

    pub(super) fn check(&self) -> Result<()> {
        if self.max_subscribers == 0 {
            return Err(invalid_input("max_subscribers must not be zero"));
        }
        if self.evict_after == Some(Duration::ZERO) {
            return Err(invalid_input(
                "evict_after must not be zero; with evict_at_bytes the publisher never waits",
            ));
        }
        check_max_bytes(self.max_queue_bytes)
    }

    pub(super) fn listener_config(&self, pool: &Pool) -> Config {
        handshake::require_feature(self.config.clone())
            .pool(pool)
            .max_in_flight(max_in_flight_for(self.max_queue_bytes))
            .max_message_size(MAX_SAMPLE)
    }
}
