//! Telling a forked child from its parent, for layers that are built on Ringway.

use std::fmt;

use crate::error::Result;
use crate::sys::linux::process::ForkGeneration;

/// Remembers the process that it was made in. A layer of your own can check it before it takes a lock,
/// waits for a thread or connects again, and so fail in a forked child as Ringway's handles do.
///
/// ```
/// let guard = ringway::ForkGuard::new();
/// guard.check()?;
/// # Ok::<(), ringway::Error>(())
/// ```
#[derive(Clone, Copy)]
pub struct ForkGuard(ForkGeneration);

impl ForkGuard {
    /// A guard of the calling process.
    pub fn new() -> Self {
        Self(ForkGeneration::current())
    }

    /// Checks that this is still that process. It takes one load, and no system call.
    ///
    /// # Errors
    /// [`Forked`](crate::ErrorKind::Forked) in any process that was forked from it since.
    #[inline]
    pub fn check(self) -> Result<()> {
        self.0.check()
    }
}

impl Default for ForkGuard {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for ForkGuard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ForkGuard").finish_non_exhaustive()
    }
}
