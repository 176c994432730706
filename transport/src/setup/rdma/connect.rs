//! The client's side of an rdma_cm handshake: resolve the address and the route, send a fragment or the
//! request, and read the answer.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use ringway_verbs_sys as ffi;

use super::route;
use crate::address::Backend;
use crate::backend::ConnParts;
use crate::backend::rdma::endpoint::{Endpoint, placeholder_queue_pair};
use crate::backend::rdma::{device_removed, path, verb_failed};
use crate::config::Config;
use crate::error::{Error, ErrorContext, ErrorKind, Result};
use crate::fabric;
use crate::setup::client_session::{Greeter, Link, StepAnswer};
use crate::setup::connect_context::ConnectContext;
use crate::sys::linux::poll::READABLE;
use crate::sys::linux::process::random;
use crate::sys::verbs::cm::{CmEvent, CmId, CmIdOption, ReadDepths};
use crate::wire::fragment::{ClientExchange, Fragment};
use crate::wire::handshake::{Handshake, HandshakeKind, RdmaMode};

/// The status of a rejection when nobody listens on the port: `IB_CM_REJ_INVALID_SERVICE_ID`.
const NO_LISTENER: i32 = 8;

/// The timeout of the first `rdma_resolve_addr`, ample for a local network. It is short because the
/// kernel misses a neighbour's reply that comes before it has begun to wait, and then checks again only
/// at the timeout.
const FIRST_RESOLVE_MS: i32 = 100;

const LIKELY_CAUSES: &str = "check that the peer's address is on an RDMA device, that UDP port 4791 \
    is not filtered, that both use the same RoCE version and MTU, or on InfiniBand that a subnet \
    manager runs; `ringway doctor` tests this side";

/// A client's way to a listener at one of its host's addresses. Each round of a step, and the request, take a
/// new rdma_cm id.
pub(in crate::setup) struct RdmaLink<'a> {
    from: Option<SocketAddr>,
    to: SocketAddr,
    config: &'a Config,
    context: &'a ConnectContext,
    /// Made by the first step.
    exchange: Option<ClientExchange>,
    /// If this is set, a round fails after this much silence. Otherwise the kernel repeats it, seconds apart.
    pub(in crate::setup) round_timeout: Option<Duration>,
}

impl<'a> RdmaLink<'a> {
    pub(in crate::setup) fn new(
        to: SocketAddr,
        config: &'a Config,
        context: &'a ConnectContext,
    ) -> Result<Self> {
        let (from, to) = choose_addresses(to, config)?;
        Ok(Self { from, to, config, context, exchange: None, round_timeout: None })
    }

    /// Finds out whether someone listens there, without the listener's application seeing a request.
    ///
    /// rdma_cm tells of nothing between a request and the application's answer, so silence could mean a
    /// busy listener as well as a dead path. So this sends a handshake message that is not a request,
    /// which the listener's acceptor task refuses at once.
    pub(in crate::setup) async fn probe(&self) -> Result<()> {
        self.round(&Handshake::without_params(HandshakeKind::Refuse, &[]).encode()).await.map(drop)
    }

    /// Sends `data` in a connection request that is meant to be rejected, and returns the event that answers it.
    async fn round(&self, data: &[u8]) -> Result<CmEvent> {
        let Some(timeout) = self.round_timeout else { return self.try_round(data).await };
        // The second try is for a lost packet. A round that arrives twice gets the same answer.
        for time in [timeout / 4, timeout * 3 / 4] {
            if let Some(outcome) = self.context.unless_stalled(time, self.try_round(data)).await {
                return outcome;
            }
        }
        Err(self.context.stalled(timeout))
    }

    async fn try_round(&self, data: &[u8]) -> Result<CmEvent> {
        let id = resolve_route(self.from, self.to, self.config, self.context).await?;
        let _queue = placeholder_queue_pair(&id, self.config)?;
        send_request(&id, data, ReadDepths::default(), self.to, self.context).await
    }

    /// Makes rounds until the listener's block is whole.
    async fn run_rounds(&self, exchange: &mut ClientExchange) -> Result<StepAnswer> {
        loop {
            let event = self.round(&exchange.next_request().encode()).await?;
            if event.kind != ffi::RDMA_CM_EVENT_REJECTED {
                return Err(Error::protocol("an answer that does not match the request"));
            }
            let Some(fragment) = Fragment::decode(&event.data) else {
                return Handshake::decode(&event.data).map(StepAnswer::Ended);
            };
            if let Some(payload) = exchange.handle_answer(&fragment)? {
                return Ok(StepAnswer::Block(payload));
            }
        }
    }

    /// Fetches the user data of a long answer, which holds a ticket in its place.
    async fn fetch_long_data(&self, answer: &mut Handshake) -> Result<()> {
        let ticket =
            answer.data[..].try_into().map_err(|_| Error::protocol("a malformed ticket"))?;
        match self.run_rounds(&mut ClientExchange::fetching(u64::from_le_bytes(ticket))).await? {
            StepAnswer::Block(data) => answer.set_long_data(&data),
            StepAnswer::Ended(refusal) => return Err(refusal.into_refusal()),
        }
        Ok(())
    }

    /// Returns `None` if the listener requires the other mode.
    async fn request_in_mode(
        &self,
        mode: RdmaMode,
        greeter: &Greeter<'_>,
    ) -> Result<Option<ConnParts>> {
        let mut request = greeter.request(Backend::Rdma, mode);
        let id = resolve_route(self.from, self.to, self.config, self.context).await?;
        let endpoint = Endpoint::new(&id, request.params, self.config)?;
        endpoint.fill_in(&mut request);
        let mut sent = greeter.sign(&request);
        if let Some(exchange) = self.exchange.as_ref().filter(|_| greeter.has_session) {
            sent.data = [&exchange.ticket().to_le_bytes(), &sent.data[..]].concat()[..].into();
        }
        let event =
            send_request(&id, &sent.encode(), endpoint.reads, self.to, self.context).await?;

        let mut answer = Handshake::decode(&event.data)?;
        let is_rejection = event.kind == ffi::RDMA_CM_EVENT_REJECTED;
        match answer.kind {
            HandshakeKind::WrongMode if is_rejection => return Ok(None),
            HandshakeKind::Accept if is_rejection => {
                return Err(Error::protocol("a yes in a rejection"));
            }
            _ => {}
        }
        if answer.is_long() {
            self.fetch_long_data(&mut answer).await?;
        }
        let answer = greeter.check_answer(&request, answer)?;
        if answer.params.mode != request.params.mode {
            return Err(Error::protocol("a yes in another mode"));
        }
        path::accept_peer_reads(&id, event.reads)?;
        let is_peer_ready = true;
        endpoint.into_parts(answer.params, &answer, is_peer_ready, self.config).map(Some)
    }
}

impl Link for RdmaLink<'_> {
    async fn step(&mut self, payload: &[u8]) -> Result<StepAnswer> {
        let mut exchange = match self.exchange.take() {
            Some(exchange) => exchange,
            None => ClientExchange::new(u64::from_le_bytes(random()?)),
        };
        exchange.send(payload);
        let answer = self.run_rounds(&mut exchange).await;
        self.exchange = Some(exchange);
        answer
    }

    async fn request(&mut self, greeter: &Greeter<'_>) -> Result<ConnParts> {
        for mode in [RdmaMode::WriteRing, RdmaMode::SendReceive] {
            if let Some(parts) = self.request_in_mode(mode, greeter).await? {
                return Ok(parts);
            }
        }
        Err(Error::protocol("a refusal of both modes"))
    }
}

/// Returns the source address, if `config` names one or a device, and the destination address.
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
    // The unspecified address, which a wildcard listener reports as its own, means this host.
    if to.ip().is_unspecified() {
        to.set_ip(from.or(own_address(None)?).ok_or_else(|| fabric::explain_no_device(None))?);
    }
    let from = from.map(|from| {
        // Start from `to` to keep its IPv6 zone, which a link-local source needs too.
        let mut address = to;
        address.set_ip(from);
        address.set_port(0);
        address
    });
    Ok((from, to))
}

/// Creates an id that has a route to the listener.
async fn resolve_route(
    from: Option<SocketAddr>,
    to: SocketAddr,
    config: &Config,
    context: &ConnectContext,
) -> Result<Arc<CmId>> {
    let subject = from.unwrap_or(to).ip();
    let id = Arc::new(path::new_id(subject)?);
    if let Some(class) = config.traffic_class {
        id.set(CmIdOption::TrafficClass(class)).cannot("set the traffic class")?;
    }
    let ms = config.connect_timeout.as_millis().clamp(1, i32::MAX as u128) as i32;
    let finding_path = format!("while finding a path to the host; {LIKELY_CAUSES}");
    context.set_timeout_text(&finding_path);
    let resolve_addr = |ms| {
        id.resolve_addr(from, to, ms)
            .map_err(|cause| path::explain("resolve the address", subject, cause))
    };
    resolve_addr(ms.min(FIRST_RESOLVE_MS))?;
    match expect_event(&id, ffi::RDMA_CM_EVENT_ADDR_RESOLVED, subject, context).await {
        Err(error) if error.raw_os_error() == Some(libc::ETIMEDOUT) => {
            resolve_addr(ms)?;
            expect_event(&id, ffi::RDMA_CM_EVENT_ADDR_RESOLVED, subject, context).await?;
        }
        resolved => resolved?,
    }
    context.set_timeout_text("in rdma_resolve_route; if the ibacm daemon runs, restart or stop it");
    let started = route::start_resolving(&id, ms, context).await?;
    started.map_err(|cause| path::explain("resolve the route", subject, cause))?;
    context.set_timeout_text(finding_path);
    expect_event(&id, ffi::RDMA_CM_EVENT_ROUTE_RESOLVED, subject, context).await?;
    Ok(id)
}

/// Sends a request, and returns the event that accepts it or that rejects it with private data.
async fn send_request(
    id: &CmId,
    request: &[u8],
    reads: ReadDepths,
    to: SocketAddr,
    context: &ConnectContext,
) -> Result<CmEvent> {
    id.connect(request, reads).map_err(|cause| verb_failed("send the request", cause))?;
    let local = id.addresses()[0].map_or("this host".into(), |local| local.ip().to_string());
    let silence = format!("no answer from {} to {local}", to.ip());
    context.set_timeout_text(format!(
        "with {silence}; the listener may not be calling accept; else {LIKELY_CAUSES}"
    ));

    let event = next_event(id, context).await?;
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

async fn next_event(id: &CmId, context: &ConnectContext) -> Result<CmEvent> {
    loop {
        match id.next_event().map_err(|cause| verb_failed("read a connection event", cause))? {
            Some(event) if event.kind == ffi::RDMA_CM_EVENT_DEVICE_REMOVAL => {
                return Err(device_removed());
            }
            Some(event) if event.kind == ffi::RDMA_CM_EVENT_ADDR_CHANGE => {}
            Some(event) => {
                context.record_progress();
                return Ok(event);
            }
            None => context.wait_for_fd(id.channel(), READABLE).await,
        }
    }
}

async fn expect_event(
    id: &CmId,
    kind: u32,
    subject: std::net::IpAddr,
    context: &ConnectContext,
) -> Result<()> {
    let event = next_event(id, context).await?;
    if event.kind == kind {
        return Ok(());
    }
    let error = path::explain("find a path to the host", subject, cause_of(&event));
    Err(match error.kind() {
        ErrorKind::Unavailable | ErrorKind::PermissionDenied => error,
        _ => error.with_advice(ErrorKind::Unreachable, LIKELY_CAUSES),
    })
}
