//! A reliable-connected queue pair. Requests are posted through `WorkQueues`, which owns their memory.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use ringway_verbs_sys as ffi;

use super::cm::CmId;
use super::completion::QpTag;
use super::cq::{CompletionQueue, CqReservation, ENTRY_BYTES};
use super::handle::{VerbsHandle, check_errno, check_minus_one};
use super::memory::{ProtectionDomain, locking_error};
use crate::error::{Error, ErrorKind, Result};

/// The inline sizes to ask for, until the device accepts one. The first fits an E810, and the second
/// an X722.
const INLINE_SIZES: [u32; 3] = [92, 44, 0];

#[derive(Clone, Copy)]
pub(crate) struct QpOptions {
    pub(crate) send_depth: u32,
    pub(crate) recv_depth: u32,
    /// Skips the largest inline size. It doubles Soft-RoCE's queue entries, which are most of a small
    /// connection's memory.
    pub(crate) saves_memory: bool,
}

pub(crate) struct QueuePair {
    pub(super) handle: VerbsHandle<ffi::ibv_qp>,
    tag: QpTag,
    max_inline: usize,
    /// Set once the device can no longer touch any memory for this queue pair.
    pub(super) is_destroyed: Arc<AtomicBool>,
    reservation: CqReservation,
    _domain: Arc<ProtectionDomain>,
    id: Arc<CmId>,
}

impl QueuePair {
    /// The queue pair of `id`, whose sends and receives both complete on `cq`.
    pub(crate) fn new(
        id: &Arc<CmId>,
        domain: &Arc<ProtectionDomain>,
        cq: &Arc<CompletionQueue>,
        options: QpOptions,
    ) -> Result<Self> {
        // Every request can complete, since a queue pair that fails reports the unsignaled ones too.
        let entries = options.send_depth + options.recv_depth;
        let reservation = CqReservation::new(cq, entries)?;
        let (handle, max_inline) = create_with_largest_inline(id, domain, cq, options)
            .map_err(|cause| creation_error(id, entries, cause))?;
        Ok(Self {
            handle,
            tag: QpTag::new(),
            max_inline,
            is_destroyed: Arc::default(),
            reservation,
            _domain: domain.clone(),
            id: id.clone(),
        })
    }

    #[inline]
    pub(crate) fn tag(&self) -> QpTag {
        self.tag
    }

    #[inline]
    pub(crate) fn max_inline(&self) -> usize {
        self.max_inline
    }

    #[inline]
    pub(crate) fn completion_queue(&self) -> &CompletionQueue {
        &self.reservation.cq
    }

    /// The path that a connected queue pair uses.
    pub(crate) fn path(&self) -> Result<ffi::ibv_qp_attr> {
        let mut attr = ffi::ibv_qp_attr::default();
        let mask = ffi::IBV_QP_AV | ffi::IBV_QP_PATH_MTU;
        let query = self.handle.api.ibv_query_qp;
        // SAFETY: the queue pair is alive, and both structs are valid for a write.
        let result =
            unsafe { query(self.handle.raw(), &raw mut attr, mask, &mut Default::default()) };
        check_errno(result).map_err(|cause| Error::os("query the queue pair", cause))?;
        Ok(attr)
    }
}

/// Returns the queue pair, and the inline size that the device has granted.
fn create_with_largest_inline(
    id: &CmId,
    domain: &ProtectionDomain,
    cq: &CompletionQueue,
    options: QpOptions,
) -> io::Result<(VerbsHandle<ffi::ibv_qp>, usize)> {
    let _qp = id.lock_qp();
    let api = id.handle.api;
    let sizes = if options.saves_memory { &INLINE_SIZES[1..] } else { &INLINE_SIZES };
    for &max_inline_data in sizes {
        let mut attr = ffi::ibv_qp_init_attr {
            send_cq: cq.handle.raw(),
            recv_cq: cq.handle.raw(),
            cap: ffi::ibv_qp_cap {
                max_send_wr: options.send_depth,
                max_recv_wr: options.recv_depth,
                max_send_sge: 1,
                max_recv_sge: 1,
                max_inline_data,
            },
            qp_type: ffi::IBV_QPT_RC,
            ..Default::default()
        };
        // SAFETY: the id, the domain and the completion queue are alive.
        let result =
            unsafe { (api.rdma_create_qp)(id.handle.raw(), domain.handle.raw(), &raw mut attr) };
        match check_minus_one(result) {
            Ok(()) => {
                // SAFETY: the id is alive, and has just been given the queue pair.
                let qp = unsafe { (*id.handle.raw()).qp };
                return Ok((VerbsHandle::new(api, qp)?, attr.cap.max_inline_data as usize));
            }
            // The inline size may be too large for this device.
            Err(cause) if cause.raw_os_error() == Some(libc::EINVAL) => {}
            Err(cause) => return Err(cause),
        }
    }
    Err(io::Error::from_raw_os_error(libc::EINVAL))
}

#[cold]
fn creation_error(id: &CmId, entries: u32, cause: io::Error) -> Error {
    let bytes = entries as usize * ENTRY_BYTES;
    let error = locking_error("create a queue pair with rdma_create_qp", bytes, cause);
    // A device that has no queue pair left gives the same `errno` as a lack of locked memory.
    if error.kind() == ErrorKind::LockedMemory
        && let Some((device, _)) = id.device()
        && let Ok(limits) = device.attributes()
    {
        let advice = format!("or all {} queue pairs (max_qp) are in use", limits.max_qp);
        return error.with_advice(ErrorKind::LockedMemory, advice);
    }
    error
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        let _no_polls = self.reservation.cq.lock_polls();
        // SAFETY: the id has this queue pair, and `handle` is not used again.
        unsafe { self.id.destroy_qp() };
        // Pairs with the acquire load in `ReadBuffers::is_busy`.
        self.is_destroyed.store(true, Ordering::Release);
    }
}
