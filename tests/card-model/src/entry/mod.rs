//! The C functions of the table. They only turn pointers into values, and results into each verb's
//! way of reporting failure. The rules are in `ops`.
//!
//! Each function has the contract of the real function of its name. A pointer to one of the model's
//! own objects is looked up and never dereferenced, so a stale pointer is a violation and not a
//! crash.

mod call;
mod cm;
mod verbs;

use std::sync::OnceLock;

use ringway_verbs_sys::Api;
pub(crate) use verbs::context_ops;

use self::cm::*;
use self::verbs::*;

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
        ibv_resize_cq ibv_modify_qp ibv_get_async_event ibv_fork_init
        rdma_create_event_channel rdma_create_id rdma_destroy_id rdma_migrate_id rdma_bind_addr
        rdma_listen rdma_resolve_addr rdma_resolve_route rdma_create_qp rdma_init_qp_attr
        rdma_connect rdma_accept rdma_reject rdma_disconnect rdma_notify rdma_set_option
        rdma_get_cm_event rdma_get_devices;
    others:
        ibv_free_device_list ibv_get_device_name ibv_get_device_guid ibv_ack_cq_events
        ibv_reg_mr_iova2 ibv_ack_async_event ibv_wc_status_str
        rdma_destroy_event_channel rdma_create_qp_ex rdma_destroy_qp rdma_ack_cm_event
        rdma_free_devices;
}

/// Makes `ringway_verbs_sys` call the model from now on.
pub(crate) fn install() {
    static INSTALLED: OnceLock<bool> = OnceLock::new();
    // SAFETY: keeping the contracts of the C functions is what this crate is for.
    let installed = *INSTALLED.get_or_init(|| unsafe { ringway_verbs_sys::install(&TABLE) });
    assert!(installed, "the real libraries were asked for before the first Fabric was made");
}
