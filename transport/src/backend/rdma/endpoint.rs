//! Everything that one end needs on its device, made and posted before the handshake's last step.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use ringway_ring::CreditLimits;

use super::landing::{Landing, Receives};
use super::poster::{EXTRA_SLOTS, Poster};
use super::pull::{Pulls, READ_DEPTH, longest_last_read};
use super::reaper::Reaper;
use super::recv::RdmaRecv;
use super::{Rdma, RdmaSend, Watch, path};
use crate::address::{Address, Backend};
use crate::backend::{AnySendBackend, CommonState, ConnParts, Info};
use crate::background::next_tick;
use crate::config::Config;
use crate::error::{Error, ErrorContext, ErrorKind, Result};
use crate::pool::{DomainRef, Pool, with_idle_memory};
use crate::sys::linux::mapping::Mapping;
use crate::sys::linux::pages::{OwnedPages, Pages, PeerPages, RecvRing, SendRing};
use crate::sys::linux::poll::{EventFd, ReplaceableFd};
use crate::sys::verbs::cm::{CmId, CmIdOption, RETRIES, ReadDepths};
use crate::sys::verbs::memory::{Access, LocalKey, MemoryRegion, RemoteKey};
use crate::sys::verbs::queue::{Queue, SHALLOW};
use crate::wire::handshake::{Handshake, Params, RdmaMode};

/// The verbs objects, in the order in which they must be destroyed.
pub(super) struct Resources {
    pub(super) queue: Queue,
    outgoing: MemoryRegion,
    incoming: MemoryRegion,
    domain_ref: DomainRef,
    id: Arc<CmId>,
    pub(super) send_depth: u32,
    /// Completions that the queue holds.
    pub(super) capacity: usize,
}

impl Resources {
    pub(super) fn outgoing_key(&self) -> LocalKey {
        self.outgoing.keys().local
    }
}

pub(crate) struct Endpoint {
    resources: Resources,
    /// What was offered, within the device's limits.
    params: Params,
    pub(crate) reads: ReadDepths,
    /// The mirror, then the bounce buffer.
    outgoing: OwnedPages,
    receives: Receives,
    signals: [Arc<EventFd>; 2],
    channel: Arc<ReplaceableFd>,
    pool: Pool,
    vector: u32,
    vendor: u32,
}

/// Sends have no ring of the peer's to mirror, so half as much does.
fn mirror_size(params: Params) -> usize {
    if params.mode == RdmaMode::WriteRing { params.ring_size } else { params.ring_size / 2 }
}

const _: () = assert!(SHALLOW > EXTRA_SLOTS);

/// The send queue's depth and the receive queue's.
fn depths(receives: u16, mode: RdmaMode) -> (u32, u32) {
    let budget = CreditLimits::new(receives.into());
    let receives = budget.receives() + budget.reserve(mode == RdmaMode::WriteRing);
    (if receives <= SHALLOW { SHALLOW } else { receives + EXTRA_SLOTS }, receives)
}

/// The longest timeout whose tries all fit in a quarter of the liveness time, since a card may take
/// several times as long as it is asked to. It is kept between 0.13 and 4 s.
fn ack_timeout(liveness: Duration) -> u8 {
    ((liveness / 4 / u32::from(RETRIES + 1)).as_nanos() / 4096).ilog2().clamp(15, 20) as u8
}

impl Endpoint {
    /// `id` has been given a device.
    pub(crate) fn new(id: &Arc<CmId>, mut params: Params, config: &Config) -> Result<Self> {
        let device = path::check_device(id, config)?;
        let limits = device.attributes()?;
        let fits = |&receives: &u16| {
            let (sends, receives) = depths(receives, params.mode);
            sends as i32 <= limits.max_qp_wr && (sends + receives) as i32 <= limits.max_cqe
        };
        let mut choices = (CreditLimits::MIN_RECEIVES as u16..=params.receives).rev();
        params.receives = choices.find(fits).ok_or_else(|| {
            let (name, wr, cqe) = (device.name(), limits.max_qp_wr, limits.max_cqe);
            let text =
                format!("the queues of {name} are too short: max_qp_wr is {wr} and max_cqe {cqe}");
            Error::new(ErrorKind::ResourceLimit, text)
        })?;
        let [incoming, outgoing] = [limits.max_qp_rd_atom, limits.max_qp_init_rd_atom]
            .map(|limit| limit.clamp(0, READ_DEPTH.into()) as u8);
        let reads = ReadDepths { incoming, outgoing };
        id.set(CmIdOption::AckTimeout(ack_timeout(config.liveness)))
            .cannot("set the ack timeout")?;

        let pool = config.pool_for(Backend::Rdma);
        let (domain_ref, domain) = DomainRef::join(&pool, &device)?;
        let register = |len, access| {
            let pages = OwnedPages::new(with_idle_memory(|| {
                Mapping::private(Pages::ring_mapping_len(len))
            })?);
            let registration =
                DomainRef::with_room(|| MemoryRegion::new(&domain, pages.pages(), access))?;
            Ok::<_, Error>((pages.into_part(Pages::ring_range(len)), registration))
        };
        let (send_depth, receive_depth) = depths(params.receives, params.mode);
        let (size, landing_len, access) = match params.mode {
            RdmaMode::WriteRing => (0, params.ring_size, Access::PeerWrites),
            RdmaMode::SendReceive => {
                (params.buffer_size, params.buffer_size * receive_depth as usize, Access::Local)
            }
        };
        let (memory, incoming) = register(landing_len, access)?;
        let bounce_len = (params.ring_size / 8).clamp(4 << 10, 1 << 20);
        let (outgoing_pages, outgoing) = register(mirror_size(params) + bounce_len, Access::Local)?;
        let vector = path::choose_vector(&device, config)?;
        let queue = DomainRef::with_room(|| {
            Queue::new(id, &device, &domain, (send_depth, receive_depth), vector)
        })?;
        let receives =
            Receives { memory: PeerPages::from(memory), key: incoming.keys().local, size };
        receives.post(&queue, &Vec::from_iter(0..receive_depth)).cannot("post receives")?;
        let (signals, channel) = ([EventFd::new()?, EventFd::new()?], ReplaceableFd::of(&queue)?);

        let (id, capacity) = (id.clone(), (send_depth + receive_depth) as usize);
        let resources =
            Resources { queue, outgoing, incoming, domain_ref, id, send_depth, capacity };
        Ok(Self {
            resources,
            params,
            reads,
            outgoing: outgoing_pages,
            receives,
            signals,
            channel,
            pool,
            vector,
            vendor: limits.vendor_id,
        })
    }

    /// Adds what the peer must know of this end.
    pub(crate) fn introduce(&self, handshake: &mut Handshake) {
        handshake.params = self.params;
        if self.params.mode == RdmaMode::WriteRing {
            handshake.address = self.receives.memory.pages().address();
            handshake.key = self.resources.incoming.keys().remote.0;
        }
    }

    /// Finishes a connection whose queue pair is ready to send. `confirmed` says that the peer's is.
    pub(crate) fn into_parts(
        self,
        params: Params,
        theirs: &Handshake,
        confirmed: bool,
        config: &Config,
    ) -> Result<ConnParts> {
        let Self { resources, outgoing, receives, signals, channel, pool, .. } = self;
        let id = resources.id.clone();
        let [local, peer] = id.addresses().map(|address| {
            let unknown = || Error::new(ErrorKind::Other, "rdma_cm gave an address that is not IP");
            address.map(|address| Address::from_socket(Backend::Rdma, address)).ok_or_else(unknown)
        });
        let mut info = Info::new(local?, peer?, params, &theirs.data);
        info.rdma = Some(path::describe(&id, &resources.queue, params.mode, self.vector, config)?);
        let common = CommonState::new(info.peer_addr.clone(), params, pool, config)?;

        let page = rustix::param::page_size();
        let locked = |pages: &Pages| Pages::ring_mapping_len(pages.len()).next_multiple_of(page);
        let locked_bytes = locked(outgoing.pages()) + locked(receives.memory.pages());
        let (mirror, bounce) = outgoing.split_at(mirror_size(self.params));
        let mirror = SendRing::new(mirror.into_part(0..mirror_size(params)));
        let pulls = Pulls::new(
            PeerPages::from(bounce),
            resources.outgoing_key(),
            longest_last_read(self.vendor),
        );
        let (incoming, resources) = (RecvRing::new(&receives.memory), Arc::new(resources));
        let remote = (theirs.address, RemoteKey(theirs.key));
        let rdma = Arc::new(Rdma {
            common: common.clone(),
            registrar: Box::new(resources.domain_ref.registrar()),
            poster: Mutex::new(Poster::new(
                resources.clone(),
                mirror.pages().clone(),
                params,
                remote,
                confirmed,
            )),
            reaper: Mutex::new(Reaper::new(
                resources,
                Landing::new(receives, params),
                pulls,
                params.mode,
            )),
            signals,
            channel,
            watch: Mutex::new(Watch {
                id: Some(id),
                unconfirmed: (!confirmed)
                    .then(|| Instant::now().checked_add(config.connect_timeout)),
                next_probe: next_tick(config.liveness / 4),
                refused_at: None,
                has_unread_events: false,
            }),
            locked_bytes,
        });
        Ok(ConnParts {
            common,
            info,
            send_backend: AnySendBackend::Rdma(RdmaSend::new(rdma.clone(), mirror.pages().clone())),
            outgoing: mirror,
            recv_backend: Box::new(RdmaRecv::new(rdma.clone())),
            incoming,
            exposed: params.mode == RdmaMode::WriteRing,
            driver: rdma,
        })
    }
}
