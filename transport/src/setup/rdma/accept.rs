//! Accepting or rejecting an RDMA client, whose request has been waiting in the accept queue.
//!
//! Invariant: a request that waits holds no file descriptor, and does not block its device's removal.

use std::net::IpAddr;
use std::sync::{Arc, Mutex, Weak};
use std::time::Instant;

use super::tickets::{TicketEntry, Tickets};
use crate::backend::ConnParts;
use crate::backend::rdma::endpoint::Endpoint;
use crate::backend::rdma::{device_removed, path, verb_failed};
use crate::background::{Task, TaskHandle, TaskStatus, next_tick};
use crate::config::Config;
use crate::error::{Error, ErrorKind, Result};
use crate::setup::incoming::IncomingBackend;
use crate::setup::listener_session::Admitted;
use crate::setup::stream_handshake::peer_hung_up;
use crate::sys::linux::poll::WaitSet;
use crate::sys::lock;
use crate::sys::verbs::cm::{CmId, CmIdOption, ReadDepths};
use crate::wire::handshake::{Handshake, HandshakeKind};

/// A request's rdma_cm id, or `None` once its device has been removed. The id stays on the listener's
/// event channel until the request is accepted.
type SharedId = Arc<Mutex<Option<Arc<CmId>>>>;

/// An id gets no events before it is accepted, so this asks the kernel by setting an option. The value
/// does not matter, since accepting sets the option again.
fn has_lost_its_device(id: &CmId) -> bool {
    let error = id.set(CmIdOption::AckTimeout(0)).err().and_then(|cause| cause.raw_os_error());
    matches!(error, Some(libc::ENXIO | libc::ENOENT | libc::ENODEV | libc::EIO))
}

/// The task that destroys a waiting request's id if its device is being removed. The application may
/// keep a request for any time, and the removal blocks for as long as an id is left on the device.
struct DeviceRemovalWatcher {
    id: SharedId,
    next_check: Option<Instant>,
}

impl Task for DeviceRemovalWatcher {
    fn run(&mut self, _: &mut WaitSet) -> TaskStatus {
        if self.next_check.is_some_and(|at| at <= Instant::now()) {
            let mut id = lock(&self.id);
            if id.as_deref().is_some_and(has_lost_its_device) {
                *id = None;
                return TaskStatus::Done;
            }
            self.next_check = next_tick(path::RESCAN);
        }
        TaskStatus::Wait(self.next_check)
    }
}

/// What answering a client may need of its listener's [`Tickets`].
pub(super) struct ClientTickets {
    pub(super) tickets: Weak<Mutex<Tickets>>,
    pub(super) client: IpAddr,
    /// What the request's ticket stood for, if it had one.
    pub(super) entry: Option<TicketEntry>,
}

impl ClientTickets {
    /// Returns the private data for `answer`. Long user data stays with the listener, for the client to fetch.
    /// A client that is to ask again keeps its session.
    pub(super) fn encode(&mut self, mut answer: Handshake) -> Result<Vec<u8>> {
        let tickets = self.tickets.upgrade();
        if let Some(data) = answer.take_long_data() {
            let text = "on RDMA, a long answer needs the listener, which is gone";
            let tickets = tickets.ok_or_else(|| Error::new(ErrorKind::TooLarge, text))?;
            answer.data = lock(&tickets).store_answer(self.client, &data)?.to_le_bytes()[..].into();
        } else if answer.kind == HandshakeKind::WrongMode
            && let Some((tickets, entry)) = tickets.zip(self.entry.take())
        {
            lock(&tickets).insert(entry);
        }
        Ok(answer.encode())
    }

    pub(super) fn reject(&mut self, id: &CmId, answer: Handshake) {
        id.reject(&self.encode(answer).unwrap_or_else(|error| Handshake::refusal(&error).encode()));
    }
}

pub(super) struct RdmaIncoming {
    id: SharedId,
    watcher: TaskHandle,
    tickets: ClientTickets,
    /// `rdma_accept` has succeeded.
    is_accepted: bool,
}

impl RdmaIncoming {
    pub(super) fn new(id: CmId, watcher: TaskHandle, tickets: ClientTickets) -> Self {
        let id = Arc::new(Mutex::new(Some(Arc::new(id))));
        let next_check = Instant::now().checked_add(path::RESCAN);
        watcher.start(DeviceRemovalWatcher { id: id.clone(), next_check });
        Self { id, watcher, tickets, is_accepted: false }
    }

    /// Cancels the watcher, and returns the id unless its device has been removed.
    fn stop_watching(&self) -> Option<Arc<CmId>> {
        self.watcher.cancel();
        lock(&self.id).clone()
    }
}

impl IncomingBackend for RdmaIncoming {
    fn accept(
        &mut self,
        client: &Admitted,
        mut answer: Handshake,
        config: &Config,
    ) -> Result<ConnParts> {
        let id = self.stop_watching().ok_or_else(device_removed)?;
        let endpoint = path::check_request(&id, config)
            .and_then(|()| Endpoint::new(&id, answer.params, config))
            .and_then(Endpoint::subscribe);
        let endpoint = endpoint.map_err(|error| {
            if has_lost_its_device(&id) {
                device_removed()
            } else if error.raw_os_error() == Some(libc::EINVAL) {
                // No event tells that a client has withdrawn its request. Creating the queue pair
                // just fails.
                error.with_advice(ErrorKind::PeerLost, "the client has given up")
            } else {
                error
            }
        })?;
        endpoint.fill_in(&mut answer);
        let client_reads = id.peer_reads().expect("the acceptor has recorded them");
        let reads = ReadDepths {
            incoming: endpoint.reads.incoming.min(client_reads.incoming),
            outgoing: endpoint.reads.outgoing.min(client_reads.outgoing),
        };
        let params = answer.params;
        id.accept(&self.tickets.encode(client.sign(answer))?, reads).map_err(|cause| {
            match verb_failed("accept", cause) {
                // The kernel reports a client that has given up as EINVAL, which becomes `Other`.
                error if error.kind() == ErrorKind::Other => peer_hung_up(),
                error => error,
            }
        })?;
        self.is_accepted = true;
        let is_peer_ready = false;
        endpoint.into_parts(params, &client.request, is_peer_ready, config)
    }

    fn reject(&mut self, answer: &Handshake) {
        let Some(id) = self.stop_watching() else { return };
        // `rdma_reject` after `rdma_accept` leaves the kernel retransmitting the acceptance, and
        // destroying the id then blocks for over a minute. Destroying the id tells the client anyway.
        if !self.is_accepted {
            self.tickets.reject(&id, answer.clone());
        }
    }
}
