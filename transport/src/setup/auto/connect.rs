//! A client's choice of a back end.
//!
//! Invariant: a back end is given up only for a reason of its own, which is kept. Whatever the listener's
//! application answers is final.

use std::collections::HashSet;
use std::future::{poll_fn, ready};
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::Poll;
use std::time::Duration;

use crate::address::{Address, Backend};
use crate::backend::ConnParts;
use crate::backend::rdma::path;
use crate::config::Config;
use crate::error::{Error, ErrorKind, Result};
use crate::setup::client_session::{ClientSession, Link};
use crate::setup::connect_context::ConnectContext;
use crate::setup::happy_eyeballs::race;
use crate::setup::offers::{check_rdma_allowed, shm_address};
use crate::setup::rdma::RdmaLink;
use crate::setup::shm::ShmLink;
use crate::setup::tcp::TcpLink;
use crate::sys::linux::process::PerProcess;
use crate::sys::linux::speed::scaled;
use crate::sys::lock;
use crate::wire::offer::{Offer, PassedOver, Place};

/// How long a side listener may be silent before it has answered the token. Its background thread does that, so
/// most of this time is for opening a device or resolving a neighbour.
const SIDE_TIMEOUT: Duration = Duration::from_secs(1);
/// The most addresses whose choice is remembered as logged.
const MAX_LOGGED: usize = 1024;

/// The inner error says why a back end is passed over. The outer one ends the connect.
type Attempt = Result<Result<ConnParts, PassedOver>>;

pub(in crate::setup) async fn connect(
    address: &Address,
    addresses: Vec<SocketAddr>,
    config: &Config,
    context: &ConnectContext,
) -> Result<ConnParts> {
    let (mut main, shm_offer) = race(addresses, config.connect_timeout, context, |to| async move {
        let link = TcpLink::dial(address, to, config, context).await?;
        context.commit();
        let mut main = ClientSession::open(link, config).await?;
        let offer = main.ask_for_offer(Backend::Shm, &[]).await?;
        Ok((main, offer))
    })
    .await?;
    let certificates = main.link.socket.peer_certificates();
    let sides = Sides { dialled: main.link.to, config, context };
    let mut passed_over = Vec::new();
    let mut attempt = sides.try_offer(Backend::Shm, shm_offer).await?;
    if let Err(reason) = attempt {
        passed_over.push(reason);
        let rdma_offer = match check_rdma_allowed(config) {
            Ok(()) => main.ask_for_offer(Backend::Rdma, &passed_over).await?,
            Err(error) => Err(PassedOver::new(Backend::Rdma, error)),
        };
        attempt = sides.try_offer(Backend::Rdma, rdma_offer).await?;
    }
    let mut parts = match attempt {
        Ok(parts) => parts,
        Err(reason) => {
            passed_over.push(reason);
            connect_on_tcp(main, &passed_over, config).await?
        }
    };
    log_once(address, parts.info.backend, &passed_over);
    parts.info.peer_certificates = certificates;
    parts.info.passed_over = passed_over;
    Ok(parts)
}

async fn connect_on_tcp(
    mut main: ClientSession<'_, TcpLink<'_>>,
    passed_over: &[PassedOver],
    config: &Config,
) -> Result<ConnParts> {
    if config.min_backend != Backend::Tcp {
        let text = format!("Config::min_backend is {}; {}", config.min_backend, join(passed_over));
        return Err(Error::new(ErrorKind::Unavailable, text));
    }
    main.connect(passed_over).await.map_err(|error| match error.kind() {
        // The listener may have a floor of its own.
        ErrorKind::Incompatible => error.with_advice(ErrorKind::Incompatible, join(passed_over)),
        _ => error,
    })
}

/// Connects to side listeners.
struct Sides<'a> {
    /// Where the main acceptor is.
    dialled: SocketAddr,
    config: &'a Config,
    context: &'a ConnectContext,
}

impl Sides<'_> {
    async fn try_offer(&self, backend: Backend, offer: Result<Offer, PassedOver>) -> Attempt {
        let offer = match offer {
            Ok(offer) => offer,
            Err(reason) => return Ok(Err(reason)),
        };
        match (backend, &offer.place) {
            (Backend::Shm, &Place::Shm(name)) => {
                let address = shm_address(name);
                connect_on_side(backend, self.reach_shm(&address, &offer).await).await
            }
            (Backend::Rdma, Place::Rdma(addresses)) => {
                connect_on_side(backend, self.reach_rdma(addresses.clone(), &offer).await).await
            }
            _ => Err(Error::protocol("an offer for another back end")),
        }
    }

    /// Two silent back ends leave half of `Config::connect_timeout` for TCP.
    fn timeout(&self) -> Duration {
        scaled(SIDE_TIMEOUT).min(self.config.connect_timeout / 4)
    }

    async fn reach_shm<'a>(
        &'a self,
        address: &'a Address,
        offer: &Offer,
    ) -> Result<ClientSession<'a, ShmLink<'a>>> {
        let reach = async {
            let link =
                ShmLink::dial(address, self.config, self.context).await.map_err(explain_shm)?;
            let mut session = ClientSession::open(link, self.config).await?;
            session.present(offer).await?;
            Ok(session)
        };
        self.context
            .unless_stalled(self.timeout(), reach)
            .await
            .unwrap_or_else(|| Err(self.context.stalled(self.timeout())))
    }

    async fn reach_rdma(
        &self,
        mut addresses: Vec<SocketAddr>,
        offer: &Offer,
    ) -> Result<ClientSession<'_, RdmaLink<'_>>> {
        addresses.sort_by_key(|to| path::distance(to.ip(), self.dialled.ip()));
        let nearest = addresses[0];
        // Only this future uses it, so `Relaxed` is enough.
        let has_nearest_failed = &AtomicBool::new(false);
        race(addresses, self.timeout(), self.context, |to| async move {
            if to == nearest {
                let reached = self.reach_rdma_at(to, offer, ready(())).await;
                has_nearest_failed.store(true, Relaxed);
                return reached;
            }
            // The other addresses are probed meanwhile, but a slow answer must not move the connection to
            // another network. `race` polls this again when an attempt ends.
            let nearest_failure = poll_fn(|_| match has_nearest_failed.load(Relaxed) {
                true => Poll::Ready(()),
                false => Poll::Pending,
            });
            self.reach_rdma_at(to, offer, nearest_failure).await
        })
        .await
    }

    /// Presents the token at `to`, once that has answered a probe and `permission` is ready.
    async fn reach_rdma_at(
        &self,
        to: SocketAddr,
        offer: &Offer,
        permission: impl Future<Output = ()>,
    ) -> Result<ClientSession<'_, RdmaLink<'_>>> {
        let mut link = RdmaLink::new(to, self.config, self.context)?;
        link.round_timeout = Some(self.timeout());
        let mut session = ClientSession::open(link, self.config).await?;
        // The token works once, so it goes only to an address that has answered.
        session.probe().await?;
        permission.await;
        self.context.commit();
        session.present(offer).await?;
        session.link.round_timeout = None;
        Ok(session)
    }
}

/// Makes the request at a side listener, if that has been reached.
async fn connect_on_side(
    backend: Backend,
    reached: Result<ClientSession<'_, impl Link>>,
) -> Attempt {
    let mut session = match reached {
        Ok(session) => session,
        Err(error) => return Ok(Err(PassedOver::new(backend, error))),
    };
    match session.connect(&[]).await {
        Err(error) if session.may_fall_back(&error) => Ok(Err(PassedOver::new(backend, error))),
        outcome => outcome.map(Ok),
    }
}

/// Says what it means that the socket of an offer cannot be used.
fn explain_shm(error: Error) -> Error {
    let text = match error.kind() {
        ErrorKind::Refused => "the listener is on another host, or in another network namespace",
        ErrorKind::PermissionDenied if error.raw_os_error().is_none() => {
            "the listener runs as another user"
        }
        _ => return error,
    };
    Error::new(error.kind(), text)
}

fn join(passed_over: &[PassedOver]) -> String {
    passed_over.iter().map(PassedOver::to_string).collect::<Vec<_>>().join("; ")
}

/// Logs why better back ends were passed over, the first time that `address` gives `backend`.
fn log_once(address: &Address, backend: Backend, passed_over: &[PassedOver]) {
    static LOGGED: PerProcess<HashSet<(Address, Backend)>> = PerProcess::new();
    if passed_over.is_empty() {
        return;
    }
    let mut logged = lock(LOGGED.get());
    if logged.len() == MAX_LOGGED {
        logged.clear();
    }
    if !logged.insert((address.clone(), backend)) {
        return;
    }
    drop(logged);
    let reasons = join(passed_over);
    match backend {
        Backend::Tcp => tracing::warn!(%address, %reasons, "connected over TCP"),
        _ => tracing::info!(%address, %reasons, "connected over RDMA"),
    }
}
