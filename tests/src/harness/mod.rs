//! What every scenario needs: a target, peers, a watchdog, patterns and measurements.

mod assertions;
mod control;
mod measure;
mod pattern;
mod peer;
mod peer_builder;
mod peer_main;
mod run;
mod settings;
mod target;
mod user;

pub use assertions::{assert_fails, eventually, not_run};
pub use measure::{allocations, cpu_time, open_descriptors, status_bytes, thread_allocations};
pub use pattern::{assert_pattern, checksum, fill, pattern};
pub use peer::Peer;
pub use peer_builder::PeerBuilder;
pub use settings::{HANG_TIMEOUT, is_full_run, run_time, seed, time_limit};
pub use target::{Queues, Target, TargetKind};
pub use user::become_user;

/// The names that the tests made by `#[scenario]` use.
#[doc(hidden)]
pub mod macro_support {
    pub use ringway::RdmaMode::{SendReceive, WriteRing};
    use ringway_card_model::Profile;

    pub use super::run::run;
    pub use super::target::Queues::{Own, Shared};
    pub use super::target::TargetKind::{Device, Model, Shm, Tcp, Tcp6, Tls};

    pub const ROCE: fn() -> Profile = Profile::connectx_roce;
    pub const INFINIBAND: fn() -> Profile = Profile::connectx_infiniband;
    pub const E810: fn() -> Profile = Profile::e810;
}
