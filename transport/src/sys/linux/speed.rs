//! How fast this machine is, for the times that depend on it.

use std::sync::OnceLock;
use std::time::{Duration, Instant};

/// A cheap system call takes less than this on real hardware, whatever its mitigations cost.
const SLOWEST_NATIVE_SYSCALL: Duration = Duration::from_nanos(500);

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
        fastest.clamp(Duration::from_nanos(100), Duration::from_micros(2))
    })
}

/// Returns `time` on real hardware. Under emulation, where sleeping and waking take far longer, it returns
/// up to 16 times as much.
pub(crate) fn scaled(time: Duration) -> Duration {
    let slowdown = syscall_time().div_duration_f64(SLOWEST_NATIVE_SYSCALL);
    if slowdown > 1.0 { time.mul_f64(slowdown * slowdown) } else { time }
}
