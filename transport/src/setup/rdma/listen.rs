//! The acceptor task for RDMA. It reads connect requests from rdma_cm, and pushes them onto the accept
//! queue. A request arrives in one event, so no client can stall in the middle of one.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use ringway_verbs_sys as ffi;

use super::accept::{ClientTickets, RdmaIncoming};
use super::lingering::linger;
use super::tickets::Tickets;
use crate::address::{Address, Backend};
use crate::backend::rdma::{device_removed, path, verb_failed};
use crate::background::{Task, TaskHandle, TaskStatus};
use crate::config::Config;
use crate::error::{Error, ErrorContext, ErrorKind, Result};
use crate::setup::accept_queue::AcceptQueue;
use crate::setup::acceptor::Acceptor;
use crate::setup::incoming::Incoming;
use crate::setup::listener_session::{Admitted, ListenerSession, Policy, Position};
use crate::sys::linux::log;
use crate::sys::linux::poll::{READABLE, WaitSet};
use crate::sys::lock;
use crate::sys::verbs::cm::{CmEvent, CmId};
use crate::wire::features::Features;
use crate::wire::fragment::Fragment;
use crate::wire::handshake::{Handshake, HandshakeKind};

/// Requests taken in one turn, so that a flood of them leaves time for other tasks.
const REQUESTS_PER_TURN: usize = 64;
/// How long to back off after reading the event channel has failed. Each failure is reported to the
/// application, and a client retransmits its request for far longer than this.
const RETRY_PERIOD: Duration = Duration::from_secs(1);

/// Binds, and starts the acceptor task. Returns the bound address.
pub(in crate::setup) fn listen(at: SocketAddr, acceptor: &Acceptor<'_>) -> Result<SocketAddr> {
    let config = acceptor.config;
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
    acceptor.accept_queue.add_listening_fd(id.channel());
    acceptor.task_handle.start(CmAcceptor {
        id: Arc::new(id),
        tickets: Arc::new(Mutex::new(Tickets::new(acceptor))),
        policy: acceptor.policy.clone(),
        accept_queue: acceptor.accept_queue.clone(),
        config: config.clone(),
        expected_class: config.traffic_class,
        has_failed: false,
    });
    Ok(bound)
}

struct CmAcceptor {
    /// The listening id.
    id: Arc<CmId>,
    tickets: Arc<Mutex<Tickets>>,
    policy: Arc<Policy>,
    accept_queue: Arc<AcceptQueue>,
    config: Config,
    /// `Config::traffic_class`, until a client with another class has been warned about.
    expected_class: Option<u8>,
    has_failed: bool,
}

/// A request that has passed `check_request`, and may be shown to the application.
struct CheckedRequest {
    client: Admitted,
    tickets: ClientTickets,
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
            let answer = self.answer_fragment(&id, &fragment);
            // A fragment makes no connection, so its answer goes in a rejection's private data.
            return match answer {
                Ok(answer) => id.reject(&answer.encode()),
                Err(error) => id.reject(&self.accept_queue.record_refusal(error).encode()),
            };
        }
        match self.check_request(&id, event) {
            Ok(mut checked) if self.requires_other_mode(&checked.client.request) => {
                checked
                    .tickets
                    .reject(&id, Handshake::without_params(HandshakeKind::WrongMode, &[]));
            }
            Ok(CheckedRequest { client, tickets, peer, watcher }) => {
                self.accept_queue.push(Incoming::new(
                    client,
                    peer,
                    RdmaIncoming::new(id, watcher, tickets),
                ));
            }
            Err(error) => id.reject(&self.accept_queue.record_refusal(error).encode()),
        }
    }

    fn answer_fragment(&self, id: &CmId, fragment: &Fragment) -> Result<Fragment> {
        // A client at `auto://` can still try another address, as long as it has not used its token.
        if self.policy.is_side() && fragment.round == 0 {
            self.check_path(id)?;
        }
        lock(&self.tickets).answer(client_address(id)?.ip(), fragment)
    }

    fn check_path(&self, id: &CmId) -> Result<()> {
        path::check_device(id, &self.config)?;
        path::check_mtu(id)
    }

    fn check_request(&mut self, id: &CmId, event: &CmEvent) -> Result<CheckedRequest> {
        let mut request = Handshake::decode(&event.data)?.into_request()?;
        let address = client_address(id)?;
        let mut entry = None;
        if request.params.features.contains(Features::RECORDS) {
            entry = Some(lock(&self.tickets).redeem(address.ip(), &mut request)?);
        }
        let client = match entry.as_ref().and_then(|entry| entry.session.as_ref()) {
            Some(session) => session.admit(request)?,
            None => ListenerSession::new(&self.policy, Vec::new()).admit(request)?,
        };
        self.check_path(id)?;
        path::accept_peer_reads(id, event.reads)?;
        let peer = Address::from_socket(Backend::Rdma, address);
        self.warn_of_other_class(id, &peer);
        let tickets =
            ClientTickets { tickets: Arc::downgrade(&self.tickets), client: address.ip(), entry };
        Ok(CheckedRequest { client, tickets, peer, watcher: TaskHandle::new()? })
    }

    /// Ends this acceptor. A listener at `auto://` goes on without it.
    fn fail(&mut self, error: Error) -> TaskStatus {
        self.has_failed = true;
        match &self.policy.position {
            Position::Side(offers) => offers.withdraw(Backend::Rdma, error),
            _ => self.accept_queue.close(error),
        }
        TaskStatus::Done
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
            let is_final = self.policy.is_side() && error.kind() == ErrorKind::PermissionDenied;
            if is_final || error.kind() == ErrorKind::DeviceRemoved {
                return self.fail(error);
            }
            self.accept_queue.push_error(error.clone());
            log::defer(
                tracing::Level::WARN,
                move || tracing::warn!(%error, "cannot take a client"),
            );
            return TaskStatus::Wait(Some(Instant::now() + RETRY_PERIOD));
        }
        waits.add(self.id.channel(), READABLE);
        TaskStatus::Wait(lock(&self.tickets).expire())
    }

    fn handle_panic(&mut self, error: Error) -> TaskStatus {
        self.fail(error)
    }
}

impl Drop for CmAcceptor {
    fn drop(&mut self) {
        if !self.has_failed {
            linger(&self.id, &self.tickets);
        }
    }
}
