//! A completion queue and its completion channel. Any number of queue pairs may share it.
//!
//! Invariant: it has an entry for every slot of its queue pairs, so it cannot overrun. Soft-RoCE leaves a
//! destroyed queue pair's completions in the queue, so whoever shares a queue must poll it empty before
//! giving those entries to a new queue pair.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use ringway_verbs_sys as ffi;

use super::cm::CmId;
use super::completion::WorkCompletion;
use super::handle::{VerbsHandle, check_errno, check_minus_one};
use super::memory::locking_error;
use crate::error::{Error, ErrorContext, ErrorKind, Result};

/// About how many bytes a device locks for one queue entry. Only error messages use it.
pub(super) const ENTRY_BYTES: usize = 256;

struct CompletionChannel(VerbsHandle<ffi::ibv_comp_channel>);

impl AsFd for CompletionChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel keeps its file descriptor open for as long as it lives.
        unsafe { BorrowedFd::borrow_raw((*self.0.raw()).fd) }
    }
}

impl Drop for CompletionChannel {
    fn drop(&mut self) {
        // SAFETY: its one completion queue has been destroyed. If that failed because the device is gone,
        // libibverbs still counts the queue and would keep the file descriptor open, so the count is reset.
        self.0.destroy(|api, channel| unsafe {
            (*channel).refcnt = 0;
            (api.ibv_destroy_comp_channel)(channel)
        });
    }
}

pub(crate) struct CompletionQueue {
    pub(super) handle: VerbsHandle<ffi::ibv_cq>,
    capacity: u32,
    /// The entries that no queue pair has reserved. It is a count only, and orders nothing.
    free_entries: AtomicU32,
    channel: CompletionChannel,
    /// Only an id keeps librdmacm's device context open.
    _id: Arc<CmId>,
}

impl CompletionQueue {
    /// A queue of `capacity` entries on the device of `id`, whose events come by the interrupt `vector`.
    pub(crate) fn new(id: &Arc<CmId>, capacity: u32, vector: u32) -> Result<Arc<Self>> {
        let api = id.handle.api;
        let (device, _) = id.device().expect("the id has been given a device");
        // SAFETY: the context is open.
        let channel = unsafe { (api.ibv_create_comp_channel)(device.as_ptr()) };
        let channel = VerbsHandle::new(api, channel).cannot("create a completion channel")?;
        let channel = CompletionChannel(channel);
        rustix::fs::fcntl_setfl(&channel, rustix::fs::OFlags::NONBLOCK)
            .cannot("set a descriptor's flags")?;
        // SAFETY: the context and the channel are alive.
        let cq = unsafe {
            let channel = channel.0.raw();
            (api.ibv_create_cq)(
                device.as_ptr(),
                capacity as i32,
                null_mut(),
                channel,
                vector as i32,
            )
        };
        let handle = VerbsHandle::new(api, cq).map_err(|cause| {
            let bytes = capacity as usize * ENTRY_BYTES;
            locking_error("create a completion queue with ibv_create_cq", bytes, cause)
        })?;
        let free_entries = AtomicU32::new(capacity);
        Ok(Arc::new(Self { handle, capacity, free_entries, channel, _id: id.clone() }))
    }

    pub(crate) fn capacity(&self) -> usize {
        self.capacity as usize
    }

    /// Takes up to `batch.len()` completions, and returns them.
    #[inline]
    pub(crate) fn poll<'a>(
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

    /// Fetches and acknowledges all events in the channel. Providers update their arming state in
    /// `ibv_get_cq_event`, so the file descriptor is never read directly.
    pub(crate) fn take_events(&self) -> io::Result<()> {
        let api = self.handle.api;
        loop {
            let mut cq = null_mut();
            // SAFETY: the channel is alive, and both pointers are valid for a write.
            let result = unsafe {
                (api.ibv_get_cq_event)(self.channel.0.raw(), &raw mut cq, &mut null_mut())
            };
            match check_minus_one(result) {
                // SAFETY: one event has been fetched from the channel's only queue, which is alive.
                Ok(()) => unsafe { (api.ibv_ack_cq_events)(cq, 1) },
                Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => return Ok(()),
                Err(cause) => return Err(cause),
            }
        }
    }
}

/// The completion channel.
impl AsFd for CompletionQueue {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.channel.as_fd()
    }
}

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        // SAFETY: its queue pairs hold it alive, so they are gone. Every event has been acknowledged.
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
        self.cq.free_entries.fetch_add(self.entries, Ordering::Relaxed);
    }
}
