//! A pool's protection domain on one device, and its lazy registrations.
//!
//! Invariant: the verbs objects exist only while some connection on that device is a member. The
//! connection's id is what keeps the device's context open, and a removed device is let go of as
//! soon as its connections are.

use std::collections::HashMap;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, Weak};

use super::{Chunk, Pool};
use crate::error::{Error, ErrorKind, Result};
use crate::os::device::Context;
use crate::os::lock;
use crate::os::process::PerProcess;
use crate::os::verbs::{Access, Keys, ProtectionDomain, Registration, locked_memory_limit};

/// Every domain of the process, since they all draw on one locked-memory limit.
static DOMAINS: PerProcess<Vec<Weak<Domain>>> = PerProcess::new();

/// A chunk's keys. The chunk stays registered while one is held, or until the domain closes.
#[derive(Clone)]
pub(crate) struct Pin(Arc<Keys>);

impl Pin {
    pub(crate) fn keys(&self) -> Keys {
        *self.0
    }

    fn is_held(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }
}

pub(super) struct Domain(Mutex<Option<Open>>);

struct Open {
    chunks: HashMap<u64, (Registration, Pin)>,
    protection: Arc<ProtectionDomain>,
    members: usize,
}

impl Domain {
    pub(super) fn forget(&self, chunk: u64) {
        if let Some(open) = &mut *lock(&self.0) {
            open.chunks.remove(&chunk);
        }
    }
}

/// One connection's share in a domain. It must be dropped after the connection's queue pair, and
/// before its id.
pub(crate) struct Membership {
    domain: Arc<Domain>,
    pool: Pool,
}

impl Membership {
    /// Joins the pool's domain on this device. The caller drops the protection domain first.
    pub(crate) fn join(pool: &Pool, device: &Context) -> Result<(Self, Arc<ProtectionDomain>)> {
        let member = |domain: &Arc<Domain>| Self { domain: domain.clone(), pool: pool.clone() };
        let mut domains = lock(&pool.0.domains);
        domains.retain(|domain| lock(&domain.0).is_some());
        for domain in domains.iter() {
            if let Some(open) = &mut *lock(&domain.0)
                && open.protection.is_on(device)
            {
                open.members += 1;
                return Ok((member(domain), open.protection.clone()));
            }
        }
        let protection = ProtectionDomain::new(device)?;
        let open = Open { chunks: HashMap::new(), protection: protection.clone(), members: 1 };
        let domain = Arc::new(Domain(Mutex::new(Some(open))));
        domains.push(domain.clone());
        let mut all = lock(DOMAINS.get());
        all.retain(|known| known.strong_count() > 0);
        all.push(Arc::downgrade(&domain));
        Ok((member(&domain), protection))
    }

    /// A handle that registers chunks, and may outlive the membership.
    pub(crate) fn registrar(&self) -> impl Fn(&Chunk) -> Result<Pin> + Send + Sync + use<> {
        let (domain, pool) = (self.domain.clone(), self.pool.clone());
        move |chunk| Self::with_room(|| pin(&domain, &pool, chunk))
    }

    /// Calls `register`, and once more after unregistering idle chunks if locked memory ran short.
    pub(crate) fn with_room<T>(mut register: impl FnMut() -> Result<T>) -> Result<T> {
        register().or_else(|error| {
            let mut freed = false;
            if error.kind() == ErrorKind::LockedMemory {
                for_each_open(|open| {
                    let before = open.chunks.len();
                    open.chunks.retain(|_, (_, pin)| pin.is_held());
                    freed |= open.chunks.len() < before;
                });
            }
            if freed { register() } else { Err(error) }
        })
    }
}

fn pin(domain: &Arc<Domain>, pool: &Pool, chunk: &Chunk) -> Result<Pin> {
    let Some(open) = &mut *lock(&domain.0) else {
        return Err(Error::new(ErrorKind::PeerLost, "the connection has ended"));
    };
    if let Some((_, pin)) = open.chunks.get(&chunk.id()) {
        return Ok(pin.clone());
    }
    let registration = Registration::new(&open.protection, chunk.pages(), Access::PeerReads);
    chunk.unlockable.store(registration.is_err(), Ordering::Relaxed);
    let registration = registration?;
    let pin = Pin(Arc::new(registration.keys()));
    open.chunks.insert(chunk.id(), (registration, pin.clone()));
    chunk.remember(domain);
    pool.0.registrations.fetch_add(1, Ordering::Relaxed);
    Ok(pin)
}

fn for_each_open(mut each: impl FnMut(&mut Open)) {
    let domains: Vec<_> = lock(DOMAINS.get()).iter().filter_map(Weak::upgrade).collect();
    for domain in domains {
        lock(&domain.0).as_mut().map(&mut each);
    }
}

/// Whether `len` more bytes might be lockable once the transfers under way have ended.
pub(crate) fn may_free_locked_memory(len: usize) -> bool {
    let mut registered = false;
    for_each_open(|open| registered |= !open.chunks.is_empty());
    registered && locked_memory_limit().is_none_or(|limit| (len as u64) < limit)
}

impl Drop for Membership {
    fn drop(&mut self) {
        if self.pool.birth().is_here() {
            // Closed under the lock, so no chunk that is being dropped is deregistered later.
            lock(&self.domain.0).take_if(|open| {
                open.members -= 1;
                open.members == 0
            });
        }
    }
}
