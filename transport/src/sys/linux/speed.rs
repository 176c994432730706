//! How fast this machine is, for the times that depend on it.

use std::sync::OnceLock;
use std::time::{Duration, Instant};

/// A cheap system call takes less than this on real hardware, whatever its mitigations cost.
const SLOWEST_NATIVE_SYSCALL: Duration = Duration::from_micros(2);

/// About how many times as long sleeping, waking and writing take under emulation.
const EMULATION_SLOWDOWN: u32 = 10;

/// The time of a cheap system call, measured once for the whole process.
pub(crate) fn syscall_time() -> Duration {
    static TIME: OnceLock<Duration> = OnceLock::new();
    *TIME.get_or_init(|| {
        let time_syscall = |_| {
            let start = Instant::now();
            std::hint::black_box(rustix::process::getppid());
            start.elapsed()
        };
        let fastest = (0..16).map(time_syscall).min().unwrap_or_default();
        fastest.clamp(Duration::from_nanos(100), SLOWEST_NATIVE_SYSCALL)
    })
}

/// Returns `time` on real hardware, and more under emulation.
pub(crate) fn scaled(time: Duration) -> Duration {
    if syscall_time() < SLOWEST_NATIVE_SYSCALL { time } else { time * EMULATION_SLOWDOWN }
}
