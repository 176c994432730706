//! A server's settings.

use std::time::Duration;

use ringway::Config;
use ringway::reactor::Builder;

use crate::error::{Error, ErrorKind, Result};

/// Settings for a server, on the reactor or on tokio.
#[derive(Clone, Debug)]
#[must_use]
pub struct ServerOptions {
    pub(crate) config: Config,
    pub(crate) max_pending: usize,
    pub(crate) grace: Duration,
    pub(crate) reactor: Builder,
}

impl Default for ServerOptions {
    fn default() -> Self {
        Self {
            config: Config::default(),
            // Four default windows, so that a client's cancellations are read while its window is full.
            max_pending: 1024,
            grace: Duration::from_secs(10),
            reactor: Builder::default(),
        }
    }
}

impl ServerOptions {
    /// The settings of every connection. Their `max_message_size` bounds requests and replies.
    pub fn config(self, config: &Config) -> Self {
        Self { config: config.clone(), ..self }
    }

    /// How many of one connection's calls may be in tasks or [responders](crate::Responder) at once,
    /// one-way and cancelled calls included: at least 1, and 1,024 by default. At the limit the server
    /// stops reading that connection, so keep it above the clients' windows.
    pub fn max_pending(self, calls: usize) -> Self {
        Self { max_pending: calls, ..self }
    }

    /// How long a shutdown waits for the calls in flight: 10 s by default.
    pub fn grace(self, time: Duration) -> Self {
        Self { grace: time, ..self }
    }

    /// The cores that [`Server`](crate::Server) runs on, and how they wait. By default it has a pinned
    /// thread on each core that the process may use. The async server ignores this.
    pub fn reactor(self, reactor: Builder) -> Self {
        Self { reactor, ..self }
    }

    pub(crate) fn check(&self) -> Result<()> {
        if self.max_pending > 0 {
            return Ok(());
        }
        Err(Error::new(ErrorKind::InvalidInput, "ServerOptions::max_pending must be at least 1"))
    }

    pub(crate) fn grace_expired_error(&self) -> Error {
        let grace = self.grace;
        let text = format!("calls were still in flight after the grace time of {grace:?}");
        Error::new(ErrorKind::DeadlineExceeded, text)
    }
}
