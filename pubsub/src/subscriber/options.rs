//! A subscriber's settings.

use std::time::Duration;

use ringway::{Config, Result, Wait};

use crate::delivery::Delivery;
use crate::handshake::{SubscribeRequest, require_feature};
use crate::invalid_input;
use crate::queue::{DEFAULT_MAX_BYTES, check_max_bytes, max_in_flight_for};
use crate::text::check_name;

/// Settings for a [`Subscriber`](crate::Subscriber). They are checked when it connects, and a bad one gives
/// [`InvalidInput`](ringway::ErrorKind::InvalidInput).
#[derive(Clone, Debug)]
#[must_use]
pub struct SubscriberOptions {
    config: Config,
    pub(super) name: String,
    pub(super) reconnect: Option<Duration>,
    pub(super) max_queue_bytes: usize,
    pub(super) wait: Option<Wait>,
}

impl Default for SubscriberOptions {
    fn default() -> Self {
        Self {
            config: Config::default(),
            name: String::new(),
            reconnect: None,
            max_queue_bytes: DEFAULT_MAX_BYTES,
            wait: None,
        }
    }
}

impl SubscriberOptions {
    /// The settings of its connections, such as a secret. The subscriber sets their user data itself, and if
    /// it is lossy their `max_in_flight`.
    pub fn config(self, config: &Config) -> Self {
        Self { config: config.clone(), ..self }
    }

    /// What its publishers call it in their [lists](crate::Publisher::subscribers), errors and logs. It has
    /// at most [`MAX_TOPIC`](crate::MAX_TOPIC) bytes, and no control character.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: name.into(), ..self }
    }

    /// Keeps trying to connect for this long, at first and each time that a publisher has closed or is lost.
    /// [`Duration::MAX`] is for ever. By default it tries once, and never again.
    ///
    /// The attempts come 10 ms apart at first, and later 1 s. After the first connection they are made inside
    /// the receive calls, and [`Sample::follows_reconnect`](crate::Sample::follows_reconnect) marks the
    /// place. A publisher that is still the same leaves out the history that the subscriber has had, unless
    /// its delivery is `Latest`.
    pub fn reconnect(self, time: Duration) -> Self {
        Self { reconnect: Some(time), ..self }
    }

    /// The most bytes of one publisher that wait in a lossy subscriber to be received: 256 MiB by default. It
    /// counts as the [publisher's limit](crate::PublisherOptions::max_queue_bytes) does.
    pub fn max_queue_bytes(self, bytes: usize) -> Self {
        Self { max_queue_bytes: bytes, ..self }
    }

    /// How its blocking calls wait. Unlike `Config::wait`, this also holds while it follows several publishers.
    pub fn wait(self, wait: Wait) -> Self {
        Self { wait: Some(wait), ..self }
    }

    pub(super) fn check(&self, delivery: Delivery) -> Result<()> {
        if delivery == Delivery::Newest(0) {
            return Err(invalid_input(
                "Delivery::Newest(0) would receive nothing; it must be at least 1",
            ));
        }
        check_name(&self.name)?;
        check_max_bytes(self.max_queue_bytes)
    }

    pub(super) fn connection_config(&self, request: &SubscribeRequest<'_>) -> Config {
        let mut config = require_feature(self.config.clone()).user_data(request.encode());
        if !request.delivery.is_lossless() {
            config = config.max_in_flight(max_in_flight_for(self.max_queue_bytes));
        }
        match self.wait {
            Some(wait) => config.wait(wait),
            None => config,
        }
    }
}
