//! Owned protection domains and memory registrations. Children keep their parents alive, and a
//! forked child destroys nothing, since the objects are its parent's.
//!
//! All of them must be dropped while an id on their device lives, because only ids keep librdmacm's
//! context open.

use std::io;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use ringway_verbs_sys as ffi;
use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};

use super::device::{DeviceContext, api};
use crate::error::{Error, ErrorKind, Result};
use crate::sys::linux::pages::Pages;
use crate::sys::linux::process::ForkGeneration;

/// A verbs object, which the libraries allow any thread to use.
pub(super) struct Handle<T> {
    raw: NonNull<T>,
    pub(super) api: &'static ffi::Api,
    fork_generation: ForkGeneration,
}

// SAFETY: libibverbs and librdmacm are thread-safe.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Handle<T> {}

impl<T> Handle<T> {
    /// Takes the result of a constructor that reports failure by null and `errno`.
    pub(super) fn new(api: &'static ffi::Api, raw: *mut T) -> io::Result<Self> {
        let raw = NonNull::new(raw).ok_or_else(io::Error::last_os_error)?;
        Ok(Self { raw, api, fork_generation: ForkGeneration::current() })
    }

    #[inline]
    pub(super) fn raw(&self) -> *mut T {
        self.raw.as_ptr()
    }

    /// Calls the destructor, if the object is this process's.
    pub(super) fn destroy<R>(&self, verb: impl FnOnce(&ffi::Api, *mut T) -> R) -> Option<R> {
        self.fork_generation.is_current().then(|| verb(self.api, self.raw()))
    }
}

pub(crate) fn locked_memory_limit() -> Option<u64> {
    getrlimit(Resource::Memlock).current
}

/// The limit, unless the process may ignore it, as root does.
pub(crate) fn enforced_locked_memory_limit() -> Option<usize> {
    let exempt =
        capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK));
    locked_memory_limit().filter(|_| !exempt).map(|limit| limit as usize)
}

/// The length of all registrations. A mere count, which orders nothing.
static REGISTERED_BYTES: AtomicUsize = AtomicUsize::new(0);

pub(crate) fn registered_bytes() -> usize {
    REGISTERED_BYTES.load(Ordering::Relaxed)
}

/// The error of a verb that locks about `bytes` of memory.
#[cold]
pub(super) fn locking_error(action: &str, bytes: usize, cause: io::Error) -> Error {
    let locks = matches!(cause.raw_os_error(), Some(libc::ENOMEM | libc::EPERM));
    let error = Error::os(format_args!("{action} ({bytes} bytes)"), cause);
    if error.raw_os_error() == Some(libc::EIO) {
        // The kernel's answer to any verb once the device has gone, which may be before its event.
        return error.explained(ErrorKind::DeviceRemoved, "the RDMA device was removed");
    }
    if !locks {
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
    error.explained(ErrorKind::LockedMemory, advice)
}

pub(crate) struct ProtectionDomain(pub(super) Handle<ffi::ibv_pd>);

impl ProtectionDomain {
    pub(crate) fn new(device: &DeviceContext) -> Result<Arc<Self>> {
        let api = api()?;
        // SAFETY: the context is open.
        match Handle::new(api, unsafe { (api.ibv_alloc_pd)(device.as_ptr()) }) {
            Ok(handle) => Ok(Arc::new(Self(handle))),
            Err(cause) => Err(Error::os("allocate a protection domain (ibv_alloc_pd)", cause)),
        }
    }

    pub(crate) fn is_on(&self, device: &DeviceContext) -> bool {
        // SAFETY: the domain is alive, and its context field never changes.
        unsafe { (*self.0.raw()).context == device.as_ptr() }
    }
}

impl Drop for ProtectionDomain {
    fn drop(&mut self) {
        // SAFETY: its registrations and queue pairs hold it alive, so they are gone.
        self.0.destroy(|api, pd| unsafe { (api.ibv_dealloc_pd)(pd) });
    }
}

/// What the peer may do with registered memory.
#[derive(Clone, Copy)]
pub(crate) enum Access {
    Local,
    PeerReads,
    PeerWrites,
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

/// Memory that a device can reach. It stays mapped for as long as that is so.
pub(crate) struct MemoryRegion {
    handle: Handle<ffi::ibv_mr>,
    pages: Pages,
    _domain: Arc<ProtectionDomain>,
}

impl MemoryRegion {
    pub(crate) fn new(
        domain: &Arc<ProtectionDomain>,
        pages: &Pages,
        access: Access,
    ) -> Result<Self> {
        let access = ffi::IBV_ACCESS_LOCAL_WRITE
            | match access {
                Access::Local => 0,
                Access::PeerReads => ffi::IBV_ACCESS_REMOTE_READ,
                Access::PeerWrites => ffi::IBV_ACCESS_REMOTE_WRITE,
            };
        let start = std::ptr::with_exposed_provenance_mut(pages.address() as usize);
        let api = domain.0.api;
        // SAFETY: the domain is alive, and the pages are kept until they are deregistered.
        let raw = unsafe { (api.ibv_reg_mr)(domain.0.raw(), start, pages.len(), access) };
        let handle = Handle::new(api, raw).map_err(|cause| {
            locking_error("register memory with ibv_reg_mr", pages.len(), cause)
        })?;
        REGISTERED_BYTES.fetch_add(pages.len(), Ordering::Relaxed);
        Ok(Self { handle, pages: pages.clone(), _domain: domain.clone() })
    }

    pub(crate) fn keys(&self) -> Keys {
        // SAFETY: the registration is alive, and its keys never change.
        let mr = unsafe { &*self.handle.raw() };
        Keys { local: LocalKey(mr.lkey), remote: RemoteKey(mr.rkey) }
    }
}

impl Drop for MemoryRegion {
    fn drop(&mut self) {
        REGISTERED_BYTES.fetch_sub(self.pages.len(), Ordering::Relaxed);
        // SAFETY: the registration is alive, and is not used again.
        let errno = self.handle.destroy(|api, mr| unsafe { (api.ibv_dereg_mr)(mr) }).unwrap_or(0);
        // EIO: the device is gone, and the kernel has already let go of the pages.
        if errno != 0 && errno != libc::EIO {
            crate::sys::linux::log::defer(tracing::Level::WARN, move || {
                tracing::warn!(errno, "ibv_dereg_mr failed; its memory is never freed");
            });
            std::mem::forget(self.pages.clone());
        }
    }
}
