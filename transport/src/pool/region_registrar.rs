//! Registering the regions of one-sided access in a pool's protection domain.
//!
//! A region is registered whole, and once for each access level that is asked for. As with a chunk, a
//! registration that nothing uses is given up when locked memory runs short.

use std::sync::Arc;

use super::domain::{ChunkRange, Domain, MrRef};
use super::locked_memory::{is_within_limit, retry_on_locked_memory_shortage};
use super::registered::RegisteredIn;
use super::registration::{DomainRef, closed_error, insert_registration};
use super::state::Pool;
use crate::error::{ErrorKind, Result};
use crate::sys::lock;
use crate::sys::region::RegionMemory;
use crate::sys::verbs::memory::{MemoryRegion, RegionAccess};

/// A region's memory, with the record of its registrations.
pub(crate) struct RegistrableRegion {
    /// Indexed by `RegionAccess`. Declared before `memory`, which they must not outlive.
    levels: [RegisteredIn; 3],
    pub(crate) memory: Arc<RegionMemory>,
}

impl RegistrableRegion {
    pub(crate) fn new(memory: Arc<RegionMemory>) -> Self {
        Self { levels: std::array::from_fn(|_| RegisteredIn::new()), memory }
    }

    /// An id that no other region or chunk of this process ever has.
    pub(crate) fn id(&self) -> u64 {
        self.levels[0].id()
    }

    fn key(&self, level: &RegisteredIn) -> ChunkRange {
        ChunkRange { chunk_id: level.id(), start: 0, end: self.memory.pages().len() }
    }
}

/// It may outlive its connection's membership of the domain, and fails once the domain has closed.
#[derive(Clone)]
pub(crate) struct RegionRegistrar {
    domain: Arc<Domain>,
    pool: Pool,
}

impl RegionRegistrar {
    pub(crate) fn new(member: &DomainRef) -> Self {
        Self { domain: member.domain.clone(), pool: member.pool.clone() }
    }

    /// A registration that gives the peer exactly `access`. For local use, any will do.
    pub(crate) fn find(&self, region: &RegistrableRegion, access: RegionAccess) -> Option<MrRef> {
        let levels = match access {
            RegionAccess::Local => &region.levels,
            _ => std::slice::from_ref(&region.levels[access as usize]),
        };
        let open = lock(&self.domain.open);
        let registrations = &open.as_ref()?.registrations;
        let found = levels.iter().rev().find_map(|level| registrations.get(&region.key(level)));
        found.map(|registration| registration.mr.clone())
    }

    /// Like `find`, and registers the region if there is none.
    pub(crate) fn register(
        &self,
        region: &RegistrableRegion,
        access: RegionAccess,
    ) -> Result<MrRef> {
        if let Some(mr) = self.find(region, access) {
            return Ok(mr);
        }
        let register = || self.register_now(region, access);
        // Deregistering others makes no room for a region that is over the limit by itself.
        let can_fit = is_within_limit(region.memory.pages().len());
        let result = if can_fit { retry_on_locked_memory_shortage(register) } else { register() };
        result.map_err(|error| match error.kind() {
            ErrorKind::LockedMemory => {
                error.with_advice(ErrorKind::LockedMemory, "a region is locked as a whole")
            }
            _ => error,
        })
    }

    fn register_now(&self, region: &RegistrableRegion, access: RegionAccess) -> Result<MrRef> {
        let _stays_open = lock(&self.domain.registering);
        // Another thread may have registered it meanwhile.
        if let Some(mr) = self.find(region, access) {
            return Ok(mr);
        }
        let protection_domain =
            lock(&self.domain.open).as_ref().ok_or_else(closed_error)?.protection_domain.clone();
        let level = &region.levels[access as usize];
        level.add_domain(&self.domain);
        let registered =
            MemoryRegion::for_one_sided_access(&protection_domain, &region.memory, access)?;
        let mut guard = lock(&self.domain.open);
        let open = guard.as_mut().expect("it is closed only under `registering`");
        Ok(insert_registration(&self.domain, open, &self.pool, region.key(level), registered))
    }
}
