//! The functions of librdmacm.

use std::net::SocketAddr;
use std::time::Duration;

use libc::{c_int, c_uint, c_void, sockaddr};
use ringway_verbs_sys::*;

use super::call::{
    array, call, call_once_acked, list_or_null, minus_one_or_zero, pointer_or_null, with_errno,
};
use crate::event_queue::wait_for;
use crate::objects::cm::ConnParam;
use crate::raw::Handle;
use crate::world::{World, world};

/// Reads an IP address. `None` for null and for any other family.
///
/// # Safety
///
/// `address` is null, or as long as its family says.
unsafe fn socket_address(address: *const sockaddr) -> Option<SocketAddr> {
    // SAFETY: the caller guarantees that `address` is readable, and the storage holds any address.
    unsafe {
        let size = match c_int::from(address.as_ref()?.sa_family) {
            libc::AF_INET => size_of::<libc::sockaddr_in>(),
            libc::AF_INET6 => size_of::<libc::sockaddr_in6>(),
            _ => return None,
        };
        let copied = socket2::SockAddr::try_init(|storage, length| {
            storage.cast::<u8>().copy_from(address.cast(), size);
            length.write(size as _);
            Ok(())
        });
        copied.ok()?.1.as_socket()
    }
}

/// Reads the parameters of a connect or accept. Null asks for the maximum of each.
///
/// # Safety
///
/// `param` is null or valid, with its private data.
unsafe fn read_conn_param(param: *const rdma_conn_param) -> ConnParam {
    let defaults = rdma_conn_param {
        responder_resources: RDMA_MAX_RESP_RES,
        initiator_depth: RDMA_MAX_INIT_DEPTH,
        retry_count: 7,
        rnr_retry_count: 7,
        ..Default::default()
    };
    // SAFETY: the caller guarantees that `param` is null or valid.
    let param = unsafe { param.as_ref() }.unwrap_or(&defaults);
    ConnParam {
        // SAFETY: the caller guarantees that the private data is valid.
        private_data: unsafe { array(param.private_data.cast(), param.private_data_len.into()) }
            .to_vec(),
        responder_resources: param.responder_resources,
        initiator_depth: param.initiator_depth,
        retry_count: param.retry_count,
        rnr_retry_count: param.rnr_retry_count,
    }
}

pub(super) extern "C" fn rdma_create_event_channel() -> *mut rdma_event_channel {
    pointer_or_null(call(World::create_event_channel))
}

pub(super) extern "C" fn rdma_destroy_event_channel(channel: *mut rdma_event_channel) {
    let _ = world().destroy_event_channel(channel as Handle);
}

pub(super) unsafe extern "C" fn rdma_create_id(
    channel: *mut rdma_event_channel,
    out: *mut *mut rdma_cm_id,
    user_context: *mut c_void,
    port_space: c_uint,
) -> c_int {
    let id = call(|world| world.create_id(channel as Handle, user_context as usize, port_space));
    // SAFETY: the caller passes somewhere to put the result.
    minus_one_or_zero(id.map(|id| unsafe { out.write(id as _) }))
}

pub(super) extern "C" fn rdma_destroy_id(id: *mut rdma_cm_id) -> c_int {
    minus_one_or_zero(call_once_acked(id as Handle, |world| world.destroy_id(id as Handle)))
}

pub(super) extern "C" fn rdma_migrate_id(
    id: *mut rdma_cm_id,
    to: *mut rdma_event_channel,
) -> c_int {
    minus_one_or_zero(call_once_acked(id as Handle, |world| {
        world.migrate_id(id as Handle, to as Handle)
    }))
}

pub(super) unsafe extern "C" fn rdma_bind_addr(
    id: *mut rdma_cm_id,
    address: *mut sockaddr,
) -> c_int {
    // SAFETY: the caller passes a valid address.
    let address = unsafe { socket_address(address) }.ok_or(libc::EINVAL);
    minus_one_or_zero(call(|world| world.bind_addr(id as Handle, address?)))
}

pub(super) extern "C" fn rdma_listen(id: *mut rdma_cm_id, backlog: c_int) -> c_int {
    minus_one_or_zero(call(|world| world.listen(id as Handle, backlog)))
}

pub(super) unsafe extern "C" fn rdma_resolve_addr(
    id: *mut rdma_cm_id,
    source: *mut sockaddr,
    target: *mut sockaddr,
    _timeout_ms: c_int,
) -> c_int {
    // SAFETY: the caller passes valid addresses, or null.
    let (source, target) =
        unsafe { (socket_address(source), socket_address(target).ok_or(libc::EINVAL)) };
    minus_one_or_zero(call(|world| world.resolve_addr(id as Handle, source, target?)))
}

pub(super) extern "C" fn rdma_resolve_route(id: *mut rdma_cm_id, _timeout_ms: c_int) -> c_int {
    while world().is_route_call_blocked(id as Handle) {
        std::thread::sleep(Duration::from_millis(1));
    }
    minus_one_or_zero(call(|world| world.resolve_route(id as Handle)))
}

pub(super) unsafe extern "C" fn rdma_create_qp(
    id: *mut rdma_cm_id,
    pd: *mut ibv_pd,
    attr: *mut ibv_qp_init_attr,
) -> c_int {
    // SAFETY: the caller passes valid attributes.
    let attr = unsafe { &mut *attr };
    let extended = ibv_qp_init_attr_ex {
        qp_context: attr.qp_context,
        send_cq: attr.send_cq,
        recv_cq: attr.recv_cq,
        srq: attr.srq,
        cap: attr.cap,
        qp_type: attr.qp_type,
        sq_sig_all: attr.sq_sig_all,
        comp_mask: IBV_QP_INIT_ATTR_PD,
        pd,
        ..Default::default()
    };
    minus_one_or_zero(
        call(|world| world.create_qp(id as Handle, &extended)).map(|cap| attr.cap = cap),
    )
}

/// It counts as a call of `rdma_create_qp`, and fails when a test makes that verb fail.
pub(super) unsafe extern "C" fn rdma_create_qp_ex(
    id: *mut rdma_cm_id,
    attr: *mut ibv_qp_init_attr_ex,
) -> c_int {
    // SAFETY: the caller passes valid attributes.
    let attr = unsafe { &mut *attr };
    minus_one_or_zero(call(|world| world.create_qp(id as Handle, attr)).map(|cap| attr.cap = cap))
}

pub(super) extern "C" fn rdma_destroy_qp(id: *mut rdma_cm_id) {
    let qp = world().qp_of_id(id as Handle).unwrap_or(0);
    let _ = call_once_acked(qp, |world| world.destroy_qp(id as Handle));
}

pub(super) unsafe extern "C" fn rdma_init_qp_attr(
    id: *mut rdma_cm_id,
    attr: *mut ibv_qp_attr,
    mask: *mut c_int,
) -> c_int {
    // SAFETY: the caller passes valid attributes, and somewhere to put the mask.
    let (attr, mask) = unsafe { (&mut *attr, &mut *mask) };
    let path = call(|world| world.path_of_id(id as Handle, attr.qp_state));
    minus_one_or_zero(path.map(|path| {
        *attr = path;
        *mask = IBV_QP_AV | IBV_QP_PATH_MTU;
    }))
}

pub(super) unsafe extern "C" fn rdma_connect(
    id: *mut rdma_cm_id,
    param: *mut rdma_conn_param,
) -> c_int {
    // SAFETY: the caller passes valid parameters, or null.
    let request = unsafe { read_conn_param(param) };
    minus_one_or_zero(call(|world| world.connect(id as Handle, request)))
}

pub(super) unsafe extern "C" fn rdma_accept(
    id: *mut rdma_cm_id,
    param: *mut rdma_conn_param,
) -> c_int {
    // SAFETY: the caller passes valid parameters, or null.
    let reply = unsafe { read_conn_param(param) };
    minus_one_or_zero(call(|world| world.accept(id as Handle, reply)))
}

pub(super) unsafe extern "C" fn rdma_reject(
    id: *mut rdma_cm_id,
    data: *const c_void,
    length: u8,
) -> c_int {
    // SAFETY: the caller passes that many bytes.
    let data = unsafe { array(data.cast(), length.into()) }.to_vec();
    minus_one_or_zero(call(|world| world.reject(id as Handle, data)))
}

pub(super) extern "C" fn rdma_disconnect(id: *mut rdma_cm_id) -> c_int {
    minus_one_or_zero(call(|world| world.disconnect(id as Handle)))
}

pub(super) extern "C" fn rdma_notify(id: *mut rdma_cm_id, event: c_uint) -> c_int {
    minus_one_or_zero(call(|world| world.notify(id as Handle, event)))
}

pub(super) unsafe extern "C" fn rdma_set_option(
    id: *mut rdma_cm_id,
    level: c_int,
    name: c_int,
    value: *mut c_void,
    length: usize,
) -> c_int {
    // SAFETY: the caller passes that many bytes.
    let value = unsafe { array(value.cast(), length) };
    minus_one_or_zero(call(|world| world.set_option(id as Handle, level, name, value)))
}

pub(super) unsafe extern "C" fn rdma_get_cm_event(
    channel: *mut rdma_event_channel,
    out: *mut *mut rdma_cm_event,
) -> c_int {
    let event = with_errno(wait_for(|| world().fetch_cm_event(channel as Handle)));
    // SAFETY: the caller passes somewhere to put the result.
    minus_one_or_zero(event.map(|event| unsafe { out.write(event as _) }))
}

pub(super) extern "C" fn rdma_ack_cm_event(event: *mut rdma_cm_event) -> c_int {
    minus_one_or_zero(call(|world| world.ack_cm_event(event as Handle)))
}

pub(super) unsafe extern "C" fn rdma_get_devices(count: *mut c_int) -> *mut *mut ibv_context {
    // SAFETY: the caller passes null or somewhere to put the count.
    unsafe { list_or_null(call(World::list_contexts), count) }
}

pub(super) extern "C" fn rdma_free_devices(list: *mut *mut ibv_context) {
    let _ = world().free_list(list as Handle);
}
