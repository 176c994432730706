//! The contract on each profile of the card model, in both modes.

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
    closing::*, costs::*, failing_cards::*, idle_memory::*, medley::*, messages::*, paths::*,
    pools::*, raw_peers::*, setup::*, shared_pools::*, starving::*,
};
use ringway_tests::scenarios;
use user_data::*;

everywhere!([model]);
feature_scenarios!([model]);
scenarios!([model]: user_data_is_in_no_log_and_no_debug_output);
scenarios!([model]:
    a_batch_of_32_is_one_doorbell,
    a_single_send_costs_little_more_than_one_post,
    ten_default_connections_fit_in_the_default_locked_memory,
    the_locked_memory_limit_refuses_a_send_and_hands_the_buffer_back,
    the_locked_memory_limit_never_bounds_what_is_received,
    a_flood_never_finds_a_slow_reader_unready,
    failing_each_verb_at_each_call_leaks_nothing,
    a_card_removed_at_any_point_wakes_everyone_and_works_again,
    mixed_sizes_come_back_from_an_echoing_peer,
    the_path_is_reported_as_the_device_list_shows_it,
    the_source_address_or_the_device_can_be_fixed,
    a_required_roce_version_is_met_or_nothing_moves,
    rdma_connects_over_ipv6_and_by_host_name,
    a_key_works_only_on_its_own_connection_and_for_its_own_purpose,
    only_a_write_ring_is_open_to_remote_writes,
    stalled_and_strange_rdma_clients_delay_nobody,
    an_rdma_listener_that_is_not_ringway_is_named,
    the_ends_agree_on_the_smaller_sizes,
    a_dropped_listener_frees_its_address_and_leaves_its_connections,
);
scenarios!([roce_write, roce_send]:
    idle_and_blocked_connections_use_under_a_hundredth_of_a_core,
);
scenarios!([roce_write, ib_write, e810_write]:
    send_receive_mode_is_used_if_either_end_asks_for_it,
);
scenarios!([roce_write, e810_send]:
    ports_with_one_roce_version_work,
);
scenarios!([roce_write, e810_send]:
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
    a_buffer_is_sent_from_a_chunk_that_is_too_large_to_lock,
    a_reactor_echoes_more_at_once_than_it_can_lock,
    a_stuck_reader_leaves_locked_memory_to_a_healthy_one,
    a_send_outlasts_more_stuck_readers_than_a_pool_has_buffers,
);
