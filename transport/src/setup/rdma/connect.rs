//! The client's way through rdma_cm: records if it has any, then address, route, request, answer.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use ringway_verbs_sys as ffi;

use crate::address::Backend;
use crate::backend::ConnParts;
use crate::backend::rdma::endpoint::Endpoint;
use crate::backend::rdma::{device_removed, path, verb_failed};
use crate::config::Config;
use crate::error::{Error, ErrorContext, ErrorKind, Result};
use crate::fabric;
use crate::pool::DomainRef;
use crate::setup::connector::Pause;
use crate::sys::linux::poll::READABLE;
use crate::sys::verbs::cm::{CmEvent, CmId, CmIdOption, ReadDepths};
use crate::sys::verbs::memory::ProtectionDomain;
use crate::sys::verbs::queue::Queue;
use crate::wire::features::Features;
use crate::wire::fragment::{ClientExchange, Fragment};
use crate::wire::handshake::{Handshake, HandshakeKind, RdmaMode};
use crate::wire::named_features::{NamedFeatures, check_answer};
use crate::wire::records::Records;

/// The status of a rejection when nobody listens on the port.
const NO_LISTENER: i32 = 8;

/// The kernel misses a neighbour's answer that comes before it has begun to wait, and then looks
/// again only when the time is up. So the first try is short: ample for a local network.
const FIRST_RESOLVE_MS: i32 = 100;

const LIKELY_CAUSES: &str = "check that the peer's address is on an RDMA device, that UDP port 4791 \
    is not filtered, that both use the same RoCE version and MTU, or on InfiniBand that a subnet \
    manager runs; `ringway doctor` tests this side";

pub(in crate::setup) async fn connect(
    to: SocketAddr,
    config: &Config,
    pause: &Pause,
) -> Result<ConnParts> {
    let (from, to) = choose_addresses(to, config)?;
    for mode in [RdmaMode::WriteRing, RdmaMode::SendReceive] {
        if let Some(parts) = attempt(from, to, mode, config, pause).await? {
            return Ok(parts);
        }
    }
    Err(Error::protocol("a refusal of both modes"))
}

/// Waits until someone listens at `to`, unseen by the listener's application.
///
/// rdma_cm tells of nothing between a request and the application's answer, so silence could mean a
/// busy listener as well as a dead path. A greeting that is no request is refused at once.
pub(in crate::setup) async fn probe(to: SocketAddr, config: &Config, pause: &Pause) -> Result<()> {
    let (from, to) = choose_addresses(to, config)?;
    let id = resolve(from, to, config, pause).await?;
    let _queue = unused_queue(&id, config)?;
    let no_request = Handshake::denial(HandshakeKind::Refuse, &[]).encode();
    call(&id, &no_request, ReadDepths::default(), to, pause).await.map(drop)
}

/// The source, if the settings name one, and the destination.
fn choose_addresses(
    mut to: SocketAddr,
    config: &Config,
) -> Result<(Option<SocketAddr>, SocketAddr)> {
    path::refuse_loopback(to)?;
    let own_address = |device| path::own_address(device, to.ip());
    let from = match (config.source, config.device.as_deref()) {
        (None, device @ Some(_)) => own_address(device)?,
        (source, _) => source,
    };
    // What a wildcard listener gives as its address means this host.
    if to.ip().is_unspecified() {
        to.set_ip(from.or(own_address(None)?).ok_or_else(|| fabric::explain_no_device(None))?);
    }
    let from = from.map(|from| {
        // With the destination's zone, which a link-local source needs too.
        let mut address = to;
        address.set_ip(from);
        address.set_port(0);
        address
    });
    Ok((from, to))
}

/// Gives `None` if the listener insists on the other mode.
async fn attempt(
    from: Option<SocketAddr>,
    to: SocketAddr,
    mode: RdmaMode,
    config: &Config,
    pause: &Pause,
) -> Result<Option<ConnParts>> {
    let mut request = config.request(Backend::Rdma, mode);
    let mut features = NamedFeatures::default();
    if request.params.features.contains(Features::RECORDS) {
        match exchange_records(from, to, config, pause).await? {
            Some((ticket, theirs)) => {
                request.data = ticket.to_le_bytes()[..].into();
                features = theirs.features;
            }
            None => {
                check_answer(&config.features, &features)?;
                request.params.features = request.params.features.difference(Features::RECORDS);
            }
        }
    }
    let id = resolve(from, to, config, pause).await?;
    let endpoint = Endpoint::new(&id, request.params, config)?;
    endpoint.introduce(&mut request);
    let event = call(&id, &request.encode(), endpoint.reads, to, pause).await?;

    let answer = Handshake::decode(&event.data)?;
    let rejected = event.kind == ffi::RDMA_CM_EVENT_REJECTED;
    match answer.verdict {
        HandshakeKind::WrongMode if rejected => return Ok(None),
        HandshakeKind::Accept if rejected => return Err(Error::protocol("a yes in a rejection")),
        _ => {}
    }
    let answer = answer.into_acceptance(request.params)?;
    if answer.params.mode != request.params.mode {
        return Err(Error::protocol("a yes in another mode"));
    }
    if !answer.params.features.contains(request.params.features.intersection(Features::RECORDS)) {
        return Err(Error::protocol("a yes that ignores the ticket"));
    }
    // Only now, so that a listener that knows of records learns of a missing feature too.
    check_answer(&config.features, &features)?;
    let mut parts = endpoint.into_parts(answer.params, &answer, true, config)?;
    parts.info.peer_features = features;
    Ok(Some(parts))
}

/// Swaps records with the listener, by requests that it rejects. Gives the ticket for the real request
/// and the listener's records, or `None` if the listener knows no records.
async fn exchange_records(
    from: Option<SocketAddr>,
    to: SocketAddr,
    config: &Config,
    pause: &Pause,
) -> Result<Option<(u64, Records)>> {
    let ours = Records { features: config.features.clone(), user_data: config.user_data.clone() };
    let mut exchange = ClientExchange::new(&ours);
    loop {
        let id = resolve(from, to, config, pause).await?;
        let _queue = unused_queue(&id, config)?;
        let event =
            call(&id, &exchange.request().encode(), ReadDepths::default(), to, pause).await?;
        let rejected = event.kind == ffi::RDMA_CM_EVENT_REJECTED;
        let Some(answer) = Fragment::decode(&event.data).filter(|_| rejected) else {
            let answer = Handshake::decode(&event.data)?;
            if answer.verdict != HandshakeKind::Refuse || !rejected {
                return Err(Error::protocol("an answer that does not match the request"));
            }
            if answer.params.features.contains(Features::RECORDS) {
                return Err(answer.into_refusal());
            }
            return Ok(None);
        };
        if let Some(theirs) = exchange.handle_answer(&answer)? {
            return Ok(Some((exchange.ticket(), theirs)));
        }
    }
}

/// A request must name a queue pair, and a number that another connection has would end that one.
/// This one's protection domain holds no memory.
fn unused_queue(id: &Arc<CmId>, config: &Config) -> Result<Queue> {
    let device = path::check_device(id, config)?;
    let domain = ProtectionDomain::new(&device)?;
    DomainRef::with_room(|| Queue::new(id, &device, &domain, (1, 1), 0))
}

/// A new id that has a route to the listener.
async fn resolve(
    from: Option<SocketAddr>,
    to: SocketAddr,
    config: &Config,
    pause: &Pause,
) -> Result<Arc<CmId>> {
    let about = from.unwrap_or(to).ip();
    let id = Arc::new(path::new_id(about)?);
    if let Some(class) = config.traffic_class {
        id.set(CmIdOption::TrafficClass(class)).cannot("set the traffic class")?;
    }
    let ms = config.connect_timeout.as_millis().clamp(1, i32::MAX as u128) as i32;
    pause.stage(format!("while finding a path to the host; {LIKELY_CAUSES}"));
    let resolve = |ms| {
        id.resolve_addr(from, to, ms)
            .map_err(|cause| path::explain("resolve the address", about, cause))
    };
    resolve(ms.min(FIRST_RESOLVE_MS))?;
    match expect(&id, ffi::RDMA_CM_EVENT_ADDR_RESOLVED, about, pause).await {
        Err(error) if error.raw_os_error() == Some(libc::ETIMEDOUT) => {
            resolve(ms)?;
            expect(&id, ffi::RDMA_CM_EVENT_ADDR_RESOLVED, about, pause).await?;
        }
        resolved => resolved?,
    }
    id.resolve_route(ms).map_err(|cause| path::explain("resolve the route", about, cause))?;
    expect(&id, ffi::RDMA_CM_EVENT_ROUTE_RESOLVED, about, pause).await?;
    Ok(id)
}

/// Sends a request, and gives the event that accepts it, or rejects it with data.
async fn call(
    id: &CmId,
    request: &[u8],
    reads: ReadDepths,
    to: SocketAddr,
    pause: &Pause,
) -> Result<CmEvent> {
    id.connect(request, reads).map_err(|cause| verb_failed("send the request", cause))?;
    let local = id.addresses()[0].map_or("this host".into(), |local| local.ip().to_string());
    let silence = format!("no answer from {} to {local}", to.ip());
    pause.stage(format!(
        "with {silence}; the listener may not be calling accept; else {LIKELY_CAUSES}"
    ));

    let event = next_event(id, pause).await?;
    let refused = |text| Err(Error::new(ErrorKind::Refused, text));
    match event.kind {
        ffi::RDMA_CM_EVENT_REJECTED if event.status == NO_LISTENER => {
            refused("cannot connect: nobody listens there".into())
        }
        ffi::RDMA_CM_EVENT_REJECTED if event.data.iter().all(|&byte| byte == 0) => {
            refused(format!(
                "the listener went away or is not Ringway (rejected with status {})",
                event.status
            ))
        }
        ffi::RDMA_CM_EVENT_ESTABLISHED | ffi::RDMA_CM_EVENT_REJECTED => Ok(event),
        ffi::RDMA_CM_EVENT_CONNECT_ERROR => refused(format!(
            "the listener answered, but the connection could not be completed ({}); it has gone \
             away since, or else {LIKELY_CAUSES}",
            cause_of(&event)
        )),
        _ => {
            let text = format!("{silence} ({}); {LIKELY_CAUSES}", cause_of(&event));
            Err(Error::new(ErrorKind::Unreachable, text))
        }
    }
}

fn cause_of(event: &CmEvent) -> io::Error {
    io::Error::from_raw_os_error(event.status.saturating_abs())
}

async fn next_event(id: &CmId, pause: &Pause) -> Result<CmEvent> {
    loop {
        match id.next_event().map_err(|cause| verb_failed("read a connection event", cause))? {
            Some(event) if event.kind == ffi::RDMA_CM_EVENT_DEVICE_REMOVAL => {
                return Err(device_removed());
            }
            Some(event) if event.kind == ffi::RDMA_CM_EVENT_ADDR_CHANGE => {}
            Some(event) => return Ok(event),
            None => pause.on(id.channel().clone(), READABLE).await,
        }
    }
}

async fn expect(id: &CmId, kind: u32, about: std::net::IpAddr, pause: &Pause) -> Result<()> {
    let event = next_event(id, pause).await?;
    if event.kind == kind {
        return Ok(());
    }
    let error = path::explain("find a path to the host", about, cause_of(&event));
    Err(match error.kind() {
        ErrorKind::Unavailable | ErrorKind::PermissionDenied => error,
        _ => error.explained(ErrorKind::Unreachable, LIKELY_CAUSES),
    })
}
