//! What all verbs objects have in common: a pointer that any thread may use, and two ways to report errors.

use std::io;
use std::ptr::NonNull;

use ringway_verbs_sys as ffi;

use crate::sys::linux::process::ForkGeneration;

/// The result of a call that reports failure by -1 and `errno`.
pub(super) fn check_minus_one(result: libc::c_int) -> io::Result<()> {
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// The result of a verb that returns its `errno`. Some providers return it negated.
#[inline]
pub(super) fn check_errno(result: libc::c_int) -> io::Result<()> {
    if result == 0 { Ok(()) } else { Err(io::Error::from_raw_os_error(result.abs())) }
}

pub(super) struct VerbsHandle<T> {
    raw: NonNull<T>,
    pub(super) api: &'static ffi::Api,
    fork_generation: ForkGeneration,
}

// SAFETY: libibverbs and librdmacm are thread-safe.
unsafe impl<T> Send for VerbsHandle<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for VerbsHandle<T> {}

impl<T> VerbsHandle<T> {
    /// Takes the result of a constructor that reports failure by null and `errno`.
    pub(super) fn new(api: &'static ffi::Api, raw: *mut T) -> io::Result<Self> {
        let raw = NonNull::new(raw).ok_or_else(io::Error::last_os_error)?;
        Ok(Self { raw, api, fork_generation: ForkGeneration::current() })
    }

    #[inline]
    pub(super) fn raw(&self) -> *mut T {
        self.raw.as_ptr()
    }

    /// Calls the destructor `verb`, except in a forked child, where the object is still the parent's.
    pub(super) fn destroy<R>(&self, verb: impl FnOnce(&ffi::Api, *mut T) -> R) -> Option<R> {
        self.fork_generation.is_current().then(|| verb(self.api, self.raw()))
    }
}
