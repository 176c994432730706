//! Any bytes as a publisher's record, as a subscription, as a report, and as the steps of a subscriber's queue.
#![no_main]

use ringway_pubsub::fuzzing::{check_from_subscriber, check_queue, check_record};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    check_record(&[], bytes);
    check_record(bytes, b"a pooled payload");
    check_from_subscriber(bytes);
    check_queue(bytes);
});
