//! Telling the application when Ringway has done with memory that it registered.

use std::ffi::c_void;

/// Called once, on any thread, when nothing can touch registered memory any more. It must not
/// wait, throw, or call Ringway.
pub type ringway_release_fn = Option<unsafe extern "C" fn(context: *mut c_void)>;

/// Calls `release` when it is dropped.
pub(crate) struct Owner {
    release: ringway_release_fn,
    context: *mut c_void,
}

// SAFETY: `new` asks that any thread may make the call.
unsafe impl Send for Owner {}
// SAFETY: `&Owner` gives access to nothing.
unsafe impl Sync for Owner {}

impl Owner {
    /// # Safety
    /// Any thread may call `release` once with `context`.
    pub(crate) unsafe fn new(release: ringway_release_fn, context: *mut c_void) -> Self {
        Self { release, context }
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        if let Some(release) = self.release {
            // SAFETY: the caller of `new` has promised this.
            unsafe { release(self.context) };
        }
    }
}
