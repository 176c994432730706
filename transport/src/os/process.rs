//! Forks, exit and signals.

use std::sync::atomic::{AtomicPtr, AtomicU32, Ordering};
use std::sync::{Mutex, Once};

use crate::error::{Error, ErrorKind, Result};

/// How many forks lie between this process and the first that used the library. It changes only
/// in a child that has one thread, so relaxed accesses are enough.
static FORKS: AtomicU32 = AtomicU32::new(0);

/// The process that a handle was made in. In any other, the handle must leave all that it shares
/// with the parent alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Birth(u32);

impl Birth {
    /// No process at all.
    pub(crate) const NOWHERE: Self = Self(u32::MAX);

    pub(crate) fn only_if(self, condition: bool) -> Self {
        if condition { self } else { Self::NOWHERE }
    }

    pub(crate) fn here() -> Self {
        extern "C" fn in_child() {
            FORKS.fetch_add(1, Ordering::Relaxed);
        }
        static HOOK: Once = Once::new();
        // SAFETY: the handler only touches an atomic, which is safe after a fork.
        HOOK.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
        Self(Self::current())
    }

    #[inline]
    pub(crate) fn current() -> u32 {
        FORKS.load(Ordering::Relaxed)
    }

    #[inline]
    pub(crate) fn is_here(self) -> bool {
        self.0 == Self::current()
    }

    #[inline]
    pub(crate) fn check(self) -> Result<()> {
        let text = "this handle belongs to the parent process; make a new one after the fork";
        if self.is_here() { Ok(()) } else { Err(Error::new(ErrorKind::Forked, text)) }
    }
}

/// A global that a forked child starts afresh, since the parent's may be locked or name a thread
/// that the child lacks.
pub(crate) struct PerProcess<T: 'static>(AtomicPtr<(Birth, Mutex<T>)>);

impl<T: Default + Send> PerProcess<T> {
    pub(crate) const fn new() -> Self {
        Self(AtomicPtr::new(std::ptr::null_mut()))
    }

    pub(crate) fn get(&self) -> &'static Mutex<T> {
        loop {
            // Pairs with the exchange below.
            let known = self.0.load(Ordering::Acquire);
            // SAFETY: the pointer is null, or a box that was published and is never freed.
            match unsafe { known.as_ref() } {
                Some((birth, value)) if birth.is_here() => return value,
                _ => {}
            }
            let new = Box::into_raw(Box::new((Birth::here(), Mutex::default())));
            if self.0.compare_exchange(known, new, Ordering::Release, Ordering::Relaxed).is_err() {
                // SAFETY: the box was never published.
                drop(unsafe { Box::from_raw(new) });
            }
        }
    }
}

/// Has `hook` called when `main` returns or `exit` is called. Other threads still run then.
pub(crate) fn at_exit(hook: extern "C" fn()) {
    // SAFETY: the hook is a plain function.
    unsafe { libc::atexit(hook) };
}

/// Starts a thread that takes no signals, and may run wherever the main thread may.
pub(crate) fn spawn_quiet(name: &str, body: impl FnOnce() + Send + 'static) -> Result<()> {
    let spawned = std::thread::Builder::new().name(name.into()).spawn(|| {
        // SAFETY: the set is initialised by `sigfillset` before it is read.
        unsafe {
            let mut all = std::mem::zeroed();
            libc::sigfillset(&raw mut all);
            libc::pthread_sigmask(libc::SIG_BLOCK, &raw const all, std::ptr::null_mut());
        }
        // The creator may be pinned to a core on which it spins.
        if let Ok(cores) = rustix::thread::sched_getaffinity(Some(rustix::process::getpid())) {
            let _ = rustix::thread::sched_setaffinity(None, &cores);
        }
        body();
    });
    spawned.map(drop).map_err(|cause| {
        Error::os("start a thread", cause).explained(ErrorKind::ResourceLimit, "see `ulimit -u`")
    })
}

/// A number that others are unlikely to pick. It is no secret.
pub(crate) fn unique() -> u64 {
    use std::hash::BuildHasher;
    std::hash::RandomState::new().hash_one((std::process::id(), std::time::Instant::now()))
}
