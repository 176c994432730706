//! What this process holds, for telling a leak from a steady state.

use std::fmt;
use std::time::{Duration, Instant};

/// The allocator keeps some of what is freed, and each new thread may add an arena and a stack.
const SPARE_KIB: usize = 4 << 10;
const SPARE_MAPPINGS: usize = 16;
/// The background thread frees a connection some time after it is dropped.
const HANG_TIMEOUT: Duration = Duration::from_secs(20);

/// A process's file descriptors and memory at one moment.
#[derive(Clone, Copy, Debug)]
pub struct Footprint {
    /// Open file descriptors.
    pub descriptors: usize,
    /// Mappings.
    pub mappings: usize,
    /// Resident memory in KiB.
    pub resident_kib: usize,
    /// Memory that is pinned for a device, in KiB.
    pub pinned_kib: usize,
}

impl Footprint {
    /// Measures this process.
    pub fn now() -> Self {
        // Otherwise the memory that the allocator keeps for later would look like a leak.
        #[cfg(target_env = "gnu")]
        // SAFETY: the call takes no pointers, and frees only what is unused.
        unsafe {
            libc::malloc_trim(0);
        }
        let read = |name| std::fs::read_to_string(format!("/proc/self/{name}")).expect("no /proc");
        let status = read("status");
        let kib = |key| {
            let line = status.lines().find_map(|line| line.strip_prefix(key));
            line.and_then(|line| line.split_whitespace().next()?.parse().ok()).unwrap_or(0)
        };
        Self {
            descriptors: std::fs::read_dir("/proc/self/fd").expect("no /proc").count(),
            mappings: read("maps").lines().count(),
            resident_kib: kib("VmRSS:"),
            pinned_kib: kib("VmPin:"),
        }
    }

    /// Measures this process once its count of file descriptors has stopped changing.
    pub fn settled() -> Self {
        let mut last = Self::now();
        loop {
            std::thread::sleep(Duration::from_millis(200));
            let now = Self::now();
            if now.descriptors == last.descriptors {
                return now;
            }
            last = now;
        }
    }

    /// Waits until the process is no larger than this footprint again, and returns the new
    /// footprint. Panics if it stays larger.
    #[track_caller]
    pub fn assert_regained(self) -> Self {
        let start = Instant::now();
        loop {
            let now = Self::now();
            // A sanitizer holds freed memory back, and finds leaks by itself.
            let sanitized = std::env::var_os("ASAN_OPTIONS").is_some();
            let memory = now.mappings <= self.mappings + SPARE_MAPPINGS
                && now.resident_kib <= self.resident_kib + SPARE_KIB;
            let exact = now.descriptors <= self.descriptors && now.pinned_kib <= self.pinned_kib;
            if exact && (memory || sanitized) {
                return now;
            }
            assert!(start.elapsed() < HANG_TIMEOUT, "a leak: from {self} to {now}");
            std::thread::sleep(Duration::from_millis(10));
        }
    }
}

impl fmt::Display for Footprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { descriptors, mappings, resident_kib, pinned_kib } = self;
        write!(
            f,
            "{descriptors} descriptors, {mappings} mappings, {resident_kib} KiB resident, \
             {pinned_kib} KiB pinned"
        )
    }
}
