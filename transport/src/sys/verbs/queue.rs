//! An owned queue pair, with a completion queue and a channel of its own.
//!
//! A post gives the device access to memory until a later completion says otherwise. The memory is
//! registered, and so stays mapped; the caller keeps it from being reused.

use std::ffi::CStr;
use std::io;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::null_mut;
use std::sync::{Arc, OnceLock};

use ringway_verbs_sys as ffi;

use super::cm::{CmId, checked};
use super::device::DeviceContext;
use super::memory::{Handle, LocalKey, ProtectionDomain, RemoteKey, locking_error};
use crate::error::{Error, ErrorContext, ErrorKind, Result};
use crate::sys::linux::pages::Pages;

pub(crate) type Completion = ffi::ibv_wc;

/// Inline sizes to ask for, in turn. The first fits an E810, and the second an X722.
const INLINE_SIZES: [u32; 3] = [92, 44, 0];
/// The depth of the smallest rings' queues, which put memory first. Drivers add an entry and round up
/// to a power of two.
pub(crate) const SHALLOW: u32 = 31;
/// About what a card locks for one queue entry, for error messages.
const ENTRY_BYTES: usize = 256;
/// Receives in one post.
const RECEIVE_CHAIN: usize = 16;

/// Turns the result of a verb that returns its `errno`.
#[inline]
fn errno(result: libc::c_int) -> io::Result<()> {
    if result == 0 { Ok(()) } else { Err(io::Error::from_raw_os_error(result.abs())) }
}

/// Registered bytes, which are mapped for as long as this lives.
#[derive(Clone, Copy)]
pub(crate) struct Span<'a> {
    bytes: ffi::ibv_sge,
    _pages: &'a Pages,
}

impl<'a> Span<'a> {
    #[inline]
    pub(crate) fn new(pages: &'a Pages, range: Range<usize>, key: LocalKey) -> Self {
        assert!(range.start <= range.end && range.end <= pages.len());
        let (addr, length) =
            (pages.address() + range.start as u64, (range.end - range.start) as u32);
        Self { bytes: ffi::ibv_sge { addr, length, lkey: key.0 }, _pages: pages }
    }
}

/// One request for the send queue.
pub(crate) struct Work<'a> {
    pub(crate) id: u64,
    pub(crate) opcode: u32,
    pub(crate) flags: u32,
    pub(crate) immediate: u32,
    pub(crate) local: Span<'a>,
    pub(crate) remote: (u64, RemoteKey),
}

/// A chain of receives with no buffer, linked once for the whole process.
#[derive(Clone, Copy)]
struct EmptyReceives(*mut ffi::ibv_recv_wr);

// SAFETY: the chain is never written after it is linked, and never freed.
unsafe impl Send for EmptyReceives {}
// SAFETY: as above.
unsafe impl Sync for EmptyReceives {}

impl EmptyReceives {
    fn get() -> Self {
        static CHAIN: OnceLock<EmptyReceives> = OnceLock::new();
        *CHAIN.get_or_init(|| {
            let chain = vec![ffi::ibv_recv_wr::default(); RECEIVE_CHAIN].leak().as_mut_ptr();
            // SAFETY: both links are inside the array.
            (1..RECEIVE_CHAIN)
                .for_each(|next| unsafe { (*chain.add(next - 1)).next = chain.add(next) });
            Self(chain)
        })
    }

    fn tail(self, count: usize) -> *mut ffi::ibv_recv_wr {
        self.0.wrapping_add(RECEIVE_CHAIN - count)
    }
}

struct Channel(Handle<ffi::ibv_comp_channel>);

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel keeps its descriptor open for as long as it lives.
        unsafe { BorrowedFd::borrow_raw((*self.0.raw()).fd) }
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        // SAFETY: its one completion queue has been destroyed. If that failed because the device is
        // gone, the library still counts it and would keep the descriptor open, so we do not.
        self.0.destroy(|api, channel| unsafe {
            (*channel).refcnt = 0;
            (api.ibv_destroy_comp_channel)(channel)
        });
    }
}

struct CompletionQueue(Handle<ffi::ibv_cq>);

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        // SAFETY: its queue pair is gone, and every event was acknowledged when it was fetched.
        self.0.destroy(|api, cq| unsafe { (api.ibv_destroy_cq)(cq) });
    }
}

/// The fields are dropped in this order, after the queue pair.
pub(crate) struct Queue {
    qp: Handle<ffi::ibv_qp>,
    max_inline: usize,
    empty: EmptyReceives,
    cq: CompletionQueue,
    channel: Channel,
    _domain: Arc<ProtectionDomain>,
    id: Arc<CmId>,
}

impl Queue {
    pub(crate) fn new(
        id: &Arc<CmId>,
        device: &DeviceContext,
        domain: &Arc<ProtectionDomain>,
        (sends, receives): (u32, u32),
        vector: u32,
    ) -> Result<Self> {
        let (api, context) = (id.handle.api, device.as_ptr());
        // SAFETY: the context is open.
        let channel = Handle::new(api, unsafe { (api.ibv_create_comp_channel)(context) });
        let channel = Channel(channel.cannot("create a completion channel")?);
        rustix::fs::fcntl_setfl(&channel, rustix::fs::OFlags::NONBLOCK)
            .cannot("set a descriptor's flags")?;
        // Every request can complete, since a flush reports the unsignalled ones too.
        let entries = sends + receives;
        let bytes = entries as usize * ENTRY_BYTES;
        // SAFETY: the context and the channel are alive.
        let cq = unsafe {
            (api.ibv_create_cq)(context, entries as i32, null_mut(), channel.0.raw(), vector as i32)
        };
        let cq = Handle::new(api, cq).map(CompletionQueue);
        let cq = cq.map_err(|cause| {
            locking_error("create a completion queue with ibv_create_cq", bytes, cause)
        })?;

        let create = |max_inline_data| {
            let cap = ffi::ibv_qp_cap {
                max_send_wr: sends,
                max_recv_wr: receives,
                max_send_sge: 1,
                max_recv_sge: 1,
                max_inline_data,
            };
            let (send_cq, recv_cq, qp_type) = (cq.0.raw(), cq.0.raw(), ffi::IBV_QPT_RC);
            let mut attr =
                ffi::ibv_qp_init_attr { send_cq, recv_cq, cap, qp_type, ..Default::default() };
            // SAFETY: the id, the domain and the queue are alive. On success the id has the pair.
            unsafe {
                checked((api.rdma_create_qp)(id.handle.raw(), domain.0.raw(), &raw mut attr))?;
                Ok((Handle::new(api, (*id.handle.raw()).qp)?, attr.cap.max_inline_data as usize))
            }
        };
        let too_much = |made: &io::Result<_>| matches!(made, Err(cause) if cause.raw_os_error() == Some(libc::EINVAL));
        // The first size doubles Soft-RoCE's entries, which are most of a small connection's memory.
        let sizes = INLINE_SIZES.into_iter().skip((sends <= SHALLOW).into());
        let made = sizes.map(create).find(|made| !too_much(made));
        let (qp, max_inline) = (made
            .unwrap_or_else(|| Err(io::Error::from_raw_os_error(libc::EINVAL))))
        .map_err(|cause| {
            let error = locking_error("create a queue pair with rdma_create_qp", bytes, cause);
            // A device that has no queue pair left gives the same number.
            match (error.kind(), device.attributes()) {
                (kind @ ErrorKind::LockedMemory, Ok(limits)) => error.explained(
                    kind,
                    format_args!("or all {} queue pairs (max_qp) are in use", limits.max_qp),
                ),
                _ => error,
            }
        })?;
        Ok(Self {
            qp,
            max_inline,
            empty: EmptyReceives::get(),
            cq,
            channel,
            _domain: domain.clone(),
            id: id.clone(),
        })
    }

    pub(crate) fn max_inline(&self) -> usize {
        self.max_inline
    }

    #[inline(always)]
    pub(crate) fn post(&self, work: &Work<'_>) -> io::Result<()> {
        let mut bytes = work.local.bytes;
        let inline =
            bytes.length as usize <= self.max_inline && work.opcode != ffi::IBV_WR_RDMA_READ;
        let mut request = ffi::ibv_send_wr {
            wr_id: work.id,
            sg_list: &raw mut bytes,
            // To some hardware an entry of length 0 means 2 GiB.
            num_sge: (bytes.length > 0).into(),
            opcode: work.opcode,
            send_flags: work.flags | if inline { ffi::IBV_SEND_INLINE } else { 0 },
            imm_data: work.immediate.to_be(),
            ..Default::default()
        };
        request.wr.rdma =
            ffi::ibv_send_wr_rdma { remote_addr: work.remote.0, rkey: work.remote.1.0 };
        // SAFETY: the pair is alive, and the span is mapped while an inline post reads it.
        errno(unsafe { ffi::ibv_post_send(self.qp.raw(), &raw mut request, &mut null_mut()) })
    }

    /// Posts receives that take an immediate and no bytes. Their id is 0.
    pub(crate) fn post_empty_receives(&self, mut count: usize) -> io::Result<()> {
        while count > 0 {
            let now = count.min(RECEIVE_CHAIN);
            // SAFETY: the pair is alive, and the chain's tail is valid and only read.
            errno(unsafe {
                ffi::ibv_post_recv(self.qp.raw(), self.empty.tail(now), &mut null_mut())
            })?;
            count -= now;
        }
        Ok(())
    }

    /// Posts one receive for each id, into the span that `place` gives it.
    pub(crate) fn post_receives<'a>(
        &self,
        ids: &[u32],
        place: impl Fn(u32) -> Span<'a>,
    ) -> io::Result<()> {
        for ids in ids.chunks(RECEIVE_CHAIN) {
            let mut chain =
                MaybeUninit::<[(ffi::ibv_recv_wr, ffi::ibv_sge); RECEIVE_CHAIN]>::uninit();
            let chain = chain.as_mut_ptr().cast::<(ffi::ibv_recv_wr, ffi::ibv_sge)>();
            let mut next = null_mut();
            for (index, &id) in ids.iter().enumerate().rev() {
                let bytes = place(id).bytes;
                // SAFETY: the index is inside the array, which outlives the post.
                unsafe {
                    let (link, num_sge) = (chain.add(index), 1);
                    let request = ffi::ibv_recv_wr {
                        wr_id: id.into(),
                        next,
                        sg_list: &raw mut (*link).1,
                        num_sge,
                    };
                    link.write((request, bytes));
                    next = &raw mut (*link).0;
                }
            }
            // SAFETY: the pair is alive, and every link of the chain was written above.
            errno(unsafe { ffi::ibv_post_recv(self.qp.raw(), next, &mut null_mut()) })?;
        }
        Ok(())
    }

    /// Fills the start of `room`, and returns how much of it.
    #[inline]
    pub(crate) fn poll(&self, room: &mut [Completion]) -> io::Result<usize> {
        // SAFETY: the queue is alive, and at most `room.len()` entries are written.
        let count =
            unsafe { ffi::ibv_poll_cq(self.cq.0.raw(), room.len() as i32, room.as_mut_ptr()) };
        usize::try_from(count).map_err(|_| io::Error::from_raw_os_error(libc::EOVERFLOW))
    }

    /// Empties the channel. Providers keep their arming state here, so it is never read directly.
    pub(crate) fn take_events(&self) -> io::Result<()> {
        let (api, mut cq, mut context) = (self.qp.api, null_mut(), null_mut());
        loop {
            // SAFETY: the channel is alive, and its only queue is ours.
            match checked(unsafe {
                (api.ibv_get_cq_event)(self.channel.0.raw(), &raw mut cq, &raw mut context)
            }) {
                // SAFETY: one event was fetched from this queue.
                Ok(()) => unsafe { (api.ibv_ack_cq_events)(cq, 1) },
                Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => return Ok(()),
                Err(cause) => return Err(cause),
            }
        }
    }

    pub(crate) fn request_event(&self, solicited_only: bool) -> io::Result<()> {
        // SAFETY: the queue is alive.
        errno(unsafe { ffi::ibv_req_notify_cq(self.cq.0.raw(), solicited_only.into()) })
    }

    /// The path that a connected pair uses.
    pub(crate) fn path(&self) -> Result<ffi::ibv_qp_attr> {
        let (mut attr, mut init) = Default::default();
        let mask = ffi::IBV_QP_AV | ffi::IBV_QP_PATH_MTU;
        // SAFETY: the pair is alive, and both structs are written.
        let result = unsafe {
            (self.qp.api.ibv_query_qp)(self.qp.raw(), &raw mut attr, mask, &raw mut init)
        };
        errno(result).map(|()| attr).map_err(|cause| Error::os("query the queue pair", cause))
    }

    /// A completion status in words.
    pub(crate) fn describe(&self, status: u32) -> String {
        // SAFETY: it returns a static string for any value.
        unsafe { CStr::from_ptr((self.qp.api.ibv_wc_status_str)(status)) }.to_string_lossy().into()
    }
}

/// The completion channel.
impl AsFd for Queue {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.channel.as_fd()
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        // SAFETY: the id is alive and has this pair. The device touches no memory for it afterwards.
        self.id.handle.destroy(|api, id| unsafe { (api.rdma_destroy_qp)(id) });
    }
}
