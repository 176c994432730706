//! The guarantees of this module's types, on the card model.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ringway_card_model::{Fabric, Profile, Timing};
use ringway_verbs_sys as ffi;

use super::channel::CompletionChannel;
use super::cm::{self, CmEvent, CmId, ReadDepths};
use super::completion::{WorkCompletion, WorkKind};
use super::cq::CompletionQueue;
use super::memory::{Access, MemoryRegion, ProtectionDomain};
use super::qp::{QpOptions, QueuePair};
use super::read_buffers::{ReadBuffers, attach_memory};
use super::work_queues::{AbortBuffers, BounceBuffer, QueueMemory, SendWr, WorkQueues, WrOpcode};
use crate::error::ErrorKind;
use crate::sys::linux::mapping::Mapping;
use crate::sys::linux::pages::{OwnedPages, PeerPages};
use crate::sys::linux::poll::EventFd;

const OPTIONS: QpOptions = QpOptions { send_depth: 4, recv_depth: 4, saves_memory: true };
const LEN: usize = 4096;

/// A buffer whose drop shows in the count of its `Arc`.
struct TestBuffer(OwnedPages, #[expect(dead_code)] Arc<()>);

impl AsMut<OwnedPages> for TestBuffer {
    fn as_mut(&mut self) -> &mut OwnedPages {
        &mut self.0
    }
}

/// Two queue pairs on one card that are connected to each other, and share one completion queue.
struct Loopback {
    queues: Vec<WorkQueues>,
    read_buffers: Vec<ReadBuffers<TestBuffer>>,
    cq: Arc<CompletionQueue>,
    domain: Arc<ProtectionDomain>,
    client: Arc<CmId>,
    fabric: Fabric,
}

fn pages() -> OwnedPages {
    OwnedPages::new(Mapping::private(LEN).unwrap())
}

fn expect_event(id: &CmId, kind: u32) -> CmEvent {
    let deadline = Instant::now() + Duration::from_secs(30);
    loop {
        if let Some(event) = id.next_event().unwrap() {
            assert_eq!(event.kind, kind);
            return event;
        }
        assert!(Instant::now() < deadline, "no event {kind}");
        std::thread::yield_now();
    }
}

impl Loopback {
    fn new() -> Self {
        let fabric = Fabric::with_cards([Profile::connectx_roce()], 1);
        fabric.set_timing(Timing::Immediate);
        let api = cm::load().unwrap();
        let listener = CmId::new(api).unwrap();
        listener.bind(SocketAddr::new(fabric.card(0).ipv4(), 0)).unwrap();
        listener.listen().unwrap();
        let client = Arc::new(CmId::new(api).unwrap());
        client.resolve_addr(None, listener.addresses()[0].unwrap(), 1000).unwrap();
        expect_event(&client, ffi::RDMA_CM_EVENT_ADDR_RESOLVED);
        client.resolve_route(1000).unwrap();
        expect_event(&client, ffi::RDMA_CM_EVENT_ROUTE_RESOLVED);

        let domain = ProtectionDomain::new(&client.device().unwrap().0).unwrap();
        let channel = CompletionChannel::new(&client, &EventFd::new().unwrap()).unwrap();
        let cq = CompletionQueue::new(&channel, 16, 0).unwrap();
        let mut this = Self {
            queues: Vec::new(),
            read_buffers: Vec::new(),
            cq,
            domain,
            client: client.clone(),
            fabric,
        };
        let depths = ReadDepths { incoming: 4, outgoing: 4 };
        this.add_queue_pair(&client);
        client.connect(&[], depths).unwrap();
        let request = expect_event(&listener, ffi::RDMA_CM_EVENT_CONNECT_REQUEST).request;
        let server = Arc::new(request.unwrap());
        this.add_queue_pair(&server);
        server.accept(&[], depths).unwrap();
        expect_event(&client, ffi::RDMA_CM_EVENT_ESTABLISHED);
        expect_event(&server, ffi::RDMA_CM_EVENT_ESTABLISHED);
        this
    }

    fn add_queue_pair(&mut self, id: &Arc<CmId>) {
        let send = pages();
        let recv = PeerPages::from(pages());
        let memory = QueueMemory {
            send_mr: self.register(send.pages()),
            send_ring: send.pages().clone(),
            bounce_buffer: BounceBuffer::new(send),
            abort_buffers: AbortBuffers::new(pages()),
            recv_mr: self.register(recv.pages()),
            recv_memory: recv,
            recv_buffer_len: LEN / 4,
        };
        let qp = QueuePair::new(id, &self.domain, &self.cq, OPTIONS).unwrap();
        let (queues, read_buffers) = attach_memory(qp, memory);
        self.queues.push(queues);
        self.read_buffers.push(read_buffers);
    }

    fn register(&self, pages: &crate::sys::linux::pages::Pages) -> MemoryRegion {
        MemoryRegion::new(&self.domain, pages, Access::PeerReads).unwrap()
    }

    fn poll(&self) -> Vec<WorkCompletion> {
        self.fabric.settle();
        let mut batch: [WorkCompletion; 16] = Default::default();
        self.cq.poll(&mut batch).unwrap().iter_mut().map(std::mem::take).collect()
    }

    /// Has the client read a new buffer's two halves from a source that holds sevens. Returns what
    /// counts the buffer's owners, and the registrations.
    fn start_two_reads(&mut self) -> (Arc<()>, [MemoryRegion; 2]) {
        let mut source = pages();
        source.bytes_mut(0..LEN).fill(7);
        let target = pages();
        let mrs = [self.register(source.pages()), self.register(target.pages())];
        let remote_addr = source.pages().address();
        let remote = ffi::ibv_send_wr_rdma { remote_addr, rkey: mrs[0].keys().remote.0 };
        let owners = Arc::new(());
        let buffers = &mut self.read_buffers[0];
        buffers.push_back(TestBuffer(target, owners.clone()));
        for bytes in [0..LEN / 2, LEN / 2..LEN] {
            buffers.post_read(&self.queues[0], 0, bytes, mrs[1].keys().local, remote).unwrap();
        }
        (owners, mrs)
    }
}

#[test]
fn completions_on_a_shared_queue_name_their_queue_pair_and_kind() {
    let loopback = Loopback::new();
    let [client, server] = [&loopback.queues[0], &loopback.queues[1]];
    server.post_receives(&[3, 1]).unwrap();
    let wr = SendWr {
        opcode: WrOpcode::SendWithImm,
        bytes: 0..200,
        immediate: 42,
        is_signaled: true,
        is_solicited: false,
        remote: ffi::ibv_send_wr_rdma { remote_addr: 0, rkey: 0 },
    };
    client.post_send(wr).unwrap();

    let completions = loopback.poll();
    let of = |queues: &WorkQueues| {
        let tag = queues.queue_pair().tag();
        Vec::from_iter(completions.iter().filter_map(|wc| Some((wc.kind(tag)?, wc))))
    };
    let [(WorkKind::Send, _)] = of(client)[..] else { panic!("not one send completion") };
    let [(WorkKind::Recv, recv)] = of(server)[..] else { panic!("not one receive completion") };
    assert_eq!((recv.recv_index(), recv.recv_len(), recv.immediate()), (3, 200, Some(42)));
}

#[test]
fn a_completion_queue_takes_no_queue_pair_that_could_overrun_it() {
    let mut loopback = Loopback::new();
    let Loopback { client, domain, cq, queues, .. } = &mut loopback;
    let refused = QueuePair::new(client, domain, cq, OPTIONS).err().unwrap();
    assert_eq!(refused.kind(), ErrorKind::ResourceLimit);
    queues.remove(0);
    assert_eq!(cq.free_entries(), 0, "they may still hold its completions");
    cq.reclaim_entries(&mut Default::default(), |_| {}).unwrap();
    assert_eq!(cq.free_entries(), 8);
    cq.grow(20).unwrap();
    assert!(super::cq::CqReservation::new(cq, 13).is_err());
    super::cq::CqReservation::new(cq, 12).expect("it has grown");
}

#[test]
fn a_buffer_is_out_of_reach_until_its_last_read_has_completed() {
    let mut loopback = Loopback::new();
    let _registrations = loopback.start_two_reads();
    let [mut first, mut second] = loopback.poll().try_into().ok().expect("two completions");
    let [buffers, others] = &mut loopback.read_buffers[..] else { unreachable!() };

    others.handle_completion(&mut first);
    buffers.handle_completion(&mut first);
    buffers.handle_completion(&mut first);
    buffers.handle_completion(&mut WorkCompletion::default());
    assert!(buffers.get_mut(0).is_none() && buffers.remove(0).is_none());

    buffers.handle_completion(&mut second);
    assert_eq!(buffers.remove(0).unwrap().0.bytes(0..LEN), [7; LEN]);
}

#[test]
fn a_buffer_with_a_read_in_flight_is_freed_only_after_its_queue_pair() {
    let mut loopback = Loopback::new();
    let (leaked, _registrations) = loopback.start_two_reads();
    loopback.read_buffers.clear();
    assert_eq!(Arc::strong_count(&leaked), 2);

    let mut loopback = Loopback::new();
    let (freed, _registrations) = loopback.start_two_reads();
    loopback.queues.clear();
    loopback.read_buffers.clear();
    assert_eq!(Arc::strong_count(&freed), 1);
}

#[test]
fn a_buffer_whose_post_has_failed_is_kept_until_its_queue_pair_is_destroyed() {
    let mut loopback = Loopback::new();
    let _registrations = loopback.start_two_reads();
    let target = pages();
    let mr = loopback.register(target.pages());
    let buffers = &mut loopback.read_buffers[0];
    buffers.push_back(TestBuffer(target, Arc::new(())));
    let remote = ffi::ibv_send_wr_rdma { remote_addr: 0, rkey: 0 };
    loopback.fabric.fail("ibv_post_send", 1, libc::EINVAL);
    buffers.post_read(&loopback.queues[0], 1, 0..LEN, mr.keys().local, remote).unwrap_err();
    assert!(buffers.remove(1).is_none());
    loopback.queues.clear();
    assert!(buffers.remove(1).is_some());
}
