//! A worker's low limits, and the shortages that come and go within them.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use fastrand::Rng;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use ringway_tests::status_bytes;

/// Enough to set a round up: four connections on RDMA, each with an event loop of its own.
pub(super) const DESCRIPTORS: u64 = 96;
/// The usual limit, which the contract names.
pub(super) const LOCKED_BYTES: u64 = 8 << 20;
/// Beyond what a worker starts with: the stacks of a round's threads, and its pools at both ends.
const ADDRESS_SPACE: u64 = 256 << 20;

/// Sets a soft limit, and returns the limits from before.
fn set_soft_limit(resource: Resource, limit: u64) -> Rlimit {
    let before = getrlimit(resource);
    setrlimit(resource, Rlimit { current: Some(limit), ..before }).unwrap();
    before
}

/// A sanitizer has a heap of its own, and dies if it cannot map more.
fn can_limit_address_space() -> bool {
    cfg!(target_env = "gnu") && std::env::var_os("ASAN_OPTIONS").is_none()
}

pub(super) fn limit_address_space() {
    if can_limit_address_space() {
        set_soft_limit(Resource::As, status_bytes("VmSize") as u64 + ADDRESS_SPACE);
    }
}

/// Something has run out, or nearly so, until this is dropped.
#[derive(Default)]
pub(super) struct Shortage {
    descriptors: Vec<OwnedFd>,
    usual_limits: Vec<(Resource, Rlimit)>,
}

impl Shortage {
    /// Limits a random choice of address space, locked memory and file descriptors.
    pub(super) fn begin(rng: &mut Rng) -> Self {
        let mut shortage = Self::default();
        if rng.bool() && can_limit_address_space() {
            let spare = rng.choice([0, 256 << 10, 4 << 20]).unwrap();
            shortage.lower(Resource::As, status_bytes("VmSize") as u64 + spare);
        }
        if rng.bool() {
            shortage.lower(Resource::Memlock, rng.choice([0, 1 << 20, 2 << 20]).unwrap());
        }
        // File descriptors come last, since `status_bytes` above needs one.
        if rng.bool() {
            let copies = std::iter::from_fn(|| io::stderr().as_fd().try_clone_to_owned().ok());
            shortage.descriptors = copies.collect();
            if rng.bool() {
                shortage.descriptors.pop();
            }
        }
        shortage
    }

    fn lower(&mut self, resource: Resource, limit: u64) {
        self.usual_limits.push((resource, set_soft_limit(resource, limit)));
    }
}

impl Drop for Shortage {
    fn drop(&mut self) {
        for &(resource, limits) in &self.usual_limits {
            setrlimit(resource, limits).unwrap();
        }
    }
}
