//! Event loops and byte streams on shared memory, TCP and a real RDMA device.

#[macro_use]
#[path = "common/loops_everywhere.rs"]
mod everywhere;

use ringway_tests::loops::*;
use ringway_tests::scenarios;

everywhere!([sockets, device_write]);
scenarios!([sockets, device_write]:
    a_crowd_exchanges_messages_within_64_kib_per_end,
    running_out_of_descriptors_fails_one_connection_and_accepting_resumes,
);
scenarios!([sockets]: replies_of_one_turn_share_a_doorbell_and_allocate_nothing);
scenarios!([shm]: a_waker_is_never_lost, a_core_that_does_not_exist_or_is_masked_is_refused);
