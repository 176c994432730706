//! The verbs of the data path, which the libraries do not export. Like the C header, these
//! functions call the provider through the `ops` table of the object's context. Every provider
//! fills these four slots of that table.

use libc::c_int;

use crate::{ibv_cq, ibv_qp, ibv_recv_wr, ibv_send_wr, ibv_wc};

/// Posts a chain of send requests. Returns 0, or an errno with `bad_wr` at the first one refused.
///
/// # Safety
///
/// `qp` is live and the pointers are valid. The buffers of a request that is not inline stay
/// registered and untouched until it completes.
#[inline]
pub unsafe fn ibv_post_send(
    qp: *mut ibv_qp,
    wr: *mut ibv_send_wr,
    bad_wr: *mut *mut ibv_send_wr,
) -> c_int {
    // SAFETY: a live QP has a live context with this slot filled; the caller vouches for the rest.
    unsafe { (*(*qp).context).ops.post_send.unwrap_unchecked()(qp, wr, bad_wr) }
}

/// Posts a chain of receives. Returns 0, or an errno with `bad_wr` at the first one refused.
///
/// # Safety
///
/// `qp` is live and the pointers are valid. The buffers stay registered and untouched until their
/// receive completes.
#[inline]
pub unsafe fn ibv_post_recv(
    qp: *mut ibv_qp,
    wr: *mut ibv_recv_wr,
    bad_wr: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: a live QP has a live context with this slot filled; the caller vouches for the rest.
    unsafe { (*(*qp).context).ops.post_recv.unwrap_unchecked()(qp, wr, bad_wr) }
}

/// Takes up to `num_entries` completions. Returns how many, or a negative number on failure.
///
/// # Safety
///
/// `cq` is live, and `wc` has room for `num_entries` entries.
#[inline]
pub unsafe fn ibv_poll_cq(cq: *mut ibv_cq, num_entries: c_int, wc: *mut ibv_wc) -> c_int {
    // SAFETY: a live CQ has a live context with this slot filled; the caller vouches for the rest.
    unsafe { (*(*cq).context).ops.poll_cq.unwrap_unchecked()(cq, num_entries, wc) }
}

/// Asks for one event when the next completion is added. Returns 0 or an errno.
///
/// # Safety
///
/// `cq` is live.
#[inline]
pub unsafe fn ibv_req_notify_cq(cq: *mut ibv_cq, solicited_only: c_int) -> c_int {
    // SAFETY: a live CQ has a live context with this slot filled.
    unsafe { (*(*cq).context).ops.req_notify_cq.unwrap_unchecked()(cq, solicited_only) }
}
