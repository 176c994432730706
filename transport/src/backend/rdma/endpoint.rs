//! All that one end needs on its device. It is made, and its receives are posted, before the last step of
//! rdma_cm's handshake.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use super::cm_events::CmSubscription;
use super::driver::{CompletionPath, RdmaDriver};
use super::limits::{Limits, set_ack_timeout};
use super::memory::{join_domain, locked_bytes, register_memory};
use super::monitor::{ConnMonitor, Establishment};
use super::path;
use super::payload_buffers::PayloadBuffers;
use super::proto::{CompletionHandler, RemoteAddress, SendQueue, Sizes};
pub(crate) use super::queue_pair::placeholder_queue_pair;
use super::queue_pair::{NewQueuePair, new_queue_pair};
use super::recv::RdmaRecv;
use super::recv_side::RecvSide;
use super::resources::Resources;
use super::send::RdmaSend;
use super::send_side::SendSide;
use crate::address::{Address, Backend};
use crate::backend::coalesce::FlushTimer;
use crate::backend::{AnySendBackend, CommonState, ConnParts, Info};
use crate::config::Config;
use crate::error::{Error, ErrorContext, ErrorKind, Result};
use crate::pool::Pool;
use crate::sys::linux::pages::{OwnedPages, RecvRing, SendRing};
use crate::sys::verbs::cm::{CmId, ReadDepths};
use crate::sys::verbs::qp::QpOptions;
use crate::sys::verbs::read_buffers::attach_memory;
use crate::wire::handshake::{Handshake, Params, RdmaMode};

pub(crate) struct Endpoint {
    resources: Resources,
    payload_buffers: PayloadBuffers,
    limits: Limits,
    /// The read depths that this end offers.
    pub(crate) reads: ReadDepths,
    send_ring: OwnedPages,
    completion_path: CompletionPath,
    /// `None` while the id is still on the channel of its handshake.
    subscription: Option<CmSubscription>,
    pool: Pool,
    vector: u32,
}

impl Endpoint {
    /// rdma_cm must have given `id` a device.
    pub(crate) fn new(id: &Arc<CmId>, offer: Params, config: &Config) -> Result<Self> {
        let device = path::check_device(id, config)?;
        let limits = Limits::new(&device, offer)?;
        set_ack_timeout(id, config)?;

        let pool = config.pool_for(Backend::Rdma);
        let (domain_ref, domain) = join_domain(&pool, &device, config)?;
        let sizes = Sizes::new(limits.params);
        let (memory, send_ring) = register_memory(&domain, sizes)?;
        let options = QpOptions {
            send_depth: sizes.send_depth,
            recv_depth: sizes.recv_depth,
            saves_memory: sizes.is_small(),
        };
        let NewQueuePair { qp, completion_path, vector } =
            new_queue_pair(id, &device, &domain, options, config)?;
        let (queues, read_buffers) = attach_memory(qp, memory);
        queues
            .post_receives(&Vec::from_iter(0..sizes.recv_depth as u16))
            .cannot("post receives")?;
        Ok(Self {
            resources: Resources { queues, domain_ref, id: id.clone() },
            payload_buffers: PayloadBuffers::new(read_buffers),
            limits,
            reads: limits.reads,
            send_ring,
            completion_path,
            subscription: None,
            pool,
            vector,
        })
    }

    /// Moves the id to the channel of established connections. The accepting side must do that before it
    /// accepts, or the listener would read the connection's events. `into_parts` does it for a client.
    pub(crate) fn subscribe(self) -> Result<Self> {
        Ok(Self { subscription: Some(CmSubscription::new(&self.resources.id)?), ..self })
    }

    /// Adds to our `handshake` what the peer must know of this end.
    pub(crate) fn fill_in(&self, handshake: &mut Handshake) {
        handshake.params = self.limits.params;
        if self.limits.params.mode == RdmaMode::WriteRing {
            let memory = self.resources.queues.memory();
            handshake.address = memory.recv_memory.pages().address();
            handshake.key = memory.recv_mr.keys().remote.0;
        }
    }

    /// Builds the connection, once our queue pair is ready to send. `params` are those that both ends
    /// have agreed on, which may be smaller than our offer. `is_peer_ready` says that the peer's queue pair
    /// is known to be able to receive.
    pub(crate) fn into_parts(
        self,
        params: Params,
        peer_handshake: &Handshake,
        is_peer_ready: bool,
        config: &Config,
    ) -> Result<ConnParts> {
        let resources = Arc::new(self.resources);
        let id = resources.id.clone();
        let subscription = self.subscription.map_or_else(|| CmSubscription::new(&id), Ok)?;
        let [local, peer] = id.addresses();
        let mut info =
            Info::new(ip_address(local)?, ip_address(peer)?, params, &peer_handshake.data);
        let qp = resources.queues.queue_pair();
        info.rdma = Some(path::describe(&id, qp, params.mode, self.vector, config)?);
        let common = CommonState::new(info.peer_addr.clone(), params, self.pool, config)?;

        let allocated = Sizes::new(self.limits.params);
        let send_side = SendSide {
            queue: SendQueue::new(params, allocated.send_depth, is_peer_ready),
            flush_timer: FlushTimer::new(&common),
            resources: Some(resources.clone()),
            peer_ring: RemoteAddress { address: peer_handshake.address, key: peer_handshake.key },
        };
        let recv_side = RecvSide {
            handler: CompletionHandler::new(params, allocated, self.limits.agree_on_reads(&id)),
            buffers: self.payload_buffers,
            remote_error: None,
            has_last_request_completed: false,
        };
        let recv_ring = RecvRing::new(&resources.queues.memory().recv_memory);
        let send_ring = self.send_ring.into_part(0..Sizes::new(params).send_ring_len);
        let driver =
            RdmaDriver::new(common.clone(), resources, send_side, recv_side, self.completion_path);
        let establishment = if is_peer_ready {
            Establishment::Done
        } else {
            Establishment::Awaited { deadline: Instant::now().checked_add(config.connect_timeout) }
        };
        Ok(ConnParts {
            common,
            info,
            send_backend: AnySendBackend::Rdma(RdmaSend::new(driver.clone())),
            send_ring: SendRing::new(send_ring),
            recv_backend: Box::new(RdmaRecv::new(driver.clone())),
            recv_ring,
            is_recv_ring_peer_writable: params.mode == RdmaMode::WriteRing,
            driver: Arc::new(ConnMonitor::new(
                driver,
                subscription,
                establishment,
                locked_bytes(allocated),
            )),
        })
    }
}

fn ip_address(address: Option<SocketAddr>) -> Result<Address> {
    match address {
        Some(address) => Ok(Address::from_socket(Backend::Rdma, address)),
        None => Err(Error::new(ErrorKind::Other, "rdma_cm gave an address that is not IP")),
    }
}
