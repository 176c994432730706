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
    closing::*, costs::*, failing_cards::*, medley::*, messages::*, paths::*, pools::*,
    raw_peers::*, setup::*, starving::*,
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
