//! A client's settings.

use std::time::Duration;

use ringway::Config;

use crate::error::{Error, ErrorKind, Result};
use crate::feature::{self, DEFAULT_STREAM_WINDOW};

/// Settings for a client, blocking or async.
#[derive(Clone, Debug)]
#[must_use]
pub struct ClientOptions {
    pub(crate) config: Config,
    pub(crate) window: usize,
    pub(crate) timeout: Option<Duration>,
    pub(crate) backoff: Option<Backoff>,
    pub(crate) stream_window: usize,
}

impl Default for ClientOptions {
    fn default() -> Self {
        Self {
            config: Config::default(),
            // Enough small calls to keep a core busy, in a small part of the default ring.
            window: 256,
            timeout: None,
            backoff: None,
            stream_window: DEFAULT_STREAM_WINDOW,
        }
    }
}

impl ClientOptions {
    /// The settings of the connection.
    pub fn config(self, config: &Config) -> Self {
        Self { config: config.clone(), ..self }
    }

    /// The most calls that are sent and not yet answered: at least 1, and 256 by default. Further
    /// calls wait in the client, in order. Open streams do not count.
    pub fn window(self, calls: usize) -> Self {
        Self { window: calls, ..self }
    }

    /// The time limit of each call whose request has none, streams included. By default calls have no limit.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// Makes a call that finds the connection gone reconnect, and wait for the new connection. Calls
    /// that were pending when the old one ended still fail: none is ever sent twice. By default a
    /// client stays disconnected.
    pub fn reconnect(self, backoff: Backoff) -> Self {
        Self { backoff: Some(backoff), ..self }
    }

    /// How many bytes of items and attachments the server may send on one stream before they are received:
    /// 256 KiB by default. Its last item may go over that. Raise it for a long round trip or large items.
    pub fn stream_window(self, bytes: usize) -> Self {
        Self { stream_window: bytes, ..self }
    }

    /// The settings to make a connection with for [`Client::from_connection`](crate::Client::from_connection):
    /// those of [`config`](Self::config), and the feature by which the two ends agree on streams and metadata.
    pub fn connection_config(&self) -> Config {
        feature::offer(&self.config, self.stream_window)
    }

    pub(crate) fn check(&self) -> Result<()> {
        feature::check_stream_window(self.stream_window)?;
        let invalid = |text| Err(Error::new(ErrorKind::InvalidInput, text));
        if self.window == 0 {
            return invalid("ClientOptions::window must be at least 1");
        }
        let Some(backoff) = self.backoff else { return Ok(()) };
        if backoff.attempts == 0 {
            return invalid("Backoff::attempts must be at least 1");
        }
        if backoff.first > backoff.longest || backoff.longest > LONGEST_PAUSE {
            return invalid(
                "a Backoff's first pause must be at most its longest, and that at most a day",
            );
        }
        Ok(())
    }
}

/// The limit on a back-off's pauses: a day is far beyond any use, and cannot overflow an `Instant`.
const LONGEST_PAUSE: Duration = Duration::from_secs(24 * 3600);

/// How a client reconnects: at once, and then after pauses that double. Each is shortened by up to
/// half at random, so that the clients of a restarted server do not all come together.
///
/// The default is 16 attempts with pauses from 10 ms to 1 s, about 7 s in all.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Backoff {
    pub(super) first: Duration,
    pub(super) longest: Duration,
    pub(super) attempts: u32,
}

impl Default for Backoff {
    fn default() -> Self {
        Self { first: Duration::from_millis(10), longest: Duration::from_secs(1), attempts: 16 }
    }
}

impl Backoff {
    /// The first pause and the longest.
    pub fn pauses(self, first: Duration, longest: Duration) -> Self {
        Self { first, longest, ..self }
    }

    /// After this many attempts the calls that wait fail with the last one's error, and the next call
    /// starts over.
    pub fn attempts(self, attempts: u32) -> Self {
        Self { attempts, ..self }
    }
}
