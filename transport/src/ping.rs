//! Asking a listener how it is, without its application seeing a request.

use std::time::Duration;

use crate::config::Config;
use crate::error::Result;
use crate::setup;
use crate::wire::health::Health;
use crate::wire::named_features::NamedFeatures;

/// A listener's answer to [`ping`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PingReply {
    /// Whether its application keeps up with its clients.
    pub health: Health,
    /// How long the listener's background thread took to answer. This is no measure of a message's latency.
    pub round_trip: Duration,
    features: NamedFeatures,
}

impl PingReply {
    /// The value that the listener gave for a feature, if both ends offered it. See [`Config::offer_feature`].
    pub fn peer_feature(&self, name: &str) -> Option<&[u8]> {
        self.features.value(name)
    }
}

/// Checks that a listener is at `address`, and asks how long its clients have waited. The library answers, so the
/// listener's application sees nothing. At `auto://` the ping goes over TCP. It blocks for 10 s at most.
///
/// ```
/// let listener = ringway::Listener::bind("tcp://127.0.0.1:0")?;
/// let reply = ringway::ping(listener.local_addr())?;
/// assert_eq!(reply.health.waiting_requests, 0);
/// assert!(listener.try_request()?.is_none());
/// # Ok::<(), ringway::Error>(())
/// ```
///
/// # Errors
/// As for [`Connection::connect`](crate::Connection::connect), and
/// [`Incompatible`](crate::ErrorKind::Incompatible) for a listener of release 0.1.0.
pub fn ping(address: impl AsRef<str>) -> Result<PingReply> {
    ping_with(address, &Config::default())
}

/// Like [`ping`], with the settings of a client, such as its secret, TLS and [`Config::connect_timeout`].
///
/// # Errors
/// As for `ping`, and for a bad setting.
pub fn ping_with(address: impl AsRef<str>, config: &Config) -> Result<PingReply> {
    let address = address.as_ref().parse()?;
    config.check()?;
    let answer = setup::ping(address, config.clone())?;
    Ok(PingReply {
        health: answer.health,
        round_trip: answer.round_trip,
        features: answer.features,
    })
}
