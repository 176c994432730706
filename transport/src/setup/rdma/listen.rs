//! The listener's way through rdma_cm. A request arrives whole, so no client can stall in it.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use ringway_verbs_sys as ffi;

use super::tickets::Tickets;
use crate::address::{Address, Backend};
use crate::backend::ConnParts;
use crate::backend::rdma::endpoint::Endpoint;
use crate::backend::rdma::{device_removed, path, verb_failed};
use crate::background::{Task, TaskHandle, TaskStatus, next_tick};
use crate::config::Config;
use crate::error::{Error, ErrorContext, ErrorKind, Result};
use crate::setup::AcceptQueue;
use crate::setup::Incoming;
use crate::setup::accept_queue::Door;
use crate::setup::stream_handshake::gave_up;
use crate::sys::linux::log;
use crate::sys::linux::poll::{READABLE, WaitSet};
use crate::sys::lock;
use crate::sys::verbs::cm::{CmEvent, CmId, CmIdOption, ReadDepths};
use crate::wire::features::Features;
use crate::wire::fragment::Fragment;
use crate::wire::handshake::{Handshake, HandshakeKind};
use crate::wire::named_features::NamedFeatures;

/// Requests taken in one turn, so that a flood of them leaves time for other tasks.
const REQUESTS_PER_TURN: usize = 64;
/// How long to leave the channel alone after it has failed. Each failure reaches the application, and a
/// client's request is repeated for far longer.
const RETRY_PERIOD: Duration = Duration::from_secs(1);

pub(in crate::setup) fn listen(
    at: SocketAddr,
    config: &Config,
    accept_queue: &Arc<AcceptQueue>,
    task_handle: &TaskHandle,
) -> Result<SocketAddr> {
    path::refuse_loopback(at)?;
    let id = path::new_id(at.ip())?;
    if let Some(class) = config.traffic_class {
        id.set(CmIdOption::TrafficClass(class)).cannot("set the traffic class")?;
    }
    id.bind(at).map_err(|cause| match cause.raw_os_error() {
        // The port is a privileged one.
        Some(libc::EACCES) => Error::os("bind", cause),
        _ => path::explain("bind", at.ip(), cause),
    })?;
    if id.device().is_some() {
        path::choose_vector(&path::check_device(&id, config)?, config)?;
    } else if let Some(device) = &config.device {
        path::own_address(Some(device), at.ip())?;
    }
    id.listen().cannot("listen")?;
    let mut bound = at;
    bound.set_port(id.addresses()[0].map_or(at.port(), |local| local.port()));
    accept_queue.note_listening(id.channel().clone());
    task_handle.start(CmAcceptor {
        id,
        tickets: Tickets::new(config),
        accept_queue: accept_queue.clone(),
        config: config.clone(),
    });
    Ok(bound)
}

/// The task that turns connect requests into knocks.
struct CmAcceptor {
    id: CmId,
    tickets: Tickets,
    accept_queue: Arc<AcceptQueue>,
    config: Config,
}

/// A request that may be shown to the application.
struct Screened {
    request: Handshake,
    features: NamedFeatures,
    peer: Address,
    watcher: TaskHandle,
}

fn client_address(request: &CmId) -> Result<SocketAddr> {
    request.addresses()[1].ok_or_else(|| Error::protocol("an address that is not IP"))
}

impl CmAcceptor {
    fn receive(&mut self, id: CmId, event: &CmEvent) {
        if let Some(fragment) = Fragment::decode(&event.data) {
            let answer =
                client_address(&id).and_then(|client| self.tickets.answer(client.ip(), &fragment));
            return match answer {
                Ok(answer) => id.reject(&answer.encode()),
                Err(error) => id.reject(&self.accept_queue.refuse(error).encode()),
            };
        }
        match self.screen(&id, event) {
            Ok(screened) if self.insists_on_other_mode(&screened.request) => {
                id.reject(&Handshake::denial(HandshakeKind::WrongMode, &[]).encode());
            }
            Ok(Screened { request, features, peer, watcher }) => {
                let mut incoming =
                    Incoming::new(request, peer, RdmaDoor::new(id, event.reads, watcher));
                incoming.features = features;
                self.accept_queue.push(incoming);
            }
            Err(error) => id.reject(&self.accept_queue.refuse(error).encode()),
        }
    }

    fn screen(&mut self, id: &CmId, event: &CmEvent) -> Result<Screened> {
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
        let peer = Address::from_socket(Backend::Rdma, client);
        Ok(Screened { request, features, peer, watcher: TaskHandle::new()? })
    }

    fn insists_on_other_mode(&self, request: &Handshake) -> bool {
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
                        self.receive(id, &event);
                    }
                    continue;
                }
                Err(cause) => verb_failed("read a connection event", cause),
            };
            if error.kind() == ErrorKind::DeviceRemoved {
                self.accept_queue.close(error);
                return TaskStatus::Done;
            }
            self.accept_queue.report(error.clone());
            log::defer(
                tracing::Level::WARN,
                move || tracing::warn!(%error, "cannot take a client"),
            );
            return TaskStatus::Wait(Some(Instant::now() + RETRY_PERIOD));
        }
        waits.add(self.id.channel().clone(), READABLE);
        TaskStatus::Wait(self.tickets.expire())
    }

    fn handle_panic(&mut self, error: Error) -> TaskStatus {
        self.accept_queue.close(error);
        TaskStatus::Done
    }
}

/// A request's id, until its device is removed. It stays on the listener's channel until it is accepted,
/// so a request that waits holds no descriptor.
type Waiting = Arc<Mutex<Option<Arc<CmId>>>>;

/// A request gets no events before it is accepted, so the kernel must be asked about it. This
/// option is set anew on accepting.
fn has_lost_its_device(id: &CmId) -> bool {
    let error = id.set(CmIdOption::AckTimeout(0)).err().and_then(|cause| cause.raw_os_error());
    matches!(error, Some(libc::ENXIO | libc::ENOENT | libc::ENODEV | libc::EIO))
}

/// The task that watches a request until it is answered. The application may keep one for any
/// time, and a device's removal blocks for as long as an id is left on it.
struct RequestWatcher {
    waiting: Waiting,
    due: Option<Instant>,
}

impl Task for RequestWatcher {
    fn run(&mut self, _: &mut WaitSet) -> TaskStatus {
        if self.due.is_some_and(|due| due <= Instant::now()) {
            if lock(&self.waiting).take_if(|id| has_lost_its_device(id)).is_some() {
                return TaskStatus::Done;
            }
            self.due = next_tick(path::RESCAN);
        }
        TaskStatus::Wait(self.due)
    }
}

struct RdmaDoor {
    waiting: Waiting,
    watcher: TaskHandle,
    /// What the client allows, as seen from here.
    reads: ReadDepths,
    accepted: bool,
}

impl RdmaDoor {
    fn new(id: CmId, reads: ReadDepths, watcher: TaskHandle) -> Self {
        let waiting = Arc::new(Mutex::new(Some(Arc::new(id))));
        let due = Instant::now().checked_add(path::RESCAN);
        watcher.start(RequestWatcher { waiting: waiting.clone(), due });
        Self { waiting, watcher, reads, accepted: false }
    }

    fn move_to_own_channel(&self) -> Result<()> {
        let mut waiting = lock(&self.waiting);
        let id = waiting.as_mut().ok_or_else(device_removed)?;
        let id = Arc::get_mut(id).expect("shared only once it has been moved");
        id.move_to_own_channel().map_err(|cause| match cause {
            _ if has_lost_its_device(id) => device_removed(),
            cause => verb_failed("accept a connection", cause),
        })
    }

    fn take_over(&self) -> Option<Arc<CmId>> {
        self.watcher.cancel();
        lock(&self.waiting).clone()
    }
}

impl Door for RdmaDoor {
    fn admit(
        &mut self,
        request: &Handshake,
        mut answer: Handshake,
        _: NamedFeatures,
        config: &Config,
    ) -> Result<ConnParts> {
        self.move_to_own_channel()?;
        let id = self.take_over().ok_or_else(device_removed)?;
        let endpoint = path::check_request(&id, config)
            .and_then(|()| Endpoint::new(&id, answer.params, config));
        let endpoint = endpoint.map_err(|error| {
            match error.raw_os_error() {
                _ if has_lost_its_device(&id) => device_removed(),
                // No event tells of a request that was withdrawn; it just takes no queue pair.
                Some(libc::EINVAL) => {
                    error.explained(ErrorKind::PeerLost, "the client has given up")
                }
                _ => error,
            }
        })?;
        endpoint.introduce(&mut answer);
        let reads = ReadDepths {
            incoming: endpoint.reads.incoming.min(self.reads.incoming),
            outgoing: endpoint.reads.outgoing.min(self.reads.outgoing),
        };
        id.accept(&answer.encode(), reads).map_err(|cause| {
            match verb_failed("accept", cause) {
                // The kernel has only EINVAL for a client that has given up.
                error if error.kind() == ErrorKind::Other => gave_up(),
                error => error,
            }
        })?;
        self.accepted = true;
        endpoint.into_parts(answer.params, request, false, config)
    }

    fn deny(&mut self, answer: &Handshake) {
        // After a yes, a rejection leaves the kernel repeating that yes, and destroying the id then
        // blocks for over a minute. Destroying it tells the client too.
        if let Some(id) = self.take_over().filter(|_| !self.accepted) {
            id.reject(&answer.encode());
        }
    }
}
