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

use super::connect_context::ConnectContext;
use super::happy_eyeballs::race;
use super::resolve::resolve;
use super::{rdma, shm, tcp};
use crate::address::{Address, Backend};
use crate::backend::ConnParts;
use crate::config::Config;
use crate::error::{Error, ErrorKind, Result};
use crate::sys::linux::poll::{WaitSet, earlier};
use crate::sys::linux::process::ForkGeneration;

pub(crate) struct Connector {
    handshake: Pin<Box<dyn Future<Output = Result<ConnParts>> + Send>>,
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
        let context = ConnectContext::default();
        let timeout = config.connect_timeout;
        Self {
            handshake: Box::pin(connect(address.clone(), config, context.clone())),
            context,
            address,
            timeout,
            deadline: Instant::now().checked_add(timeout),
            fork_generation: ForkGeneration::current(),
        }
    }

    /// Advances the handshake as far as it can without blocking. Returns `None` if it has to wait. It
    /// must not be called again once it has returned the parts or an error.
    pub(crate) fn step(&mut self) -> Result<Option<ConnParts>> {
        self.fork_generation.check()?;
        self.context.clear_waits();
        let error = match self.handshake.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(Ok(parts)) => return Ok(Some(parts)),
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

async fn connect(address: Address, config: Config, context: ConnectContext) -> Result<ConnParts> {
    let config = &config;
    let context = &context;
    let address = &address;
    match address.backend() {
        Backend::Shm => shm::connect(address, config, context).await,
        Backend::Tcp => {
            let addresses = socket_addresses(address, config, context).await?;
            let attempt = |to| tcp::connect(address, to, config, context);
            race(addresses, config.connect_timeout, context, attempt).await
        }
        Backend::Rdma => {
            let addresses = socket_addresses(address, config, context).await?;
            let has_several_addresses = addresses.len() > 1;
            let attempt = |to| async move {
                if has_several_addresses {
                    rdma::probe(to, config, context).await?;
                }
                context.commit();
                rdma::connect(to, config, context).await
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
    address.check_zone()?;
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
