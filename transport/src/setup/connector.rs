//! Connecting without blocking. Each back end writes its handshake as a straight `async fn` that
//! pauses on descriptors; whoever owns the [`Connector`] drives it. Dropping it frees everything.

use std::future::{Future, poll_fn};
use std::net::{SocketAddr, ToSocketAddrs};
use std::pin::Pin;
use std::sync::{Arc, Mutex, OnceLock};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use rustix::event::PollFlags;

use super::happy_eyeballs::race;
use super::{rdma, shm, tcp};
use crate::address::{Address, Backend};
use crate::backend::ConnParts;
use crate::config::Config;
use crate::error::{Error, ErrorKind, Result};
use crate::sys::linux::poll::{EventFd, READABLE, SharedFd, WaitSet, earlier};
use crate::sys::linux::process::{ForkGeneration, spawn_background};
use crate::sys::lock;

#[derive(Default)]
struct Waiting {
    waits: WaitSet,
    until: Option<Instant>,
    /// Completes "timed out while ...".
    stage: String,
    /// The attempt that was polled last is about to send its request.
    committed: bool,
}

/// How a handshake gives up its turn. It may be resumed early, so it checks again.
#[derive(Clone, Default)]
pub(super) struct Pause(Arc<Mutex<Waiting>>);

impl Pause {
    pub(super) fn stage(&self, stage: impl Into<String>) {
        lock(&self.0).stage = stage.into();
    }

    pub(super) async fn on(&self, fd: SharedFd, events: PollFlags) {
        lock(&self.0).waits.add(fd, events);
        Self::give_way().await;
    }

    pub(super) async fn sleep(&self, time: Duration) {
        self.resume_by(Instant::now() + time);
        Self::give_way().await;
    }

    pub(super) fn resume_by(&self, deadline: Instant) {
        let mut waiting = lock(&self.0);
        waiting.until = earlier(waiting.until, Some(deadline));
    }

    pub(super) fn forget_waits(&self) {
        let mut waiting = lock(&self.0);
        waiting.waits = WaitSet::default();
        waiting.until = None;
    }

    /// An attempt calls this before it sends its request. Those at other addresses rest until it ends.
    pub(super) fn commit(&self) {
        lock(&self.0).committed = true;
    }

    pub(super) fn take_commitment(&self) -> bool {
        std::mem::take(&mut lock(&self.0).committed)
    }

    async fn give_way() {
        let mut resumed = false;
        poll_fn(|_| {
            if std::mem::replace(&mut resumed, true) { Poll::Ready(()) } else { Poll::Pending }
        })
        .await;
    }
}

pub(crate) struct Connector {
    handshake: Pin<Box<dyn Future<Output = Result<ConnParts>> + Send>>,
    pause: Pause,
    address: Address,
    timeout: Duration,
    deadline: Option<Instant>,
    fork_generation: ForkGeneration,
}

impl Connector {
    pub(crate) fn new(address: Address, config: Config) -> Self {
        let (pause, timeout) = (Pause::default(), config.connect_timeout);
        let handshake = Box::pin(connect(address.clone(), config, pause.clone()));
        let deadline = Instant::now().checked_add(timeout);
        Self {
            handshake,
            pause,
            address,
            timeout,
            deadline,
            fork_generation: ForkGeneration::current(),
        }
    }

    /// Goes as far as it can. It must not be called again once it has given a link or an error.
    pub(crate) fn step(&mut self) -> Result<Option<ConnParts>> {
        self.fork_generation.check()?;
        self.pause.forget_waits();
        let error = match self.handshake.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(Ok(parts)) => return Ok(Some(parts)),
            Poll::Ready(Err(error)) => error,
            Poll::Pending if self.deadline.is_none_or(|at| Instant::now() < at) => return Ok(None),
            Poll::Pending => {
                let (timeout, stage) = (self.timeout, &lock(&self.pause.0).stage);
                let text = format!("Config::connect_timeout ({timeout:?}) ran out {stage}");
                Error::new(ErrorKind::TimedOut, text)
            }
        };
        match error.rejection() {
            // The reason is the listener's user data, which stays out of the log.
            Some(reason) => tracing::info!(address = %self.address, len = reason.len(), "rejected"),
            None => tracing::info!(address = %self.address, %error, "cannot connect"),
        }
        Err(error.about(&self.address))
    }

    /// Adds what the last step waits for, and returns when to step again at the latest.
    pub(crate) fn watch(&self, waits: &mut WaitSet) -> Option<Instant> {
        let waiting = lock(&self.pause.0);
        waits.extend(&waiting.waits);
        earlier(waiting.until, self.deadline)
    }
}

async fn connect(address: Address, config: Config, pause: Pause) -> Result<ConnParts> {
    if address.backend() == Backend::Shm {
        return shm::connect(&address, &config, &pause).await;
    }
    address.check_zone()?;
    if address.port() == Some(0) {
        return Err(Error::invalid(
            "port 0 is for listeners; connect to the port that the listener got",
        ));
    }
    let mut addresses = resolve(&address, &pause).await?;
    addresses.retain(|to| config.source.is_none_or(|source| source.is_ipv4() == to.is_ipv4()));
    if addresses.is_empty() {
        return Err(Error::invalid("Config::source is of another IP version than the address"));
    }
    let (backend, has_choice) = (address.backend(), addresses.len() > 1);
    let (config, pause) = (&config, &pause);
    let attempt = |to| async move {
        if backend != Backend::Rdma {
            return tcp::connect(to, config, pause).await;
        }
        if has_choice {
            rdma::probe(to, config, pause).await?;
        }
        pause.commit();
        rdma::connect(to, config, pause).await
    };
    race(addresses, config.connect_timeout, pause, attempt).await
}

/// The system's resolver blocks and cannot be cancelled, so it gets a thread of its own.
async fn resolve(address: &Address, pause: &Pause) -> Result<Vec<SocketAddr>> {
    if let Some(literal) = address.literal() {
        return Ok(vec![literal]);
    }
    pause.stage("while resolving the host name");
    let (answer, done) = (Arc::new(OnceLock::new()), EventFd::new()?);
    let theirs = (address.clone(), answer.clone(), done.clone());
    spawn_background("ringway-resolve", move || {
        let (address, answer, done) = theirs;
        answer.get_or_init(|| look_up(&address));
        done.raise();
    })?;
    loop {
        match answer.get() {
            Some(answer) => return answer.clone(),
            None => pause.on(done.clone(), READABLE).await,
        }
    }
}

fn look_up(address: &Address) -> Result<Vec<SocketAddr>> {
    let (host, port) = address.host().zip(address.port()).expect("not shared memory");
    let cause = match (host, port).to_socket_addrs().map(Vec::from_iter) {
        Ok(found) if !found.is_empty() => return Ok(found),
        Ok(_) => "it has no address".into(),
        Err(cause) => cause.to_string(),
    };
    Err(Error::new(ErrorKind::Unreachable, format_args!("cannot resolve {host}: {cause}")))
}

/// Calls `bind` with each of the host's addresses until one works.
pub(super) fn first_that_binds(
    address: &Address,
    mut bind: impl FnMut(SocketAddr) -> Result<SocketAddr>,
) -> Result<Address> {
    let mut found = look_up(address)?.into_iter();
    let first = bind(found.next().expect("never empty"));
    let bound = first.or_else(|error| match error.kind() {
        // The name's other address would hide the conflict, and split the clients.
        ErrorKind::InUse => Err(error),
        _ => found.find_map(|at| bind(at).ok()).ok_or(error),
    })?;
    Ok(Address::from_socket(address.backend(), bound))
}
