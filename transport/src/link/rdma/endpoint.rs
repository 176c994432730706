//! Everything that one end needs on its device, made and posted before the handshake's last step.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use ringway_ring::Budget;

use super::inlet::RdmaInlet;
use super::landing::{Landing, Receives};
use super::poster::{EXTRA_SLOTS, Poster};
use super::pull::{Pulls, READ_DEPTH, longest_last_read};
use super::reaper::Reaper;
use super::{Rdma, RdmaOutlet, Watch, path};
use crate::address::{Address, Backend};
use crate::config::Config;
use crate::error::{Context, Error, ErrorKind, Result};
use crate::link::{AnyOutlet, Common, Info, Link};
use crate::os::cm::{Id, IdOption, RETRIES, Reads};
use crate::os::pages::Pages;
use crate::os::poll::{Alias, Signal};
use crate::os::queue::{Queue, SHALLOW};
use crate::os::region::Region;
use crate::os::verbs::{Access, LocalKey, Registration, RemoteKey};
use crate::pool::{Membership, Pool, with_idle_memory};
use crate::service::next_beat;
use crate::wire::handshake::{Greeting, RdmaMode, Terms};

/// The verbs objects, in the order in which they must be destroyed.
pub(super) struct Resources {
    pub(super) queue: Queue,
    outgoing: Registration,
    incoming: Registration,
    membership: Membership,
    id: Arc<Id>,
    pub(super) send_depth: u32,
    /// Completions that the queue holds.
    pub(super) capacity: usize,
}

impl Resources {
    pub(super) fn outgoing_key(&self) -> LocalKey {
        self.outgoing.keys().local
    }
}

pub(super) struct Endpoint {
    resources: Resources,
    /// What was offered, within the device's limits.
    terms: Terms,
    pub(super) reads: Reads,
    /// The mirror, then the bounce buffer.
    outgoing: Pages,
    receives: Receives,
    signals: [Arc<Signal>; 2],
    channel: Arc<Alias>,
    pool: Pool,
    vector: u32,
    vendor: u32,
}

/// Sends have no ring of the peer's to mirror, so half as much does.
fn mirror_size(terms: Terms) -> usize {
    if terms.mode == RdmaMode::WriteRing { terms.ring_size } else { terms.ring_size / 2 }
}

const _: () = assert!(SHALLOW > EXTRA_SLOTS);

/// The send queue's depth and the receive queue's.
fn depths(receives: u16, mode: RdmaMode) -> (u32, u32) {
    let budget = Budget::new(receives.into());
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
    pub(super) fn new(id: &Arc<Id>, mut terms: Terms, config: &Config) -> Result<Self> {
        let device = path::check_device(id, config)?;
        let limits = device.attributes()?;
        let fits = |&receives: &u16| {
            let (sends, receives) = depths(receives, terms.mode);
            sends as i32 <= limits.max_qp_wr && (sends + receives) as i32 <= limits.max_cqe
        };
        let mut choices = (Budget::MIN_RECEIVES as u16..=terms.receives).rev();
        terms.receives = choices.find(fits).ok_or_else(|| {
            let (name, wr, cqe) = (device.name(), limits.max_qp_wr, limits.max_cqe);
            let text =
                format!("the queues of {name} are too short: max_qp_wr is {wr} and max_cqe {cqe}");
            Error::new(ErrorKind::ResourceLimit, text)
        })?;
        let [incoming, outgoing] = [limits.max_qp_rd_atom, limits.max_qp_init_rd_atom]
            .map(|limit| limit.clamp(0, READ_DEPTH.into()) as u8);
        let reads = Reads { incoming, outgoing };
        id.set(IdOption::AckTimeout(ack_timeout(config.liveness))).cannot("set the ack timeout")?;

        let pool = config.pool_for(Backend::Rdma);
        let (membership, domain) = Membership::join(&pool, &device)?;
        let register = |len, access| {
            let pages = Pages::new(with_idle_memory(|| Region::private(Pages::ring_region(len)))?);
            let registration =
                Membership::with_room(|| Registration::new(&domain, &pages, access))?;
            Ok::<_, Error>((pages.ring(len), registration))
        };
        let (send_depth, receive_depth) = depths(terms.receives, terms.mode);
        let (size, landing_len, access) = match terms.mode {
            RdmaMode::WriteRing => (0, terms.ring_size, Access::PeerWrites),
            RdmaMode::SendReceive => {
                (terms.buffer_size, terms.buffer_size * receive_depth as usize, Access::Local)
            }
        };
        let (memory, incoming) = register(landing_len, access)?;
        let bounce_len = (terms.ring_size / 8).clamp(4 << 10, 1 << 20);
        let (outgoing_pages, outgoing) = register(mirror_size(terms) + bounce_len, Access::Local)?;
        let vector = path::choose_vector(&device, config)?;
        let queue = Membership::with_room(|| {
            Queue::new(id, &device, &domain, (send_depth, receive_depth), vector)
        })?;
        let receives = Receives { memory, key: incoming.keys().local, size };
        receives.post(&queue, &Vec::from_iter(0..receive_depth)).cannot("post receives")?;
        let (signals, channel) = ([Signal::new()?, Signal::new()?], Alias::of(&queue)?);

        let (id, capacity) = (id.clone(), (send_depth + receive_depth) as usize);
        let resources =
            Resources { queue, outgoing, incoming, membership, id, send_depth, capacity };
        Ok(Self {
            resources,
            terms,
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
    pub(super) fn introduce(&self, greeting: &mut Greeting) {
        greeting.terms = self.terms;
        if self.terms.mode == RdmaMode::WriteRing {
            greeting.address = self.receives.memory.address();
            greeting.key = self.resources.incoming.keys().remote.0;
        }
    }

    /// Finishes a connection whose queue pair is ready to send. `confirmed` says that the peer's is.
    pub(super) fn into_link(
        self,
        terms: Terms,
        theirs: &Greeting,
        confirmed: bool,
        config: &Config,
    ) -> Result<Link> {
        let Self { resources, outgoing, receives, signals, channel, pool, .. } = self;
        let id = resources.id.clone();
        let [local, peer] = id.addresses().map(|address| {
            let unknown = || Error::new(ErrorKind::Other, "rdma_cm gave an address that is not IP");
            address.map(|address| Address::from_socket(Backend::Rdma, address)).ok_or_else(unknown)
        });
        let mut info = Info::new(local?, peer?, terms, &theirs.data);
        info.rdma = Some(path::describe(&id, &resources.queue, terms.mode, self.vector, config)?);
        let common = Common::new(info.peer_addr.clone(), terms, pool, config)?;

        let page = rustix::param::page_size();
        let locked = |pages: &Pages| Pages::ring_region(pages.len()).next_multiple_of(page);
        let mirror = outgoing.part(0..mirror_size(terms));
        let pulls = Pulls::new(
            outgoing.part(mirror_size(self.terms)..outgoing.len()),
            resources.outgoing_key(),
            longest_last_read(self.vendor),
        );
        let (incoming, resources) = (receives.memory.clone(), Arc::new(resources));
        let remote = (theirs.address, RemoteKey(theirs.key));
        let rdma = Arc::new(Rdma {
            common: common.clone(),
            registrar: Box::new(resources.membership.registrar()),
            poster: Mutex::new(Poster::new(
                resources.clone(),
                mirror.clone(),
                terms,
                remote,
                confirmed,
            )),
            reaper: Mutex::new(Reaper::new(
                resources,
                Landing::new(receives, terms),
                pulls,
                terms.mode,
            )),
            signals,
            channel,
            watch: Mutex::new(Watch {
                id: Some(id),
                unconfirmed: (!confirmed)
                    .then(|| Instant::now().checked_add(config.connect_timeout)),
                next_probe: next_beat(config.liveness / 4),
                refused_at: None,
                has_unread_events: false,
            }),
            locked_bytes: locked(&outgoing) + locked(&incoming),
        });
        Ok(Link {
            common,
            info,
            outlet: AnyOutlet::Rdma(RdmaOutlet::new(rdma.clone(), mirror.clone())),
            outgoing: mirror,
            inlet: Box::new(RdmaInlet::new(rdma.clone())),
            incoming,
            exposed: terms.mode == RdmaMode::WriteRing,
            driver: rdma,
        })
    }
}
