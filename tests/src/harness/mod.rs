//! What every scenario needs: a target, peers, a watchdog, patterns and measurements.

mod measure;
mod pattern;
mod peer;
mod run;
mod target;

pub use measure::{allocations, cpu_time, open_descriptors, status_bytes, thread_allocations};
pub use pattern::{assert_pattern, checksum, fill, pattern};
pub use peer::{Launch, Peer};
pub use run::{
    PATIENCE, assert_fails, eventually, is_full_run, not_run, run, run_time, seed, time_limit,
};
pub use target::{Kind, Target};
