//! Control sends that find the send queue full.

use ringway_ring::Flags;

use super::plan::default_params;
use crate::backend::rdma::proto::{SendQueue, Sizes};

#[test]
fn a_retry_is_requested_again_after_a_data_send_has_returned_the_credits() {
    let params = default_params();
    let mut queue = SendQueue::new(params, Sizes::new(params).send_depth, true);
    while queue.has_spare_slot() {
        queue.take_slot(true);
    }
    queue.pending_credits.descriptors = 1;
    assert!(queue.poll_send().is_none());
    assert!(queue.take_retry_request());
    assert!(!queue.take_retry_request());
    assert!(queue.keep_retrying());

    queue.send_data(0..16, 16, Flags::NONE).expect("the last slot is kept for data");
    assert!(!queue.keep_retrying());

    queue.queue_flags(Flags::FINISH);
    assert!(queue.poll_send().is_none());
    assert!(queue.take_retry_request());
}
