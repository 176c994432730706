//! Protection domains, memory regions, and the locked-memory limit that they count against.
//!
//! Both must be dropped while an rdma_cm id on their device lives, because only ids keep librdmacm's
//! device context open. A domain cannot own an id, since it outlives the connection that made it. So
//! `pool::DomainRef` keeps this rule, and the card model checks it in every scenario.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use ringway_verbs_sys as ffi;
use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};

use super::device::{DeviceContext, api};
use super::handle::VerbsHandle;
use crate::error::{Error, ErrorKind, Result};
use crate::sys::linux::pages::{Pages, PeerPages};
use crate::sys::region::RegionMemory;

pub(crate) fn locked_memory_limit() -> Option<u64> {
    getrlimit(Resource::Memlock).current
}

/// The locked-memory limit, unless the process may ignore it, as root does.
pub(crate) fn enforced_locked_memory_limit() -> Option<usize> {
    let exempt =
        capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK));
    locked_memory_limit().filter(|_| !exempt).map(|limit| limit as usize)
}

/// The total length of all memory regions. It is a count only, and orders nothing.
static REGISTERED_BYTES: AtomicUsize = AtomicUsize::new(0);

pub(crate) fn registered_bytes() -> usize {
    REGISTERED_BYTES.load(Ordering::Relaxed)
}

/// The error of a verb that locks about `bytes` of memory.
#[cold]
pub(super) fn locking_error(action: &str, bytes: usize, cause: io::Error) -> Error {
    let is_over_limit = matches!(cause.raw_os_error(), Some(libc::ENOMEM | libc::EPERM));
    let error = Error::os(format_args!("{action} ({bytes} bytes)"), cause);
    if error.raw_os_error() == Some(libc::EIO) {
        // The kernel answers every verb with EIO once the device has gone, which can be before rdma_cm
        // reports the removal.
        return error.with_advice(ErrorKind::DeviceRemoved, "the RDMA device was removed");
    }
    if !is_over_limit {
        return error;
    }
    let advice = match locked_memory_limit() {
        Some(limit) => format!(
            "the locked-memory limit is {limit} bytes for the whole process; raise it with `ulimit \
             -l`, `memlock` in /etc/security/limits.conf, systemd's LimitMEMLOCK or docker's \
             --ulimit memlock, or use a smaller Config::ring_size and smaller messages"
        ),
        None => "locked memory is unlimited, so the machine or the device has run out".into(),
    };
    error.with_advice(ErrorKind::LockedMemory, advice)
}

/// In which order the device's writes may reach a memory region. A completion follows them in either.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum WriteOrder {
    Strict,
    /// PCIe relaxed ordering, where the device and the kernel have it.
    Relaxed,
}

pub(crate) struct ProtectionDomain {
    pub(super) handle: VerbsHandle<ffi::ibv_pd>,
    /// It holds for all memory regions of the domain.
    pub(crate) write_order: WriteOrder,
}

impl ProtectionDomain {
    pub(crate) fn new(device: &DeviceContext) -> Result<Arc<Self>> {
        Self::with_write_order(device, WriteOrder::Strict)
    }

    pub(crate) fn with_write_order(
        device: &DeviceContext,
        write_order: WriteOrder,
    ) -> Result<Arc<Self>> {
        let api = api()?;
        // SAFETY: the context is open.
        match VerbsHandle::new(api, unsafe { (api.ibv_alloc_pd)(device.as_ptr()) }) {
            Ok(handle) => Ok(Arc::new(Self { handle, write_order })),
            Err(cause) => Err(Error::os("allocate a protection domain (ibv_alloc_pd)", cause)),
        }
    }

    pub(crate) fn is_on(&self, device: &DeviceContext) -> bool {
        // SAFETY: the domain is alive, and its context field never changes.
        unsafe { (*self.handle.raw()).context == device.as_ptr() }
    }
}

impl Drop for ProtectionDomain {
    fn drop(&mut self) {
        // SAFETY: its memory regions and queue pairs hold it alive, so they are gone.
        self.handle.destroy(|api, pd| unsafe { (api.ibv_dealloc_pd)(pd) });
    }
}

/// What the peer may do with a memory region. For writes see [`MemoryRegion::for_peer_writes`].
#[derive(Clone, Copy)]
pub(crate) enum Access {
    Local,
    PeerReads,
}

/// What the peer may do with the memory of one-sided access.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum RegionAccess {
    Local,
    PeerReads,
    PeerReadsAndWrites,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct LocalKey(pub(super) u32);

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct RemoteKey(pub(crate) u32);

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Keys {
    pub(crate) local: LocalKey,
    pub(crate) remote: RemoteKey,
}

/// Registered memory. It stays mapped until it has been deregistered.
pub(crate) struct MemoryRegion {
    handle: VerbsHandle<ffi::ibv_mr>,
    pages: Pages,
    _domain: Arc<ProtectionDomain>,
}

impl MemoryRegion {
    pub(crate) fn new(
        domain: &Arc<ProtectionDomain>,
        pages: &Pages,
        access: Access,
    ) -> Result<Self> {
        let remote_access = match access {
            Access::Local => 0,
            Access::PeerReads => ffi::IBV_ACCESS_REMOTE_READ,
        };
        Self::register(domain, pages, remote_access)
    }

    /// A region that the peer can write at any time, which no `&mut [u8]` may therefore cover.
    pub(crate) fn for_peer_writes(
        domain: &Arc<ProtectionDomain>,
        pages: &PeerPages,
    ) -> Result<Self> {
        Self::register(domain, pages.pages(), ffi::IBV_ACCESS_REMOTE_WRITE)
    }

    /// All of `memory`. A peer that gets the key is trusted to keep to its grants.
    pub(crate) fn for_one_sided_access(
        domain: &Arc<ProtectionDomain>,
        memory: &RegionMemory,
        access: RegionAccess,
    ) -> Result<Self> {
        let remote_access = match access {
            RegionAccess::Local => 0,
            RegionAccess::PeerReads => ffi::IBV_ACCESS_REMOTE_READ,
            RegionAccess::PeerReadsAndWrites => {
                ffi::IBV_ACCESS_REMOTE_READ | ffi::IBV_ACCESS_REMOTE_WRITE
            }
        };
        Self::register(domain, memory.pages(), remote_access)
    }

    fn register(domain: &Arc<ProtectionDomain>, pages: &Pages, remote_access: i32) -> Result<Self> {
        let local_access = if pages.is_writable() { ffi::IBV_ACCESS_LOCAL_WRITE } else { 0 };
        let access = (local_access | remote_access) as u32;
        let optional_access = match domain.write_order {
            WriteOrder::Strict => 0,
            WriteOrder::Relaxed => ffi::IBV_ACCESS_RELAXED_ORDERING as u32,
        };
        let start = std::ptr::with_exposed_provenance_mut(pages.address() as usize);
        let api = domain.handle.api;
        // Unlike an old `ibv_reg_mr`, this verb drops an optional flag that the kernel does not know.
        let register = |access| {
            // SAFETY: the domain is alive, and the pages are kept until they are deregistered.
            VerbsHandle::new(api, unsafe {
                (api.ibv_reg_mr_iova2)(
                    domain.handle.raw(),
                    start,
                    pages.len(),
                    pages.address(),
                    access,
                )
            })
        };
        let handle = register(access | optional_access)
            .or_else(|cause| match cause.raw_os_error() {
                // A driver should ignore an optional flag that it lacks, but may refuse it.
                Some(libc::EINVAL | libc::EOPNOTSUPP) if optional_access != 0 => register(access),
                _ => Err(cause),
            })
            .map_err(|cause| {
                locking_error("register memory with ibv_reg_mr", pages.len(), cause)
            })?;
        REGISTERED_BYTES.fetch_add(pages.len(), Ordering::Relaxed);
        Ok(Self { handle, pages: pages.clone(), _domain: domain.clone() })
    }

    pub(crate) fn keys(&self) -> Keys {
        // SAFETY: the memory region is alive, and its keys never change.
        let mr = unsafe { &*self.handle.raw() };
        Keys { local: LocalKey(mr.lkey), remote: RemoteKey(mr.rkey) }
    }
}

impl Drop for MemoryRegion {
    fn drop(&mut self) {
        REGISTERED_BYTES.fetch_sub(self.pages.len(), Ordering::Relaxed);
        // SAFETY: the memory region is alive, and is not used again.
        let errno = self.handle.destroy(|api, mr| unsafe { (api.ibv_dereg_mr)(mr) }).unwrap_or(0);
        // EIO: the device is gone, and the kernel has already unpinned the pages.
        if errno != 0 && errno != libc::EIO {
            crate::sys::linux::log::defer(tracing::Level::WARN, move || {
                tracing::warn!(errno, "ibv_dereg_mr failed; its memory is never freed");
            });
            std::mem::forget(self.pages.clone());
        }
    }
}
