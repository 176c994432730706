//! A reliable-connected queue pair. Requests are posted through `WorkQueues`, which owns their memory.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use ringway_verbs_sys as ffi;

use super::cm::CmId;
use super::completion::QpTag;
use super::cq::{CompletionQueue, CqReservation, ENTRY_BYTES};
use super::device::{MELLANOX_VENDOR, SOFT_ROCE_VENDOR};
use super::handle::{VerbsHandle, check_errno, check_minus_one};
use super::memory::{ProtectionDomain, locking_error};
use crate::error::{Error, ErrorKind, Result};

// The inline sizes to ask for, until the device accepts one. All posts are multiples of 16 bytes.
/// With its headers this fills the 256 bytes that a ConnectX takes along with the doorbell.
const LARGE_INLINE: u32 = 208;
/// The limit of Broadcom's cards, and what fits the 101 bytes of an E810.
const MEDIUM_INLINE: u32 = 96;
/// The limit of an X722, and the most that fits Soft-RoCE's smallest queue entry.
const SMALL_INLINE: u32 = 48;

/// The vendors on whose devices `LARGE_INLINE` takes no more memory than `MEDIUM_INLINE`.
const LARGE_INLINE_VENDORS: [u32; 2] = [MELLANOX_VENDOR, SOFT_ROCE_VENDOR];

/// All that is posted to a send queue. Unless it is told this, mlx5 keeps 160 bytes in each entry for binding
/// a memory window, and `LARGE_INLINE` would double the send queue.
const SEND_OPERATIONS: u64 = ffi::IBV_QP_EX_WITH_RDMA_WRITE
    | ffi::IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM
    | ffi::IBV_QP_EX_WITH_SEND_WITH_IMM
    | ffi::IBV_QP_EX_WITH_RDMA_READ;

#[derive(Clone, Copy)]
pub(crate) struct QpOptions {
    pub(crate) send_depth: u32,
    pub(crate) recv_depth: u32,
    /// Skips the larger inline sizes. They double Soft-RoCE's queue entries, which are most of a small
    /// connection's memory.
    pub(crate) saves_memory: bool,
}

impl QpOptions {
    /// The entries that it needs in a completion queue. Every request can complete, since a queue pair that
    /// fails reports the unsignaled ones too.
    pub(crate) fn completion_entries(self) -> u32 {
        self.send_depth + self.recv_depth
    }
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
        let entries = options.completion_entries();
        let reservation = CqReservation::new(cq, entries)?;
        let inline_sizes = inline_sizes(id, options)?;
        let (handle, max_inline) =
            create_with_largest_inline(id, domain, cq, options, inline_sizes)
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

/// The inline sizes to try on the device of `id`, largest first.
fn inline_sizes(id: &CmId, options: QpOptions) -> Result<&'static [u32]> {
    if options.saves_memory {
        return Ok(&[SMALL_INLINE, 0]);
    }
    let limits = id.device().map(|(device, _)| device.attributes()).transpose()?;
    if limits.is_some_and(|limits| LARGE_INLINE_VENDORS.contains(&limits.vendor_id)) {
        return Ok(&[LARGE_INLINE, MEDIUM_INLINE, SMALL_INLINE, 0]);
    }
    Ok(&[MEDIUM_INLINE, SMALL_INLINE, 0])
}

/// Returns the queue pair, and the inline size that the device has granted.
///
/// Any failure may mean that the inline size is too large: librdmacm before version 33 turns every
/// `errno` into `ENOMEM`, and Broadcom's provider sets none. So only the last failure is reported.
fn create_with_largest_inline(
    id: &CmId,
    domain: &ProtectionDomain,
    cq: &CompletionQueue,
    options: QpOptions,
    inline_sizes: &[u32],
) -> io::Result<(VerbsHandle<ffi::ibv_qp>, usize)> {
    let _qp = id.lock_qp();
    let api = id.handle.api;
    let mut failure = io::Error::from_raw_os_error(0);
    for &max_inline_data in inline_sizes {
        let mut attr = ffi::ibv_qp_init_attr_ex {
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
            // With this bit alone, the call is the same as `rdma_create_qp`, which every provider has.
            comp_mask: ffi::IBV_QP_INIT_ATTR_PD,
            pd: domain.handle.raw(),
            ..Default::default()
        };
        if max_inline_data == LARGE_INLINE {
            attr.comp_mask |= ffi::IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
            attr.send_ops_flags = SEND_OPERATIONS;
        }
        // SAFETY: `errno` is this thread's own. The id, the domain and the completion queue are alive.
        let result = unsafe {
            *libc::__errno_location() = 0;
            (api.rdma_create_qp_ex)(id.handle.raw(), &raw mut attr)
        };
        match check_minus_one(result) {
            Ok(()) => {
                // SAFETY: the id is alive, and has just been given the queue pair.
                let qp = unsafe { (*id.handle.raw()).qp };
                return Ok((VerbsHandle::new(api, qp)?, attr.cap.max_inline_data as usize));
            }
            Err(cause) => failure = cause,
        }
    }
    match failure.raw_os_error() {
        Some(0) => Err(io::Error::other("the driver gave no reason")),
        _ => Err(failure),
    }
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
