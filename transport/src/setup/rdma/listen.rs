//! The acceptor task for RDMA. It reads connect requests from rdma_cm, and pushes them onto the accept
//! queue. A request arrives in one event, so no client can stall in the middle of one.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ringway_verbs_sys as ffi;

use super::accept::RdmaIncoming;
use super::tickets::Tickets;
use crate::address::{Address, Backend};
use crate::backend::rdma::{device_removed, path, verb_failed};
use crate::background::{Task, TaskHandle, TaskStatus};
use crate::config::Config;
use crate::error::{Error, ErrorContext, ErrorKind, Result};
use crate::setup::accept_queue::AcceptQueue;
use crate::setup::incoming::Incoming;
use crate::sys::linux::log;
use crate::sys::linux::poll::{READABLE, WaitSet};
use crate::sys::verbs::cm::{CmEvent, CmId};
use crate::wire::features::Features;
use crate::wire::fragment::Fragment;
use crate::wire::handshake::{Handshake, HandshakeKind};
use crate::wire::named_features::NamedFeatures;

/// Requests taken in one turn, so that a flood of them leaves time for other tasks.
const REQUESTS_PER_TURN: usize = 64;
/// How long to back off after reading the event channel has failed. Each failure is reported to the
/// application, and a client retransmits its request for far longer than this.
const RETRY_PERIOD: Duration = Duration::from_secs(1);

/// Binds, and starts the acceptor task. Returns the bound address.
pub(in crate::setup) fn listen(
    at: SocketAddr,
    config: &Config,
    accept_queue: &Arc<AcceptQueue>,
    task_handle: &TaskHandle,
) -> Result<SocketAddr> {
    path::refuse_loopback(at)?;
    let id = path::new_id(at.ip())?;
    id.bind(at).map_err(|cause| match cause.raw_os_error() {
        // The port is a privileged one.
        Some(libc::EACCES) => Error::os("bind", cause),
        _ => path::explain("bind", at.ip(), cause),
    })?;
    if id.device().is_some() {
        let device = path::check_device(&id, config)?;
        path::choose_vector(&device, config)?;
    } else if let Some(device) = &config.device {
        path::own_address(Some(device), at.ip())?;
    }
    id.listen().cannot("listen")?;
    let mut bound = at;
    bound.set_port(id.addresses()[0].map_or(at.port(), |local| local.port()));
    accept_queue.set_listening_fd(id.channel());
    task_handle.start(CmAcceptor {
        id,
        tickets: Tickets::new(config),
        accept_queue: accept_queue.clone(),
        config: config.clone(),
        expected_class: config.traffic_class,
    });
    Ok(bound)
}

struct CmAcceptor {
    /// The listening id.
    id: CmId,
    tickets: Tickets,
    accept_queue: Arc<AcceptQueue>,
    config: Config,
    /// `Config::traffic_class`, until a client with another class has been warned about.
    expected_class: Option<u8>,
}

/// A request that has passed `check_request`, and may be shown to the application.
struct CheckedRequest {
    request: Handshake,
    features: NamedFeatures,
    peer: Address,
    /// For `RdmaIncoming::new`. It is made here, where a failure can still refuse the client.
    watcher: TaskHandle,
}

fn client_address(request: &CmId) -> Result<SocketAddr> {
    request.addresses()[1].ok_or_else(|| Error::protocol("an address that is not IP"))
}

impl CmAcceptor {
    /// Answers a fragment of the client's records, or else queues or refuses its request.
    fn handle_request(&mut self, id: CmId, event: &CmEvent) {
        if let Some(fragment) = Fragment::decode(&event.data) {
            let answer =
                client_address(&id).and_then(|client| self.tickets.answer(client.ip(), &fragment));
            // A fragment makes no connection, so its answer goes in a rejection's private data.
            return match answer {
                Ok(answer) => id.reject(&answer.encode()),
                Err(error) => id.reject(&self.accept_queue.record_refusal(error).encode()),
            };
        }
        match self.check_request(&id, event) {
            Ok(checked) if self.requires_other_mode(&checked.request) => {
                id.reject(&Handshake::without_params(HandshakeKind::WrongMode, &[]).encode());
            }
            Ok(CheckedRequest { request, features, peer, watcher }) => {
                let mut incoming = Incoming::new(request, peer, RdmaIncoming::new(id, watcher));
                incoming.client_features = features;
                self.accept_queue.push(incoming);
            }
            Err(error) => id.reject(&self.accept_queue.record_refusal(error).encode()),
        }
    }

    fn check_request(&mut self, id: &CmId, event: &CmEvent) -> Result<CheckedRequest> {
        let mut request = Handshake::decode(&event.data)?.into_request()?;
        let client = client_address(id)?;
        let mut features = NamedFeatures::default();
        if request.params.features.contains(Features::RECORDS) {
            let records = self.tickets.redeem(client.ip(), &request.data)?;
            request.data = records.user_data;
            features = records.features;
        }
        path::check_device(id, &self.config)?;
        path::check_mtu(id)?;
        path::accept_peer_reads(id, event.reads)?;
        let peer = Address::from_socket(Backend::Rdma, client);
        self.warn_of_other_class(id, &peer);
        Ok(CheckedRequest { request, features, peer, watcher: TaskHandle::new()? })
    }

    /// The kernel takes the traffic class of both directions from the client's request. So a listener that
    /// asks for a lossless class would otherwise lose packets with no hint of the cause.
    fn warn_of_other_class(&mut self, id: &CmId, peer: &Address) {
        if let Some(configured) = self.expected_class
            && let Some(used) = path::requested_traffic_class(id)
            && used != configured
        {
            self.expected_class = None;
            let peer = peer.clone();
            log::defer(tracing::Level::WARN, move || {
                tracing::warn!(%peer, configured, used, "on RDMA the client sets the traffic class");
            });
        }
    }

    fn requires_other_mode(&self, request: &Handshake) -> bool {
        self.config.params(Backend::Rdma, request.params.mode).mode != request.params.mode
    }
}

impl Task for CmAcceptor {
    fn run(&mut self, waits: &mut WaitSet) -> TaskStatus {
        for _ in 0..REQUESTS_PER_TURN {
            let error = match self.id.next_event() {
                Ok(None) => break,
                Ok(Some(event)) if event.kind == ffi::RDMA_CM_EVENT_DEVICE_REMOVAL => {
                    device_removed()
                }
                Ok(Some(mut event)) => {
                    if let Some(id) = event.request.take() {
                        self.handle_request(id, &event);
                    }
                    continue;
                }
                Err(cause) => verb_failed("read a connection event", cause),
            };
            if error.kind() == ErrorKind::DeviceRemoved {
                self.accept_queue.close(error);
                return TaskStatus::Done;
            }
            self.accept_queue.push_error(error.clone());
            log::defer(
                tracing::Level::WARN,
                move || tracing::warn!(%error, "cannot take a client"),
            );
            return TaskStatus::Wait(Some(Instant::now() + RETRY_PERIOD));
        }
        waits.add(self.id.channel(), READABLE);
        TaskStatus::Wait(self.tickets.expire())
    }

    fn handle_panic(&mut self, error: Error) -> TaskStatus {
        self.accept_queue.close(error);
        TaskStatus::Done
    }
}
