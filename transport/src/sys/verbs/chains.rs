//! Posting the RDMA reads and writes of one-sided transfers. Each doorbell takes a *chain* of requests, of
//! which only the last is signaled.
//!
//! Invariant: the local bytes of a chain stay held until it has completed or the queue pair is destroyed.
//! Chains complete in order, so counting their completions is enough.

use std::collections::VecDeque;
use std::io;
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use ringway_verbs_sys as ffi;

use super::completion::{QpTag, WorkKind};
use super::handle::check_errno;
use super::memory::LocalKey;
use super::work_queues::WorkQueues;
use crate::sys::region::{Cursor, Hold, PairLimits, Span, for_each_pair};

/// The most requests in a chain. With default settings the send queue sets a lower limit: half of its depth.
pub(crate) const MAX_CHAIN_LEN: usize = 96;
/// The most bytes in a chain. Every device takes a request of this length, and a slow link still gives
/// completions often enough to count as alive.
const MAX_CHAIN_BYTES: usize = 4 << 20;

#[derive(Clone, Copy, Default)]
struct Request {
    wr: ffi::ibv_send_wr,
    sge: ffi::ibv_sge,
}

/// What all requests of a transfer have in common.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct CommonFields {
    opcode: u32,
    lkey: u32,
    rkey: u32,
}

/// What is left of a transfer. It is a read if `local` is writable, and else a write.
pub(crate) struct ChainSource<'a> {
    pub(crate) local: &'a mut Span,
    pub(crate) local_key: LocalKey,
    pub(crate) remote: &'a mut Cursor,
    /// The first byte of the peer's region.
    pub(crate) remote_start: ffi::ibv_send_wr_rdma,
}

/// One queue pair's chains.
pub(crate) struct Chains {
    /// They are linked once, so a post writes only what differs between requests.
    requests: NonNull<[Request; MAX_CHAIN_LEN]>,
    /// What the first `common_len` of them have in common.
    common: CommonFields,
    common_len: usize,
    /// The hold of each chain that has been posted and not collected, oldest first.
    in_flight: VecDeque<Arc<Hold>>,
    collected: u64,
    completed: Arc<AtomicU64>,
    is_qp_destroyed: Arc<AtomicBool>,
    tag: QpTag,
    /// The most bytes in the last request of a read.
    max_last_read_len: usize,
}

// SAFETY: `requests` is a box of this value's own, and its pointers lead only into itself.
unsafe impl Send for Chains {}

impl Chains {
    /// # Panics
    /// If `queues` have had their chains before.
    pub(crate) fn new(queues: &WorkQueues, max_last_read_len: usize) -> Self {
        let completed = Arc::<AtomicU64>::default();
        queues.completed_chains.set(completed.clone()).expect("one counter for a queue pair");
        let qp = queues.queue_pair();
        let mut request = Request::default();
        request.wr.wr_id = qp.tag().wr_id(WorkKind::Chain, 0);
        request.wr.num_sge = 1;
        let requests = NonNull::from(Box::leak(Box::new([request; MAX_CHAIN_LEN])));
        let first = requests.as_ptr().cast::<Request>();
        for index in 0..MAX_CHAIN_LEN {
            // SAFETY: the request is inside the array, which nobody else has yet. The last link is never
            // followed, since `post` cuts the chain.
            unsafe {
                let request = first.add(index);
                (*request).wr.sg_list = &raw mut (*request).sge;
                (*request).wr.next = next_of(request);
            }
        }
        Self {
            requests,
            common: CommonFields::default(),
            common_len: 0,
            in_flight: VecDeque::new(),
            collected: 0,
            completed,
            is_qp_destroyed: qp.is_destroyed.clone(),
            tag: qp.tag(),
            max_last_read_len,
        }
    }

    /// Posts the next bytes of `source` in one to `max_requests` requests. Returns how many those are, even
    /// if the post fails, since the device may have taken some.
    pub(crate) fn post(
        &mut self,
        queues: &WorkQueues,
        mut source: ChainSource<'_>,
        max_requests: usize,
    ) -> (usize, io::Result<()>) {
        let qp = queues.queue_pair();
        assert_eq!(qp.tag(), self.tag, "the work queues of another queue pair");
        let count = self.fill(&mut source, max_requests.min(MAX_CHAIN_LEN));
        assert!(count > 0, "an empty chain");
        self.in_flight.push_back(source.local.hold().clone());
        let first = self.requests.as_ptr().cast::<Request>();
        // SAFETY: the queue pair is alive, and the chain lies inside the array. It names only bytes of the
        // hold that has just been queued, and writes them only if that hold allows it.
        let result = unsafe {
            let last = first.add(count - 1);
            (*last).wr.next = null_mut();
            (*last).wr.send_flags = ffi::IBV_SEND_SIGNALED;
            let result = ffi::ibv_post_send(qp.handle.raw(), &raw mut (*first).wr, &mut null_mut());
            (*last).wr.next = next_of(last);
            (*last).wr.send_flags = 0;
            result
        };
        (count, check_errno(result))
    }

    /// Writes up to `max_requests` requests, and returns how many.
    fn fill(&mut self, source: &mut ChainSource<'_>, max_requests: usize) -> usize {
        let is_read = source.local.is_writable();
        let opcode = if is_read { ffi::IBV_WR_RDMA_READ } else { ffi::IBV_WR_RDMA_WRITE };
        let max_last_len = if is_read { self.max_last_read_len } else { usize::MAX };
        let ffi::ibv_send_wr_rdma { remote_addr, rkey } = source.remote_start;
        let common = CommonFields { opcode, lkey: source.local_key.0, rkey };
        let (pages, local) = source.local.pages_and_cursor();
        let local_addr = pages.address();
        let mut request = self.requests.as_ptr().cast::<Request>();
        let mut count = 0;
        loop {
            let remaining = local.remaining();
            let is_split = remaining > max_last_len;
            let bytes = if is_split { remaining - max_last_len } else { remaining };
            let limits =
                PairLimits { pairs: max_requests - count, bytes: bytes.min(MAX_CHAIN_BYTES) };
            count += for_each_pair(local, source.remote, limits, |here, there, len| {
                // The peer chose its address, so the sum may wrap. Its device then refuses the request.
                let remote_addr = remote_addr.wrapping_add(there as u64);
                // SAFETY: this runs `max_requests` times at most, so `request` is inside the array.
                unsafe {
                    (*request).sge.addr = local_addr + here as u64;
                    (*request).sge.length = len as u32;
                    (*request).wr.wr.rdma.remote_addr = remote_addr;
                    request = request.add(1);
                }
            });
            let is_only_the_last_left = is_split && local.remaining() == max_last_len;
            if !is_only_the_last_left {
                self.set_common(common, count);
                return count;
            }
        }
    }

    /// Writes `common` to those of the first `count` requests that lack it.
    fn set_common(&mut self, common: CommonFields, count: usize) {
        if self.common != common {
            self.common = common;
            self.common_len = 0;
        }
        for index in self.common_len..count.min(MAX_CHAIN_LEN) {
            // SAFETY: the request is inside the array.
            unsafe {
                let request = self.requests.as_ptr().cast::<Request>().add(index);
                (*request).sge.lkey = common.lkey;
                (*request).wr.opcode = common.opcode;
                (*request).wr.wr.rdma.rkey = common.rkey;
            }
        }
        self.common_len = self.common_len.max(count);
    }

    /// Releases the oldest chain and returns true, if it has completed.
    pub(crate) fn collect(&mut self) -> bool {
        // Pairs with the release in `WorkQueues::handle_chain_completion`.
        let has_completed = self.completed.load(Ordering::Acquire) > self.collected;
        if has_completed {
            self.collected += 1;
            self.in_flight.pop_front();
        }
        has_completed
    }

    /// Whether the device can no longer touch any memory for this queue pair.
    pub(crate) fn is_qp_destroyed(&self) -> bool {
        // Pairs with the release store in `QueuePair::drop`.
        self.is_qp_destroyed.load(Ordering::Acquire)
    }
}

/// The link from `request` to the one after it in the array.
fn next_of(request: *mut Request) -> *mut ffi::ibv_send_wr {
    request.wrapping_add(1).wrapping_byte_add(std::mem::offset_of!(Request, wr)).cast()
}

impl Drop for Chains {
    fn drop(&mut self) {
        // An owner that waits for its chains, or for the queue pair's end, never leaks.
        if !self.in_flight.is_empty() && !self.is_qp_destroyed() {
            std::mem::forget(std::mem::take(&mut self.in_flight));
        }
        // SAFETY: it is the box that `new` leaked. `ibv_post_send` keeps no pointer into it.
        drop(unsafe { Box::from_raw(self.requests.as_ptr()) });
    }
}
