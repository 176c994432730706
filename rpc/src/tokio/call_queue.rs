//! Lets the calls of one turn share a task, on a runtime with several threads.
//!
//! The shared task runs them one after another. The connection's task stays scheduled meanwhile, so
//! another thread can run it, and it takes back the calls that a slow or waiting handler holds up.
//!
//! Invariant: a call leaves the queue once, for the shared task or for a task of its own.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::{Pin, pin};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::Poll;
use std::time::Instant;

use tokio::sync::oneshot;
use tokio::task::JoinSet;

use super::call_task::{CallService, FinishGuard, respond};
use super::time_slice::TIME_SLICE;
use crate::server::Call;

/// The most calls that get their own tasks after a shared task was held up. Being held up wastes at
/// most `TIME_SLICE`, which is about 2% of the time that so many tasks take.
const MAX_BACKOFF: usize = 4096;

/// A call whose handler has not been called yet.
pub(super) struct QueuedCall<S> {
    pub(super) service: S,
    pub(super) call: Call,
    pub(super) guard: FinishGuard,
    pub(super) cancel_rx: oneshot::Receiver<()>,
}

impl<S: CallService> QueuedCall<S> {
    /// Runs the call until it ends, is cancelled or panics. `on_wait` is called whenever it has to wait.
    async fn run(self, mut on_wait: impl FnMut()) {
        let Self { service, call, guard, mut cancel_rx } = self;
        let mut work = pin!(Some(guard.finish(respond(service, call))));
        poll_fn(|cx| {
            let polled = catch_unwind(AssertUnwindSafe(|| {
                let is_cancelled = cancel_rx.try_recv().is_ok();
                let running = work.as_mut().as_pin_mut().expect("there until it is ready");
                if !is_cancelled && running.poll(cx).is_pending() {
                    on_wait();
                    // A sender that was dropped, as that of a one-way call is, cancels nothing.
                    if cancel_rx.is_terminated()
                        || Pin::new(&mut cancel_rx).poll(cx) != Poll::Ready(Ok(()))
                    {
                        return Poll::Pending;
                    }
                }
                // The handler's future may panic when it is dropped, too.
                work.set(None);
                Poll::Ready(())
            }));
            polled.unwrap_or(Poll::Ready(()))
        })
        .await;
    }
}

/// The calls of one turn that the shared task has not started.
struct SharedCalls<S>(Mutex<Unstarted<S>>);

struct Unstarted<S> {
    calls: VecDeque<QueuedCall<S>>,
    /// A handler has had to wait, so the shared task may not reach these calls for long.
    is_held_up: bool,
}

impl<S: CallService> SharedCalls<S> {
    fn lock(&self) -> MutexGuard<'_, Unstarted<S>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn pop(&self) -> Option<QueuedCall<S>> {
        self.lock().calls.pop_front()
    }

    /// The shared task.
    async fn run(self: Arc<Self>) {
        while let Some(call) = self.pop() {
            call.run(|| self.lock().is_held_up = true).await;
        }
    }
}

pub(super) struct CallQueue<S> {
    /// The calls of the current turn.
    calls: VecDeque<QueuedCall<S>>,
    /// The calls of the last turn, and when their task was spawned, until all have been started.
    shared: Option<(Arc<SharedCalls<S>>, Instant)>,
    /// How many of the next calls get their own tasks.
    calls_to_skip: usize,
    /// The last value of `calls_to_skip`. It doubles while one shared task after another is held up.
    backoff: usize,
}

impl<S: CallService> CallQueue<S> {
    pub(super) fn new() -> Self {
        Self { calls: VecDeque::new(), shared: None, calls_to_skip: 0, backoff: 0 }
    }

    /// Whether the next call should be pushed, or else get its own task.
    pub(super) fn admit(&mut self) -> bool {
        let is_admitted = self.calls_to_skip == 0;
        self.calls_to_skip = self.calls_to_skip.saturating_sub(1);
        is_admitted
    }

    pub(super) fn push(&mut self, call: QueuedCall<S>) {
        self.calls.push_back(call);
    }

    /// Spawns the shared task for the calls of the current turn. Returns whether there were any.
    pub(super) fn spawn_shared(&mut self, tasks: &mut JoinSet<()>) -> bool {
        if self.calls.is_empty() {
            return false;
        }
        let calls = std::mem::take(&mut self.calls);
        let shared = Arc::new(SharedCalls(Mutex::new(Unstarted { calls, is_held_up: false })));
        tasks.spawn(shared.clone().run());
        self.shared = Some((shared, Instant::now()));
        true
    }

    /// Whether every call of the last turn has been started, or has its own task. It spawns those tasks
    /// once the shared task is held up, or has had its time.
    pub(super) fn check_started(&mut self, tasks: &mut JoinSet<()>) -> bool {
        let Some((shared, spawned_at)) = &self.shared else { return true };
        let mut unstarted = shared.lock();
        let is_held_up = unstarted.is_held_up || spawned_at.elapsed() >= TIME_SLICE;
        if !is_held_up && !unstarted.calls.is_empty() {
            return false;
        }
        self.calls = std::mem::take(&mut unstarted.calls);
        drop(unstarted);
        self.shared = None;
        self.backoff =
            if self.calls.is_empty() { 0 } else { (2 * self.backoff).clamp(1, MAX_BACKOFF) };
        self.calls_to_skip = self.backoff;
        for call in self.calls.drain(..) {
            tasks.spawn(call.run(|| ()));
        }
        true
    }
}
