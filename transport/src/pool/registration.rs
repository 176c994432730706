//! A connection's membership of its pool's protection domain, and registering a range of a chunk there.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};

use super::chunk::Chunk;
use super::domain::{
    Domain, Key, MEMBERS, MrRef, Open, REGISTERED, RELEASES, is_within_limit,
    retry_on_locked_memory_shortage,
};
use super::state::Pool;
use crate::error::{Error, ErrorKind, Result};
use crate::sys::lock;
use crate::sys::verbs::device::DeviceContext;
use crate::sys::verbs::memory::{
    Access, MemoryRegion, ProtectionDomain, enforced_locked_memory_limit,
};

/// If the first try locks too much, a chunk is registered in aligned pieces of this size: an eighth of the
/// usual limit. If that is too much as well, just the pages of the message are.
const PIECE: usize = 1 << 20;

/// One connection's share in a domain. It must be dropped after the connection's queue pair, and
/// before its id.
pub(crate) struct DomainRef {
    domain: Arc<Domain>,
    pool: Pool,
}

impl DomainRef {
    /// Joins the pool's domain on this device. The caller drops the protection domain first.
    pub(crate) fn join(
        pool: &Pool,
        device: &DeviceContext,
    ) -> Result<(Self, Arc<ProtectionDomain>)> {
        let member = |domain: &Arc<Domain>| {
            MEMBERS.fetch_add(1, Ordering::Relaxed);
            Self { domain: domain.clone(), pool: pool.clone() }
        };
        let mut domains = lock(&pool.0.domains);
        domains.retain(|domain| lock(&domain.open).is_some());
        for domain in domains.iter() {
            if let Some(open) = &mut *lock(&domain.open)
                && open.protection.is_on(device)
            {
                open.members += 1;
                return Ok((member(domain), open.protection.clone()));
            }
        }
        let protection = ProtectionDomain::new(device)?;
        let registrations = BTreeMap::new();
        let open = Open { registrations, protection: protection.clone(), members: 1 };
        let page = rustix::param::page_size();
        let largest_piece = enforced_locked_memory_limit()
            .map_or(usize::MAX, |limit| (limit / 8).max(page).next_multiple_of(page));
        let domain = Arc::new(Domain {
            open: Mutex::new(Some(open)),
            pool: pool.0.this.clone(),
            largest_piece,
        });
        domains.push(domain.clone());
        Ok((member(&domain), protection))
    }

    /// A handle that registers a range of a chunk, and may outlive the membership.
    pub(crate) fn registrar(
        &self,
    ) -> impl Fn(&Chunk, Range<usize>) -> Result<MrRef> + Send + Sync + use<> {
        let (domain, pool) = (self.domain.clone(), self.pool.clone());
        move |chunk, range| register_range(&domain, &pool, chunk, range)
    }
}

impl Drop for DomainRef {
    fn drop(&mut self) {
        if !self.pool.fork_generation().is_current() {
            return;
        }
        MEMBERS.fetch_sub(1, Ordering::Relaxed);
        // Closed under the lock, so no chunk that is being dropped is deregistered later.
        let mut state = lock(&self.domain.open);
        let open = state.as_mut().expect("open while it has a member");
        open.members -= 1;
        if open.members == 0 {
            *state = None;
            lock(REGISTERED.get()).remove(&self.domain.address());
        }
        // The connection's rings have been freed.
        RELEASES.fetch_add(1, Ordering::Relaxed);
    }
}

fn ended() -> Error {
    Error::new(ErrorKind::PeerLost, "the connection has ended")
}

fn register_range(
    domain: &Arc<Domain>,
    pool: &Pool,
    chunk: &Chunk,
    range: Range<usize>,
) -> Result<MrRef> {
    let len = chunk.pages().len();
    let around = |unit: usize| {
        let end = range.end.checked_next_multiple_of(unit).map_or(len, |end| end.min(len));
        (chunk.id(), range.start / unit * unit, end)
    };
    let choices =
        [domain.largest_piece, domain.largest_piece.min(PIECE), rustix::param::page_size()]
            .map(around);
    {
        let state = lock(&domain.open);
        let registrations = &state.as_ref().ok_or_else(ended)?.registrations;
        if let Some((_, mr)) = choices.iter().find_map(|key| registrations.get(key)) {
            return Ok(mr.clone());
        }
    }
    chunk.remember(domain);
    let attempt = |key @ (_, start, end): Key| {
        let once = || register(domain, pool, chunk, key);
        // Unregistering others makes no room for what is over the limit by itself.
        let needed = if key == choices[2] { range.len() } else { end - start };
        if is_within_limit(needed) { retry_on_locked_memory_shortage(once) } else { once() }
    };
    let mut outcome = attempt(choices[0]);
    for pair in choices.windows(2).filter(|pair| pair[0] != pair[1]) {
        if outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::LockedMemory) {
            outcome = attempt(pair[1]);
        }
    }
    outcome
}

fn register(domain: &Arc<Domain>, pool: &Pool, chunk: &Chunk, key: Key) -> Result<MrRef> {
    let mut state = lock(&domain.open);
    let open = state.as_mut().ok_or_else(ended)?;
    if let Some((_, mr)) = open.registrations.get(&key) {
        return Ok(mr.clone());
    }
    let pages = chunk.pages().part(key.1..key.2);
    let registration = MemoryRegion::new(&open.protection, &pages, Access::PeerReads)?;
    let mr = MrRef(Arc::new(registration.keys()));
    open.registrations.insert(key, (registration, mr.clone()));
    lock(REGISTERED.get()).insert(domain.address(), Arc::downgrade(domain));
    pool.0.registrations.fetch_add(1, Ordering::Relaxed);
    Ok(mr)
}
