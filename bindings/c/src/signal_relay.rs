//! Interrupts from a signal handler. An `Interrupter` takes locks, so the handler only posts a
//! semaphore, and a thread makes the call.

use std::cell::UnsafeCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;

use ringway::{Error, ErrorKind, ForkGuard, Interrupter};

#[derive(Debug)]
pub(crate) struct SignalRelay {
    shared: Arc<Shared>,
    /// `None` only during the drop.
    thread: Option<JoinHandle<()>>,
    fork_guard: ForkGuard,
}

/// The semaphore orders the accesses to `is_interrupt_due`, so those are relaxed.
#[derive(Debug)]
struct Shared {
    semaphore: Semaphore,
    is_interrupt_due: AtomicBool,
    is_stopping: AtomicBool,
}

impl SignalRelay {
    pub(crate) fn start(interrupter: Interrupter) -> ringway::Result<Self> {
        let shared = Arc::new(Shared {
            semaphore: Semaphore::new(),
            is_interrupt_due: AtomicBool::new(false),
            is_stopping: AtomicBool::new(false),
        });
        let for_thread = shared.clone();
        let builder = std::thread::Builder::new().name("ringway-signal".into());
        let thread = without_signals(|| builder.spawn(move || for_thread.relay_to(&interrupter)))
            .map_err(|cause| {
            Error::new(ErrorKind::ResourceLimit, format_args!("cannot start a thread: {cause}"))
        })?;
        Ok(Self { shared, thread: Some(thread), fork_guard: ForkGuard::new() })
    }

    /// This is async-signal-safe.
    pub(crate) fn interrupt(&self) {
        self.shared.is_interrupt_due.store(true, Ordering::Relaxed);
        self.shared.semaphore.post();
    }
}

impl Shared {
    fn relay_to(&self, interrupter: &Interrupter) {
        loop {
            self.semaphore.wait();
            // Pairs with the release store in `drop`, so an interrupt before the stop is passed on.
            let is_stopping = self.is_stopping.load(Ordering::Acquire);
            if self.is_interrupt_due.swap(false, Ordering::Relaxed) {
                interrupter.interrupt();
            }
            if is_stopping {
                return;
            }
        }
    }
}

impl Drop for SignalRelay {
    fn drop(&mut self) {
        let Some(thread) = self.thread.take() else { return };
        if self.fork_guard.check().is_err() {
            // The thread is the parent's, and can be neither joined nor detached here.
            std::mem::forget(thread);
            return;
        }
        // Pairs with the acquire load in `relay_to`.
        self.shared.is_stopping.store(true, Ordering::Release);
        self.shared.semaphore.post();
        // The panic hook has reported any panic of the thread.
        let _ = thread.join();
    }
}

/// Boxed, since a `sem_t` must not move.
#[derive(Debug)]
struct Semaphore(Box<UnsafeCell<libc::sem_t>>);

// SAFETY: a semaphore is made for use by several threads at once.
unsafe impl Sync for Semaphore {}

impl Semaphore {
    fn new() -> Self {
        // SAFETY: a `sem_t` is plain bytes, and `sem_init` cannot fail with these arguments.
        unsafe {
            let semaphore = Box::new(UnsafeCell::new(std::mem::zeroed()));
            libc::sem_init(semaphore.get(), 0, 0);
            Self(semaphore)
        }
    }

    fn post(&self) {
        // SAFETY: it is initialised. The call fails only if the count is at its maximum.
        unsafe { libc::sem_post(self.0.get()) };
    }

    /// It may return early.
    fn wait(&self) {
        // SAFETY: it is initialised.
        unsafe { libc::sem_wait(self.0.get()) };
    }
}

impl Drop for Semaphore {
    fn drop(&mut self) {
        // SAFETY: it is initialised, and nobody waits for it.
        unsafe { libc::sem_destroy(self.0.get()) };
    }
}

/// Calls `spawn` with all signals blocked, so that the new thread takes none of the application's.
fn without_signals<T>(spawn: impl FnOnce() -> T) -> T {
    // SAFETY: an all-zero set is valid, and the calls write only to these two sets.
    let old_mask = unsafe {
        let (mut all, mut old_mask) = std::mem::zeroed();
        libc::sigfillset(&raw mut all);
        libc::pthread_sigmask(libc::SIG_BLOCK, &raw const all, &raw mut old_mask);
        old_mask
    };
    let spawned = spawn();
    // SAFETY: the set is valid.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &raw const old_mask, std::ptr::null_mut()) };
    spawned
}
