//! A file descriptor that a forked child does not keep. Linux has no `O_CLOFORK`.

use std::os::fd::{AsFd, AsRawFd};
use std::sync::Once;
use std::sync::atomic::{AtomicI32, Ordering};

use super::process::ForkGeneration;

const NONE: i32 = -1;

/// The fd of the `CloseOnFork`, or `NONE`. It publishes no other data, so accesses are relaxed.
static FD: AtomicI32 = AtomicI32::new(NONE);

/// Owns a value whose fd a child closes before `fork` returns there. A process has one at most.
pub(crate) struct CloseOnFork<T> {
    value: Option<T>,
    fork_generation: ForkGeneration,
}

impl<T: AsFd> CloseOnFork<T> {
    /// `value` must be the only owner of its fd.
    pub(crate) fn new(value: T) -> Self {
        extern "C" fn in_child() {
            let fd = FD.swap(NONE, Ordering::Relaxed);
            if fd != NONE {
                // SAFETY: the fd is open, and in a child its owner neither uses nor closes it.
                unsafe { libc::close(fd) };
            }
        }
        static HOOK: Once = Once::new();
        let fork_generation = ForkGeneration::current();
        // SAFETY: the handler touches an atomic and calls `close`, which are safe after a fork.
        HOOK.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
        let previous = FD.swap(value.as_fd().as_raw_fd(), Ordering::Relaxed);
        assert_eq!(previous, NONE, "a process has one at most");
        Self { value: Some(value), fork_generation }
    }

    pub(crate) fn get(&self) -> &T {
        assert!(self.fork_generation.is_current(), "the fork has closed it");
        self.value.as_ref().expect("present until dropped")
    }
}

impl<T> Drop for CloseOnFork<T> {
    fn drop(&mut self) {
        if self.fork_generation.is_current() {
            FD.store(NONE, Ordering::Relaxed);
        } else {
            std::mem::forget(self.value.take());
        }
    }
}
