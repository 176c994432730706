//! Turns scenarios into tests, and fails those that hang.

use std::fmt::Debug;
use std::io::Write;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{env, panic, thread};

use ringway::{Error, ErrorKind};

use super::peer;
use super::target::{Kind, Target};

/// How long to wait for what must happen. It only catches hangs, on a busy emulated machine too.
pub const PATIENCE: Duration = Duration::from_secs(30);

/// Makes a test `SCENARIO::TARGET` for each scenario in scope and each target.
///
/// ```ignore
/// scenarios!([sockets, device]: first, second);
/// ```
///
/// | Group | Targets |
/// |---|---|
/// | `sockets` | `shm`, `tcp` (and by name only, `tcp6`) |
/// | `device` | `device_write`, `device_send`, which are ignored unless asked for |
/// | `model` | `roce_write`, `roce_send`, `ib_write`, `ib_send`, `e810_write`, `e810_send` |
#[macro_export]
macro_rules! scenarios {
    ($targets:tt: $($name:ident),+ $(,)?) => {
        $(mod $name { $crate::scenarios!(@each $name $targets); })+
    };
    (@each $name:ident [$($target:ident),+]) => { $($crate::scenarios!(@on $name $target);)+ };
    (@on $name:ident sockets) => { $crate::scenarios!(@each $name [shm, tcp]); };
    (@on $name:ident device) => { $crate::scenarios!(@each $name [device_write, device_send]); };
    (@on $name:ident model) => {
        $crate::scenarios!(@each $name [roce_write, roce_send, ib_write, ib_send, e810_write, e810_send]);
    };
    (@on $name:ident shm) => { $crate::scenarios!(@test $name shm, $crate::Kind::Shm); };
    (@on $name:ident tcp) => { $crate::scenarios!(@test $name tcp, $crate::Kind::Tcp); };
    (@on $name:ident tcp6) => { $crate::scenarios!(@test $name tcp6, $crate::Kind::Tcp6); };
    (@on $name:ident device_write) => { $crate::scenarios!(@device $name device_write WriteRing); };
    (@on $name:ident device_send) => { $crate::scenarios!(@device $name device_send SendReceive); };
    (@on $name:ident roce_write) => { $crate::scenarios!(@model $name roce_write connectx_roce WriteRing); };
    (@on $name:ident roce_send) => { $crate::scenarios!(@model $name roce_send connectx_roce SendReceive); };
    (@on $name:ident ib_write) => { $crate::scenarios!(@model $name ib_write connectx_infiniband WriteRing); };
    (@on $name:ident ib_send) => { $crate::scenarios!(@model $name ib_send connectx_infiniband SendReceive); };
    (@on $name:ident e810_write) => { $crate::scenarios!(@model $name e810_write e810 WriteRing); };
    (@on $name:ident e810_send) => { $crate::scenarios!(@model $name e810_send e810 SendReceive); };
    (@device $name:ident $test:ident $mode:ident) => {
        $crate::scenarios!(@test #[ignore = "needs an RDMA device: run scripts/test"] $name $test,
            $crate::Kind::Device(::ringway::RdmaMode::$mode));
    };
    (@model $name:ident $test:ident $profile:ident $mode:ident) => {
        $crate::scenarios!(@test $name $test,
            $crate::Kind::Model(::ringway_card_model::Profile::$profile, ::ringway::RdmaMode::$mode));
    };
    (@test $(#[$mark:meta])* $name:ident $test:ident, $kind:expr) => {
        #[test]
        $(#[$mark])*
        fn $test() {
            $crate::run($kind, concat!(module_path!(), "::", stringify!($test)), super::$name);
        }
    };
}

/// Runs one scenario under the watchdog, whose time `RINGWAY_TEST_TIMEOUT` sets in seconds. On the
/// model it then checks that no rule was broken and nothing leaked. `path` is the test function's,
/// crate included.
pub fn run(kind: Kind, path: &'static str, scenario: fn(&Target)) {
    let test = path.split_once("::").expect("a path starts with its crate").1;
    peer::serve_if_child(kind, test);
    let limit = time_limit().saturating_add(run_time().unwrap_or_default()).as_secs();
    let (running, ended) = mpsc::channel::<()>();
    let body = move || {
        let _running = running;
        let target = Target::new(kind, test);
        scenario(&target);
        target.check_model();
    };
    let thread = thread::Builder::new().name(test.into()).spawn(body).unwrap();
    let hung = ended.recv_timeout(Duration::from_secs(limit)) == Err(RecvTimeoutError::Timeout);
    assert!(!hung, "{test} hangs: no end after {limit} s, with RINGWAY_TEST_SEED={}", seed());
    thread.join().unwrap_or_else(|cause| panic::resume_unwind(cause));
}

fn number(variable: &str) -> Option<u64> {
    let text = env::var(variable).ok()?;
    Some(text.parse().unwrap_or_else(|_| panic!("{variable} must be a number, not {text:?}")))
}

/// The seed of the model and of random choices: `RINGWAY_TEST_SEED`, or 1.
pub fn seed() -> u64 {
    number("RINGWAY_TEST_SEED").unwrap_or(1)
}

/// Whether `RINGWAY_TEST_FULL=1` asks for the long versions of tests.
pub fn is_full_run() -> bool {
    number("RINGWAY_TEST_FULL") == Some(1)
}

/// After how long a test counts as hung.
pub fn time_limit() -> Duration {
    let usual = if is_full_run() { 3600 } else { 180 };
    Duration::from_secs(number("RINGWAY_TEST_TIMEOUT").unwrap_or(usual))
}

/// How long `RINGWAY_TEST_SECONDS` asks a test that can go on for any time to run.
pub fn run_time() -> Option<Duration> {
    number("RINGWAY_TEST_SECONDS").map(Duration::from_secs)
}

/// Waits until `holds` does, and fails after [`PATIENCE`].
#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < PATIENCE, "waited in vain until {what}");
        thread::sleep(Duration::from_millis(1));
    }
}

/// Says that this machine cannot run the test, which should then return. With `CI=true` it fails.
#[track_caller]
pub fn not_run(why: &str) {
    assert!(env::var("CI").as_deref() != Ok("true"), "with CI=true every test must run: {why}");
    // Not `eprintln`, whose output is hidden when a test passes.
    let line = format!("NOT RUN: {}: {why}\n", thread::current().name().unwrap_or("a test"));
    std::io::stderr().write_all(line.as_bytes()).unwrap();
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
