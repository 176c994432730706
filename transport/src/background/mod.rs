//! The background thread: one per process, started on first need, which runs the tasks that it is
//! handed. It is never on the path of a message that the application is there to move itself.
//!
//! Invariant: it runs none of the application's code, which could block it or unwind through it. Tasks
//! hand wakers to [`wake`], and log through `os::log`.

mod exit;

use std::collections::{BTreeSet, HashMap};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::task::Waker;
use std::time::{Duration, Instant};

pub(crate) use exit::{ExitHold, is_exiting};

use crate::error::{Error, ErrorKind, Result};
use crate::sys::linux::callbacks::Callbacks;
use crate::sys::linux::poll::{Epoll, EventFd, WaitSet, earlier, remaining};
use crate::sys::linux::process::{ForkGeneration, PerProcess, spawn_background};
use crate::sys::lock;

/// How often a task runs whose descriptors the kernel refuses to watch.
const UNWATCHED_PERIOD: Duration = Duration::from_millis(50);
/// The token of the thread's own signal. Tasks count from 1.
const SCHEDULED: u64 = 0;

static WAKERS: Callbacks = Callbacks::new("ringway-wake");

/// For a task: has `waker` woken and dropped on another thread.
pub(crate) fn wake(waker: Waker) {
    WAKERS.push(|| waker.wake());
}

/// Work that never blocks. It may be run at any time, so it looks for itself what there is to do.
pub(crate) trait Task: Send + 'static {
    /// Does what can be done now, and puts the descriptors that it waits for into `waits`.
    fn run(&mut self, waits: &mut WaitSet) -> TaskStatus;

    /// `run` has panicked. The task must see to it that whoever depends on it gets `error`.
    fn handle_panic(&mut self, _error: Error) -> TaskStatus {
        TaskStatus::Done
    }
}

pub(crate) enum TaskStatus {
    /// Run again on an event, on a kick, or at this time.
    Wait(Option<Instant>),
    Done,
}

struct Executor {
    epoll: Epoll,
    signal: Arc<EventFd>,
    tasks: Mutex<HashMap<u64, Arc<Mutex<Option<Running>>>>>,
    scheduled: Mutex<Vec<u64>>,
    last_id: AtomicU64,
    fork_generation: ForkGeneration,
}

struct Running {
    task: Box<dyn Task>,
    watched: WaitSet,
}

/// A place for one task. Dropping it leaves the task running.
#[derive(Clone)]
pub(crate) struct TaskHandle {
    executor: Arc<Executor>,
    id: u64,
}

impl TaskHandle {
    /// Starts the thread if this is the first need. Nothing can fail after this.
    pub(crate) fn new() -> Result<Self> {
        static EXECUTOR: PerProcess<Option<Arc<Executor>>> = PerProcess::new();
        let mut known = lock(EXECUTOR.get());
        let executor = match &*known {
            Some(executor) => executor.clone(),
            None => known.insert(Executor::start()?).clone(),
        };
        let id = executor.last_id.fetch_add(1, Ordering::Relaxed) + 1;
        Ok(Self { executor, id })
    }

    pub(crate) fn start(&self, task: impl Task) {
        let running = Running { task: Box::new(task), watched: WaitSet::default() };
        lock(&self.executor.tasks).insert(self.id, Arc::new(Mutex::new(Some(running))));
        self.schedule();
    }

    /// Has the task run soon.
    pub(crate) fn schedule(&self) {
        let mut scheduled = lock(&self.executor.scheduled);
        scheduled.push(self.id);
        if scheduled.len() == 1 {
            drop(scheduled);
            self.executor.signal.raise();
        }
    }

    /// Drops the task, and what it holds, before returning. Not for a task to call on itself.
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
            signal: EventFd::new()?,
            tasks: Mutex::default(),
            scheduled: Mutex::default(),
            last_id: AtomicU64::new(SCHEDULED),
            fork_generation: ForkGeneration::current(),
        });
        executor.epoll.add(&*executor.signal, SCHEDULED)?;
        let theirs = executor.clone();
        spawn_background("ringway", move || theirs.serve())?;
        Ok(executor)
    }

    fn serve(&self) {
        let mut timers = Timers::default();
        let mut due = Vec::new();
        loop {
            let deadline = earlier(timers.first(), WAKERS.supervise());
            self.epoll.wait(remaining(deadline), |token| due.push(token));
            if due.contains(&SCHEDULED) {
                // Cleared first, so a kick after the list is taken raises it again.
                self.signal.clear();
                due.append(&mut lock(&self.scheduled));
            }
            due.extend(timers.due());
            due.sort_unstable();
            due.dedup();
            for id in due.drain(..) {
                let next = self.run(id);
                if matches!(next, TaskStatus::Done) {
                    self.remove(id);
                }
                timers.set(id, if let TaskStatus::Wait(deadline) = next { deadline } else { None });
            }
        }
    }

    fn run(&self, id: u64) -> TaskStatus {
        let Some(slot) = lock(&self.tasks).get(&id).cloned() else { return TaskStatus::Wait(None) };
        let Some(running) = &mut *lock(&slot) else { return TaskStatus::Done };
        let mut waits = WaitSet::default();
        // One task's bug must not stop the others.
        let next = catch_unwind(AssertUnwindSafe(|| running.task.run(&mut waits))).or_else(|_| {
            let text = "a background task has panicked, which is a bug in Ringway";
            let error = Error::new(ErrorKind::Other, text);
            catch_unwind(AssertUnwindSafe(|| running.task.handle_panic(error)))
        });
        let Ok(TaskStatus::Wait(deadline)) = next else { return TaskStatus::Done };
        match self.epoll.update(id, &mut running.watched, &waits) {
            Ok(()) => TaskStatus::Wait(deadline),
            Err(_) => TaskStatus::Wait(earlier(deadline, Some(Instant::now() + UNWATCHED_PERIOD))),
        }
    }

    fn remove(&self, id: u64) {
        let Some(slot) = lock(&self.tasks).remove(&id) else { return };
        if let Some(mut running) = lock(&slot).take() {
            // Watching nothing cannot fail.
            let _ = self.epoll.update(id, &mut running.watched, &WaitSet::default());
            // The panic hook has reported it, and nobody depends on the task any more.
            let _ = catch_unwind(AssertUnwindSafe(|| drop(running)));
        }
    }
}

/// At most one deadline for each task.
#[derive(Default)]
struct Timers {
    by_time: BTreeSet<(Instant, u64)>,
    by_task: HashMap<u64, Instant>,
}

impl Timers {
    fn first(&self) -> Option<Instant> {
        self.by_time.first().map(|(deadline, _)| *deadline)
    }

    fn due(&self) -> impl Iterator<Item = u64> {
        self.by_time.range(..=(Instant::now(), u64::MAX)).map(|(_, id)| *id)
    }

    fn set(&mut self, id: u64, deadline: Option<Instant>) {
        if let Some(old) = self.by_task.remove(&id) {
            self.by_time.remove(&(old, id));
        }
        if let Some(deadline) = deadline {
            self.by_task.insert(id, deadline);
            self.by_time.insert((deadline, id));
        }
    }
}

/// The next multiple of `period` on a clock that all tasks share, so that a thousand idle
/// connections wake the thread once and not a thousand times.
pub(crate) fn next_tick(period: Duration) -> Option<Instant> {
    static EPOCH: std::sync::OnceLock<Instant> = std::sync::OnceLock::new();
    let (epoch, now) = (*EPOCH.get_or_init(Instant::now), Instant::now());
    let into = (now - epoch).as_nanos() % period.as_nanos();
    now.checked_add(period - Duration::from_nanos(into as u64))
}
