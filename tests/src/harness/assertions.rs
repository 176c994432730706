//! Ways for a scenario to wait for a condition, to expect an error, and to say that it cannot run.

use std::fmt::Debug;
use std::io::Write;
use std::time::{Duration, Instant};
use std::{env, thread};

use ringway::{Error, ErrorKind};

use super::settings::HANG_TIMEOUT;

/// How the line that [`not_run`] prints begins.
pub(super) const NOT_RUN: &str = "NOT RUN: ";

/// Waits until `holds` returns true, and fails after [`HANG_TIMEOUT`].
#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < HANG_TIMEOUT, "waited in vain until {what}");
        thread::sleep(Duration::from_millis(1));
    }
}

/// Says that this machine cannot run the test, which should then return. With `CI=true` it fails.
#[track_caller]
pub fn not_run(why: &str) {
    assert!(env::var("CI").as_deref() != Ok("true"), "with CI=true every test must run: {why}");
    let line = format!("{NOT_RUN}{}: {why}\n", thread::current().name().unwrap_or("a test"));
    print_uncaptured(&line);
}

/// Writes to standard error even if the test passes, which `eprint!` does not.
pub(super) fn print_uncaptured(text: &str) {
    std::io::stderr().write_all(text.as_bytes()).unwrap();
}

/// Checks that `result` is an error of `kind` whose text has all of `words`, and returns the error.
#[track_caller]
pub fn assert_fails<T: Debug>(
    result: Result<T, impl Into<Error>>,
    kind: ErrorKind,
    words: &[&str],
) -> Error {
    let error: Error = match result {
        Ok(value) => panic!("expected {kind:?}, got Ok({value:?})"),
        Err(error) => error.into(),
    };
    assert_eq!(error.kind(), kind, "{error}");
    let text = error.to_string();
    assert!(words.iter().all(|word| text.contains(word)), "expected {words:?} in: {text}");
    error
}
