//! Changing the process's user.

use super::assertions::eventually;

/// The signal with which glibc has every other thread change its user.
const SIGSETXID: u32 = 33;

/// Calls `setuid`, and waits until the main thread has left glibc's signal handler for that. The handler runs
/// on the signal stack, which `std::process::exit` unmaps. So an exit right after `setuid` could crash.
pub fn become_user(user: u32) {
    // SAFETY: the call takes no pointers.
    assert_eq!(unsafe { libc::setuid(user) }, 0, "cannot become user {user}");
    eventually("the main thread has changed its user", || {
        let status = std::fs::read_to_string("/proc/self/status").unwrap();
        let blocked = status.lines().find_map(|line| line.strip_prefix("SigBlk:")).unwrap();
        // A signal is blocked while its handler runs.
        u64::from_str_radix(blocked.trim(), 16).unwrap() & 1 << (SIGSETXID - 1) == 0
    });
}
