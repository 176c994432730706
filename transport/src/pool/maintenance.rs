//! The pool thread: one per process, started on first need. It frees idle memory, and wakes those who
//! wait for memory. It is apart from the background thread because unmapping a gigabyte takes long.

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
const SHORTEST_PERIOD: Duration = Duration::from_millis(5);

/// Something that holds memory or descriptors which it may not need.
pub(crate) trait MaintenanceTarget: Send + Sync {
    /// Frees what has been idle for long enough.
    fn release_expired(&self);
    /// Frees all the memory that is idle now.
    fn release_memory(&self);
    /// Closes all the descriptors that it can do without.
    fn release_fds(&self) {}
}

struct Entry {
    target: Weak<dyn MaintenanceTarget>,
    period: Option<Duration>,
    due: Option<Instant>,
}

#[derive(Default)]
struct State {
    entries: HashMap<u64, Entry>,
    last_id: u64,
    /// No entry is due before this.
    next_sweep: Option<Instant>,
    /// Waits that the thread has not picked up yet.
    new_waits: Vec<Weak<WaitState>>,
    notified: bool,
    started: bool,
    wake: Arc<Condvar>,
}

static STATE: PerProcess<State> = PerProcess::new();

impl State {
    fn start(&mut self) -> Result<()> {
        if !self.started {
            spawn_background("ringway-pool", run)?;
            self.started = true;
        }
        Ok(())
    }

    fn notify(&mut self) {
        if !std::mem::replace(&mut self.notified, true) {
            self.wake.notify_one();
        }
    }

    fn take_due(&mut self) -> Vec<Weak<dyn MaintenanceTarget>> {
        let now = Instant::now();
        let mut due = Vec::new();
        if self.next_sweep.take_if(|next| *next <= now).is_some() {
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

/// Has its target swept once per period, and asked to release what it can in a shortage, until dropped.
pub(crate) struct MaintenanceHandle {
    id: u64,
    fork_generation: ForkGeneration,
}

impl MaintenanceHandle {
    pub(crate) fn new(target: Weak<dyn MaintenanceTarget>, period: Option<Duration>) -> Self {
        let period = period.map(|period| period.max(SHORTEST_PERIOD));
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
            // The next listing or wait tries again.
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

pub(super) fn start() -> Result<()> {
    lock(STATE.get()).start()
}

/// Has the thread, which has been started, check `wait` until it is over or dropped.
pub(super) fn add_wait(wait: Weak<WaitState>) {
    let mut state = lock(STATE.get());
    state.new_waits.push(wait);
    state.notify();
}

/// Has the thread check its waits now.
#[cold]
pub(super) fn notify() {
    lock(STATE.get()).notify();
}

fn run() {
    let mut waits = Vec::new();
    let mut next_check = None;
    loop {
        let mut state = lock(STATE.get());
        if !state.notified {
            let time = remaining(earlier(state.next_sweep, next_check)).unwrap_or(Duration::MAX);
            let wake = state.wake.clone();
            state = wake.wait_timeout(state, time).unwrap_or_else(PoisonError::into_inner).0;
        }
        state.notified = false;
        waits.append(&mut state.new_waits);
        let due = state.take_due();
        drop(state);
        for target in due.iter().filter_map(Weak::upgrade) {
            // A panic, which the hook has reported, must not leave the waiters asleep for good.
            let _ = catch_unwind(AssertUnwindSafe(|| target.release_expired()));
        }
        next_check = waiters::check_all(&mut waits);
    }
}

/// Calls `get`, which takes memory or a mapping from the system. If that is refused, it frees all the
/// idle memory of the process and calls `get` again. No lock of a pool may be held.
pub(crate) fn retry_on_memory_shortage<T>(mut get: impl FnMut() -> Result<T>) -> Result<T> {
    get().or_else(|error| {
        if !matches!(error.raw_os_error(), Some(libc::ENOMEM | libc::ENOSPC)) {
            return Err(error);
        }
        listed().iter().for_each(|target| target.release_memory());
        get()
    })
}

/// Likewise for a chunk's descriptor: it closes the files that pools can do without, and then a spare.
pub(crate) fn retry_on_fd_shortage<T>(mut get: impl FnMut() -> Result<T>) -> Result<T> {
    get().or_else(|error| {
        if !matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE)) {
            return Err(error);
        }
        listed().iter().for_each(|target| target.release_fds());
        get().or_else(|error| if release_spare() { get() } else { Err(error) })
    })
}

fn listed() -> Vec<Arc<dyn MaintenanceTarget>> {
    lock(STATE.get()).entries.values().filter_map(|entry| entry.target.upgrade()).collect()
}
