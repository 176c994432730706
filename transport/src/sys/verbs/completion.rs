//! Work completions, and the tags that tell whose they are.
//!
//! Several queue pairs may share a completion queue, and a failed completion has no valid opcode. So a
//! request's `wr_id` holds its queue pair's [`QpTag`], its [`WorkKind`], and for a receive its index.

use std::collections::HashMap;
use std::ffi::CStr;
use std::hash::{BuildHasherDefault, Hasher};
use std::sync::atomic::{AtomicU64, Ordering};

use ringway_verbs_sys as ffi;

/// The low bits of a `wr_id` hold the index, and the two bits above them the kind.
const INDEX_BITS: u32 = 16;
const TAG_SHIFT: u32 = INDEX_BITS + 2;

/// The index of the send that carries an abort's reason. Other sends have 0.
pub(super) const ABORT_REASON_INDEX: u16 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum WorkKind {
    Recv = 0,
    /// A send or an RDMA write.
    Send = 1,
    Read = 2,
    /// A request of a one-sided transfer.
    Chain = 3,
}

/// Names one queue pair. It has 46 bits and is never used again in this process, so the completions of a
/// destroyed queue pair are nobody's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct QpTag(u64);

impl QpTag {
    pub(super) fn new() -> Self {
        // Only uniqueness matters, so the counter orders nothing. No queue pair has the tag 0.
        static NEXT: AtomicU64 = AtomicU64::new(1);
        Self(NEXT.fetch_add(1, Ordering::Relaxed) << TAG_SHIFT)
    }

    #[inline]
    pub(super) fn wr_id(self, kind: WorkKind, index: u16) -> u64 {
        self.0 | (kind as u64) << INDEX_BITS | u64::from(index)
    }
}

/// A map from queue pairs. No peer chooses a tag, so one multiplication is enough of a hash.
pub(crate) type QpTagMap<T> = HashMap<QpTag, T, BuildHasherDefault<QpTagHasher>>;

#[derive(Default)]
pub(crate) struct QpTagHasher(u64);

impl Hasher for QpTagHasher {
    #[inline]
    fn write_u64(&mut self, tag: u64) {
        // Fibonacci hashing: the factor is 2^64 divided by the golden ratio.
        self.0 = (tag >> TAG_SHIFT).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    }

    fn write(&mut self, _: &[u8]) {
        unreachable!("a tag is one u64");
    }

    #[inline]
    fn finish(&self) -> u64 {
        self.0
    }
}

/// Only `CompletionQueue::poll` can fill one in, so it is proof that a request has completed.
#[derive(Default)]
#[repr(transparent)]
pub(crate) struct WorkCompletion(ffi::ibv_wc);

impl WorkCompletion {
    /// The queue pair that the request was posted on.
    #[inline]
    pub(crate) fn tag(&self) -> QpTag {
        QpTag(self.0.wr_id >> TAG_SHIFT << TAG_SHIFT)
    }

    /// The kind of the request, or `None` if it was not posted on the queue pair with this `tag`.
    #[inline]
    pub(crate) fn kind(&self, tag: QpTag) -> Option<WorkKind> {
        match (self.0.wr_id ^ tag.0) >> INDEX_BITS {
            0 => Some(WorkKind::Recv),
            1 => Some(WorkKind::Send),
            2 => Some(WorkKind::Read),
            3 => Some(WorkKind::Chain),
            _ => None,
        }
    }

    /// Whether a receive of the queue pair with this `tag` has succeeded.
    #[inline]
    pub(crate) fn is_successful_recv(&self, tag: QpTag) -> bool {
        self.is_success() && (self.0.wr_id ^ tag.0) >> INDEX_BITS == WorkKind::Recv as u64
    }

    /// Makes it nobody's completion, so that it cannot be counted twice.
    pub(super) fn consume(&mut self) {
        self.0.wr_id = 0;
    }

    #[inline]
    pub(crate) fn is_success(&self) -> bool {
        self.0.status == ffi::IBV_WC_SUCCESS
    }

    /// An `IBV_WC_*` value.
    pub(crate) fn status(&self) -> u32 {
        self.0.status
    }

    /// The status in libibverbs' words.
    pub(crate) fn status_text(&self) -> String {
        let api = ffi::api().expect("loaded before any queue is made");
        // SAFETY: it returns a static string for any value.
        unsafe { CStr::from_ptr((api.ibv_wc_status_str)(self.0.status)) }.to_string_lossy().into()
    }

    /// Whether a completion of the kind `Send` is that of `WorkQueues::post_abort_reason`.
    #[inline]
    pub(crate) fn is_of_abort_reason(&self) -> bool {
        self.0.wr_id as u16 == ABORT_REASON_INDEX
    }

    /// The index that a receive was posted with.
    #[inline]
    pub(crate) fn recv_index(&self) -> u16 {
        self.0.wr_id as u16
    }

    /// How many bytes a successful receive has taken, or its RDMA write has written.
    #[inline]
    pub(crate) fn recv_len(&self) -> usize {
        self.0.byte_len as usize
    }

    /// Whether a successful receive was consumed by an RDMA write, and not by a send.
    #[inline]
    pub(crate) fn is_recv_of_write(&self) -> bool {
        self.0.opcode == ffi::IBV_WC_RECV_RDMA_WITH_IMM
    }

    /// A successful receive's immediate, in this host's byte order.
    #[inline]
    pub(crate) fn immediate(&self) -> Option<u32> {
        let has_immediate = self.0.wc_flags & ffi::IBV_WC_WITH_IMM != 0;
        has_immediate.then_some(u32::from_be(self.0.imm_data))
    }
}
