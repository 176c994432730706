//! The contract under faults on the strict card model: the scenarios that need no second process, a
//! peer that breaks the protocol with raw verbs, and cards that are small, pulled or cut off.

#[macro_use]
#[allow(unused_macros, reason = "some are for the tests of the model itself")]
#[path = "../../card-model/tests/common/mod.rs"]
mod verbs;

#[allow(dead_code, reason = "some of it is for real threads and processes")]
#[path = "../faults/background.rs"]
mod background;
mod cards;
#[allow(dead_code, reason = "some of it needs a second process")]
#[path = "../common/crowds.rs"]
mod crowds;
#[allow(dead_code, reason = "some of it is for real processes")]
#[path = "../faults/endings.rs"]
mod endings;
#[path = "../faults/flow.rs"]
mod flow;
#[allow(dead_code, reason = "some of it is for TCP")]
#[path = "../faults/names.rs"]
mod names;
#[path = "../rogue_sockets/padding.rs"]
mod padding;
#[path = "../faults/receiving.rs"]
mod receiving;
mod records;
mod rogue;
#[path = "../faults/teardown.rs"]
mod teardown;
#[allow(dead_code, reason = "some of it is for sockets")]
#[path = "../rogue_sockets/wire.rs"]
mod wire;

use background::*;
use cards::*;
use crowds::*;
use endings::*;
use flow::*;
use names::*;
use receiving::*;
use ringway_tests::scenarios;
use rogue::*;
use teardown::*;

scenarios!([roce_write, e810_send]:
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
    a_landing_buffer_comes_back_when_the_sender_is_lost,
    a_landing_buffer_can_be_taken_back_before_the_receive,
    a_forgotten_borrow_is_let_go_of_by_any_later_look,
    a_receive_that_lacks_memory_can_be_repeated,
    a_stream_of_messages_goes_on_after_a_lack_of_memory,
    a_lack_of_memory_does_not_hide_that_the_sender_is_lost,
    a_ring_message_over_the_maximum_is_not_delivered,
    padding_is_zero_whatever_the_ring_held,
    a_dropped_receiver_is_noticed_behind_messages_that_are_not_read,
    a_close_keeps_its_outcome_when_the_receiver_is_dropped,
    an_owner_that_panics_lets_the_close_and_the_exit_finish,
    a_name_is_reached_although_its_first_card_is_silent,
    a_peer_that_loses_its_keys_before_it_hangs_up_is_lost,
    a_connection_event_that_lacks_memory_is_read_later,
    a_garbled_request_is_rejected_unseen,
    a_garbled_answer_fails_the_connect,
    requests_that_wait_are_bounded_in_number,
    garbled_frames_end_that_connection_alone,
    false_credits_and_notices_end_that_connection_alone,
    a_descriptor_for_memory_that_is_not_there_delivers_nothing,
    a_small_card_clamps_depths_and_names_what_runs_out,
);
scenarios!([model]: a_card_pulled_at_any_point_wakes_everyone_and_works_on_its_return);
scenarios!([roce_write]: more_clients_than_a_listener_takes_in_wait_their_turn);
