//! One connection's verbs objects.

use std::sync::Arc;

use ringway_verbs_sys as ffi;

use super::proto::RemoteAddress;
use crate::pool::DomainRef;
use crate::sys::verbs::cm::CmId;
use crate::sys::verbs::cq::CompletionQueue;
use crate::sys::verbs::work_queues::WorkQueues;

/// The fields are in the order in which they must be destroyed.
pub(super) struct Resources {
    pub(super) queues: WorkQueues,
    pub(super) domain_ref: DomainRef,
    pub(super) id: Arc<CmId>,
}

impl Resources {
    #[inline]
    pub(super) fn completion_queue(&self) -> &CompletionQueue {
        self.queues.queue_pair().completion_queue()
    }
}

impl From<RemoteAddress> for ffi::ibv_send_wr_rdma {
    #[inline]
    fn from(remote: RemoteAddress) -> Self {
        Self { remote_addr: remote.address, rkey: remote.key }
    }
}
