//! Asking a listener how it is, without its application seeing a request.

use crate::config::Config;
use crate::error::Result;
use crate::setup::{self, PingReply};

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
    setup::ping(address, config.clone())
}
