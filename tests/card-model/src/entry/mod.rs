//! The C functions of the table. They only turn pointers into values and results into each verb's
//! way of failing; the rules are in `state`.
//!
//! Each has the contract of the real function of its name. Pointers to the model's own objects
//! are looked up and never followed, so a stale one is a violation and not a crash.

mod cm;
mod verbs;

use std::sync::{MutexGuard, OnceLock};
use std::time::{Duration, Instant};

use libc::c_int;
use ringway_verbs_sys::Api;
pub(crate) use verbs::context_ops;

use self::cm::*;
use self::verbs::*;
use crate::raw::Key;
use crate::state::{Outcome, World, world};

/// How long a destroy waits for another thread to acknowledge an event, before that counts as a
/// hang.
const ACK_PATIENCE: Duration = Duration::from_secs(10);

macro_rules! table {
    (fallible: $($fallible:ident)*; others: $($other:ident)*;) => {
        /// The verbs that a test can make fail.
        pub(crate) const FALLIBLE: &[&str] = &[
            $(stringify!($fallible),)*
            "_ibv_query_gid_ex",
            "ibv_poll_cq",
            "ibv_post_recv",
            "ibv_post_send",
            "ibv_req_notify_cq",
        ];

        static TABLE: Api = Api {
            $($fallible,)*
            $($other,)*
            _ibv_query_gid_ex: Some(_ibv_query_gid_ex),
            ibv_is_fork_initialized: Some(ibv_is_fork_initialized),
        };
    };
}

table! {
    fallible:
        ibv_get_device_list ibv_open_device ibv_close_device ibv_query_device ibv_query_port
        ibv_query_gid ibv_alloc_pd ibv_dealloc_pd ibv_reg_mr ibv_dereg_mr ibv_create_comp_channel
        ibv_destroy_comp_channel ibv_create_cq ibv_destroy_cq ibv_get_cq_event ibv_query_qp
        ibv_modify_qp ibv_get_async_event ibv_fork_init
        rdma_create_event_channel rdma_create_id rdma_destroy_id rdma_migrate_id rdma_bind_addr
        rdma_listen rdma_resolve_addr rdma_resolve_route rdma_create_qp rdma_init_qp_attr
        rdma_connect rdma_accept rdma_reject rdma_disconnect rdma_notify rdma_set_option
        rdma_get_cm_event rdma_get_devices;
    others:
        ibv_free_device_list ibv_get_device_name ibv_get_device_guid ibv_ack_cq_events
        ibv_ack_async_event ibv_wc_status_str
        rdma_destroy_event_channel rdma_destroy_qp rdma_ack_cm_event rdma_free_devices;
}

pub(crate) fn install() {
    static INSTALLED: OnceLock<bool> = OnceLock::new();
    // SAFETY: keeping the contracts of the C functions is what this crate is for.
    let installed = *INSTALLED.get_or_init(|| unsafe { ringway_verbs_sys::install(&TABLE) });
    assert!(installed, "the real libraries were asked for before the first Fabric was made");
}

/// Runs a verb, and sets `errno` if it fails, once the lock is released and cannot disturb it.
fn call<T>(verb: impl FnOnce(&mut World) -> Outcome<T>) -> Outcome<T> {
    let outcome = verb(&mut world());
    with_errno(outcome)
}

/// Like `call`, for a verb that first waits until the events of `object` are acknowledged.
fn call_once_acked(object: Key, verb: impl FnOnce(&mut World) -> Outcome) -> Outcome {
    let outcome = verb(&mut world_once_acked(object));
    with_errno(outcome)
}

fn world_once_acked(object: Key) -> MutexGuard<'static, World> {
    let start = Instant::now();
    loop {
        let world = world();
        if !world.event_held_elsewhere(object) || start.elapsed() > ACK_PATIENCE {
            return world;
        }
        drop(world);
        std::thread::sleep(Duration::from_micros(100));
    }
}

fn with_errno<T>(outcome: Outcome<T>) -> Outcome<T> {
    // SAFETY: the location is this thread's own.
    outcome.inspect_err(|&errno| unsafe { *libc::__errno_location() = errno })
}

fn errno_or_zero(outcome: Outcome) -> c_int {
    outcome.err().unwrap_or(0)
}

fn minus_one_or_zero(outcome: Outcome) -> c_int {
    outcome.map_or(-1, |()| 0)
}

fn pointer_or_null<T>(outcome: Outcome<Key>) -> *mut T {
    outcome.unwrap_or(0) as *mut T
}

/// Returns a device list, and its length through `count`.
///
/// # Safety
///
/// `count` is null or writable.
unsafe fn list_or_null<T>(outcome: Outcome<(Key, usize)>, count: *mut c_int) -> *mut T {
    let (list, length) = outcome.unwrap_or((0, 0));
    if !count.is_null() {
        // SAFETY: the caller vouches for it.
        unsafe { count.write(length as c_int) };
    }
    list as *mut T
}

/// A C array, whose pointer may be anything if it is empty.
///
/// # Safety
///
/// `start` points to `length` values that outlive the slice.
unsafe fn array<'a, T>(start: *const T, length: usize) -> &'a [T] {
    // SAFETY: the caller vouches for it.
    if length == 0 { &[] } else { unsafe { std::slice::from_raw_parts(start, length) } }
}
