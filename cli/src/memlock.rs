//! The limit on locked memory, which bounds what this process can register for RDMA.

use std::fs;

use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};

/// The bytes that this process may lock. `None` if there is no limit, or the process is exempt from it.
pub(crate) fn limit() -> Option<u64> {
    getrlimit(Resource::Memlock).current.filter(|_| !is_exempt())
}

/// CAP_IPC_LOCK lifts the limit, but only in the initial user namespace, whose uid map covers every id.
fn is_exempt() -> bool {
    let maps_every_id = |map: String| map.split_whitespace().eq(["0", "0", "4294967295"]);
    capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK))
        && fs::read_to_string("/proc/self/uid_map").map_or(true, maps_every_id)
}
