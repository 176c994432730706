//! Threads that run the application's code, such as wakers and log subscribers, for threads of ours
//! that must neither wait for it nor unwind with it.
//!
//! A queue's thread starts on first need, and ends once it has been idle for a while.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, PoisonError};
use std::time::{Duration, Instant};

use super::process::{PerProcess, spawn_background};
use crate::sys::lock;

/// How long a thread waits for more work. Starting one takes about 50 µs, so this makes that negligible.
const IDLE: Duration = Duration::from_secs(1);
/// A callback that has waited this long is taken to be behind one that blocks. It is several of the
/// scheduler's time slices, so a busy machine seldom passes for that.
const STALL: Duration = Duration::from_millis(50);
/// The most callbacks of one queue that can block without holding up the rest. So many sleeping threads
/// cost about 1 MiB.
const MAX_THREADS: usize = 64;

type Callback = Box<dyn FnOnce() + Send>;

pub(crate) struct Callbacks {
    thread_name: &'static str,
    state: PerProcess<State>,
}

#[derive(Default)]
struct State {
    /// Each with when it was queued.
    queue: VecDeque<(Instant, Callback)>,
    threads: usize,
    running: usize,
    /// Notified when a callback is queued, and when one has run.
    changed: Arc<Condvar>,
}

impl Callbacks {
    pub(crate) const fn new(thread_name: &'static str) -> Self {
        Self { thread_name, state: PerProcess::new() }
    }

    /// Queues `callback`. Callbacks run in order, unless `supervise` is called.
    pub(crate) fn push(&'static self, callback: impl FnOnce() + Send + 'static) {
        let mut state = lock(self.state.get());
        state.queue.push_back((Instant::now(), Box::new(callback)));
        state.changed.notify_all();
        if state.threads == 0 {
            self.add_thread(&mut state);
        }
    }

    /// How many callbacks wait.
    pub(crate) fn len(&self) -> usize {
        lock(self.state.get()).queue.len()
    }

    /// Adds a thread if callbacks wait behind some that block, and returns when to be called again. A
    /// process that cannot start any thread has them run here, which is better than never.
    pub(crate) fn supervise(&'static self) -> Option<Instant> {
        let mut state = lock(self.state.get());
        let due = state.queue.front()?.0 + STALL;
        if Instant::now() < due {
            return Some(due);
        }
        if state.running == state.threads && state.threads < MAX_THREADS {
            self.add_thread(&mut state);
        }
        if state.threads == 0 {
            let queue = std::mem::take(&mut state.queue);
            drop(state);
            queue.into_iter().for_each(|(_, callback)| run(callback));
        }
        Some(Instant::now() + STALL)
    }

    /// Waits until every callback has run, for `timeout` at most.
    pub(crate) fn flush(&self, timeout: Duration) {
        let state = lock(self.state.get());
        let changed = state.changed.clone();
        let is_busy =
            |state: &mut State| state.running > 0 || (state.threads > 0 && !state.queue.is_empty());
        drop(changed.wait_timeout_while(state, timeout, is_busy));
    }

    /// If that fails the callbacks stay queued, and the next `push` or `supervise` tries again.
    fn add_thread(&'static self, state: &mut State) {
        if spawn_background(self.thread_name, || self.serve()).is_ok() {
            state.threads += 1;
        }
    }

    fn serve(&self) {
        let mut state = lock(self.state.get());
        let changed = state.changed.clone();
        loop {
            let waited = changed.wait_timeout_while(state, IDLE, |state| state.queue.is_empty());
            state = waited.unwrap_or_else(PoisonError::into_inner).0;
            let Some((_, callback)) = state.queue.pop_front() else {
                state.threads -= 1;
                return;
            };
            state.running += 1;
            drop(state);
            run(callback);
            state = lock(self.state.get());
            state.running -= 1;
            changed.notify_all();
        }
    }
}

fn run(callback: Callback) {
    // The panic hook has reported it.
    if let Err(payload) = catch_unwind(AssertUnwindSafe(callback)) {
        // The payload is the application's too, and its drop may panic in turn.
        std::mem::forget(catch_unwind(AssertUnwindSafe(|| drop(payload))));
    }
}
