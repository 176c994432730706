//! Connecting without blocking. Each back end writes the client's handshake as an `async fn`, and
//! whoever owns the [`Connector`] polls it with [`Connector::step`].
//!
//! Invariant: the future owns everything that the handshake has opened, so dropping the connector
//! frees it all.

use std::future::Future;
use std::net::SocketAddr;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use super::auto;
use super::client_session::{ClientSession, Link, PingReply};
use super::connect_context::ConnectContext;
use super::happy_eyeballs::race;
use super::rdma::RdmaLink;
use super::resolve::resolve;
use super::shm::ShmLink;
use super::tcp::TcpLink;
use crate::address::{Address, Backend, Scheme};
use crate::backend::ConnParts;
use crate::config::Config;
use crate::error::{Error, ErrorKind, Result};
use crate::sys::linux::poll::{WaitSet, earlier};
use crate::sys::linux::process::ForkGeneration;

/// `T` is what the handshake gives.
pub(crate) struct Connector<T = ConnParts> {
    handshake: Pin<Box<dyn Future<Output = Result<T>> + Send>>,
    context: ConnectContext,
    address: Address,
    timeout: Duration,
    /// `None` if `timeout` is too long for an `Instant`.
    deadline: Option<Instant>,
    fork_generation: ForkGeneration,
}

impl Connector {
    /// `config` must have been checked.
    pub(crate) fn new(address: Address, config: Config) -> Self {
        Self::start(address, config, connect)
    }
}

impl<T> Connector<T> {
    fn start<F: Future<Output = Result<T>> + Send + 'static>(
        address: Address,
        config: Config,
        handshake: fn(Address, Config, ConnectContext) -> F,
    ) -> Self {
        let context = ConnectContext::default();
        let timeout = config.connect_timeout;
        Self {
            handshake: Box::pin(handshake(address.clone(), config, context.clone())),
            context,
            address,
            timeout,
            deadline: Instant::now().checked_add(timeout),
            fork_generation: ForkGeneration::current(),
        }
    }

    /// Advances the handshake as far as it can without blocking. Returns `None` if it has to wait. It
    /// must not be called again once it has returned its output or an error.
    pub(crate) fn step(&mut self) -> Result<Option<T>> {
        self.fork_generation.check()?;
        self.context.clear_waits();
        let error = match self.handshake.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(Ok(output)) => return Ok(Some(output)),
            Poll::Ready(Err(error)) => error,
            Poll::Pending if self.deadline.is_none_or(|at| Instant::now() < at) => return Ok(None),
            Poll::Pending => self.timed_out(),
        };
        match error.rejection() {
            // The reason is the listener's user data, which stays out of the log.
            Some(reason) => tracing::info!(address = %self.address, len = reason.len(), "rejected"),
            None => tracing::info!(address = %self.address, %error, "cannot connect"),
        }
        Err(error.with_subject(&self.address))
    }

    /// Adds the file descriptors that the last `step` waits for, and returns when to step again at the
    /// latest.
    pub(crate) fn add_waits(&self, waits: &mut WaitSet) -> Option<Instant> {
        earlier(self.context.add_waits(waits), self.deadline)
    }

    fn timed_out(&self) -> Error {
        let activity = self.context.timeout_text();
        let text = format!("Config::connect_timeout ({:?}) ran out {activity}", self.timeout);
        Error::new(ErrorKind::TimedOut, text)
    }
}

/// Blocks until the listener at `address` has answered a ping. `config` must have been checked.
pub(crate) fn ping(address: Address, config: Config) -> Result<PingReply> {
    let mut connector = Connector::start(address, config, |address, config, context| async move {
        config.check_address(&address)?;
        reach::<Ping>(&address, &config, &context).await
    });
    loop {
        if let Some(answer) = connector.step()? {
            return Ok(answer);
        }
        let mut waits = WaitSet::default();
        let next_step = connector.add_waits(&mut waits);
        waits.wait(next_step);
    }
}

async fn connect(address: Address, config: Config, context: ConnectContext) -> Result<ConnParts> {
    config.check_address(&address)?;
    if address.scheme() != Scheme::Auto {
        return reach::<Connect>(&address, &config, &context).await;
    }
    let addresses = socket_addresses(&address, &config, &context).await?;
    // Boxed, since this future is several times as large as the others.
    Box::pin(auto::connect(&address, addresses, &config, &context)).await
}

/// What a client wants of a listener.
trait Purpose {
    type Output;

    async fn run(link: impl Link, config: &Config) -> Result<Self::Output>;
}

struct Connect;

impl Purpose for Connect {
    type Output = ConnParts;

    async fn run(link: impl Link, config: &Config) -> Result<ConnParts> {
        ClientSession::open(link, config).await?.connect(&[]).await
    }
}

struct Ping;

impl Purpose for Ping {
    type Output = PingReply;

    async fn run(link: impl Link, config: &Config) -> Result<PingReply> {
        ClientSession::open(link, config).await?.ping().await
    }
}

/// Finds a way to the listener on the back end that `address` names, and runs `P` there.
async fn reach<P: Purpose>(
    address: &Address,
    config: &Config,
    context: &ConnectContext,
) -> Result<P::Output> {
    match address.backend() {
        Backend::Shm => P::run(ShmLink::dial(address, config, context).await?, config).await,
        Backend::Tcp => {
            let addresses = socket_addresses(address, config, context).await?;
            let attempt = |to| async move {
                let link = TcpLink::dial(address, to, config, context).await?;
                context.commit();
                P::run(link, config).await
            };
            race(addresses, config.connect_timeout, context, attempt).await
        }
        Backend::Rdma => {
            let addresses = socket_addresses(address, config, context).await?;
            let has_several_addresses = addresses.len() > 1;
            let attempt = |to| async move {
                let link = RdmaLink::new(to, config, context)?;
                if has_several_addresses {
                    link.probe().await?;
                }
                context.commit();
                P::run(link, config).await
            };
            race(addresses, config.connect_timeout, context, attempt).await
        }
    }
}

/// The host's addresses that can be reached from `Config::source`. The list is never empty.
async fn socket_addresses(
    address: &Address,
    config: &Config,
    context: &ConnectContext,
) -> Result<Vec<SocketAddr>> {
    if address.port() == Some(0) {
        return Err(Error::invalid(
            "port 0 is for listeners; connect to the port that the listener got",
        ));
    }
    let mut addresses = resolve(address, context).await?;
    addresses.retain(|to| config.source.is_none_or(|source| source.is_ipv4() == to.is_ipv4()));
    if addresses.is_empty() {
        return Err(Error::invalid("Config::source is of another IP version than the address"));
    }
    Ok(addresses)
}
