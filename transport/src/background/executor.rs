//! The background thread's loop: it waits in epoll, and runs each task that has an event, has been
//! scheduled, or has reached its deadline. A task's id is its epoll token.
//!
//! Invariant: a task runs and is dropped under the lock of its own `TaskSlot`, so no task is still
//! running when [`TaskHandle::cancel`] has removed it.

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::task::Waker;
use std::time::{Duration, Instant};

use super::task::{Task, TaskStatus};
use super::timers::Timers;
use crate::error::{Error, ErrorKind, Result};
use crate::sys::linux::callbacks::Callbacks;
use crate::sys::linux::poll::{Epoll, EventFd, TimerFd, WaitSet, earlier, remaining};
use crate::sys::linux::process::{ForkGeneration, PerProcess, spawn_background};
use crate::sys::lock;

/// How often a task is run if epoll refuses to watch its file descriptors.
const UNWATCHED_PERIOD: Duration = Duration::from_millis(50);
/// The epoll token of `Executor::eventfd`. Task ids start at 1.
const EVENTFD_TOKEN: u64 = 0;

/// The epoll token of `Executor::timerfd`.
const TIMERFD_TOKEN: u64 = u64::MAX;

static WAKERS: Callbacks = Callbacks::new("ringway-wake");

/// Wakes and drops `waker` on another thread. A task must use this, since a waker runs the
/// application's code.
pub(crate) fn wake(waker: Waker) {
    WAKERS.push(|| waker.wake());
}

struct Executor {
    epoll: Epoll,
    /// Wakes the thread when `scheduled` stops being empty.
    eventfd: Arc<EventFd>,
    tasks: Mutex<HashMap<u64, TaskSlot>>,
    /// The ids of the tasks that `TaskHandle::schedule` has asked to run.
    scheduled: Mutex<Vec<u64>>,
    /// Expires at the earliest time in `scheduled_later`. The thread that schedules a task sets it, so
    /// that the background thread need not wake before then. It is also finer than epoll's milliseconds.
    timerfd: Arc<TimerFd>,
    /// The times that `TaskHandle::schedule_at` has asked for.
    scheduled_later: Mutex<Timers>,
    /// How often `run` has been called. It only shows that the thread is not stuck, so accesses are relaxed.
    runs: AtomicU64,
    last_id: AtomicU64,
    fork_generation: ForkGeneration,
}

/// A task, or `None` once it has been removed.
type TaskSlot = Arc<Mutex<Option<RunningTask>>>;

struct RunningTask {
    task: Box<dyn Task>,
    /// The file descriptors that epoll watches for this task now.
    watched: WaitSet,
}

/// Starts, schedules and cancels one task. Dropping the handle leaves the task running.
#[derive(Clone)]
pub(crate) struct TaskHandle {
    executor: Arc<Executor>,
    id: u64,
}

impl TaskHandle {
    /// Reserves a task id, and starts the thread if it is not running yet. This is the only step
    /// that can fail, so callers do it before they commit to anything.
    pub(crate) fn new() -> Result<Self> {
        static EXECUTOR: PerProcess<Option<Arc<Executor>>> = PerProcess::new();
        let mut started = lock(EXECUTOR.get());
        let executor = match &*started {
            Some(executor) => executor.clone(),
            None => started.insert(Executor::start()?).clone(),
        };
        // Relaxed: ids need only be unique, and order nothing else.
        let id = executor.last_id.fetch_add(1, Ordering::Relaxed) + 1;
        Ok(Self { executor, id })
    }

    /// How often the thread has run any task.
    pub(super) fn thread_runs(&self) -> u64 {
        self.executor.runs.load(Ordering::Relaxed)
    }

    /// Hands `task` to the thread, which runs it soon.
    pub(crate) fn start(&self, task: impl Task) {
        let running = RunningTask { task: Box::new(task), watched: WaitSet::default() };
        lock(&self.executor.tasks).insert(self.id, Arc::new(Mutex::new(Some(running))));
        self.schedule();
    }

    /// Makes the thread run the task soon.
    pub(crate) fn schedule(&self) {
        let mut scheduled = lock(&self.executor.scheduled);
        scheduled.push(self.id);
        if scheduled.len() == 1 {
            drop(scheduled);
            self.executor.eventfd.raise();
        }
    }

    /// Makes the thread run the task at `time`, in place of the time of an earlier call.
    pub(crate) fn schedule_at(&self, time: Instant) {
        let mut timers = lock(&self.executor.scheduled_later);
        let earliest = timers.earliest();
        timers.set(self.id, Some(time));
        if timers.earliest() != earliest {
            self.executor.set_timerfd(&timers);
        }
    }

    /// Drops the task, and what it holds, before returning. A task must not cancel itself, which
    /// would deadlock.
    pub(crate) fn cancel(&self) {
        if self.executor.fork_generation.is_current() {
            self.executor.remove(self.id);
        }
    }
}

impl Executor {
    fn start() -> Result<Arc<Self>> {
        let executor = Arc::new(Self {
            epoll: Epoll::new()?,
            eventfd: EventFd::new()?,
            tasks: Mutex::default(),
            scheduled: Mutex::default(),
            timerfd: TimerFd::new()?,
            scheduled_later: Mutex::default(),
            runs: AtomicU64::new(0),
            last_id: AtomicU64::new(EVENTFD_TOKEN),
            fork_generation: ForkGeneration::current(),
        });
        executor.epoll.add(&*executor.eventfd, EVENTFD_TOKEN)?;
        executor.epoll.add(&*executor.timerfd, TIMERFD_TOKEN)?;
        let for_thread = executor.clone();
        spawn_background("ringway", move || for_thread.run_loop())?;
        Ok(executor)
    }

    fn run_loop(&self) {
        let mut timers = Timers::default();
        let mut due = Vec::new();
        loop {
            let deadline = earlier(timers.earliest(), WAKERS.supervise());
            self.epoll.wait(remaining(deadline), |token, _| due.push(token));
            if due.contains(&EVENTFD_TOKEN) {
                // The eventfd is cleared before the list is taken, so that a later `schedule` wakes
                // the thread again.
                self.eventfd.clear();
                due.append(&mut lock(&self.scheduled));
            }
            if due.contains(&TIMERFD_TOKEN) {
                self.take_scheduled_later(&mut due);
            }
            due.extend(timers.due());
            due.sort_unstable();
            due.dedup();
            for id in due.drain(..) {
                match self.run(id) {
                    TaskStatus::Wait(deadline) => timers.set(id, deadline),
                    TaskStatus::Done => {
                        self.remove(id);
                        timers.set(id, None);
                    }
                }
            }
        }
    }

    /// Moves the tasks whose time in `scheduled_later` has come to `due`.
    fn take_scheduled_later(&self, due: &mut Vec<u64>) {
        let mut timers = lock(&self.scheduled_later);
        let first = due.len();
        due.extend(timers.due());
        for &id in &due[first..] {
            timers.set(id, None);
        }
        self.set_timerfd(&timers);
    }

    /// Setting the timer also makes it unreadable.
    fn set_timerfd(&self, timers: &Timers) {
        // This fails only in a forked child, which has no such thread.
        let _ = self.timerfd.set(timers.earliest());
    }

    /// Runs task `id` once, and updates what epoll watches for it.
    fn run(&self, id: u64) -> TaskStatus {
        self.runs.fetch_add(1, Ordering::Relaxed);
        // A handle may be scheduled before `start` or after `cancel`.
        let Some(slot) = lock(&self.tasks).get(&id).cloned() else { return TaskStatus::Wait(None) };
        let Some(running) = &mut *lock(&slot) else { return TaskStatus::Done };
        let mut waits = WaitSet::default();
        let status = run_catching_panics(&mut *running.task, &mut waits);
        let TaskStatus::Wait(deadline) = status else { return TaskStatus::Done };
        match self.epoll.update(id, &mut running.watched, &waits) {
            Ok(()) => TaskStatus::Wait(deadline),
            Err(_) => TaskStatus::Wait(earlier(deadline, Some(Instant::now() + UNWATCHED_PERIOD))),
        }
    }

    /// Stops watching the file descriptors of task `id`, and drops the task.
    fn remove(&self, id: u64) {
        let Some(slot) = lock(&self.tasks).remove(&id) else { return };
        if let Some(mut running) = lock(&slot).take() {
            // Watching nothing cannot fail.
            let _ = self.epoll.update(id, &mut running.watched, &WaitSet::default());
            // The panic hook reports a panic in the drop, and nobody depends on the task any more.
            let _ = catch_unwind(AssertUnwindSafe(|| drop(running)));
        }
    }
}

/// Runs `task` once. A bug in one task must not stop the others, so a panic is passed to
/// `Task::handle_panic`. If that panics too, the task is done.
fn run_catching_panics(task: &mut dyn Task, waits: &mut WaitSet) -> TaskStatus {
    if let Ok(status) = catch_unwind(AssertUnwindSafe(|| task.run(waits))) {
        return status;
    }
    let text = "a background task has panicked, which is a bug in Ringway";
    let error = Error::new(ErrorKind::Other, text);
    catch_unwind(AssertUnwindSafe(|| task.handle_panic(error))).unwrap_or(TaskStatus::Done)
}
