//! Owned rdma_cm ids and channels. Invariant: every event is acknowledged before the call that fetched
//! it returns, so destroying an id waits for no longer than that call.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::null_mut;
use std::sync::{Arc, Mutex, MutexGuard, Once, OnceLock};

use ringway_verbs_sys as ffi;
use rustix::net::SocketAddrAny;

use super::device::{BorrowedContext, api};
use super::handle::{VerbsHandle, check_minus_one};
use super::removal::record_opened;
use crate::error::Result;
use crate::sys::lock;

/// Loads the libraries, and makes registered memory safe from forks where the kernel does not.
pub(crate) fn load() -> Result<&'static ffi::Api> {
    static FORK: Once = Once::new();
    let api = api()?;
    // SAFETY: neither call takes an argument. The second fails, harmlessly, if it comes too late.
    FORK.call_once(|| unsafe {
        if api.ibv_is_fork_initialized.is_none_or(|state| state() == ffi::IBV_FORK_DISABLED) {
            (api.ibv_fork_init)();
        }
    });
    Ok(api)
}

/// A non-blocking rdma_cm event channel.
pub(crate) struct CmChannel {
    handle: VerbsHandle<ffi::rdma_event_channel>,
    /// Held while an event is fetched, since librdmacm then uses the queue pair of the event's id.
    fetch_lock: Mutex<()>,
}

impl CmChannel {
    pub(crate) fn new(api: &'static ffi::Api) -> io::Result<Arc<Self>> {
        // SAFETY: it takes no argument.
        let handle = VerbsHandle::new(api, unsafe { (api.rdma_create_event_channel)() })?;
        let channel = Self { handle, fetch_lock: Mutex::new(()) };
        rustix::fs::fcntl_setfl(&channel, rustix::fs::OFlags::NONBLOCK)?;
        Ok(Arc::new(channel))
    }

    pub(crate) fn next_event(self: &Arc<Self>) -> io::Result<Option<CmEvent>> {
        let _fetching = lock(&self.fetch_lock);
        let api = self.handle.api;
        let mut raw = null_mut();
        // SAFETY: the channel is alive, and `raw` is written on success.
        match check_minus_one(unsafe { (api.rdma_get_cm_event)(self.handle.raw(), &raw mut raw) }) {
            Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => return Ok(None),
            other => other?,
        }
        // SAFETY: the event and its data are valid until the acknowledgement, and on a connected
        // port space `conn` is the union's member.
        let (event, param, data) = unsafe {
            let event = *raw;
            let param = event.param.conn;
            let data = match param.private_data.cast::<u8>() {
                data if data.is_null() => Vec::new(),
                data => std::slice::from_raw_parts(data, param.private_data_len.into()).to_vec(),
            };
            (api.rdma_ack_cm_event)(raw);
            (event, param, data)
        };
        let request = match event.event {
            ffi::RDMA_CM_EVENT_CONNECT_REQUEST => {
                Some(CmId::on_channel(VerbsHandle::new(api, event.id)?, self.clone()))
            }
            _ => None,
        };
        let reads =
            ReadDepths { incoming: param.responder_resources, outgoing: param.initiator_depth };
        let id = CmIdKey(event.id.addr());
        Ok(Some(CmEvent { id, kind: event.event, status: event.status, data, reads, request }))
    }
}

impl AsFd for CmChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel keeps its descriptor open for as long as it lives.
        unsafe { BorrowedFd::borrow_raw((*self.handle.raw()).fd) }
    }
}

impl Drop for CmChannel {
    fn drop(&mut self) {
        // SAFETY: its ids hold it alive, so they are gone.
        self.handle.destroy(|api, channel| unsafe { (api.rdma_destroy_event_channel)(channel) });
    }
}

/// How many RDMA reads may be in flight in each direction.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct ReadDepths {
    pub(crate) incoming: u8,
    pub(crate) outgoing: u8,
}

impl ReadDepths {
    /// Whether each end can read the other's large messages.
    pub(crate) fn allow_reads(self) -> bool {
        self.incoming > 0 && self.outgoing > 0
    }
}

/// Tells an id from all others that exist at the same time.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct CmIdKey(usize);

pub(crate) struct CmEvent {
    pub(crate) id: CmIdKey,
    pub(crate) kind: u32,
    pub(crate) status: i32,
    /// The private data, with the padding that the transport has added.
    pub(crate) data: Vec<u8>,
    pub(crate) reads: ReadDepths,
    /// The new id of a connect request. It is still on the listener's channel.
    pub(crate) request: Option<CmId>,
}

pub(crate) enum CmIdOption {
    TrafficClass(u8),
    /// 4.096 µs times two to this power.
    AckTimeout(u8),
}

pub(crate) struct CmId {
    pub(super) handle: VerbsHandle<ffi::rdma_cm_id>,
    channel: Mutex<Arc<CmChannel>>,
    /// Held in each call of librdmacm that takes this id and reads or writes its `qp` field.
    qp_lock: Mutex<()>,
    peer_reads: OnceLock<ReadDepths>,
}

impl CmId {
    /// An id on a channel of its own.
    pub(crate) fn new(api: &'static ffi::Api) -> io::Result<Self> {
        let channel = CmChannel::new(api)?;
        let mut id = null_mut();
        // SAFETY: the channel is alive, and `id` is written on success.
        check_minus_one(unsafe {
            (api.rdma_create_id)(channel.handle.raw(), &raw mut id, null_mut(), ffi::RDMA_PS_TCP)
        })?;
        Ok(Self::on_channel(VerbsHandle::new(api, id)?, channel))
    }

    fn on_channel(handle: VerbsHandle<ffi::rdma_cm_id>, channel: Arc<CmChannel>) -> Self {
        let channel = Mutex::new(channel);
        Self { handle, channel, qp_lock: Mutex::new(()), peer_reads: OnceLock::new() }
    }

    pub(crate) fn key(&self) -> CmIdKey {
        CmIdKey(self.handle.raw().addr())
    }

    /// Moves the id to another channel, with the events that wait for it.
    pub(crate) fn move_to(&self, new_channel: &Arc<CmChannel>) -> io::Result<()> {
        let mut channel = lock(&self.channel);
        let not_fetching = lock(&channel.fetch_lock);
        // SAFETY: both are alive, and nobody is reading the old channel.
        check_minus_one(unsafe {
            (self.handle.api.rdma_migrate_id)(self.handle.raw(), new_channel.handle.raw())
        })?;
        drop(not_fetching);
        *channel = new_channel.clone();
        Ok(())
    }

    pub(crate) fn channel(&self) -> Arc<CmChannel> {
        lock(&self.channel).clone()
    }

    /// Keeps the `reads` of the event that brought the peer's request or acceptance.
    pub(crate) fn record_peer_reads(&self, reads: ReadDepths) {
        self.peer_reads.get_or_init(|| reads);
    }

    /// How many reads the peer allows at once, with the directions as seen from this end.
    pub(crate) fn peer_reads(&self) -> Option<ReadDepths> {
        self.peer_reads.get().copied()
    }

    /// Keeps other threads from creating, using or destroying this id's queue pair through librdmacm. Events
    /// may be fetched meanwhile. That only reads the `qp` field, and only after `connect` or `accept`.
    pub(super) fn lock_qp(&self) -> MutexGuard<'_, ()> {
        lock(&self.qp_lock)
    }

    /// Destroys the id's queue pair.
    ///
    /// # Safety
    /// The id has one, and nothing uses it afterwards.
    pub(super) unsafe fn destroy_qp(&self) {
        self.handle.destroy(|api, id| {
            let _qp = self.lock_qp();
            let channel = lock(&self.channel);
            let _not_fetching = lock(&channel.fetch_lock);
            // SAFETY: the id is alive, and the locks keep every other call away from its queue pair.
            unsafe { (api.rdma_destroy_qp)(id) }
        });
    }

    /// The next event on the id's channel.
    pub(crate) fn next_event(&self) -> io::Result<Option<CmEvent>> {
        self.channel().next_event()
    }

    pub(crate) fn set(&self, option: CmIdOption) -> io::Result<()> {
        let (name, mut value) = match option {
            CmIdOption::TrafficClass(class) => (ffi::RDMA_OPTION_ID_TOS, class),
            CmIdOption::AckTimeout(power) => (ffi::RDMA_OPTION_ID_ACK_TIMEOUT, power),
        };
        let set = self.handle.api.rdma_set_option;
        let value = (&raw mut value).cast();
        // SAFETY: the id is alive, and both options are one byte.
        check_minus_one(unsafe { set(self.handle.raw(), ffi::RDMA_OPTION_ID, name, value, 1) })
    }

    pub(crate) fn bind(&self, at: SocketAddr) -> io::Result<()> {
        let at = SocketAddrAny::from(at);
        // SAFETY: the id is alive, and the address is only read.
        check_minus_one(unsafe {
            (self.handle.api.rdma_bind_addr)(self.handle.raw(), sockaddr(&at))
        })
    }

    pub(crate) fn listen(&self) -> io::Result<()> {
        // SAFETY: the id is alive. A backlog of 0 is the system's maximum.
        check_minus_one(unsafe { (self.handle.api.rdma_listen)(self.handle.raw(), 0) })
    }

    pub(crate) fn resolve_addr(
        &self,
        from: Option<SocketAddr>,
        to: SocketAddr,
        ms: i32,
    ) -> io::Result<()> {
        let from = from.map(SocketAddrAny::from);
        let to = SocketAddrAny::from(to);
        let from = from.as_ref().map_or(null_mut(), sockaddr);
        // SAFETY: the id is alive, and the addresses are only read.
        check_minus_one(unsafe {
            (self.handle.api.rdma_resolve_addr)(self.handle.raw(), from, sockaddr(&to), ms)
        })
    }

    /// Where the ibacm daemon runs, this waits for its answer, and `ms` does not limit that wait.
    pub(crate) fn resolve_route(&self, ms: i32) -> io::Result<()> {
        // SAFETY: the id is alive.
        check_minus_one(unsafe { (self.handle.api.rdma_resolve_route)(self.handle.raw(), ms) })
    }

    pub(crate) fn connect(&self, data: &[u8], reads: ReadDepths) -> io::Result<()> {
        let _qp = self.lock_qp();
        // SAFETY: the id is alive, and the data is copied during the call.
        check_minus_one(unsafe {
            (self.handle.api.rdma_connect)(self.handle.raw(), &mut parameters(data, reads))
        })
    }

    pub(crate) fn accept(&self, data: &[u8], reads: ReadDepths) -> io::Result<()> {
        let _qp = self.lock_qp();
        // SAFETY: as in `connect`.
        check_minus_one(unsafe {
            (self.handle.api.rdma_accept)(self.handle.raw(), &mut parameters(data, reads))
        })
    }

    /// If this fails, dropping the id rejects without data.
    pub(crate) fn reject(&self, data: &[u8]) {
        // SAFETY: as in `connect`.
        unsafe {
            (self.handle.api.rdma_reject)(self.handle.raw(), data.as_ptr().cast(), data.len() as u8)
        };
    }

    /// Puts the queue pair in error and tells the peer, without waiting for its answer. If this
    /// fails, dropping the id tells the peer.
    pub(crate) fn disconnect(&self) {
        let _qp = self.lock_qp();
        // SAFETY: the id is alive.
        unsafe { (self.handle.api.rdma_disconnect)(self.handle.raw()) };
    }

    /// The device and port, once an address has chosen them.
    pub(crate) fn device(&self) -> Option<(BorrowedContext<'_>, u8)> {
        let id = self.handle.raw();
        // SAFETY: the id is alive.
        let (context, port) = unsafe { ((*id).verbs, (*id).port_num) };
        if context.is_null() {
            return None;
        }
        // SAFETY: the id keeps its context open, and the result borrows the id.
        Some((unsafe { BorrowedContext::new(context) }, port))
    }

    /// The MTU of the path that the connecting side chose, as an `IBV_MTU_*` value, if it is known.
    pub(crate) fn path_mtu(&self) -> Option<u32> {
        /// `offsetof(struct ibv_sa_path_rec, mtu)`.
        const MTU_OFFSET: usize = 58;
        // SAFETY: the id is alive, and owns `num_paths` whole records.
        unsafe {
            let route = (*self.handle.raw()).route;
            (route.num_paths > 0 && !route.path_rec.is_null())
                .then(|| route.path_rec.cast::<u8>().add(MTU_OFFSET).read().into())
        }
    }

    /// The path that rdma_cm gives the queue pair. It is known from the connect request or its reply on,
    /// and until the disconnect begins.
    pub(crate) fn path(&self) -> io::Result<ffi::ibv_qp_attr> {
        let mut attr = ffi::ibv_qp_attr { qp_state: ffi::IBV_QPS_RTR, ..Default::default() };
        // SAFETY: the id is alive, and the attributes and the mask are written.
        check_minus_one(unsafe {
            (self.handle.api.rdma_init_qp_attr)(self.handle.raw(), &raw mut attr, &mut 0)
        })?;
        Ok(attr)
    }

    /// The local address and the peer's, as far as they are known.
    pub(crate) fn addresses(&self) -> [Option<SocketAddr>; 2] {
        // SAFETY: the id is alive.
        let route = unsafe { (*self.handle.raw()).route.addr };
        [route.src_storage, route.dst_storage].map(|storage| {
            let len = size_of_val(&storage) as u32;
            // SAFETY: `storage` is initialised for all of that length.
            unsafe { SocketAddrAny::read((&raw const storage).cast(), len) }.try_into().ok()
        })
    }
}

fn sockaddr(address: &SocketAddrAny) -> *mut libc::sockaddr {
    address.as_ptr().cast_mut().cast()
}

/// How often a request is repeated after a lost packet or a receiver-not-ready. 7 would mean for ever on
/// some devices, and hide a dead peer.
pub(crate) const RETRIES: u8 = 6;

fn parameters(data: &[u8], reads: ReadDepths) -> ffi::rdma_conn_param {
    ffi::rdma_conn_param {
        private_data: data.as_ptr().cast(),
        private_data_len: data.len() as u8,
        responder_resources: reads.incoming,
        initiator_depth: reads.outgoing,
        retry_count: RETRIES,
        rnr_retry_count: RETRIES,
        ..Default::default()
    }
}

impl Drop for CmId {
    fn drop(&mut self) {
        if let Some((device, _)) = self.device() {
            record_opened(&device);
        }
        // SAFETY: its queue pair holds it alive, so that is gone; and no event is unacknowledged.
        self.handle.destroy(|api, id| unsafe { (api.rdma_destroy_id)(id) });
    }
}
