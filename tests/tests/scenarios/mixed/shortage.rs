//! A worker's low limits, and the shortages that come and go within them.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use fastrand::Rng;
use rustix::process::Resource;

use ringway_tests::limits::SoftLimit;

/// Enough to set a round up: four connections on RDMA, each with an event loop of its own.
pub(super) const DESCRIPTORS: u64 = 96;
/// The usual limit, which the contract names.
pub(super) const LOCKED_BYTES: u64 = 8 << 20;
/// Beyond what a worker starts with: the stacks of a round's threads, and its pools at both ends.
const ADDRESS_SPACE: usize = 256 << 20;

/// A sanitizer has a heap of its own, and dies if it cannot map more.
fn can_limit_address_space() -> bool {
    cfg!(target_env = "gnu") && std::env::var_os("ASAN_OPTIONS").is_none()
}

pub(super) fn limit_address_space() -> Option<SoftLimit> {
    can_limit_address_space().then(|| SoftLimit::address_space(ADDRESS_SPACE))
}

/// Something has run out, or nearly so, until this is dropped.
#[derive(Default)]
pub(super) struct Shortage {
    limits: Vec<SoftLimit>,
    descriptors: Vec<OwnedFd>,
}

impl Shortage {
    /// Limits a random choice of address space, locked memory and file descriptors.
    pub(super) fn begin(rng: &mut Rng) -> Self {
        let mut shortage = Self::default();
        if rng.bool() && can_limit_address_space() {
            let spare = rng.choice([0, 256 << 10, 4 << 20]).unwrap();
            shortage.limits.push(SoftLimit::address_space(spare));
        }
        if rng.bool() {
            let locked_bytes = rng.choice([0, 1 << 20, 2 << 20]).unwrap();
            shortage.limits.push(SoftLimit::new(Resource::Memlock, locked_bytes));
        }
        // File descriptors come last, since `SoftLimit::address_space` above needs one.
        if rng.bool() {
            let copies = std::iter::from_fn(|| io::stderr().as_fd().try_clone_to_owned().ok());
            shortage.descriptors = copies.collect();
            if rng.bool() {
                shortage.descriptors.pop();
            }
        }
        shortage
    }
}
