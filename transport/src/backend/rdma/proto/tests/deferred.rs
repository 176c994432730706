//! What is kept for deferred frames, in a case that the simulation seldom reaches.

use ringway_ring::Flags;

use super::plan::default_params;
use crate::backend::rdma::proto::send_queue::{CREDITS_FOR_DATA, DeferredFrames};
use crate::backend::rdma::proto::{SendQueue, Sizes};

#[test]
fn other_requests_leave_room_for_the_deferred_frames_and_for_those_being_written() {
    let params = default_params();
    let depth = Sizes::new(params).send_depth;
    let mut queue = SendQueue::new(params, depth, true);
    while !queue.should_defer() {
        queue.send_empty(Flags::NONE);
    }
    queue.defer(DeferredFrames { bytes: 0..16, position: 16, flags: Flags::NONE });
    assert!(queue.can_send_data());

    assert!(!queue.can_send_empty(CREDITS_FOR_DATA), "a heartbeat would take their credit");
    while queue.has_spare_slot() {
        queue.take_slot(true);
    }
    queue.send_deferred().expect("the peer is ready");
    queue.send_data(16..32, 32, Flags::NONE).expect("the peer is ready");
    assert_eq!(queue.requests(), depth.into());
}
