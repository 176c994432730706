//! Starting the acceptors of a listener at `auto://`.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use crate::address::{Address, Backend};
use crate::backend::rdma::path;
use crate::background::TaskHandle;
use crate::config::Config;
use crate::error::{Error, ErrorKind, Result};
use crate::setup::accept_queue::AcceptQueue;
use crate::setup::acceptor::Acceptor;
use crate::setup::listener_session::Position;
use crate::setup::offers::{Offers, check_rdma_allowed, shm_address};
use crate::setup::{rdma, shm, tcp};
use crate::sys::linux::process::random;
use crate::wire::offer::{MAX_OFFERED_ADDRESSES, Place};

/// Starts the side listeners that work, and then the main acceptor as the task `main`, so that its first client
/// finds them. Returns the bound address, and the tasks of the side listeners.
pub(in crate::setup) fn listen(
    address: &Address,
    at: SocketAddr,
    config: &Config,
    accept_queue: &Arc<AcceptQueue>,
    main: &TaskHandle,
) -> Result<(SocketAddr, Vec<TaskHandle>)> {
    let offers = Arc::new(Offers::default());
    let sides = vec![TaskHandle::new()?, TaskHandle::new()?];
    let mut failures = Vec::new();
    for (backend, task) in [Backend::Shm, Backend::Rdma].into_iter().zip(&sides) {
        let acceptor =
            Acceptor::new(backend, Position::Side(offers.clone()), config, accept_queue, task);
        let place = match backend {
            Backend::Shm => listen_on_shm(&acceptor),
            _ => listen_on_rdma(at, &acceptor),
        };
        match place {
            Ok(place) => offers.add(backend, place),
            Err(error) => {
                tracing::info!(%address, %backend, %error, "not offered");
                failures.push(format!("not {backend}: {error}"));
                offers.withdraw(backend, error);
            }
        }
    }
    let bound = if failures.len() == sides.len() && config.min_backend != Backend::Tcp {
        let text = format!(
            "Config::min_backend rules out TCP, and nothing else works; {}",
            failures.join("; ")
        );
        Err(Error::new(ErrorKind::Unavailable, text))
    } else {
        tcp::listen(
            address,
            at,
            &Acceptor::new(Backend::Tcp, Position::Main(offers), config, accept_queue, main),
        )
    };
    if bound.is_err() {
        sides.iter().for_each(TaskHandle::cancel);
    }
    Ok((bound?, sides))
}

fn listen_on_shm(acceptor: &Acceptor<'_>) -> Result<Place> {
    let name = u64::from_le_bytes(random()?);
    shm::listen(&shm_address(name), acceptor)?;
    Ok(Place::Shm(name))
}

/// Listens at the IP address of `at`, on any free port, so that a listener at `rdma://` can have the same one.
fn listen_on_rdma(mut at: SocketAddr, acceptor: &Acceptor<'_>) -> Result<Place> {
    let unavailable = |text| Err(Error::new(ErrorKind::Unavailable, text));
    check_rdma_allowed(acceptor.config)?;
    if at.ip().to_canonical().is_loopback() {
        return unavailable("it is bound to loopback");
    }
    let mut ips = match at.ip() {
        ip if ip.is_unspecified() => path::own_addresses(acceptor.config.device.as_deref())?,
        ip => vec![ip],
    };
    // A link-local address would need the name of an interface on the client's host.
    ips.retain(|ip| match ip {
        IpAddr::V4(_) => true,
        IpAddr::V6(ip) => at.is_ipv6() && !ip.is_unicast_link_local(),
    });
    ips.sort();
    ips.dedup();
    ips.truncate(MAX_OFFERED_ADDRESSES);
    if ips.is_empty() {
        return unavailable(
            "no active RDMA port had an address when it was bound; see `ringway devices`",
        );
    }
    at.set_port(0);
    let port = rdma::listen(at, acceptor)?.port();
    Ok(Place::Rdma(ips.into_iter().map(|ip| SocketAddr::new(ip, port)).collect()))
}
