//! Runs one scenario on one target, and fails it if it hangs.
//!
//! The card model replaces the RDMA libraries for a whole process, and only before their first use.
//! Invariant: each test on the model runs in a process of its own. That is why tests on the model, on
//! sockets and on a real device can share one binary.

use std::process::Command;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::{env, panic, thread};

use rustix::process::{Signal, set_parent_process_death_signal};

use super::assertions::{NOT_RUN, print_uncaptured};
use super::peer_main;
use super::settings::{run_time, seed, time_limit};
use super::target::{Target, TargetKind};

/// Set in the process that is started for a test on the model. Set it by hand to keep such a test in
/// the process that a debugger has started.
const OWN_PROCESS_VARIABLE: &str = "RINGWAY_TEST_OWN_PROCESS";

/// The body of each test that `#[scenario]` makes. `path` is the test function's, crate included.
pub fn run(kind: TargetKind, path: &'static str, scenario: fn(&Target)) {
    let test = path.split_once("::").expect("a path starts with its crate").1;
    peer_main::run_if_peer(kind, test);
    if env::var_os(OWN_PROCESS_VARIABLE).is_some() {
        set_parent_process_death_signal(Some(Signal::KILL)).unwrap();
    } else if matches!(kind, TargetKind::Model(..)) {
        return run_in_own_process(test);
    }
    run_with_watchdog(kind, test, scenario);
}

/// Runs this binary again for `test` alone, and makes its output and its result this test's.
fn run_in_own_process(test: &str) {
    let mut command = Command::new("/proc/self/exe");
    command.args([test, "--exact", "--nocapture", "--color=never"]).env(OWN_PROCESS_VARIABLE, "1");
    let output = command.output().unwrap();
    for line in String::from_utf8_lossy(&output.stderr).split_inclusive('\n') {
        if line.starts_with(NOT_RUN) {
            print_uncaptured(line);
        } else {
            eprint!("{line}");
        }
    }
    // A process that found no such test would succeed too.
    let stdout = String::from_utf8_lossy(&output.stdout);
    let has_passed = output.status.success() && stdout.contains("ok. 1 passed");
    assert!(has_passed, "the test's process ended with {}, and printed:{stdout}", output.status);
}

fn run_with_watchdog(kind: TargetKind, test: &'static str, scenario: fn(&Target)) {
    let limit = time_limit().saturating_add(run_time().unwrap_or_default());
    // Nothing is sent: `running` is dropped when the scenario returns or panics.
    let (running, ended) = mpsc::channel::<()>();
    let body = move || {
        let _running = running;
        let target = Target::new(kind, test);
        scenario(&target);
        target.check_model();
    };
    let thread = thread::Builder::new().name(test.into()).spawn(body).unwrap();
    let has_hung = ended.recv_timeout(limit) == Err(RecvTimeoutError::Timeout);
    assert!(!has_hung, "{test} hangs: no end after {limit:?}, with RINGWAY_TEST_SEED={}", seed());
    thread.join().unwrap_or_else(|cause| panic::resume_unwind(cause));
}
