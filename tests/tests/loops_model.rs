//! Event loops and byte streams on the card model, in both modes.

#[macro_use]
#[path = "common/loops_everywhere.rs"]
mod everywhere;

use ringway_tests::loops::*;
use ringway_tests::scenarios;

everywhere!([roce_write, ib_send]);
scenarios!([roce_write]: each_core_has_a_completion_vector_or_an_even_share);
scenarios!([model]:
    a_removed_device_is_reported_to_its_connections_and_its_listener,
    running_out_of_locked_memory_fails_one_connection_and_accepting_resumes,
);
