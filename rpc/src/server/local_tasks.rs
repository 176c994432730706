//! Runs the futures of one connection's async handlers on its reactor thread, with no runtime.
//!
//! Invariant: a future is dropped when its call is cancelled or late, or when the connection ends.

use std::collections::{BTreeSet, HashMap};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Instant;

use super::answer::Responder;
use super::async_handler::BoxedResponse;
use crate::lock;

struct Task {
    future: BoxedResponse,
    responder: Responder,
    waker: Arc<TaskWaker>,
}

/// The keys of the tasks to poll, and the waker of their connection.
struct Woken {
    keys: Mutex<Vec<u64>>,
    conn_waker: Waker,
}

struct TaskWaker {
    key: u64,
    /// Whether `key` is in `woken`. Both sides swap it with `AcqRel`, so a poll sees all that was done before a
    /// wake that found it set.
    is_woken: AtomicBool,
    woken: Arc<Woken>,
}

impl Wake for TaskWaker {
    fn wake(self: Arc<Self>) {
        if !self.is_woken.swap(true, Ordering::AcqRel) {
            lock(&self.woken.keys).push(self.key);
            self.woken.conn_waker.wake_by_ref();
        }
    }
}

pub(super) struct LocalTasks {
    tasks: HashMap<u64, Task>,
    deadlines: BTreeSet<(Instant, u64)>,
    woken: Arc<Woken>,
    next_key: u64,
}

impl LocalTasks {
    pub(super) fn new(conn_waker: Waker) -> Self {
        let woken = Arc::new(Woken { keys: Mutex::default(), conn_waker });
        Self { tasks: HashMap::new(), deadlines: BTreeSet::new(), woken, next_key: 0 }
    }

    /// Adds a task, which the connection's next turn polls. `defer` makes its responder, whose cancellation
    /// must wake the given waker.
    pub(super) fn spawn(&mut self, future: BoxedResponse, defer: impl FnOnce(Waker) -> Responder) {
        let key = self.next_key;
        self.next_key += 1;
        let waker = Arc::new(TaskWaker { key, is_woken: false.into(), woken: self.woken.clone() });
        let responder = defer(waker.clone().into());
        self.deadlines.extend(responder.deadline.map(|deadline| (deadline, key)));
        waker.clone().wake();
        self.tasks.insert(key, Task { future, responder, waker });
    }

    pub(super) fn next_deadline(&self) -> Option<Instant> {
        self.deadlines.first().map(|(deadline, _)| *deadline)
    }

    /// Polls each task that has been woken, once, and drops those that are late.
    pub(super) fn poll(&mut self) {
        while let Some(&(deadline, key)) = self.deadlines.first()
            && deadline <= Instant::now()
        {
            self.remove(key);
        }
        let keys = std::mem::take(&mut *lock(&self.woken.keys));
        for key in keys {
            self.poll_task(key);
        }
    }

    fn poll_task(&mut self, key: u64) {
        let Some(Task { future, responder, waker }) = self.tasks.get_mut(&key) else { return };
        if responder.is_cancelled() {
            return drop(self.remove(key));
        }
        waker.is_woken.swap(false, Ordering::AcqRel);
        let waker = Waker::from(waker.clone());
        let poll = || future.as_mut().poll(&mut Context::from_waker(&waker));
        match responder.span.in_scope(|| catch_unwind(AssertUnwindSafe(poll))) {
            Ok(Poll::Pending) => {}
            // The caller is told of any error, and the handler has ended.
            Ok(Poll::Ready(Ok(response))) => drop(self.remove(key).send(response)),
            Ok(Poll::Ready(Err(error))) => self.remove(key).fail(error),
            Err(_) => self.remove(key).fail_panicked(),
        }
    }

    fn remove(&mut self, key: u64) -> Responder {
        let Task { future, responder, .. } = self.tasks.remove(&key).expect("the task is there");
        if let Some(deadline) = responder.deadline {
            self.deadlines.remove(&(deadline, key));
        }
        // A panic in a destructor must not end the other calls.
        let _ = catch_unwind(AssertUnwindSafe(|| drop(future)));
        responder
    }
}
