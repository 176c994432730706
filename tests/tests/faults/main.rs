//! The contract under real faults, on sockets and on an RDMA device. Counts are scaled down unless
//! `RINGWAY_TEST_FULL=1`.

mod background;
#[path = "../common/crowds.rs"]
mod crowds;
mod endings;
mod environment;
mod flow;
mod fork;
mod fork_loops;
mod fork_memory;
mod fork_tasks;
mod listening;
mod loop_shortages;
mod mixed;
#[allow(dead_code, reason = "some of it is for the model")]
mod names;
mod peers;
mod receiving;
mod signals;
mod teardown;

use background::*;
use crowds::*;
use endings::*;
use environment::*;
use flow::*;
use fork::*;
use names::*;
use peers::*;
use receiving::*;
use ringway_tests::scenarios;
use signals::*;
use teardown::*;

scenarios!([sockets, device]:
    a_peer_killed_at_any_point_leaves_a_prefix_and_an_error,
    a_peer_stopped_for_longer_than_the_liveness_time_is_not_lost,
    signals_neither_fail_nor_shorten_a_blocking_call,
    writing_to_a_dead_peer_raises_no_sigpipe,
    a_forked_child_cannot_harm_its_parent,
    a_forked_child_does_not_keep_what_its_parent_closes,
    no_wake_up_is_lost_whatever_the_pause,
    full_windows_wait_unharmed_for_a_late_reader,
    big_messages_from_many_senders_pass_while_the_receiver_sends,
    two_ends_that_only_send_are_told_so_and_lose_nothing,
    the_smallest_window_flooded_both_ways_keeps_moving,
    a_big_message_arrives_while_its_sender_makes_no_call,
    sleepers_that_were_woken_unevenly_are_freed_even_by_a_panic,
    refused_connects_fail_by_kind_and_leak_nothing,
    a_handshake_given_up_at_any_step_leaks_nothing,
    handles_can_be_dropped_in_any_order,
    running_out_of_descriptors_names_the_limit_and_spares_open_connections,
    a_first_exchange_works_in_every_new_process,
);
scenarios!([sockets, device]:
    a_landing_buffer_comes_back_when_the_sender_is_lost,
    a_landing_buffer_can_be_taken_back_before_the_receive,
    a_forgotten_borrow_is_let_go_of_by_any_later_look,
);
scenarios!([sockets, device]:
    a_peer_that_dies_while_its_payloads_are_fetched_is_lost,
    a_dropped_receiver_is_noticed_behind_messages_that_are_not_read,
    a_close_keeps_its_outcome_when_the_receiver_is_dropped,
    a_waker_that_blocks_or_panics_holds_up_nobody_else,
    a_subscriber_that_blocks_or_panics_holds_up_no_connection,
    no_thread_of_the_library_is_ever_open_to_signals,
);
scenarios!([tcp]: a_name_is_reached_although_its_first_address_is_silent);
scenarios!([tcp, device]:
    an_owner_that_panics_lets_the_close_and_the_exit_finish,
    a_receive_that_lacks_memory_can_be_repeated,
    a_stream_of_messages_goes_on_after_a_lack_of_memory,
    a_lack_of_memory_does_not_hide_that_the_sender_is_lost,
);
scenarios!([shm]:
    a_full_shared_memory_mount_does_not_matter,
    a_killed_client_of_another_user_leaves_nothing_behind,
);
scenarios!([device]: too_little_locked_memory_is_explained_and_leaks_nothing);
scenarios!([sockets]: more_clients_than_a_listener_takes_in_wait_their_turn);
scenarios!([sockets, device]: requests_that_wait_hold_few_descriptors);
