//! All that one end needs on its device. It is made, and its receives are posted, before the last step of
//! rdma_cm's handshake.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use super::driver::{RdmaDriver, WakeFds};
use super::limits::{Limits, set_ack_timeout};
use super::memory::{join_domain, locked_bytes, register_memory};
use super::monitor::{ConnMonitor, Establishment};
use super::path;
use super::payload_buffers::PayloadBuffers;
use super::proto::{CompletionHandler, RemoteAddress, SendQueue, Sizes};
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
use crate::pool::{Pool, retry_on_locked_memory_shortage};
use crate::sys::linux::pages::{OwnedPages, RecvRing, SendRing};
use crate::sys::verbs::cm::{CmId, ReadDepths};
use crate::sys::verbs::cq::CompletionQueue;
use crate::sys::verbs::memory::ProtectionDomain;
use crate::sys::verbs::qp::{QpOptions, QueuePair};
use crate::sys::verbs::read_buffers::attach_memory;
use crate::wire::handshake::{Handshake, Params, RdmaMode};

pub(crate) struct Endpoint {
    resources: Resources,
    payload_buffers: PayloadBuffers,
    limits: Limits,
    /// The read depths that this end offers.
    pub(crate) reads: ReadDepths,
    send_ring: OwnedPages,
    wake_fds: WakeFds,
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
        let vector = path::choose_vector(&device, config)?;
        let options = QpOptions {
            send_depth: sizes.send_depth,
            recv_depth: sizes.recv_depth,
            saves_memory: sizes.is_small(),
        };
        let qp = queue_pair_with_own_cq(id, &domain, options, vector)?;
        let (queues, read_buffers) = attach_memory(qp, memory);
        queues
            .post_receives(&Vec::from_iter(0..sizes.recv_depth as u16))
            .cannot("post receives")?;
        let wake_fds = WakeFds::new(queues.queue_pair().completion_queue())?;
        Ok(Self {
            resources: Resources { queues, domain_ref, id: id.clone() },
            payload_buffers: PayloadBuffers::new(read_buffers),
            limits,
            reads: limits.reads,
            send_ring,
            wake_fds,
            pool,
            vector,
        })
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
        };
        let recv_ring = RecvRing::new(&resources.queues.memory().recv_memory);
        let send_ring = self.send_ring.into_part(0..Sizes::new(params).send_ring_len);
        let driver =
            RdmaDriver::new(common.clone(), resources, send_side, recv_side, self.wake_fds);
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
            driver: Arc::new(ConnMonitor::new(driver, id, establishment, locked_bytes(allocated))),
        })
    }
}

/// A queue pair for a connect request that is meant to be rejected. Every request must name a queue pair,
/// and a made-up number could belong to another connection and end it. Its protection domain holds no memory.
pub(crate) fn placeholder_queue_pair(id: &Arc<CmId>, config: &Config) -> Result<QueuePair> {
    let device = path::check_device(id, config)?;
    let domain = ProtectionDomain::new(&device)?;
    let options = QpOptions { send_depth: 1, recv_depth: 1, saves_memory: true };
    queue_pair_with_own_cq(id, &domain, options, 0)
}

fn queue_pair_with_own_cq(
    id: &Arc<CmId>,
    domain: &Arc<ProtectionDomain>,
    options: QpOptions,
    vector: u32,
) -> Result<QueuePair> {
    retry_on_locked_memory_shortage(|| {
        let cq = CompletionQueue::new(id, options.send_depth + options.recv_depth, vector)?;
        QueuePair::new(id, domain, &cq, options)
    })
}

fn ip_address(address: Option<SocketAddr>) -> Result<Address> {
    match address {
        Some(address) => Ok(Address::from_socket(Backend::Rdma, address)),
        None => Err(Error::new(ErrorKind::Other, "rdma_cm gave an address that is not IP")),
    }
}
