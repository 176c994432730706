//! The environment variables that adjust a test run, and the time limits that catch hangs.

use std::env;
use std::time::Duration;

/// How long to wait for what must happen. It only catches hangs, so it is long enough for a busy
/// emulated machine.
pub const HANG_TIMEOUT: Duration = Duration::from_secs(30);

fn number_from_env(variable: &str) -> Option<u64> {
    let text = env::var(variable).ok()?;
    Some(text.parse().unwrap_or_else(|_| panic!("{variable} must be a number, not {text:?}")))
}

/// The seed of the model and of random choices: `RINGWAY_TEST_SEED`, or 1.
pub fn seed() -> u64 {
    number_from_env("RINGWAY_TEST_SEED").unwrap_or(1)
}

/// Whether `RINGWAY_TEST_FULL=1` asks for the long versions of tests.
pub fn is_full_run() -> bool {
    number_from_env("RINGWAY_TEST_FULL") == Some(1)
}

/// After how long a whole test counts as hung. `RINGWAY_TEST_TIMEOUT` sets it, in seconds.
pub fn time_limit() -> Duration {
    let default = if is_full_run() { 3600 } else { 180 };
    Duration::from_secs(number_from_env("RINGWAY_TEST_TIMEOUT").unwrap_or(default))
}

/// How long `RINGWAY_TEST_SECONDS` asks an open-ended test to run.
pub fn run_time() -> Option<Duration> {
    number_from_env("RINGWAY_TEST_SECONDS").map(Duration::from_secs)
}
