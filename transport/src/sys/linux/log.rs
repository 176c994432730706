//! Logging from the background thread, or under a lock that the background thread takes.
//!
//! A `tracing` subscriber is the application's code, and may block or panic. Invariant: deferred events
//! reach the subscriber in order, on a thread that does nothing else.

use std::sync::Once;
use std::time::Duration;

use tracing::level_filters::LevelFilter;
use tracing::{Dispatch, Level, dispatcher};

use super::callbacks::Callbacks;
use super::process::at_exit;

/// The most events that wait for the subscriber. Further events are dropped, since peers cause most of
/// them. This is enough for every connection of a large server to fail at once, and takes a few MiB.
const MAX_QUEUED_EVENTS: usize = 16 << 10;
/// How long a normal exit waits for queued events. A working subscriber needs microseconds for each.
const EXIT_WAIT: Duration = Duration::from_secs(1);

static EVENTS: Callbacks = Callbacks::new("ringway-log");

/// Queues `emit`, which logs one event of `level`, for the logging thread.
pub(crate) fn defer(level: Level, emit: impl FnOnce() + Send + 'static) {
    if level > LevelFilter::current() {
        // No subscriber will be called, but `tracing` may pass the event to the `log` crate.
        return emit();
    }
    static HOOK: Once = Once::new();
    HOOK.call_once(|| at_exit(flush));
    if EVENTS.len() < MAX_QUEUED_EVENTS {
        let subscriber = dispatcher::get_default(Dispatch::clone);
        EVENTS.push(move || dispatcher::with_default(&subscriber, emit));
    }
}

extern "C" fn flush() {
    EVENTS.flush(EXIT_WAIT);
}
