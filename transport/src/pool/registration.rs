//! A connection's membership of its pool's protection domain, and the registration of chunks in that
//! domain. A chunk is registered when a transfer first uses it.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};

use super::chunk::Chunk;
use super::domain::{
    CONNECTION_COUNT, ChunkRange, DOMAINS_WITH_REGIONS, Domain, MrRef, OpenDomain, RELEASE_COUNT,
    Registration,
};
use super::locked_memory::{is_within_limit, retry_on_locked_memory_shortage};
use super::state::Pool;
use crate::error::{Error, ErrorKind, Result};
use crate::sys::lock;
use crate::sys::verbs::device::DeviceContext;
use crate::sys::verbs::memory::{
    Access, MemoryRegion, ProtectionDomain, WriteOrder, enforced_locked_memory_limit,
};

/// The piece size to try if pieces of `Domain::max_piece_len` lock too much. It is an eighth of the
/// usual locked-memory limit.
const FALLBACK_PIECE_LEN: usize = 1 << 20;

/// One connection's membership of a domain. It must be dropped after the connection's queue pair, and
/// before the connection's rdma_cm id.
pub(crate) struct DomainRef {
    pub(super) domain: Arc<Domain>,
    pub(super) pool: Pool,
}

impl DomainRef {
    /// Joins the pool's domain on `device` with `write_order`, and opens that domain if the pool has none.
    /// The caller must drop the returned protection domain before the `DomainRef`.
    pub(crate) fn join(
        pool: &Pool,
        device: &DeviceContext,
        write_order: WriteOrder,
    ) -> Result<(Self, Arc<ProtectionDomain>)> {
        let mut domains = lock(&pool.0.domains);
        domains.retain(|domain| lock(&domain.open).is_some());
        for domain in domains.iter() {
            if let Some(open) = &mut *lock(&domain.open)
                && open.protection_domain.is_on(device)
                && open.protection_domain.write_order == write_order
            {
                open.members += 1;
                return Ok((Self::new(domain, pool), open.protection_domain.clone()));
            }
        }
        let protection_domain = ProtectionDomain::with_write_order(device, write_order)?;
        let open = OpenDomain {
            registrations: BTreeMap::new(),
            protection_domain: protection_domain.clone(),
            members: 1,
        };
        let page_size = rustix::param::page_size();
        let max_piece_len = match enforced_locked_memory_limit() {
            Some(limit) => (limit / 8).max(page_size).next_multiple_of(page_size),
            None => usize::MAX,
        };
        let domain = Arc::new(Domain {
            open: Mutex::new(Some(open)),
            registering: Mutex::default(),
            pool: pool.0.weak_self.clone(),
            max_piece_len,
        });
        domains.push(domain.clone());
        Ok((Self::new(&domain, pool), protection_domain))
    }

    /// The caller has already counted this member in `OpenDomain::members`.
    fn new(domain: &Arc<Domain>, pool: &Pool) -> Self {
        CONNECTION_COUNT.fetch_add(1, Ordering::Relaxed);
        Self { domain: domain.clone(), pool: pool.clone() }
    }

    /// A function that registers a range of a chunk. It may outlive the membership, and fails once the
    /// domain has closed.
    pub(crate) fn registrar(
        &self,
    ) -> impl Fn(&Chunk, Range<usize>) -> Result<MrRef> + Send + Sync + use<> {
        let domain = self.domain.clone();
        let pool = self.pool.clone();
        move |chunk, range| register_range(&domain, &pool, chunk, range)
    }
}

impl Drop for DomainRef {
    fn drop(&mut self) {
        if !self.pool.fork_generation().is_current() {
            return;
        }
        CONNECTION_COUNT.fetch_sub(1, Ordering::Relaxed);
        let mut guard = lock(&self.domain.open);
        let open = guard.as_mut().expect("open while it has a member");
        open.members -= 1;
        if open.members == 0 {
            drop(guard);
            let _no_registration = lock(&self.domain.registering);
            // The domain is closed under its lock. So a chunk that is being dropped meanwhile cannot free
            // its memory before its regions are deregistered.
            let mut guard = lock(&self.domain.open);
            // Another connection may have joined since.
            if guard.as_ref().is_some_and(|open| open.members == 0) {
                *guard = None;
                lock(DOMAINS_WITH_REGIONS.get()).remove(&self.domain.address());
            }
        }
        // The connection's rings have been freed, which released locked memory.
        RELEASE_COUNT.fetch_add(1, Ordering::Relaxed);
    }
}

pub(super) fn closed_error() -> Error {
    Error::new(ErrorKind::PeerLost, "the connection has ended")
}

/// Finds or registers a memory region that covers `range` of `chunk`.
///
/// There are three candidates, and each is tried if the one before locks too much: `range` widened to
/// aligned pieces of `Domain::max_piece_len`, to those of `FALLBACK_PIECE_LEN`, and to whole pages.
fn register_range(
    domain: &Arc<Domain>,
    pool: &Pool,
    chunk: &Chunk,
    range: Range<usize>,
) -> Result<MrRef> {
    let chunk_len = chunk.pages().len();
    let widen_to = |unit: usize| ChunkRange {
        chunk_id: chunk.id(),
        start: range.start / unit * unit,
        end: range.end.checked_next_multiple_of(unit).map_or(chunk_len, |end| end.min(chunk_len)),
    };
    let pages_only = widen_to(rustix::param::page_size());
    let candidates = [
        widen_to(domain.max_piece_len),
        widen_to(domain.max_piece_len.min(FALLBACK_PIECE_LEN)),
        pages_only,
    ];
    {
        let guard = lock(&domain.open);
        let registrations = &guard.as_ref().ok_or_else(closed_error)?.registrations;
        if let Some(existing) = candidates.iter().find_map(|piece| registrations.get(piece)) {
            return Ok(existing.mr.clone());
        }
    }
    chunk.registered_in.add_domain(domain);
    let attempt = |piece: ChunkRange| {
        let register = || register_piece(domain, pool, chunk, piece);
        // Deregistering other regions makes no room for a piece that is over the limit by itself.
        let needed = if piece == pages_only { range.len() } else { piece.len() };
        if is_within_limit(needed) { retry_on_locked_memory_shortage(register) } else { register() }
    };
    let mut result = attempt(candidates[0]);
    for pair in candidates.windows(2) {
        let locks_too_much =
            result.as_ref().is_err_and(|error| error.kind() == ErrorKind::LockedMemory);
        if locks_too_much && pair[1] != pair[0] {
            result = attempt(pair[1]);
        }
    }
    result
}

fn register_piece(
    domain: &Arc<Domain>,
    pool: &Pool,
    chunk: &Chunk,
    piece: ChunkRange,
) -> Result<MrRef> {
    let mut guard = lock(&domain.open);
    let open = guard.as_mut().ok_or_else(closed_error)?;
    // Another thread may have registered the piece since `register_range` checked.
    if let Some(existing) = open.registrations.get(&piece) {
        return Ok(existing.mr.clone());
    }
    let pages = chunk.pages().part(piece.start..piece.end);
    let region = MemoryRegion::new(&open.protection_domain, &pages, Access::PeerReads)?;
    Ok(insert_registration(domain, open, pool, piece, region))
}

/// `open` is the content of `domain.open`.
pub(super) fn insert_registration(
    domain: &Arc<Domain>,
    open: &mut OpenDomain,
    pool: &Pool,
    piece: ChunkRange,
    region: MemoryRegion,
) -> MrRef {
    let registration = Registration::new(region);
    let mr = registration.mr.clone();
    open.registrations.insert(piece, registration);
    lock(DOMAINS_WITH_REGIONS.get()).insert(domain.address(), Arc::downgrade(domain));
    pool.0.registration_count.fetch_add(1, Ordering::Relaxed);
    mr
}
