//! Posting to a queue pair's send and receive queues.
//!
//! A request names its memory only by offsets into the [`QueueMemory`], which is freed after the queue
//! pair is destroyed. The device writes only to `PeerPages`, which no `&mut [u8]` can cover.

use std::io;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::ptr::{NonNull, null_mut};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use ringway_verbs_sys as ffi;

use super::completion::{ABORT_REASON_INDEX, WorkCompletion, WorkKind};
use super::handle::check_errno;
use super::memory::{LocalKey, MemoryRegion};
use super::qp::QueuePair;
use crate::sys::linux::pages::{OwnedPages, Pages, PeerPages};
use crate::sys::lock;

/// The most receives in one call of `ibv_post_recv`.
const RECV_CHAIN_LEN: usize = 16;

/// The memory that a connection registers once.
pub(crate) struct QueueMemory {
    /// What sends and RDMA writes read.
    pub(crate) send_ring: Pages,
    pub(crate) bounce_buffer: BounceBuffer,
    pub(crate) abort_buffers: AbortBuffers,
    /// Covers `send_ring`, `bounce_buffer` and `abort_buffers`.
    pub(crate) send_mr: MemoryRegion,
    /// The receives' buffers, one after another, or else the ring that the peer writes.
    pub(crate) recv_memory: PeerPages,
    /// The length of each receive's buffer. With 0 they all share `AbortBuffers::incoming`.
    pub(crate) recv_buffer_len: usize,
    /// Covers `recv_memory`.
    pub(crate) recv_mr: MemoryRegion,
}

/// Where RDMA reads go whose own buffer could not be registered. Its bytes can only be copied out.
pub(crate) struct BounceBuffer(pub(super) PeerPages);

impl BounceBuffer {
    pub(crate) fn new(pages: OwnedPages) -> Self {
        Self(pages.into())
    }

    /// Copies the first `to.len()` bytes.
    pub(crate) fn copy_out(&self, to: &mut [u8]) {
        self.0.copy_out(0, to);
    }
}

/// Room for the reason of an abort in each direction.
pub(crate) struct AbortBuffers {
    outgoing: Mutex<OwnedPages>,
    /// The buffer of every receive that has none of its own. Only a reason is sent with bytes to such a receive.
    incoming: PeerPages,
}

impl AbortBuffers {
    /// Gives each direction half of `pages`.
    pub(crate) fn new(pages: OwnedPages) -> Self {
        let middle = pages.len() / 2;
        let (outgoing, incoming) = pages.split_at(middle);
        Self { outgoing: Mutex::new(outgoing), incoming: incoming.into() }
    }
}

/// The opcodes that only read local memory.
#[derive(Clone, Copy)]
#[repr(u32)]
pub(crate) enum WrOpcode {
    SendWithImm = ffi::IBV_WR_SEND_WITH_IMM,
    WriteWithImm = ffi::IBV_WR_RDMA_WRITE_WITH_IMM,
    Write = ffi::IBV_WR_RDMA_WRITE,
}

/// A work request that sends bytes of the send ring.
pub(crate) struct SendWr {
    pub(crate) opcode: WrOpcode,
    pub(crate) bytes: Range<usize>,
    pub(crate) immediate: u32,
    pub(crate) is_signaled: bool,
    pub(crate) is_solicited: bool,
    /// Where an RDMA write goes.
    pub(crate) remote: ffi::ibv_send_wr_rdma,
}

pub(crate) struct WorkQueues {
    /// Declared first, so that it is destroyed before `memory` is freed.
    qp: QueuePair,
    memory: QueueMemory,
    send_key: LocalKey,
    empty_receives: EmptyReceives,
    /// Set by `Chains::new`.
    pub(super) completed_chains: OnceLock<Arc<AtomicU64>>,
}

/// The scatter-gather entry for `range` of `pages`.
///
/// # Panics
/// If `range` is not inside `pages`.
#[inline]
pub(super) fn sge(pages: &Pages, range: Range<usize>, key: LocalKey) -> ffi::ibv_sge {
    let addr = pages.start_of(&range).as_ptr().expose_provenance() as u64;
    ffi::ibv_sge { addr, length: (range.end - range.start) as u32, lkey: key.0 }
}

impl WorkQueues {
    pub(super) fn new(qp: QueuePair, memory: QueueMemory) -> Self {
        let send_key = memory.send_mr.keys().local;
        let buffer = memory.abort_buffers.incoming.pages();
        let entry = sge(buffer, 0..buffer.len(), send_key);
        let empty_receives = EmptyReceives::new(qp.tag().wr_id(WorkKind::Recv, 0), entry);
        Self { qp, send_key, memory, empty_receives, completed_chains: OnceLock::new() }
    }

    #[inline]
    pub(crate) fn queue_pair(&self) -> &QueuePair {
        &self.qp
    }

    pub(crate) fn memory(&self) -> &QueueMemory {
        &self.memory
    }

    #[inline(always)]
    pub(crate) fn post_send(&self, wr: SendWr) -> io::Result<()> {
        self.post_send_from(&self.memory.send_ring, 0, wr)
    }

    /// Sends a copy of `reason`, signaled and solicited. Its completion is `is_of_abort_reason`.
    ///
    /// # Panics
    /// If `reason` is longer than its buffer.
    #[cold]
    pub(crate) fn post_abort_reason(&self, reason: &[u8], immediate: u32) -> io::Result<()> {
        let mut buffer = lock(&self.memory.abort_buffers.outgoing);
        buffer.bytes_mut(0..reason.len()).copy_from_slice(reason);
        let wr = SendWr {
            opcode: WrOpcode::SendWithImm,
            bytes: 0..reason.len(),
            immediate,
            is_signaled: true,
            is_solicited: true,
            remote: Default::default(),
        };
        self.post_send_from(buffer.pages(), ABORT_REASON_INDEX, wr)
    }

    /// A copy of the `len` bytes that the receive with this `index` has taken, within its buffer.
    #[cold]
    pub(crate) fn copy_received(&self, index: u16, len: usize) -> Vec<u8> {
        let QueueMemory { abort_buffers, recv_memory, recv_buffer_len, .. } = &self.memory;
        let (pages, start, buffer_len) = match *recv_buffer_len {
            0 => (&abort_buffers.incoming, 0, abort_buffers.incoming.len()),
            buffer_len => (recv_memory, usize::from(index) * buffer_len, buffer_len),
        };
        let mut bytes = vec![0; len.min(buffer_len)];
        pages.copy_out(start, &mut bytes);
        bytes
    }

    /// `source` must be a part of `self.memory` that `send_mr` covers.
    #[inline(always)]
    fn post_send_from(&self, source: &Pages, index: u16, wr: SendWr) -> io::Result<()> {
        let mut send_flags = 0;
        if wr.is_signaled {
            send_flags |= ffi::IBV_SEND_SIGNALED;
        }
        if wr.is_solicited {
            send_flags |= ffi::IBV_SEND_SOLICITED;
        }
        let mut sge = sge(source, wr.bytes, self.send_key);
        if sge.length as usize <= self.qp.max_inline() {
            send_flags |= ffi::IBV_SEND_INLINE;
        }
        let mut request = ffi::ibv_send_wr {
            wr_id: self.qp.tag().wr_id(WorkKind::Send, index),
            sg_list: &raw mut sge,
            // To some hardware an entry of length 0 means 2 GiB.
            num_sge: (sge.length > 0).into(),
            opcode: wr.opcode as u32,
            send_flags,
            imm_data: wr.immediate.to_be(),
            ..Default::default()
        };
        request.wr.rdma = wr.remote;
        // SAFETY: the queue pair is alive. The request only reads, and its key covers nothing but
        // `self.memory`, which outlives it.
        check_errno(unsafe {
            ffi::ibv_post_send(self.qp.handle.raw(), &raw mut request, &mut null_mut())
        })
    }

    /// Counts `completion` if it is the success of one of our chains. It counts only once.
    pub(crate) fn handle_chain_completion(&self, completion: &mut WorkCompletion) {
        if completion.is_success()
            && completion.kind(self.qp.tag()) == Some(WorkKind::Chain)
            && let Some(completed) = self.completed_chains.get()
        {
            completion.consume();
            // Pairs with the acquire load in `Chains::collect`.
            completed.fetch_add(1, Ordering::Release);
        }
    }

    /// Posts one receive for each index. Receives with no buffer of their own all complete with the index 0.
    #[inline]
    pub(crate) fn post_receives(&self, indices: &[u16]) -> io::Result<()> {
        for indices in indices.chunks(RECV_CHAIN_LEN) {
            if self.memory.recv_buffer_len == 0 {
                // SAFETY: the chain is valid, and names only `AbortBuffers::incoming`.
                unsafe { self.post_recv_chain(self.empty_receives.last(indices.len())) }?;
            } else {
                self.post_recv_buffers(indices)?;
            }
        }
        Ok(())
    }

    fn post_recv_buffers(&self, indices: &[u16]) -> io::Result<()> {
        let len = self.memory.recv_buffer_len;
        let key = self.memory.recv_mr.keys().local;
        let mut chain = [const { (MaybeUninit::uninit(), MaybeUninit::uninit()) }; RECV_CHAIN_LEN];
        // The chain is linked from its last request to its first.
        let mut next = null_mut();
        for (&index, (request, entry)) in indices.iter().rev().zip(&mut chain) {
            let start = usize::from(index) * len;
            let sg_list =
                entry.write(sge(self.memory.recv_memory.pages(), start..start + len, key));
            let wr_id = self.qp.tag().wr_id(WorkKind::Recv, index);
            next = request.write(ffi::ibv_recv_wr { wr_id, next, sg_list, num_sge: 1 });
        }
        // SAFETY: every link was written above, and names a part of `recv_memory`.
        unsafe { self.post_recv_chain(next) }
    }

    /// # Safety
    /// `first` starts a valid chain, which names no memory but the `PeerPages` of `self.memory`.
    #[inline]
    unsafe fn post_recv_chain(&self, first: *mut ffi::ibv_recv_wr) -> io::Result<()> {
        // SAFETY: the queue pair is alive, and `self.memory` outlives it.
        check_errno(unsafe { ffi::ibv_post_recv(self.qp.handle.raw(), first, &mut null_mut()) })
    }
}

/// A chain of receives with no buffer of their own. It is linked once, so posting them writes nothing.
struct EmptyReceives(NonNull<RecvChain>);

struct RecvChain {
    requests: [ffi::ibv_recv_wr; RECV_CHAIN_LEN],
    /// The one entry that all the requests have.
    entry: ffi::ibv_sge,
}

// SAFETY: the chain is never written after it is linked.
unsafe impl Send for EmptyReceives {}
// SAFETY: as above.
unsafe impl Sync for EmptyReceives {}

impl EmptyReceives {
    fn new(wr_id: u64, entry: ffi::ibv_sge) -> Self {
        let request = ffi::ibv_recv_wr { wr_id, num_sge: 1, ..Default::default() };
        let requests = [request; RECV_CHAIN_LEN];
        let chain = Self(Box::leak(Box::new(RecvChain { requests, entry })).into());
        for count in 1..=RECV_CHAIN_LEN {
            // SAFETY: the request and the entry are inside the chain, which nobody else has yet.
            unsafe { (*chain.last(count)).sg_list = &raw mut (*chain.0.as_ptr()).entry };
        }
        for count in 2..=RECV_CHAIN_LEN {
            // SAFETY: both requests are inside the array, which nobody else has yet.
            unsafe { (*chain.last(count)).next = chain.last(count - 1) };
        }
        chain
    }

    /// The first of the chain's last `count` requests.
    #[inline]
    fn last(&self, count: usize) -> *mut ffi::ibv_recv_wr {
        assert!((1..=RECV_CHAIN_LEN).contains(&count));
        // SAFETY: the chain is alive, and the index is in bounds.
        unsafe { &raw mut (*self.0.as_ptr()).requests[RECV_CHAIN_LEN - count] }
    }
}

impl Drop for EmptyReceives {
    fn drop(&mut self) {
        // SAFETY: it is the box that `new` leaked. `ibv_post_recv` keeps no pointer into it.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}
