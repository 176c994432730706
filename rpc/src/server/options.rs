//! A server's settings.

use std::sync::Arc;
use std::time::Duration;

use ringway::Config;
use ringway::reactor::Builder;

use super::admission::{Hooks, Peer};
use crate::error::{Error, ErrorKind, Result};
use crate::feature::{self, DEFAULT_STREAM_WINDOW};

/// Settings for a server, on the reactor or on tokio.
#[derive(Clone, Debug)]
#[must_use]
pub struct ServerOptions {
    pub(crate) config: Config,
    pub(crate) max_pending: usize,
    pub(crate) max_running: Option<usize>,
    pub(crate) max_total_calls: usize,
    pub(crate) max_total_bytes: usize,
    pub(crate) max_total_streams: usize,
    pub(crate) stream_window: usize,
    pub(crate) hooks: Hooks,
    pub(crate) grace: Duration,
    pub(crate) reactor: Builder,
}

impl Default for ServerOptions {
    fn default() -> Self {
        Self {
            config: Config::default(),
            // Four default windows, so that a client's cancellations are read while its window is full.
            max_pending: 1024,
            max_running: None,
            // The default windows of 256 clients.
            max_total_calls: 1 << 16,
            // One client's share holds a default window of calls of 1 MiB.
            max_total_bytes: 512 << 20,
            // Their default windows take as much in each direction.
            max_total_streams: 2048,
            stream_window: DEFAULT_STREAM_WINDOW,
            hooks: Hooks::default(),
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

    /// How many of one connection's calls may wait, or be in tasks or [responders](crate::Responder),
    /// at once, one-way and cancelled calls included: at least 1, and 1,024 by default. At the limit the server
    /// stops reading that connection, so keep it above the clients' windows.
    pub fn max_pending(self, calls: usize) -> Self {
        Self { max_pending: calls, ..self }
    }

    /// How many calls the whole server runs at once. Set it to the capacity of what the handlers wait for, such
    /// as a pool of workers or of database connections. Further calls then wait in the server, where clients
    /// take turns, and where a call that cannot be in time fails as [`Overloaded`](ErrorKind::Overloaded).
    /// Open streams do not count, and up to 16 one-way calls of a client that leaves start out of turn. By default there is no limit.
    pub fn max_running(self, calls: usize) -> Self {
        Self { max_running: Some(calls), ..self }
    }

    /// How many calls the whole server may have in tasks or responders: 65,536 by default.
    ///
    /// One connection may hold as many as are still free, so at most half. One-way calls are taken only while
    /// half are free. Over the limit, a call with a deadline fails as [`Overloaded`](ErrorKind::Overloaded).
    /// Any other waits, and its connection is not read meanwhile. A connection that has nothing pending may go over
    /// the limit by one call. Calls with streams do not count.
    pub fn max_total_calls(self, calls: usize) -> Self {
        Self { max_total_calls: calls, ..self }
    }

    /// Like [`max_total_calls`](Self::max_total_calls), for the bytes that those calls came with: 512 MiB by
    /// default. One call counts as an eighth of it at most, so that a huge one does not shut the others out.
    ///
    /// Streams have a second total of this size, for the bytes that each was opened with, and for its largest
    /// message if that is over its [window](Self::stream_window). Such a message fails its call with
    /// [`Unavailable`](ErrorKind::Unavailable) while the total is used up.
    pub fn max_total_bytes(self, bytes: usize) -> Self {
        Self { max_total_bytes: bytes, ..self }
    }

    /// How many calls with streams the whole server may have open: 2,048 by default. One connection may hold
    /// as many as are still free. Further ones fail as [`Overloaded`](ErrorKind::Overloaded).
    pub fn max_total_streams(self, streams: usize) -> Self {
        Self { max_total_streams: streams, ..self }
    }

    /// How many bytes of items and attachments a client may send on one stream before the handler takes them:
    /// 256 KiB by default. Its last item may go over that. Raise it for a long round trip or large items.
    pub fn stream_window(self, bytes: usize) -> Self {
        Self { stream_window: bytes, ..self }
    }

    /// Has `hook` admit or refuse each client, before its connection is made. What it returns is the
    /// connection's [state](crate::Call::state). Its error, such as [`Error::unauthenticated`], is what
    /// connecting fails with. It runs on one of the server's threads, so it must not block.
    ///
    /// ```
    /// use ringway_rpc::{Error, ServerOptions};
    ///
    /// struct User(String);
    ///
    /// let options = ServerOptions::default().on_connect(|peer| match peer.user_data() {
    ///     b"" => Err(Error::unauthenticated("say who you are")),
    ///     name => Ok(User(String::from_utf8_lossy(name).into())),
    /// });
    /// ```
    pub fn on_connect<T: Send + Sync + 'static>(
        mut self,
        hook: impl Fn(&Peer) -> Result<T> + Send + Sync + 'static,
    ) -> Self {
        self.hooks.on_connect = Some(Arc::new(move |peer| Ok(Arc::new(hook(peer)?))));
        self
    }

    /// Has `hook` called once for each client that was admitted, when its connection has ended in any way.
    /// Its one-way calls may still be running. The hook must not block.
    pub fn on_disconnect(mut self, hook: impl Fn(&Peer) + Send + Sync + 'static) -> Self {
        self.hooks.on_disconnect = Some(Arc::new(hook));
        self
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
        let limits = [
            ("max_pending", self.max_pending),
            ("max_running", self.max_running.unwrap_or(1)),
            ("max_total_calls", self.max_total_calls),
            ("max_total_bytes", self.max_total_bytes),
            ("max_total_streams", self.max_total_streams),
        ];
        if let Some((name, _)) = limits.iter().find(|(_, limit)| *limit == 0) {
            let text = format!("ServerOptions::{name} must be at least 1");
            return Err(Error::new(ErrorKind::InvalidInput, text));
        }
        feature::check_stream_window(self.stream_window)
    }

    /// The settings of a listener whose connections are to have `config`.
    pub(crate) fn listener_config(&self, config: &Config) -> Config {
        feature::offer(config, self.stream_window)
    }

    pub(crate) fn grace_expired_error(&self) -> Error {
        let grace = self.grace;
        let text = format!("calls were still in flight after the grace time of {grace:?}");
        Error::new(ErrorKind::DeadlineExceeded, text)
    }
}
