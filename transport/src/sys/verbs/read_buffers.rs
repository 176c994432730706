//! Posting RDMA reads, and owning their buffers while the device writes them.
//!
//! Invariant: a buffer can be neither borrowed, removed nor dropped until all reads into it have completed
//! or the queue pair is destroyed. Reads complete in order, so counting their completions is enough.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use ringway_verbs_sys as ffi;

use super::completion::{QpTag, WorkCompletion, WorkKind};
use super::handle::check_errno;
use super::memory::LocalKey;
use super::qp::QueuePair;
use super::work_queues::{QueueMemory, WorkQueues, sge};
use crate::sys::linux::pages::{OwnedPages, Pages};

/// Joins a queue pair to its memory. It is the only constructor of both types, so a queue pair's reads
/// are all counted in one place.
pub(crate) fn attach_memory<B>(qp: QueuePair, memory: QueueMemory) -> (WorkQueues, ReadBuffers<B>) {
    let buffers = ReadBuffers {
        buffers: VecDeque::new(),
        tag: qp.tag(),
        posted_reads: 0,
        completed_reads: 0,
        is_qp_destroyed: qp.is_destroyed.clone(),
    };
    (WorkQueues::new(qp, memory), buffers)
}

struct ReadSlot<B> {
    buffer: B,
    /// The buffer's pages. They are kept here since `buffer` must not be touched during a read.
    pages: Option<Pages>,
    /// `ReadBuffers::posted_reads` after the last read into this buffer.
    last_read: u64,
}

/// A queue of buffers that one queue pair's reads go to.
pub(crate) struct ReadBuffers<B> {
    buffers: VecDeque<ReadSlot<B>>,
    tag: QpTag,
    posted_reads: u64,
    completed_reads: u64,
    is_qp_destroyed: Arc<AtomicBool>,
}

impl<B> ReadBuffers<B> {
    pub(crate) fn push_back(&mut self, buffer: B) {
        self.buffers.push_back(ReadSlot { buffer, pages: None, last_read: 0 });
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.buffers.len()
    }

    /// Whether the device may still write the buffer at `index`.
    fn is_busy(&self, index: usize) -> bool {
        let has_reads =
            self.buffers.get(index).is_some_and(|slot| slot.last_read > self.completed_reads);
        // Pairs with the release store in `QueuePair::drop`.
        has_reads && !self.is_qp_destroyed.load(Ordering::Acquire)
    }

    /// The buffer at `index`, unless the device may still write it.
    pub(crate) fn get_mut(&mut self, index: usize) -> Option<&mut B> {
        if self.is_busy(index) {
            return None;
        }
        self.buffers.get_mut(index).map(|slot| &mut slot.buffer)
    }

    /// Removes the buffer at `index`, unless the device may still write it.
    pub(crate) fn remove(&mut self, index: usize) -> Option<B> {
        if self.is_busy(index) {
            return None;
        }
        self.buffers.remove(index).map(|slot| slot.buffer)
    }

    /// Posts a signaled read into `bytes` of the buffer at `index`, which is registered under `key`.
    pub(crate) fn post_read(
        &mut self,
        queues: &WorkQueues,
        index: usize,
        bytes: Range<usize>,
        key: LocalKey,
        source: ffi::ibv_send_wr_rdma,
    ) -> io::Result<()>
    where
        // A borrow would end when `drop` leaks the buffer, though the device may still write it.
        B: AsMut<OwnedPages> + 'static,
    {
        let is_busy = self.is_busy(index);
        let slot = &mut self.buffers[index];
        let pages = match &mut slot.pages {
            Some(pages) if is_busy => pages,
            pages => pages.insert(slot.buffer.as_mut().pages().clone()),
        };
        let target = sge(pages, bytes, key);
        slot.last_read = self.posted_reads + 1;
        // SAFETY: the buffer has exclusive access to the pages, and with `last_read` set it stays here
        // untouched until this read has completed.
        unsafe { self.post(queues, target, source) }
    }

    /// Posts a signaled read into the first `len` bytes of the bounce buffer.
    pub(crate) fn post_bounce_read(
        &mut self,
        queues: &WorkQueues,
        len: usize,
        source: ffi::ibv_send_wr_rdma,
    ) -> io::Result<()> {
        let memory = queues.memory();
        let target = sge(memory.bounce_buffer.0.pages(), 0..len, memory.send_mr.keys().local);
        // SAFETY: the bounce buffer is never borrowed, and outlives the queue pair.
        unsafe { self.post(queues, target, source) }
    }

    /// # Safety
    /// Until the read has completed, `target` must stay mapped, and no `&mut [u8]` may cover it.
    unsafe fn post(
        &mut self,
        queues: &WorkQueues,
        mut target: ffi::ibv_sge,
        source: ffi::ibv_send_wr_rdma,
    ) -> io::Result<()> {
        let qp = queues.queue_pair();
        assert_eq!(qp.tag(), self.tag, "the work queues of another queue pair");
        // To some hardware an entry of length 0 means 2 GiB.
        assert!(target.length > 0, "an empty read");
        let mut request = ffi::ibv_send_wr {
            wr_id: self.tag.wr_id(WorkKind::Read, 0),
            sg_list: &raw mut target,
            num_sge: 1,
            opcode: ffi::IBV_WR_RDMA_READ,
            send_flags: ffi::IBV_SEND_SIGNALED,
            ..Default::default()
        };
        request.wr.rdma = source;
        // A post that fails counts too, since Soft-RoCE may leave such a request in the queue.
        self.posted_reads += 1;
        // SAFETY: the queue pair is alive, and the caller vouches for the target.
        check_errno(unsafe {
            ffi::ibv_post_send(qp.handle.raw(), &raw mut request, &mut null_mut())
        })
    }

    /// Counts `completion` if it is the success of one of our reads. It counts only once.
    pub(crate) fn handle_completion(&mut self, completion: &mut WorkCompletion) {
        if completion.is_success() && completion.kind(self.tag) == Some(WorkKind::Read) {
            completion.consume();
            self.completed_reads += 1;
        }
    }
}

impl<B> Drop for ReadBuffers<B> {
    fn drop(&mut self) {
        // An owner that destroys the queue pair first never leaks.
        if (0..self.buffers.len()).any(|index| self.is_busy(index)) {
            std::mem::forget(std::mem::take(&mut self.buffers));
        }
    }
}
