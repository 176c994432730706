//! The pool thread: one per process, started on first need. It frees idle memory, and wakes the callers
//! that wait for memory. It is separate from the background thread because unmapping a gigabyte takes
//! long.
//!
//! The thread's list of targets also lets any thread free what is idle when the system runs short.

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, PoisonError, Weak};
use std::time::{Duration, Instant};

use super::waiters::{self, WaitState};
use crate::background::next_tick;
use crate::error::Result;
use crate::sys::linux::descriptors::release_spare;
use crate::sys::linux::poll::{earlier, remaining};
use crate::sys::linux::process::{ForkGeneration, PerProcess, spawn_background};
use crate::sys::lock;

/// Bounds the thread's work when the idle timeout is set very low.
const MIN_PERIOD: Duration = Duration::from_millis(5);

/// Something that holds memory or file descriptors which it may not need.
pub(crate) trait MaintenanceTarget: Send + Sync {
    /// Frees what has been idle for long enough. Calling this is a *sweep* of the target.
    fn release_expired(&self);
    /// Frees all the memory that is idle now.
    fn release_memory(&self);
    /// Closes all the file descriptors that the target can do without.
    fn release_fds(&self) {}
}

struct Entry {
    target: Weak<dyn MaintenanceTarget>,
    /// The time between sweeps, or `None` if the target is never swept.
    period: Option<Duration>,
    /// When the next sweep is due.
    due: Option<Instant>,
}

#[derive(Default)]
struct State {
    /// By the id of their `MaintenanceHandle`.
    entries: HashMap<u64, Entry>,
    last_id: u64,
    /// No entry is due before this.
    next_sweep: Option<Instant>,
    /// Waits that the thread has not picked up yet.
    new_waits: Vec<Weak<WaitState>>,
    /// The thread must make another pass before it sleeps.
    is_notified: bool,
    is_started: bool,
    /// The thread sleeps on this.
    condvar: Arc<Condvar>,
}

static STATE: PerProcess<State> = PerProcess::new();

impl State {
    fn start(&mut self) -> Result<()> {
        if !self.is_started {
            spawn_background("ringway-pool", run)?;
            self.is_started = true;
        }
        Ok(())
    }

    fn notify(&mut self) {
        if !self.is_notified {
            self.is_notified = true;
            self.condvar.notify_one();
        }
    }

    /// Returns the targets whose sweep is due, and schedules their next sweep.
    fn take_due(&mut self) -> Vec<Weak<dyn MaintenanceTarget>> {
        let now = Instant::now();
        let mut due = Vec::new();
        if self.next_sweep.is_some_and(|next| next <= now) {
            self.next_sweep = None;
            for entry in self.entries.values_mut() {
                if entry.due.is_some_and(|due| due <= now) {
                    due.push(entry.target.clone());
                    entry.due = entry.period.and_then(next_tick);
                }
                self.next_sweep = earlier(self.next_sweep, entry.due);
            }
        }
        due
    }
}

/// Until this handle is dropped, its target is swept once per period, and is asked to release what it
/// can when the system runs short.
pub(crate) struct MaintenanceHandle {
    id: u64,
    fork_generation: ForkGeneration,
}

impl MaintenanceHandle {
    pub(crate) fn new(target: Weak<dyn MaintenanceTarget>, period: Option<Duration>) -> Self {
        let period = period.map(|period| period.max(MIN_PERIOD));
        let due = period.and_then(next_tick);
        let mut state = lock(STATE.get());
        state.last_id += 1;
        let id = state.last_id;
        state.entries.insert(id, Entry { target, period, due });
        let next_sweep = earlier(state.next_sweep, due);
        if next_sweep != state.next_sweep {
            state.next_sweep = next_sweep;
            state.notify();
        }
        let started = if due.is_some() { state.start() } else { Ok(()) };
        drop(state);
        if let Err(error) = started {
            // The next handle or wait tries again to start the thread.
            tracing::warn!(%error, "idle pool memory is not given back for now");
        }
        Self { id, fork_generation: ForkGeneration::current() }
    }
}

impl Drop for MaintenanceHandle {
    fn drop(&mut self) {
        if self.fork_generation.is_current() {
            lock(STATE.get()).entries.remove(&self.id);
        }
    }
}

/// Starts the pool thread, unless it is running.
pub(super) fn start() -> Result<()> {
    lock(STATE.get()).start()
}

/// Makes the pool thread check `wait` until the wait is over or dropped. Call `start` first.
pub(super) fn add_wait(wait: Weak<WaitState>) {
    let mut state = lock(STATE.get());
    state.new_waits.push(wait);
    state.notify();
}

/// Makes the pool thread check its waits now.
#[cold]
pub(super) fn notify() {
    lock(STATE.get()).notify();
}

fn run() {
    let mut waits = Vec::new();
    let mut next_check = None;
    loop {
        let mut state = lock(STATE.get());
        if !state.is_notified {
            let deadline = earlier(state.next_sweep, next_check);
            let timeout = remaining(deadline).unwrap_or(Duration::MAX);
            let condvar = state.condvar.clone();
            state = condvar.wait_timeout(state, timeout).unwrap_or_else(PoisonError::into_inner).0;
        }
        state.is_notified = false;
        waits.append(&mut state.new_waits);
        let due = state.take_due();
        drop(state);
        for target in due.iter().filter_map(Weak::upgrade) {
            // A panic, which the panic hook has reported, must not leave the waiters asleep for ever.
            let _ = catch_unwind(AssertUnwindSafe(|| target.release_expired()));
        }
        next_check = waiters::check_all(&mut waits);
    }
}

/// Calls `acquire`, which takes memory or a mapping from the system. If the system refuses, this frees
/// all the idle memory of the process and calls `acquire` again. The caller must hold no lock of a pool.
pub(crate) fn retry_on_memory_shortage<T>(mut acquire: impl FnMut() -> Result<T>) -> Result<T> {
    match acquire() {
        Err(error) if matches!(error.raw_os_error(), Some(libc::ENOMEM | libc::ENOSPC)) => {}
        result => return result,
    }
    for target in &all_targets() {
        target.release_memory();
    }
    acquire()
}

/// Calls `acquire`, which opens a file descriptor for a chunk. If none is free, this closes the files
/// that pools can do without and calls `acquire` again. If that fails too, it closes one of the spare
/// file descriptors for a last try. The caller must hold no lock of a pool.
pub(crate) fn retry_on_fd_shortage<T>(mut acquire: impl FnMut() -> Result<T>) -> Result<T> {
    match acquire() {
        Err(error) if matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE)) => {}
        result => return result,
    }
    for target in &all_targets() {
        target.release_fds();
    }
    let error = match acquire() {
        Ok(acquired) => return Ok(acquired),
        Err(error) => error,
    };
    let has_closed_spare = release_spare();
    if has_closed_spare { acquire() } else { Err(error) }
}

fn all_targets() -> Vec<Arc<dyn MaintenanceTarget>> {
    lock(STATE.get()).entries.values().filter_map(|entry| entry.target.upgrade()).collect()
}
