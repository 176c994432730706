//! The listener's way through rdma_cm. A request arrives whole, so no client can stall in it.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use ringway_verbs_sys as sys;

use super::endpoint::Endpoint;
use super::tickets::Tickets;
use super::{device_removed, path, verb_failed};
use crate::address::{Address, Backend};
use crate::config::Config;
use crate::error::{Context, Error, ErrorKind, Result};
use crate::link::lobby::Door;
use crate::link::stream_handshake::gave_up;
use crate::link::{Knock, Link, Lobby};
use crate::os::cm::{Event, Id, IdOption, Reads};
use crate::os::poll::{READABLE, WaitSet};
use crate::os::{lock, log};
use crate::service::{Job, Next, Task, next_beat};
use crate::wire::features::Features;
use crate::wire::fragment::Fragment;
use crate::wire::handshake::{Greeting, Verdict};
use crate::wire::named_features::NamedFeatures;

/// Requests taken in one turn, so that a flood of them leaves time for other tasks.
const REQUESTS_PER_TURN: usize = 64;
/// How long to leave the channel alone after it has failed. Each failure reaches the application, and a
/// client's request is repeated for far longer.
const RETRY_PERIOD: Duration = Duration::from_secs(1);

pub(in crate::link) fn listen(
    at: SocketAddr,
    config: &Config,
    lobby: &Arc<Lobby>,
    job: &Job,
) -> Result<SocketAddr> {
    path::refuse_loopback(at)?;
    let id = path::new_id(at.ip())?;
    if let Some(class) = config.traffic_class {
        id.set(IdOption::TrafficClass(class)).cannot("set the traffic class")?;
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
    lobby.note_listening(id.channel().clone());
    job.start(Porter {
        id,
        tickets: Tickets::new(config),
        lobby: lobby.clone(),
        config: config.clone(),
    });
    Ok(bound)
}

/// The task that turns connect requests into knocks.
struct Porter {
    id: Id,
    tickets: Tickets,
    lobby: Arc<Lobby>,
    config: Config,
}

/// A request that may be shown to the application.
struct Screened {
    request: Greeting,
    features: NamedFeatures,
    peer: Address,
    usher: Job,
}

fn client_address(request: &Id) -> Result<SocketAddr> {
    request.addresses()[1].ok_or_else(|| Error::protocol("an address that is not IP"))
}

impl Porter {
    fn receive(&mut self, id: Id, event: &Event) {
        if let Some(fragment) = Fragment::decode(&event.data) {
            let answer =
                client_address(&id).and_then(|client| self.tickets.answer(client.ip(), &fragment));
            return match answer {
                Ok(answer) => id.reject(&answer.encode()),
                Err(error) => id.reject(&self.lobby.refuse(error).encode()),
            };
        }
        match self.screen(&id, event) {
            Ok(screened) if self.insists_on_other_mode(&screened.request) => {
                id.reject(&Greeting::denial(Verdict::WrongMode, &[]).encode());
            }
            Ok(Screened { request, features, peer, usher }) => {
                let mut knock = Knock::new(request, peer, RdmaDoor::new(id, event.reads, usher));
                knock.features = features;
                self.lobby.push(knock);
            }
            Err(error) => id.reject(&self.lobby.refuse(error).encode()),
        }
    }

    fn screen(&mut self, id: &Id, event: &Event) -> Result<Screened> {
        let mut request = Greeting::decode(&event.data)?.into_request()?;
        let client = client_address(id)?;
        let mut features = NamedFeatures::default();
        if request.terms.features.contains(Features::RECORDS) {
            let records = self.tickets.redeem(client.ip(), &request.data)?;
            request.data = records.user_data;
            features = records.features;
        }
        path::check_device(id, &self.config)?;
        path::check_mtu(id)?;
        let peer = Address::from_socket(Backend::Rdma, client);
        Ok(Screened { request, features, peer, usher: Job::new()? })
    }

    fn insists_on_other_mode(&self, request: &Greeting) -> bool {
        self.config.terms(Backend::Rdma, request.terms.mode).mode != request.terms.mode
    }
}

impl Task for Porter {
    fn run(&mut self, waits: &mut WaitSet) -> Next {
        for _ in 0..REQUESTS_PER_TURN {
            let error = match self.id.next_event() {
                Ok(None) => break,
                Ok(Some(event)) if event.kind == sys::RDMA_CM_EVENT_DEVICE_REMOVAL => {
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
                self.lobby.close(error);
                return Next::Done;
            }
            self.lobby.report(error.clone());
            log::defer(
                tracing::Level::WARN,
                move || tracing::warn!(%error, "cannot take a client"),
            );
            return Next::Wait(Some(Instant::now() + RETRY_PERIOD));
        }
        waits.add(self.id.channel().clone(), READABLE);
        Next::Wait(self.tickets.expire())
    }

    fn handle_panic(&mut self, error: Error) -> Next {
        self.lobby.close(error);
        Next::Done
    }
}

/// A request's id, until its device is removed. It stays on the listener's channel until it is accepted,
/// so a request that waits holds no descriptor.
type Waiting = Arc<Mutex<Option<Arc<Id>>>>;

/// A request gets no events before it is accepted, so the kernel must be asked about it. This
/// option is set anew on accepting.
fn has_lost_its_device(id: &Id) -> bool {
    let error = id.set(IdOption::AckTimeout(0)).err().and_then(|cause| cause.raw_os_error());
    matches!(error, Some(libc::ENXIO | libc::ENOENT | libc::ENODEV | libc::EIO))
}

/// The task that watches a request until it is answered. The application may keep one for any
/// time, and a device's removal blocks for as long as an id is left on it.
struct Usher {
    waiting: Waiting,
    due: Option<Instant>,
}

impl Task for Usher {
    fn run(&mut self, _: &mut WaitSet) -> Next {
        if self.due.is_some_and(|due| due <= Instant::now()) {
            if lock(&self.waiting).take_if(|id| has_lost_its_device(id)).is_some() {
                return Next::Done;
            }
            self.due = next_beat(path::RESCAN);
        }
        Next::Wait(self.due)
    }
}

struct RdmaDoor {
    waiting: Waiting,
    usher: Job,
    /// What the client allows, as seen from here.
    reads: Reads,
    accepted: bool,
}

impl RdmaDoor {
    fn new(id: Id, reads: Reads, usher: Job) -> Self {
        let waiting = Arc::new(Mutex::new(Some(Arc::new(id))));
        let due = Instant::now().checked_add(path::RESCAN);
        usher.start(Usher { waiting: waiting.clone(), due });
        Self { waiting, usher, reads, accepted: false }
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

    fn take_over(&self) -> Option<Arc<Id>> {
        self.usher.cancel();
        lock(&self.waiting).clone()
    }
}

impl Door for RdmaDoor {
    fn admit(
        &mut self,
        request: &Greeting,
        mut answer: Greeting,
        _: NamedFeatures,
        config: &Config,
    ) -> Result<Link> {
        self.move_to_own_channel()?;
        let id = self.take_over().ok_or_else(device_removed)?;
        let endpoint = path::check_request(&id, config)
            .and_then(|()| Endpoint::new(&id, answer.terms, config));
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
        let reads = Reads {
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
        endpoint.into_link(answer.terms, request, false, config)
    }

    fn deny(&mut self, answer: &Greeting) {
        // After a yes, a rejection leaves the kernel repeating that yes, and destroying the id then
        // blocks for over a minute. Destroying it tells the client too.
        if let Some(id) = self.take_over().filter(|_| !self.accepted) {
            id.reject(&answer.encode());
        }
    }
}
