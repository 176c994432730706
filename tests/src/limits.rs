//! Lowering this process's resource limits for a while. A limit applies to every thread, so lower one
//! only in [`Target::alone`](crate::Target::alone) or in a peer's process.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::status_bytes;

/// With these variables glibc has one heap, and takes its address space at the start. Only Ringway's
/// mappings then meet a limit: Rust would abort if the heap could not grow. `VmSize` is steady too. A
/// thread that makes a heap of its own maps 64 MiB too much for a moment, in order to align it.
pub(crate) const ONE_HEAP: [(&str, &str); 2] =
    [("MALLOC_ARENA_MAX", "1"), ("MALLOC_TOP_PAD_", "134217728")];

/// Sets a soft limit until it is dropped.
#[derive(Debug)]
#[must_use]
pub struct SoftLimit {
    resource: Resource,
    before: Rlimit,
}

impl SoftLimit {
    /// Sets the soft limit on `resource`.
    pub fn new(resource: Resource, limit: usize) -> Self {
        let before = getrlimit(resource);
        setrlimit(resource, Rlimit { current: Some(limit as u64), ..before }).unwrap();
        Self { resource, before }
    }

    /// Leaves `spare` bytes of address space. The process must have been started with
    /// [`one_heap`](crate::PeerBuilder::one_heap).
    pub fn address_space(spare: usize) -> Self {
        let has_one_heap = ONE_HEAP.iter().all(|(name, _)| std::env::var_os(name).is_some());
        assert!(has_one_heap, "start this process with `t.peer().one_heap()`");
        Self::new(Resource::As, status_bytes("VmSize") + spare)
    }

    /// Leaves no file descriptor free: the standard streams take all three. The limit is not 0, since
    /// `poll` refuses more entries than the limit.
    pub fn no_descriptors() -> Self {
        Self::new(Resource::Nofile, 3)
    }
}

impl Drop for SoftLimit {
    fn drop(&mut self) {
        setrlimit(self.resource, self.before).unwrap();
    }
}
