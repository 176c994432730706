//! Lowering this process's resource limits for a while. A limit applies to every thread, so lower one
//! only in [`Target::alone`](crate::Target::alone) or in a peer's process.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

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
