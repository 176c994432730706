//! A completion queue. Any number of queue pairs may share it.
//!
//! Invariant: it has an entry for every slot of its queue pairs, so it cannot overrun. Soft-RoCE leaves a
//! destroyed queue pair's completions in the queue, so its entries become free only in `reclaim_entries`.

use std::io;
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use ringway_verbs_sys as ffi;

use super::channel::CompletionChannel;
use super::completion::WorkCompletion;
use super::handle::{VerbsHandle, check_errno};
use super::memory::locking_error;
use crate::error::{Error, ErrorKind, Result};

/// About how many bytes a device locks for one queue entry. Only error messages use it.
pub(super) const ENTRY_BYTES: usize = 256;

/// Room for the completions that one call of `ibv_poll_cq` takes.
pub(crate) type PollBatch = [WorkCompletion; 16];

pub(crate) struct CompletionQueue {
    pub(super) handle: VerbsHandle<ffi::ibv_cq>,
    /// This and `free_entries` are counts only, and order nothing.
    capacity: AtomicU32,
    /// The entries that a queue pair may reserve.
    free_entries: AtomicU32,
    /// The entries of destroyed queue pairs, which may still hold their completions.
    retired_entries: AtomicU32,
    channel: Arc<CompletionChannel>,
}

impl CompletionQueue {
    /// A queue of `capacity` entries, whose events come to `channel` by the interrupt `vector`.
    pub(crate) fn new(
        channel: &Arc<CompletionChannel>,
        capacity: u32,
        vector: u32,
    ) -> Result<Arc<Self>> {
        let api = channel.handle.api;
        // SAFETY: the channel is alive, and keeps its context open.
        let cq = unsafe {
            let channel = channel.handle.raw();
            let context = (*channel).context;
            (api.ibv_create_cq)(context, capacity as i32, null_mut(), channel, vector as i32)
        };
        let handle = VerbsHandle::new(api, cq).map_err(|cause| {
            let bytes = capacity as usize * ENTRY_BYTES;
            locking_error("create a completion queue with ibv_create_cq", bytes, cause)
        })?;
        Ok(Arc::new(Self {
            handle,
            capacity: AtomicU32::new(capacity),
            free_entries: AtomicU32::new(capacity),
            retired_entries: AtomicU32::new(0),
            channel: channel.clone(),
        }))
    }

    pub(crate) fn channel(&self) -> &CompletionChannel {
        &self.channel
    }

    #[inline]
    pub(crate) fn capacity(&self) -> u32 {
        self.capacity.load(Ordering::Relaxed)
    }

    pub(crate) fn free_entries(&self) -> u32 {
        self.free_entries.load(Ordering::Relaxed)
    }

    /// Enlarges the queue to `capacity` entries, and keeps the completions in it. After an error the queue
    /// is as it was. Two threads must not call this at once.
    pub(crate) fn grow(&self, capacity: u32) -> io::Result<()> {
        let added = capacity.checked_sub(self.capacity()).expect("a queue never shrinks");
        // SAFETY: the queue is alive.
        check_errno(unsafe {
            (self.handle.api.ibv_resize_cq)(self.handle.raw(), capacity as i32)
        })?;
        self.capacity.store(capacity, Ordering::Relaxed);
        self.free_entries.fetch_add(added, Ordering::Relaxed);
        Ok(())
    }

    /// Passes to `handle`, batch by batch, at least the completions that the queue has now. It is called
    /// at least once, unless polling fails.
    #[inline(always)]
    pub(crate) fn drain(
        &self,
        batch: &mut PollBatch,
        mut handle: impl FnMut(&mut [WorkCompletion]),
    ) -> io::Result<()> {
        // A busy peer could keep the queue from ever being empty. One queue's worth is enough: any later
        // completion was added after the last arming, and so has raised an event.
        let mut remaining = self.capacity() as usize;
        loop {
            let completions = self.poll(batch)?;
            let count = completions.len();
            handle(completions);
            if count < batch.len() || remaining <= count {
                return Ok(());
            }
            remaining -= count;
        }
    }

    /// Like `drain`, and then frees the entries of the queue pairs that were destroyed before the call.
    pub(crate) fn reclaim_entries(
        &self,
        batch: &mut PollBatch,
        handle: impl FnMut(&mut [WorkCompletion]),
    ) -> io::Result<()> {
        // Pairs with the release in `CqReservation::drop`.
        let retired = self.retired_entries.swap(0, Ordering::Acquire);
        self.drain(batch, handle)?;
        self.free_entries.fetch_add(retired, Ordering::Relaxed);
        Ok(())
    }

    /// Takes up to `batch.len()` completions, and returns them.
    #[inline]
    pub(super) fn poll<'a>(
        &self,
        batch: &'a mut [WorkCompletion],
    ) -> io::Result<&'a mut [WorkCompletion]> {
        // SAFETY: the queue is alive, a `WorkCompletion` is an `ibv_wc`, and at most `batch.len()` of
        // them are written.
        let count = unsafe {
            ffi::ibv_poll_cq(self.handle.raw(), batch.len() as i32, batch.as_mut_ptr().cast())
        };
        // A negative count, which reports an overrun, is out of range too.
        batch.get_mut(..count as usize).ok_or_else(|| io::Error::from_raw_os_error(libc::EOVERFLOW))
    }

    /// Asks for one event on the channel when the next completion is added.
    pub(crate) fn arm(&self, solicited_only: bool) -> io::Result<()> {
        // SAFETY: the queue is alive.
        check_errno(unsafe { ffi::ibv_req_notify_cq(self.handle.raw(), solicited_only.into()) })
    }
}

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        // SAFETY: its queue pairs hold it alive, so they are gone. Every event is acknowledged at once.
        self.handle.destroy(|api, cq| unsafe { (api.ibv_destroy_cq)(cq) });
    }
}

/// One queue pair's entries in a completion queue.
pub(super) struct CqReservation {
    pub(super) cq: Arc<CompletionQueue>,
    entries: u32,
}

impl CqReservation {
    pub(super) fn new(cq: &Arc<CompletionQueue>, entries: u32) -> Result<Self> {
        let reserve = |free: u32| free.checked_sub(entries);
        match cq.free_entries.fetch_update(Ordering::Relaxed, Ordering::Relaxed, reserve) {
            Ok(_) => Ok(Self { cq: cq.clone(), entries }),
            Err(free) => {
                let text =
                    format!("the completion queue has {free} entries left, and not {entries}");
                Err(Error::new(ErrorKind::ResourceLimit, text))
            }
        }
    }
}

impl Drop for CqReservation {
    fn drop(&mut self) {
        // Pairs with the acquire in `reclaim_entries`.
        self.cq.retired_entries.fetch_add(self.entries, Ordering::Release);
    }
}
