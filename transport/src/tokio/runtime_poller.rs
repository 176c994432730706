//! One epoll instance for each runtime, which watches the file descriptors of all its halves.
//!
//! A half's file descriptors change, and two halves share some, whereas a runtime registers each only once.
//! So the runtime watches only this instance. When that is readable, the runtime's I/O driver calls
//! `DispatchWaker`, which wakes the tasks concerned. No task of ours stands in between.
//!
//! The instance is edge-triggered, so that an event is dispatched once however long its task takes to run.

use std::collections::HashMap;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::task::{Context, Poll, Wake, Waker, ready};
use std::time::Duration;

use smallvec::SmallVec;
use tokio::runtime::{Handle, Id};

use super::registered::Registered;
use crate::error::{Error, Result};
use crate::poll::{EpollRegistry, WokenSources};
use crate::sys::linux::poll::{Epoll, EventFd, WaitSet};
use crate::sys::linux::process::{ForkGeneration, PerProcess};
use crate::sys::lock;

/// A poller lives for as long as a `Registration` holds it.
static POLLERS: PerProcess<HashMap<Id, Weak<RuntimePoller>>> = PerProcess::new();

struct RuntimePoller {
    epoll: Registered<Arc<Epoll>>,
    /// Raised when `woken_sources` has news.
    eventfd: Arc<EventFd>,
    woken_sources: Arc<WokenSources>,
    state: Mutex<PollerState>,
    /// Set once the runtime has shut down.
    error: OnceLock<Error>,
}

struct PollerState {
    registry: EpollRegistry,
    /// By the index that `registry` and `woken_sources` use.
    tasks: Vec<Option<Arc<WaitingTask>>>,
    vacant: Vec<u32>,
    /// Empty between uses. It is kept for its allocation.
    woken_indices: Vec<u32>,
}

#[derive(Default)]
struct WaitingTask {
    waker: Mutex<Option<Waker>>,
    /// One of its file descriptors may still have an event, which epoll will not report again. It is set
    /// before `waker` is taken, and that lock orders the two. So accesses are relaxed.
    may_have_event: AtomicBool,
}

struct DispatchWaker(Weak<RuntimePoller>);

impl Wake for DispatchWaker {
    fn wake(self: Arc<Self>) {
        if let Some(poller) = self.0.upgrade() {
            poller.dispatch(&self.into());
        }
    }
}

impl RuntimePoller {
    /// The poller of the current runtime. It panics outside a runtime.
    fn current() -> Result<Arc<Self>> {
        let runtime = Handle::current().id();
        let mut pollers = lock(POLLERS.get());
        // tokio may give the id of a runtime that has shut down to another.
        let known = pollers.get(&runtime).and_then(Weak::upgrade);
        if let Some(poller) = known.filter(|poller| poller.error.get().is_none()) {
            return Ok(poller);
        }
        let poller = Self::new()?;
        pollers.retain(|_, poller| poller.strong_count() > 0);
        pollers.insert(runtime, Arc::downgrade(&poller));
        Ok(poller)
    }

    fn new() -> Result<Arc<Self>> {
        let epoll = Arc::new(Epoll::edge_triggered()?);
        let eventfd = EventFd::new()?;
        let state = PollerState {
            registry: EpollRegistry::new(epoll.clone(), &eventfd)?,
            tasks: Vec::new(),
            vacant: Vec::new(),
            woken_indices: Vec::new(),
        };
        let poller = Arc::new(Self {
            epoll: Registered::new(epoll)?,
            woken_sources: WokenSources::new(eventfd.clone().into()),
            eventfd,
            state: Mutex::new(state),
            error: OnceLock::new(),
        });
        Arc::new(DispatchWaker(Arc::downgrade(&poller))).wake();
        Ok(poller)
    }

    /// Has the runtime call `dispatch_waker` at the next event, and wakes the tasks that have one now.
    fn dispatch(&self, dispatch_waker: &Waker) {
        // This is no task, so it must not spend or wait for a task's budget.
        let watch =
            tokio::task::coop::unconstrained(poll_fn(|context| self.poll_shutdown(context)));
        if let Poll::Ready(error) = pin!(watch).poll(&mut Context::from_waker(dispatch_waker)) {
            self.error.get_or_init(|| error);
        }
        // Wakers run the application's code, so they are called outside the lock.
        for waker in self.take_due_wakers() {
            waker.wake();
        }
    }

    /// Clears the runtime's record of readiness and leaves it a waker, unless it has shut down.
    fn poll_shutdown(&self, context: &mut Context<'_>) -> Poll<Error> {
        loop {
            match ready!(self.epoll.poll_readable(context)) {
                Ok(mut ready_guard) => ready_guard.clear_ready(),
                Err(error) => return Poll::Ready(error),
            }
        }
    }

    fn take_due_wakers(&self) -> SmallVec<[Waker; 8]> {
        let PollerState { registry, tasks, woken_indices, .. } = &mut *lock(&self.state);
        let mut wakers = SmallVec::new();
        let mut notify = |index: u32| {
            if let Some(task) = &tasks[index as usize] {
                task.may_have_event.store(true, Ordering::Relaxed);
                wakers.extend(lock(&task.waker).take());
            }
        };
        if self.error.get().is_some() {
            (0..tasks.len() as u32).for_each(notify);
            return wakers;
        }
        loop {
            let woken = registry.wait(Some(Duration::ZERO), &mut notify);
            if woken.is_waker_readable {
                self.eventfd.clear();
                self.woken_sources.take(woken_indices);
                woken_indices.drain(..).for_each(&mut notify);
            }
            if woken.events < Epoll::BATCH {
                return wakers;
            }
        }
    }
}

/// One source's place in its runtime's poller.
pub(super) struct Registration {
    poller: Arc<RuntimePoller>,
    index: u32,
    task: Arc<WaitingTask>,
    /// The waker to park the source with.
    pub(super) source_waker: Waker,
    /// The source's file descriptors in the poller's registry.
    registered: WaitSet,
    fork_generation: ForkGeneration,
}

impl Registration {
    /// Registers with the current runtime. It panics outside a runtime.
    pub(super) fn new() -> Result<Self> {
        let poller = RuntimePoller::current()?;
        let task = Arc::<WaitingTask>::default();
        let mut state = lock(&poller.state);
        let index = state.vacant.pop().unwrap_or_else(|| {
            state.tasks.push(None);
            state.tasks.len() as u32 - 1
        });
        state.tasks[index as usize] = Some(task.clone());
        drop(state);
        Ok(Self {
            source_waker: poller.woken_sources.waker(index),
            poller,
            index,
            task,
            registered: WaitSet::default(),
            fork_generation: ForkGeneration::current(),
        })
    }

    /// Has the source's next wake-up call `waker`. This must come before the source is parked.
    pub(super) fn set_task_waker(&self, waker: &Waker) -> Result<()> {
        self.fork_generation.check()?;
        let waker = waker.clone();
        let earlier = lock(&self.task.waker).replace(waker);
        drop(earlier);
        Ok(())
    }

    /// Withdraws `set_task_waker`.
    pub(super) fn clear_task_waker(&self) {
        if self.fork_generation.is_current() {
            let earlier = lock(&self.task.waker).take();
            drop(earlier);
        }
    }

    /// Watches the file descriptors of the parked source. Returns whether one has an event already.
    pub(super) fn watch(&mut self, fds: WaitSet) -> Result<bool> {
        if let Some(error) = self.poller.error.get() {
            return Err(error.clone());
        }
        let may_have_event = &self.task.may_have_event;
        if !self.registered.is_same_as(&fds) {
            lock(&self.poller.state).registry.update(self.index, &mut self.registered, fds)?;
            // The other half may have registered the same file descriptor, and had its edge.
            may_have_event.store(true, Ordering::Relaxed);
        }
        let has_event =
            may_have_event.swap(false, Ordering::Relaxed) && self.registered.has_event();
        if has_event {
            may_have_event.store(true, Ordering::Relaxed);
        }
        Ok(has_event)
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        // A forked child shares the epoll instance with its parent, and the lock may be held for good.
        if self.fork_generation.is_current() {
            let mut state = lock(&self.poller.state);
            // Removing registrations cannot fail.
            let _ = state.registry.update(self.index, &mut self.registered, WaitSet::default());
            state.tasks[self.index as usize] = None;
            state.vacant.push(self.index);
        }
    }
}
