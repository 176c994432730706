//! The scenarios, which one test binary runs on real back ends and another on the card model.

pub(crate) mod asynchronous;
pub(crate) mod bad_input;
pub(crate) mod calls;
pub(crate) mod either_client;
pub(crate) mod endings;
pub(crate) mod service;
pub(crate) mod shared_pools;

/// Lists the scenarios that need no second process.
macro_rules! common_scenarios {
    ($targets:tt) => {
        use scenarios::{asynchronous::*, bad_input::*, calls::*, endings::*, shared_pools::*};

        ringway_tests::scenarios!($targets:
            bodies_of_every_size_come_back_whole_and_aligned,
            attachments_travel_both_ways_with_a_body_of_any_size,
            a_fallback_sees_each_call_with_its_method_and_its_connection,
            replies_come_in_any_order,
            calls_beyond_the_window_wait_and_cancelling_them_sends_nothing,
            a_cancellation_reaches_the_server_and_its_late_reply_no_call,
            a_deadline_fails_the_call_and_reaches_the_server,
            one_way_calls_all_run_in_order_though_the_client_leaves,
            a_server_stops_reading_at_its_limit_of_pending_calls,
            floods_of_big_calls_through_the_smallest_buffers_never_deadlock,
            each_kind_of_failure_fails_its_own_call_alone,
            sizes_at_the_maximum_pass_and_those_over_it_fail_alone,
            a_malformed_header_ends_its_own_connection_alone,
            a_client_hangs_up_on_a_malformed_reply,
            shutdown_finishes_the_calls_in_flight,
            shutdown_gives_up_after_the_grace_time,
            a_client_that_leaves_cancels_its_calls,
            reconnecting_gives_up_after_its_attempts_or_at_the_deadline,
            clients_that_leave_together_do_not_harm_the_server,
            calls_wait_for_a_shared_pool_that_is_briefly_empty,
            a_call_that_waits_for_memory_meets_its_deadline_and_holds_up_no_reply,
            replies_wait_for_a_shared_pool_that_is_briefly_empty,
            tasks_share_an_async_client,
            dropping_a_future_cancels_its_call,
            calls_dropped_at_random_get_no_wrong_reply_and_leak_nothing,
            an_async_client_reconnects_to_a_new_server,
            an_async_client_is_a_tower_service_that_is_ready_while_its_window_has_room,
        );
    };
}
