//! Logging from the background thread, or under a lock that it takes. A subscriber is the application's
//! code and may block or panic, so such events reach it from a thread of their own, in order.

use std::sync::Once;
use std::time::Duration;

use tracing::level_filters::LevelFilter;
use tracing::{Dispatch, Level, dispatcher};

use super::callbacks::Callbacks;
use super::process::at_exit;

/// Events that may wait for the subscriber. Later ones are dropped, since peers cause most of them. It
/// is enough for every connection of a large server to fail at once, in a few MiB.
const BACKLOG: usize = 16 << 10;
/// How long a normal exit waits for them. A subscriber that works needs microseconds for each.
const EXIT_WAIT: Duration = Duration::from_secs(1);

static EVENTS: Callbacks = Callbacks::new("ringway-log");

/// Has `emit`, which logs one event of `level`, called without waiting for the subscriber.
pub(crate) fn defer(level: Level, emit: impl FnOnce() + Send + 'static) {
    if level > LevelFilter::current() {
        // No subscriber will be called, but `tracing` may pass the event to the `log` crate.
        return emit();
    }
    static HOOK: Once = Once::new();
    HOOK.call_once(|| at_exit(flush));
    if EVENTS.len() < BACKLOG {
        let subscriber = dispatcher::get_default(Dispatch::clone);
        EVENTS.push(move || dispatcher::with_default(&subscriber, emit));
    }
}

extern "C" fn flush() {
    EVENTS.flush(EXIT_WAIT);
}
