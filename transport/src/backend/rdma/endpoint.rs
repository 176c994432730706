//! All that one end needs on its device. It is made, and its receives are posted, before the last step of
//! rdma_cm's handshake.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ringway_ring::CreditLimits;
use ringway_verbs_sys as ffi;

use super::driver::{RdmaDriver, WakeFds};
use super::monitor::{ConnMonitor, Establishment};
use super::path;
use super::payload_buffers::PayloadBuffers;
use super::proto::{CompletionHandler, READ_DEPTH, RemoteAddress, SendQueue, Sizes};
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
use crate::pool::{DomainRef, Pool, retry_on_locked_memory_shortage, retry_on_memory_shortage};
use crate::sys::linux::mapping::Mapping;
use crate::sys::linux::pages::{OwnedPages, Pages, PeerPages, RecvRing, SendRing};
use crate::sys::verbs::cm::{CmId, CmIdOption, RETRIES, ReadDepths};
use crate::sys::verbs::cq::CompletionQueue;
use crate::sys::verbs::memory::{Access, MemoryRegion, ProtectionDomain};
use crate::sys::verbs::qp::{QpOptions, QueuePair};
use crate::sys::verbs::read_buffers::attach_memory;
use crate::sys::verbs::work_queues::{BounceBuffer, QueueMemory};
use crate::wire::handshake::{Handshake, Params, RdmaMode};

const SOFT_ROCE_VENDOR: u32 = 0xff_ffff;
/// The smallest MTU.
const ONE_PACKET: usize = 256;

pub(crate) struct Endpoint {
    resources: Resources,
    payload_buffers: PayloadBuffers,
    /// What this end offers, cut to the device's limits.
    params: Params,
    pub(crate) reads: ReadDepths,
    send_ring: OwnedPages,
    wake_fds: WakeFds,
    pool: Pool,
    vector: u32,
    vendor: u32,
}

impl Endpoint {
    /// rdma_cm must have given `id` a device.
    pub(crate) fn new(id: &Arc<CmId>, offer: Params, config: &Config) -> Result<Self> {
        let device = path::check_device(id, config)?;
        let limits = device.attributes()?;
        let params = fit_queues(offer, &limits).ok_or_else(|| {
            let text = format!(
                "the queues of {} are too short: max_qp_wr is {} and max_cqe {}",
                device.name(),
                limits.max_qp_wr,
                limits.max_cqe
            );
            Error::new(ErrorKind::ResourceLimit, text)
        })?;
        let read_depth = |limit: i32| limit.clamp(0, READ_DEPTH.into()) as u8;
        let reads = ReadDepths {
            incoming: read_depth(limits.max_qp_rd_atom),
            outgoing: read_depth(limits.max_qp_init_rd_atom),
        };
        id.set(CmIdOption::AckTimeout(ack_timeout(config.liveness)))
            .cannot("set the ack timeout")?;

        let pool = config.pool_for(Backend::Rdma);
        let (domain_ref, domain) = DomainRef::join(&pool, &device)?;
        let sizes = Sizes::new(params);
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
            params,
            reads,
            send_ring,
            wake_fds,
            pool,
            vector,
            vendor: limits.vendor_id,
        })
    }

    /// Adds to our `handshake` what the peer must know of this end.
    pub(crate) fn fill_in(&self, handshake: &mut Handshake) {
        handshake.params = self.params;
        if self.params.mode == RdmaMode::WriteRing {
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

        let allocated = Sizes::new(self.params);
        let send_side = SendSide {
            queue: SendQueue::new(params, allocated.send_depth, is_peer_ready),
            flush_timer: FlushTimer::new(&common),
            resources: Some(resources.clone()),
            peer_ring: RemoteAddress { address: peer_handshake.address, key: peer_handshake.key },
        };
        let max_last_read_len = max_last_read_len(self.vendor);
        let recv_side = RecvSide {
            handler: CompletionHandler::new(params, allocated, max_last_read_len),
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

/// `offer` with as many receives as the device's queues can hold, or `None` if that is too few.
fn fit_queues(offer: Params, limits: &ffi::ibv_device_attr) -> Option<Params> {
    let counts = (CreditLimits::MIN_RECEIVES as u16..=offer.receives).rev();
    counts.map(|receives| Params { receives, ..offer }).find(|&params| {
        let sizes = Sizes::new(params);
        sizes.send_depth as i32 <= limits.max_qp_wr
            && sizes.max_completions() as i32 <= limits.max_cqe
    })
}

/// Maps and registers the receive memory, and the send ring with the bounce buffer behind it. Returns
/// those, and the right to write the send ring.
fn register_memory(
    domain: &Arc<ProtectionDomain>,
    sizes: Sizes,
) -> Result<(QueueMemory, OwnedPages)> {
    let map = |len| retry_on_memory_shortage(|| Mapping::private(Pages::ring_mapping_len(len)));
    let register =
        |pages| retry_on_locked_memory_shortage(|| MemoryRegion::new(domain, pages, Access::Local));

    let recv_pages = PeerPages::new(map(sizes.recv_memory_len())?);
    let recv_mr = if sizes.recv_ring_len > 0 {
        retry_on_locked_memory_shortage(|| MemoryRegion::for_peer_writes(domain, &recv_pages))?
    } else {
        register(recv_pages.pages())?
    };

    let send_len = sizes.send_ring_len + sizes.bounce_buffer_len;
    let send_pages = OwnedPages::new(map(send_len)?);
    let send_mr = register(send_pages.pages())?;
    let (send_ring, bounce_buffer) =
        send_pages.into_part(Pages::ring_range(send_len)).split_at(sizes.send_ring_len);

    let memory = QueueMemory {
        send_ring: send_ring.pages().clone(),
        bounce_buffer: BounceBuffer::new(bounce_buffer),
        send_mr,
        recv_memory: recv_pages.part(Pages::ring_range(sizes.recv_memory_len())),
        recv_buffer_len: sizes.recv_buffer_len,
        recv_mr,
    };
    Ok((memory, send_ring))
}

/// How many bytes `register_memory` locks.
fn locked_bytes(sizes: Sizes) -> usize {
    let locked = |len| Pages::ring_mapping_len(len).next_multiple_of(rustix::param::page_size());
    locked(sizes.send_ring_len + sizes.bounce_buffer_len) + locked(sizes.recv_memory_len())
}

/// The exponent of the longest acknowledgement timeout whose retries all fit in a quarter of the liveness
/// time. It is only a quarter since a device may wait several times as long as it is asked to. The
/// timeout is kept between 0.13 and 4 s.
fn ack_timeout(liveness: Duration) -> u8 {
    let timeout = liveness / 4 / u32::from(RETRIES + 1);
    (timeout.as_nanos() / 4096).ilog2().clamp(15, 20) as u8
}

/// The most bytes that the last read of a payload may have on this vendor's device.
///
/// When a late acknowledgement interrupts the answer to a read, Soft-RoCE fails the queue pair, yet
/// reports that read as a success (`check_ack` in Linux 6.12's `rxe_comp.c`). A read of one packet
/// cannot be interrupted, and is flushed if the read before it was. So its success proves that the whole
/// payload has arrived.
fn max_last_read_len(vendor: u32) -> usize {
    if vendor == SOFT_ROCE_VENDOR { ONE_PACKET } else { usize::MAX }
}

fn ip_address(address: Option<SocketAddr>) -> Result<Address> {
    match address {
        Some(address) => Ok(Address::from_socket(Backend::Rdma, address)),
        None => Err(Error::new(ErrorKind::Other, "rdma_cm gave an address that is not IP")),
    }
}
