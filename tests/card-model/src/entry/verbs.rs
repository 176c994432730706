//! The functions of libibverbs.

use libc::{c_char, c_int, c_uint, c_void};
use ringway_verbs_sys::*;

use super::call::{
    array, call, call_once_acked, errno_or_zero, list_or_null, minus_one_or_zero, pointer_or_null,
    with_errno,
};
use crate::event_queue::wait_for;
use crate::objects::table::ObjectKind;
use crate::ops::SendRequest;
use crate::raw::{Handle, Span, Spans, VerbResult};
use crate::world::{World, world};

/// The verbs that `verbs.h` defines inline, and calls through the context.
pub(crate) fn context_ops() -> ibv_context_ops {
    ibv_context_ops {
        poll_cq: Some(poll_cq),
        req_notify_cq: Some(req_notify_cq),
        post_send: Some(post_send),
        post_recv: Some(post_recv),
        ..Default::default()
    }
}

pub(super) unsafe extern "C" fn ibv_get_device_list(count: *mut c_int) -> *mut *mut ibv_device {
    // SAFETY: the caller passes null or somewhere to put the count.
    unsafe { list_or_null(call(World::list_devices), count) }
}

pub(super) extern "C" fn ibv_free_device_list(list: *mut *mut ibv_device) {
    let _ = world().free_list(list as Handle);
}

pub(super) extern "C" fn ibv_get_device_name(device: *mut ibv_device) -> *const c_char {
    device.wrapping_byte_add(std::mem::offset_of!(ibv_device, name)).cast()
}

pub(super) extern "C" fn ibv_get_device_guid(device: *mut ibv_device) -> u64 {
    world().device_guid(device as Handle)
}

pub(super) extern "C" fn ibv_open_device(device: *mut ibv_device) -> *mut ibv_context {
    pointer_or_null(call(|world| world.open_device(device as Handle)))
}

pub(super) extern "C" fn ibv_close_device(context: *mut ibv_context) -> c_int {
    minus_one_or_zero(call(|world| world.close_device(context as Handle)))
}

pub(super) unsafe extern "C" fn ibv_query_device(
    context: *mut ibv_context,
    out: *mut ibv_device_attr,
) -> c_int {
    let attr = call(|world| world.query_device(context as Handle));
    // SAFETY: the caller passes somewhere to put the result.
    errno_or_zero(attr.map(|attr| unsafe { out.write(attr) }))
}

pub(super) unsafe extern "C" fn ibv_query_port(
    context: *mut ibv_context,
    port: u8,
    out: *mut ibv_port_attr,
) -> c_int {
    let attr = call(|world| world.query_port(context as Handle, port));
    // The function that libibverbs exports does not write the later fields.
    let bytes = std::mem::offset_of!(ibv_port_attr, port_cap_flags2);
    // SAFETY: the caller passes somewhere to put the result.
    errno_or_zero(
        attr.map(|attr| unsafe { out.cast::<u8>().copy_from((&raw const attr).cast(), bytes) }),
    )
}

pub(super) unsafe extern "C" fn ibv_query_gid(
    context: *mut ibv_context,
    port: u8,
    index: c_int,
    out: *mut ibv_gid,
) -> c_int {
    let entry = call(|world| {
        world.query_gid("ibv_query_gid", context as Handle, port.into(), index as u32)
    });
    // SAFETY: the caller passes somewhere to put the result.
    minus_one_or_zero(entry.map(|entry| unsafe { out.write(entry.unwrap_or_default().gid) }))
}

pub(super) unsafe extern "C" fn _ibv_query_gid_ex(
    context: *mut ibv_context,
    port: u32,
    index: u32,
    out: *mut ibv_gid_entry,
    flags: u32,
    size: usize,
) -> c_int {
    if flags != 0 || size < size_of::<ibv_gid_entry>() {
        return libc::EINVAL;
    }
    let entry = call(|world| {
        world.query_gid("_ibv_query_gid_ex", context as Handle, port, index)?.ok_or(libc::ENODATA)
    });
    // SAFETY: the caller passes somewhere to put the result.
    errno_or_zero(entry.map(|entry| unsafe { out.write(entry) }))
}

pub(super) extern "C" fn ibv_alloc_pd(context: *mut ibv_context) -> *mut ibv_pd {
    pointer_or_null(call(|world| world.alloc_pd(context as Handle)))
}

pub(super) extern "C" fn ibv_dealloc_pd(pd: *mut ibv_pd) -> c_int {
    errno_or_zero(call(|world| world.dealloc_pd(pd as Handle)))
}

pub(super) extern "C" fn ibv_reg_mr(
    pd: *mut ibv_pd,
    address: *mut c_void,
    length: usize,
    access: c_int,
) -> *mut ibv_mr {
    pointer_or_null(call(|world| world.reg_mr(pd as Handle, address as usize, length, access)))
}

/// It counts as a call of `ibv_reg_mr`, and fails when a test makes that verb fail.
pub(super) extern "C" fn ibv_reg_mr_iova2(
    pd: *mut ibv_pd,
    address: *mut c_void,
    length: usize,
    iova: u64,
    access: c_uint,
) -> *mut ibv_mr {
    assert_eq!(iova, address as u64, "the model addresses a region only as the process does");
    ibv_reg_mr(pd, address, length, access as c_int)
}

pub(super) extern "C" fn ibv_dereg_mr(mr: *mut ibv_mr) -> c_int {
    errno_or_zero(call(|world| world.dereg_mr(mr as Handle)))
}

pub(super) extern "C" fn ibv_create_comp_channel(
    context: *mut ibv_context,
) -> *mut ibv_comp_channel {
    pointer_or_null(call(|world| world.create_comp_channel(context as Handle)))
}

pub(super) extern "C" fn ibv_destroy_comp_channel(channel: *mut ibv_comp_channel) -> c_int {
    errno_or_zero(call(|world| world.destroy_comp_channel(channel as Handle)))
}

pub(super) extern "C" fn ibv_create_cq(
    context: *mut ibv_context,
    cqe: c_int,
    cq_context: *mut c_void,
    channel: *mut ibv_comp_channel,
    vector: c_int,
) -> *mut ibv_cq {
    let attr = ibv_cq { context, channel, cq_context, cqe, ..Default::default() };
    pointer_or_null(call(|world| world.create_cq(attr, vector)))
}

pub(super) extern "C" fn ibv_resize_cq(cq: *mut ibv_cq, cqe: c_int) -> c_int {
    errno_or_zero(call(|world| world.resize_cq(cq as Handle, cqe)))
}

pub(super) extern "C" fn ibv_destroy_cq(cq: *mut ibv_cq) -> c_int {
    errno_or_zero(call_once_acked(cq as Handle, |world| world.destroy_cq(cq as Handle)))
}

pub(super) unsafe extern "C" fn ibv_get_cq_event(
    channel: *mut ibv_comp_channel,
    cq_out: *mut *mut ibv_cq,
    cq_context_out: *mut *mut c_void,
) -> c_int {
    let event = with_errno(wait_for(|| world().fetch_cq_event(channel as Handle)));
    // SAFETY: the caller passes somewhere to put the result.
    minus_one_or_zero(event.map(|(cq, cq_context)| unsafe {
        cq_out.write(cq as _);
        cq_context_out.write(cq_context as _);
    }))
}

pub(super) extern "C" fn ibv_ack_cq_events(cq: *mut ibv_cq, count: c_uint) {
    let _ = world().ack_cq_events(cq as Handle, count);
}

pub(super) unsafe extern "C" fn ibv_query_qp(
    qp: *mut ibv_qp,
    attr_out: *mut ibv_qp_attr,
    _mask: c_int,
    init_out: *mut ibv_qp_init_attr,
) -> c_int {
    let answer = call(|world| world.query_qp(qp as Handle));
    // SAFETY: the caller passes somewhere to put the result.
    errno_or_zero(answer.map(|(attr, init)| unsafe {
        attr_out.write(attr);
        init_out.write(init);
    }))
}

pub(super) unsafe extern "C" fn ibv_modify_qp(
    qp: *mut ibv_qp,
    attr: *mut ibv_qp_attr,
    mask: c_int,
) -> c_int {
    // SAFETY: the caller passes valid attributes.
    let attr = unsafe { &*attr };
    errno_or_zero(call(|world| world.modify_qp(qp as Handle, attr, mask)))
}

pub(super) unsafe extern "C" fn ibv_get_async_event(
    context: *mut ibv_context,
    out: *mut ibv_async_event,
) -> c_int {
    let event = with_errno(wait_for(|| world().fetch_async_event(context as Handle)));
    minus_one_or_zero(event.map(|(event_type, element)| {
        let mut event = ibv_async_event { event_type, ..Default::default() };
        if names_an_object(event_type) {
            event.element.qp = element as _;
        } else {
            event.element.port_num = element as c_int;
        }
        // SAFETY: the caller passes somewhere to put the result.
        unsafe { out.write(event) };
    }))
}

pub(super) unsafe extern "C" fn ibv_ack_async_event(event: *mut ibv_async_event) {
    // SAFETY: the caller passes an event that it fetched, whose type says which member is set.
    unsafe {
        if names_an_object((*event).event_type) {
            world().ack_async_event((*event).element.qp as Handle);
        }
    }
}

pub(super) extern "C" fn ibv_fork_init() -> c_int {
    errno_or_zero(call(|world| world.count_call_on_thread("ibv_fork_init")))
}

pub(super) extern "C" fn ibv_is_fork_initialized() -> c_uint {
    IBV_FORK_UNNEEDED
}

pub(super) extern "C" fn ibv_wc_status_str(status: c_uint) -> *const c_char {
    let text = match status {
        IBV_WC_SUCCESS => c"success",
        IBV_WC_LOC_LEN_ERR => c"local length error",
        IBV_WC_LOC_PROT_ERR => c"local protection error",
        IBV_WC_WR_FLUSH_ERR => c"request flushed",
        IBV_WC_REM_INV_REQ_ERR => c"remote invalid request error",
        IBV_WC_REM_ACCESS_ERR => c"remote access error",
        IBV_WC_REM_OP_ERR => c"remote operation error",
        IBV_WC_RETRY_EXC_ERR => c"transport retries exceeded",
        IBV_WC_RNR_RETRY_EXC_ERR => c"receiver-not-ready retries exceeded",
        _ => c"unknown",
    };
    text.as_ptr()
}

/// Whether an asynchronous event of this type is about a QP or a CQ, and not about a port or the
/// device.
fn names_an_object(event_type: c_uint) -> bool {
    event_type <= IBV_EVENT_PATH_MIG_ERR
}

unsafe extern "C" fn poll_cq(cq: *mut ibv_cq, max_entries: c_int, out: *mut ibv_wc) -> c_int {
    // SAFETY: the caller passes room for `max_entries` completions.
    let take = |index, wc| unsafe { out.add(index).write(wc) };
    call(|world| world.poll_cq(cq as Handle, max_entries.max(0) as usize, take))
        .map_or_else(|errno| -errno, |n| n as c_int)
}

extern "C" fn req_notify_cq(cq: *mut ibv_cq, solicited_only: c_int) -> c_int {
    errno_or_zero(call(|world| world.arm_cq(cq as Handle, solicited_only != 0)))
}

/// Posts a linked list of work requests, up to the first one that is refused. `post` returns the
/// next request.
///
/// # Safety
///
/// The list is valid, and `bad_wr` is writable.
unsafe fn post_chain<Wr>(
    verb: &'static str,
    qp: Handle,
    (mut next, bad_wr): (*mut Wr, *mut *mut Wr),
    post: impl Fn(&mut World, &Wr) -> VerbResult<*mut Wr>,
    finish: fn(&mut World, Handle),
) -> c_int {
    let result = call(|world| {
        world.begin_verb(verb, qp, ObjectKind::Qp)?;
        let mut result = Ok(());
        while !next.is_null() && result.is_ok() {
            // SAFETY: the caller guarantees that the list is valid.
            match post(world, unsafe { &*next }) {
                Ok(following) => next = following,
                Err(errno) => result = Err(errno),
            }
        }
        finish(world, qp);
        result
    });
    if result.is_err() {
        // SAFETY: the caller guarantees that `bad_wr` is writable.
        unsafe { bad_wr.write(next) };
    }
    errno_or_zero(result)
}

unsafe extern "C" fn post_send(
    qp: *mut ibv_qp,
    first: *mut ibv_send_wr,
    bad_wr: *mut *mut ibv_send_wr,
) -> c_int {
    let post = |world: &mut World, wr: &ibv_send_wr| {
        // SAFETY: the caller passes valid lists, and any bits are a valid address and key.
        let (sg_list, remote) =
            unsafe { (array(wr.sg_list, wr.num_sge.max(0) as usize), wr.wr.rdma) };
        let mut inline = Spans::new();
        if wr.send_flags & IBV_SEND_INLINE != 0 {
            // SAFETY: inline bytes are valid during the call, which the spans do not outlive.
            inline.extend(
                sg_list
                    .iter()
                    .map(|entry| unsafe { Span::new(entry.addr as usize, entry.length as usize) }),
            );
        }
        world.post_send(qp as Handle, &SendRequest { wr, remote, sg_list, inline: &inline })?;
        Ok(wr.next)
    };
    // SAFETY: these are the caller's obligations too.
    unsafe { post_chain("ibv_post_send", qp as Handle, (first, bad_wr), post, World::sends_posted) }
}

unsafe extern "C" fn post_recv(
    qp: *mut ibv_qp,
    first: *mut ibv_recv_wr,
    bad_wr: *mut *mut ibv_recv_wr,
) -> c_int {
    let post = |world: &mut World, wr: &ibv_recv_wr| {
        // SAFETY: the caller passes valid lists.
        let sg_list = unsafe { array(wr.sg_list, wr.num_sge.max(0) as usize) };
        world.post_recv(qp as Handle, wr.wr_id, sg_list).map(|()| wr.next)
    };
    // SAFETY: these are the caller's obligations too.
    unsafe {
        post_chain("ibv_post_recv", qp as Handle, (first, bad_wr), post, World::receives_posted)
    }
}
