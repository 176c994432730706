//! Queues of callbacks into the application's code, such as wakers and log subscribers, each with its own
//! threads. Invariant: a callback that blocks or panics does not harm the thread that queued it.
//!
//! A queue's thread starts on first need, and ends once it has been idle for a while.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, PoisonError};
use std::time::{Duration, Instant};

use super::process::{PerProcess, spawn_background};
use crate::sys::lock;

/// How long a thread waits for more work. Starting a thread takes about 50 µs, negligible beside this.
const IDLE_TIMEOUT: Duration = Duration::from_secs(1);
/// A callback that has waited this long is taken to be behind one that blocks. This is several of
/// the scheduler's time slices, so a busy machine is seldom mistaken for a blocked callback.
const BLOCKED_AFTER: Duration = Duration::from_millis(50);
/// The most callbacks of one queue that can block without holding up the rest. So many sleeping threads
/// cost about 1 MiB.
const MAX_THREADS: usize = 64;

type Callback = Box<dyn FnOnce() + Send>;

pub(crate) struct Callbacks {
    thread_name: &'static str,
    queue: PerProcess<CallbackQueue>,
}

struct QueuedCallback {
    queued_at: Instant,
    callback: Callback,
}

#[derive(Default)]
struct CallbackQueue {
    waiting: VecDeque<QueuedCallback>,
    threads: usize,
    /// How many of the threads are inside a callback.
    running: usize,
    /// Notified when a callback is queued, and when one has run.
    changed: Arc<Condvar>,
}

impl Callbacks {
    pub(crate) const fn new(thread_name: &'static str) -> Self {
        Self { thread_name, queue: PerProcess::new() }
    }

    /// Queues `callback`. Callbacks run in order, unless `supervise` is called.
    pub(crate) fn push(&'static self, callback: impl FnOnce() + Send + 'static) {
        let mut queue = lock(self.queue.get());
        queue
            .waiting
            .push_back(QueuedCallback { queued_at: Instant::now(), callback: Box::new(callback) });
        queue.changed.notify_all();
        if queue.threads == 0 {
            self.add_thread(&mut queue);
        }
    }

    /// How many callbacks wait.
    pub(crate) fn len(&self) -> usize {
        lock(self.queue.get()).waiting.len()
    }

    /// Adds a thread if callbacks wait behind some that block, and returns when to be called again. If no
    /// thread can be started at all, the callbacks run on the calling thread, which is better than never.
    pub(crate) fn supervise(&'static self) -> Option<Instant> {
        let mut queue = lock(self.queue.get());
        let due = queue.waiting.front()?.queued_at + BLOCKED_AFTER;
        if Instant::now() < due {
            return Some(due);
        }
        if queue.running == queue.threads && queue.threads < MAX_THREADS {
            self.add_thread(&mut queue);
        }
        if queue.threads == 0 {
            let waiting = std::mem::take(&mut queue.waiting);
            drop(queue);
            for queued in waiting {
                run(queued.callback);
            }
        }
        Some(Instant::now() + BLOCKED_AFTER)
    }

    /// Waits until every callback has run, for `timeout` at most.
    pub(crate) fn flush(&self, timeout: Duration) {
        let queue = lock(self.queue.get());
        let changed = queue.changed.clone();
        let is_busy = |queue: &mut CallbackQueue| {
            queue.running > 0 || (queue.threads > 0 && !queue.waiting.is_empty())
        };
        drop(changed.wait_timeout_while(queue, timeout, is_busy));
    }

    /// If the thread cannot start, the callbacks stay queued, and the next `push` or `supervise` tries again.
    fn add_thread(&'static self, queue: &mut CallbackQueue) {
        if spawn_background(self.thread_name, || self.serve()).is_ok() {
            queue.threads += 1;
        }
    }

    fn serve(&self) {
        let mut queue = lock(self.queue.get());
        let changed = queue.changed.clone();
        loop {
            let waited =
                changed.wait_timeout_while(queue, IDLE_TIMEOUT, |queue| queue.waiting.is_empty());
            queue = waited.unwrap_or_else(PoisonError::into_inner).0;
            let Some(QueuedCallback { callback, .. }) = queue.waiting.pop_front() else {
                queue.threads -= 1;
                return;
            };
            queue.running += 1;
            drop(queue);
            run(callback);
            queue = lock(self.queue.get());
            queue.running -= 1;
            changed.notify_all();
        }
    }
}

/// Runs the application's code on this thread, and lets no panic out.
pub(crate) fn run(callback: impl FnOnce()) {
    // The panic hook has already reported a panic.
    if let Err(payload) = catch_unwind(AssertUnwindSafe(callback)) {
        // The payload is the application's too, and its drop may panic in turn.
        std::mem::forget(catch_unwind(AssertUnwindSafe(|| drop(payload))));
    }
}
