//! Running a closure in a forked child.

use std::panic::{AssertUnwindSafe, catch_unwind};

use rustix::process::{self, Pid, Signal, WaitOptions};

/// Runs `body` in a child with that child's copy of `value`, and returns the parent's back.
#[track_caller]
pub fn in_child<T>(value: T, body: impl FnOnce(T)) -> T {
    // SAFETY: the child uses only Ringway and the allocator, which are both made for this.
    let child = unsafe { libc::fork() };
    if child == 0 {
        process::set_parent_process_death_signal(Some(Signal::KILL)).unwrap();
        let failed = catch_unwind(AssertUnwindSafe(|| body(value))).is_err();
        // SAFETY: the call takes no pointers.
        unsafe { libc::_exit(failed.into()) }
    }
    assert!(child > 0, "cannot fork");
    let (_, status) =
        process::waitpid(Pid::from_raw(child), WaitOptions::empty()).unwrap().unwrap();
    assert_eq!(status.exit_status(), Some(0), "the child has failed");
    value
}
