//! Noticing forks, running code at exit, and starting threads that take none of the application's signals.

use std::ffi::{CString, c_void};
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicPtr, AtomicU32, Ordering};
use std::sync::{Mutex, Once};
use std::thread::JoinHandle;

use rustix::rand::{GetRandomFlags, getrandom};

use crate::error::{Error, ErrorKind, Result};

/// How many forks lie between this process and the first that used the library. It changes only
/// in a child that has one thread, so relaxed accesses are enough.
static FORKS: AtomicU32 = AtomicU32::new(0);

/// The process that a handle was made in. In any other, the handle must leave all that it shares
/// with the parent alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ForkGeneration(u32);

impl ForkGeneration {
    /// A generation that is current in no process.
    pub(crate) const NONE: Self = Self(u32::MAX);

    /// This generation if `condition` holds, else `NONE`. One `is_current` then checks both.
    pub(crate) fn only_if(self, condition: bool) -> Self {
        if condition { self } else { Self::NONE }
    }

    /// This process's generation. The first call installs the `pthread_atfork` handler that counts forks.
    pub(crate) fn current() -> Self {
        extern "C" fn in_child() {
            FORKS.fetch_add(1, Ordering::Relaxed);
        }
        static HOOK: Once = Once::new();
        // SAFETY: the handler only touches an atomic, which is safe after a fork.
        HOOK.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
        Self(Self::current_count())
    }

    #[inline]
    pub(crate) fn current_count() -> u32 {
        FORKS.load(Ordering::Relaxed)
    }

    #[inline]
    pub(crate) fn is_current(self) -> bool {
        self.0 == Self::current_count()
    }

    #[inline]
    pub(crate) fn check(self) -> Result<()> {
        let text = "this handle belongs to the parent process; make a new one after the fork";
        if self.is_current() { Ok(()) } else { Err(Error::new(ErrorKind::Forked, text)) }
    }
}

/// A global that a forked child starts afresh, since the parent's may be locked or name a thread
/// that the child lacks.
pub(crate) struct PerProcess<T: 'static>(AtomicPtr<(ForkGeneration, Mutex<T>)>);

impl<T: Default + Send> PerProcess<T> {
    pub(crate) const fn new() -> Self {
        Self(AtomicPtr::new(std::ptr::null_mut()))
    }

    pub(crate) fn get(&self) -> &'static Mutex<T> {
        loop {
            // Pairs with the release `compare_exchange` below.
            let known = self.0.load(Ordering::Acquire);
            // SAFETY: the pointer is null, or a box that was published and is never freed.
            match unsafe { known.as_ref() } {
                Some((fork_generation, value)) if fork_generation.is_current() => return value,
                _ => {}
            }
            let new = Box::into_raw(Box::new((ForkGeneration::current(), Mutex::default())));
            let published =
                self.0.compare_exchange(known, new, Ordering::Release, Ordering::Relaxed);
            if published.is_err() {
                // SAFETY: the box was never published.
                drop(unsafe { Box::from_raw(new) });
            }
        }
    }
}

/// Registers `hook` to run when `main` returns or `exit` is called. Other threads still run then.
pub(crate) fn at_exit(hook: extern "C" fn()) {
    // SAFETY: the hook is a plain function.
    unsafe { libc::atexit(hook) };
}

/// Starts a thread that takes no signals, and may run wherever the main thread may.
///
/// These threads often start during a shortage. A `std::thread` maps a signal stack when it first runs,
/// and aborts the process if that fails. With `pthread_create`, every failure is returned to the caller.
pub(crate) fn spawn_background(name: &str, body: impl FnOnce() + Send + 'static) -> Result<()> {
    let name = CString::new(name).expect("a thread's name has no zero byte");
    let unpinned = move || {
        // The name only helps in debugging, so a failure is ignored.
        let _ = rustix::thread::set_name(&name);
        // The creator may be pinned to a core on which it spins. If this fails the new thread shares
        // that core, which is only slower.
        if let Ok(cores) = rustix::thread::sched_getaffinity(Some(rustix::process::getpid())) {
            let _ = rustix::thread::sched_setaffinity(None, &cores);
        }
        body();
    };
    without_signals(|| spawn_detached(unpinned))
}

fn spawn_detached<F: FnOnce() + Send + 'static>(body: F) -> io::Result<()> {
    /// The standard library's default.
    const STACK_SIZE: usize = 2 << 20;

    extern "C" fn start<F: FnOnce()>(body: *mut c_void) -> *mut c_void {
        // SAFETY: `body` is the box that `spawn_detached` gave to this thread alone.
        let body = unsafe { Box::from_raw(body.cast::<F>()) };
        // The panic hook has reported a panic, which ends only this thread.
        let _ = catch_unwind(AssertUnwindSafe(body));
        std::ptr::null_mut()
    }

    let body = Box::into_raw(Box::new(body));
    // SAFETY: the attributes are initialised before their use, and their values are valid. The body is
    // `Send` and `'static`, and is freed here only if no thread has got it.
    unsafe {
        let mut attributes = std::mem::zeroed();
        let mut thread = std::mem::zeroed();
        libc::pthread_attr_init(&raw mut attributes);
        libc::pthread_attr_setstacksize(&raw mut attributes, STACK_SIZE);
        libc::pthread_attr_setdetachstate(&raw mut attributes, libc::PTHREAD_CREATE_DETACHED);
        let status =
            libc::pthread_create(&raw mut thread, &raw const attributes, start::<F>, body.cast());
        libc::pthread_attr_destroy(&raw mut attributes);
        if status != 0 {
            drop(Box::from_raw(body));
            return Err(io::Error::from_raw_os_error(status));
        }
    }
    Ok(())
}

/// Starts a thread that takes no signals, and can be joined.
pub(crate) fn spawn_without_signals<T: Send + 'static>(
    name: &str,
    body: impl FnOnce() -> T + Send + 'static,
) -> Result<JoinHandle<T>> {
    without_signals(|| std::thread::Builder::new().name(name.into()).spawn(body))
}

/// Calls `spawn` with all signals blocked, so that the new thread inherits that mask from its
/// creator. A thread that blocked them itself would take signals until it first runs.
fn without_signals<T>(spawn: impl FnOnce() -> io::Result<T>) -> Result<T> {
    // SAFETY: an all-zero set is valid, and `sigfillset` writes only to it.
    let all = unsafe {
        let mut all = std::mem::zeroed();
        libc::sigfillset(&raw mut all);
        all
    };
    let old_mask = change_signal_mask(libc::SIG_BLOCK, &all);
    let spawned = spawn();
    change_signal_mask(libc::SIG_SETMASK, &old_mask);
    spawned.map_err(|cause| {
        let advice = "see `ulimit -u` and `ulimit -v`";
        Error::os("start a thread", cause).with_advice(ErrorKind::ResourceLimit, advice)
    })
}

/// For a thread that runs the application's code: unblocks the signals that concern this very thread,
/// so that crash handlers, debuggers, sandboxes and profilers work in it.
pub(crate) fn allow_own_signals() {
    use libc::{SIGBUS, SIGFPE, SIGILL, SIGPROF, SIGSEGV, SIGSYS, SIGTRAP};
    // SAFETY: an all-zero set is valid and empty, and `sigaddset` writes only to it.
    let own = unsafe {
        let mut own = std::mem::zeroed();
        for signal in [SIGBUS, SIGFPE, SIGILL, SIGPROF, SIGSEGV, SIGSYS, SIGTRAP] {
            libc::sigaddset(&raw mut own, signal);
        }
        own
    };
    change_signal_mask(libc::SIG_UNBLOCK, &own);
}

/// Changes this thread's mask, and returns the old one.
fn change_signal_mask(how: libc::c_int, set: &libc::sigset_t) -> libc::sigset_t {
    // SAFETY: both sets are valid. The call fails only for an unknown `how`.
    unsafe {
        let mut old = std::mem::zeroed();
        libc::pthread_sigmask(how, set, &raw mut old);
        old
    }
}

/// Bytes that nobody can guess.
pub(crate) fn random<const N: usize>() -> Result<[u8; N]> {
    // The kernel always fills a request of this size.
    const { assert!(N <= 256) };
    let mut bytes = [0; N];
    getrandom(&mut bytes, GetRandomFlags::NONBLOCK)
        .map_err(|cause| Error::os("draw a random number", cause))?;
    Ok(bytes)
}

/// A number that others are unlikely to pick. It is no secret.
pub(crate) fn unique() -> u64 {
    use std::hash::BuildHasher;
    std::hash::RandomState::new().hash_one((std::process::id(), std::time::Instant::now()))
}
