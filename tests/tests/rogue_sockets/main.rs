//! A peer that breaks the protocol, played by the test against its own listeners and connections.
//! That one connection must end with an error, and all others go on.

mod handshake;
mod lingering;
mod padding;
mod records;
mod shm;
mod shm_files;
mod shm_memory;
mod shm_script;
mod tcp;
mod wire;

use handshake::*;
use ringway_tests::scenarios;
use shm::*;
use tcp::*;

scenarios!([sockets]:
    a_garbled_request_is_turned_away_unseen,
    unfinished_handshakes_are_bounded_in_number_and_time,
    a_garbled_answer_fails_the_connect,
);
scenarios!([shm]:
    a_request_with_the_wrong_descriptors_is_refused,
    an_answer_with_the_wrong_descriptors_fails_the_connect,
    shared_memory_can_be_neither_resized_nor_overwritten,
    garbage_in_the_ring_ends_that_connection_alone,
    a_message_in_the_ring_over_the_maximum_is_not_delivered,
    a_descriptor_must_lie_in_sealed_memory,
    garbage_in_the_cursors_ends_that_connection_alone,
    a_peer_that_scribbles_all_the_time_causes_only_errors,
    another_user_can_neither_connect_to_a_name_nor_pose_as_it,
);
scenarios!([tcp]:
    garbage_in_the_stream_ends_that_connection_alone,
    a_frame_over_the_maximum_is_not_delivered,
    padding_is_zero_whatever_the_ring_held,
    a_stream_cut_at_any_byte_gives_whole_messages_and_an_error,
    sizes_that_a_peer_asks_for_are_capped_before_anything_is_allocated,
);
