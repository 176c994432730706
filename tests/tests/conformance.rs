//! The contract on shared memory, TCP and a real RDMA device.

#[macro_use]
#[path = "common/everywhere.rs"]
mod everywhere;
#[macro_use]
#[path = "common/features.rs"]
mod features;
#[path = "common/user_data.rs"]
mod user_data;

use features::*;
use ringway_tests::conformance::{
    closing::*, costs::*, descriptor_limits::*, idle_memory::*, medley::*, messages::*, paths::*,
    pools::*, raw_peers::*, setup::*, shared_pools::*, sockets::*, starving::*,
};
use ringway_tests::scenarios;
use user_data::*;

everywhere!([sockets, device]);
feature_scenarios!([sockets, device]);
scenarios!([sockets, device]: user_data_is_in_no_log_and_no_debug_output);
scenarios!([sockets, device]:
    a_normal_exit_waits_for_delivery,
    an_exit_waits_no_longer_than_the_linger_time,
    an_exit_that_never_finished_its_sender_is_a_loss,
    idle_and_blocked_connections_use_under_a_hundredth_of_a_core,
    the_largest_message_reaches_a_receiver_that_is_not_root,
);
scenarios!([shm]:
    busy_shared_memory_makes_no_system_call,
    a_socket_file_serves_and_is_removed,
);
scenarios!([tcp, device]:
    a_batch_of_32_is_one_doorbell,
);
scenarios!([device]:
    a_single_send_costs_little_more_than_one_post,
    ten_default_connections_fit_in_the_default_locked_memory,
    the_locked_memory_limit_refuses_a_send_and_hands_the_buffer_back,
    a_flood_never_finds_a_slow_reader_unready,
    the_path_is_reported_as_the_device_list_shows_it,
    the_source_address_or_the_device_can_be_fixed,
    a_required_roce_version_is_met_or_nothing_moves,
    rdma_connects_over_ipv6_and_by_host_name,
    a_key_works_only_on_its_own_connection_and_for_its_own_purpose,
    stalled_and_strange_rdma_clients_delay_nobody,
    an_rdma_listener_that_is_not_ringway_is_named,
);
scenarios!([sockets, tcp6, device]:
    mixed_sizes_come_back_from_an_echoing_peer,
    the_ends_agree_on_the_smaller_sizes,
    a_dropped_listener_frees_its_address_and_leaves_its_connections,
);
scenarios!([device_write]:
    send_receive_mode_is_used_if_either_end_asks_for_it,
);
scenarios!([sockets]:
    stalled_and_strange_clients_delay_nobody,
    a_listener_that_is_not_ringway_is_named,
);
scenarios!([tcp]:
    a_host_name_and_a_source_address_are_used,
    rdma_never_falls_back_to_another_back_end,
    messages_cross_between_two_network_namespaces,
);
scenarios!([sockets, device]:
    idle_memory_goes_back_at_both_ends_with_no_call,
    a_trickle_does_not_keep_the_memory_of_a_burst,
    memory_is_kept_for_those_who_ask,
    rising_sizes_leave_no_chunks_behind,
    stuck_readers_leave_a_shared_pool_to_a_healthy_one,
    an_abort_frees_the_pool_and_spares_what_the_peer_can_still_read,
    reclaim_waits_for_a_payload_in_a_reactors_queue,
    every_kind_of_sender_waits_for_a_pool_that_is_briefly_empty,
    a_thread_that_waits_for_memory_sleeps_until_it_is_woken,
    a_reactor_refuses_at_once_what_its_pool_can_never_hold,
    an_owner_that_panics_blocks_or_uses_its_pool_harms_no_connection,
);
scenarios!([device]:
    a_buffer_is_sent_from_a_chunk_that_is_too_large_to_lock,
    a_reactor_echoes_more_at_once_than_it_can_lock,
    a_stuck_reader_leaves_locked_memory_to_a_healthy_one,
);
scenarios!([sockets]:
    idle_memory_goes_back_at_once_when_the_system_refuses_more,
    a_reactor_shows_a_message_once_there_is_room_for_it,
);
scenarios!([shm]:
    a_receiver_unmaps_what_its_sender_has_freed,
    a_small_buffer_does_not_keep_a_large_one_from_a_small_pool,
    a_task_gets_memory_from_a_chunk_that_was_about_to_be_freed,
    what_one_peer_keeps_does_not_shrink_anothers_allowance,
    trimming_at_both_ends_unmaps_at_once,
    a_message_that_cannot_be_mapped_waits_until_it_can,
    the_limit_on_file_size_fails_a_send_and_is_named,
    a_reactor_echoes_random_sizes_for_400_clients,
    a_connection_costs_no_more_for_the_sizes_that_it_has_seen,
    big_messages_pass_while_no_descriptor_is_free,
    peers_that_read_nothing_do_not_stop_files_from_reaching_the_others,
    a_message_kept_from_a_closed_connection_holds_no_descriptor,
    a_private_pool_can_be_given_to_a_second_peer,
    a_send_outlasts_more_stuck_readers_than_a_pool_has_buffers,
);
