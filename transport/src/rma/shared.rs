//! What an endpoint's handles and its thread share, and how they take turns with its engine.
//!
//! A *driver* is a thread that steps the engine in a loop. A blocking call drives while it spins, and then
//! sleeps on a condition variable. Only the endpoint's thread sleeps on file descriptors, and those are taken
//! out of its epoll instance while there is a driver. So a call that spins wakes no other thread.
//!
//! Invariant: while there is no driver, the engine is parked, or the thread has been woken or has a timer.

use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::task::Waker;
use std::time::{Duration, Instant};

use super::engine::{Engine, Parked};
use super::owner::set_endpoint_locked;
use super::watchers::Watchers;
use crate::backend::Parking;
use crate::background::ExitHold;
use crate::conn::{Interest, Spin, Waiter};
use crate::error::Result;
use crate::sys::linux::poll::{Epoll, EventFd, WaitSet, remaining};
use crate::sys::linux::process::ForkGeneration;
use crate::sys::lock;
use crate::timeout::Timeout;

/// How often a driver yields to a thread that wants the lock, before it takes the lock again regardless.
const MAX_YIELDS: u32 = 64;

/// What the endpoint's thread sleeps on.
pub(super) struct Sleep {
    pub(super) epoll: Epoll,
    /// Always in `epoll`.
    pub(super) eventfd: Arc<EventFd>,
}

impl Sleep {
    pub(super) fn new() -> Result<Self> {
        let sleep = Self { epoll: Epoll::new()?, eventfd: EventFd::new()? };
        sleep.epoll.add(&*sleep.eventfd, 0)?;
        Ok(sleep)
    }
}

pub(crate) struct Shared {
    state: Mutex<State>,
    /// How many threads wait for that lock. It only makes drivers fair, so accesses are relaxed.
    contenders: AtomicUsize,
    /// Notified when `Counters::changes` has grown.
    changed: Condvar,
    /// The same, for tasks.
    #[cfg(feature = "tokio")]
    pub(crate) tasks: tokio::sync::Notify,
    pub(super) sleep: Sleep,
    /// Raises `Sleep::eventfd`.
    waker: Waker,
    pub(crate) fork_generation: ForkGeneration,
}

pub(super) struct State {
    pub(super) engine: Engine,
    pub(super) drivers: usize,
    /// What `Sleep::epoll` watches for the engine.
    watched: WaitSet,
    /// Whether the thread must step the engine on a timer.
    pub(super) is_unwatched: bool,
    pub(super) waiter: Waiter,
    /// The calls that sleep on `Shared::changed`.
    sleepers: usize,
    pub(super) watchers: Watchers,
    /// `Counters::changes` when they were last told.
    announced: u64,
    /// Set from the endpoint's drop until it has closed.
    pub(super) exit_hold: Option<ExitHold>,
}

/// The lock's guard. Dropping it wakes whoever waits for what has changed.
pub(super) struct Locked<'a> {
    shared: &'a Shared,
    /// `None` only during a drop or a sleep.
    guard: Option<MutexGuard<'a, State>>,
}

impl Shared {
    pub(super) fn new(engine: Engine, sleep: Sleep, waiter: Waiter) -> Arc<Self> {
        let state = State {
            engine,
            drivers: 0,
            watched: WaitSet::default(),
            is_unwatched: false,
            waiter,
            sleepers: 0,
            watchers: Watchers::default(),
            announced: 0,
            exit_hold: None,
        };
        Arc::new(Self {
            state: Mutex::new(state),
            contenders: AtomicUsize::new(0),
            changed: Condvar::new(),
            #[cfg(feature = "tokio")]
            tasks: tokio::sync::Notify::new(),
            waker: sleep.eventfd.clone().into(),
            sleep,
            fork_generation: ForkGeneration::current(),
        })
    }

    /// Fails in a forked child, where a thread that the child lacks may hold the lock.
    pub(super) fn lock(&self) -> Result<Locked<'_>> {
        self.fork_generation.check()?;
        Ok(self.lock_in_process())
    }

    pub(super) fn lock_in_process(&self) -> Locked<'_> {
        let guard = self.state.try_lock().unwrap_or_else(|_| {
            self.contenders.fetch_add(1, Ordering::Relaxed);
            let guard = lock(&self.state);
            self.contenders.fetch_sub(1, Ordering::Relaxed);
            guard
        });
        set_endpoint_locked(true);
        Locked { shared: self, guard: Some(guard) }
    }

    /// Makes one call that does not wait.
    pub(super) fn call<T>(&self, call: impl FnOnce(&mut Engine) -> Result<T>) -> Result<T> {
        let mut state = self.lock()?;
        let result = call(&mut state.engine);
        state.park_if_needed();
        result
    }

    /// Makes one call. Then it steps the engine while `goes_on` holds, every step finds work, and `timeout` has
    /// not expired.
    pub(super) fn call_and_drive<T>(
        &self,
        timeout: &mut Timeout,
        call: impl FnOnce(&mut Engine) -> Result<T>,
        goes_on: impl Fn(&Engine, &T) -> bool,
    ) -> Result<T> {
        let mut state = self.lock()?;
        let result = call(&mut state.engine);
        match &result {
            Ok(value) if goes_on(&state.engine, value) => {
                let mut waiter = state.waiter.clone();
                let mut steps = state.engine.counters.steps;
                let (_state, _never_fails) = state.drive(&mut waiter, timeout, |state| {
                    let steps_before = std::mem::replace(&mut steps, state.engine.counters.steps);
                    let has_ended = steps == steps_before || !goes_on(&state.engine, value);
                    Ok(has_ended.then_some(()))
                });
            }
            _ => state.park_if_needed(),
        }
        result
    }

    /// Repeats `attempt` until it returns a value or an error. If `timeout` expires first, this returns `None`,
    /// and an event loop of the user's own is woken at the next `event`.
    pub(super) fn wait<T>(
        &self,
        timeout: &mut Timeout,
        event: Interest,
        mut attempt: impl FnMut(&mut Engine) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        let mut state = self.lock()?;
        let mut found = attempt(&mut state.engine);
        if !matches!(found, Ok(None)) {
            state.park_if_needed();
            return found;
        }
        if matches!(*timeout, Timeout::Zero | Timeout::After(Duration::ZERO)) {
            if state.drivers == 0 && state.engine.step() {
                found = attempt(&mut state.engine);
                state.park();
            } else {
                state.park_if_needed();
            }
        } else {
            let mut waiter = state.waiter.clone();
            (state, found) = state.drive(&mut waiter, timeout, |state| attempt(&mut state.engine));
            state.waiter = waiter;
            // Parking may have moved the engine on.
            while matches!(found, Ok(None)) {
                found = attempt(&mut state.engine);
                // Even an attempt that has to wait may have started work.
                state.park_if_needed();
                if !matches!(found, Ok(None)) || timeout.has_expired() {
                    break;
                }
                state = state.sleep(timeout.deadline());
            }
        }
        if matches!(found, Ok(None)) {
            let State { watchers, engine, .. } = &mut *state;
            watchers.rearm(event, engine);
        }
        found
    }
}

impl<'a> Locked<'a> {
    /// Steps the engine until `attempt` returns a value or an error, the engine has been idle for as long as
    /// `waiter` spins, or `timeout` expires.
    pub(super) fn drive<T>(
        mut self,
        waiter: &mut Waiter,
        timeout: &mut Timeout,
        mut attempt: impl FnMut(&mut State) -> Result<Option<T>>,
    ) -> (Self, Result<Option<T>>) {
        let shared = self.shared;
        self.drivers += 1;
        self.engine.unpark();
        // Watching nothing cannot fail.
        let _ = shared.sleep.epoll.update(0, &mut self.watched, &WaitSet::default());
        let mut spin = Spin::default();
        let found = loop {
            let has_worked = self.engine.step();
            let found = attempt(&mut self);
            if !matches!(found, Ok(None)) {
                break found;
            }
            drop(self);
            let goes_on = if has_worked {
                spin = Spin::default();
                !timeout.has_expired()
            } else {
                waiter.pause(&mut spin, timeout)
            };
            for _ in 0..MAX_YIELDS {
                if shared.contenders.load(Ordering::Relaxed) == 0 {
                    break;
                }
                std::thread::yield_now();
            }
            self = shared.lock_in_process();
            if !goes_on {
                break Ok(None);
            }
        };
        waiter.adapt_budget(&spin);
        self.drivers -= 1;
        self.park();
        (self, found)
    }

    /// Leaves the engine to the endpoint's thread, unless there is a driver.
    pub(super) fn park(&mut self) {
        if self.drivers > 0 {
            return;
        }
        let Shared { sleep, waker, .. } = self.shared;
        let mut parking = Parking::new(waker);
        let parked = self.engine.park(&mut parking);
        let is_watched = sleep.epoll.update(0, &mut self.watched, &parking.fds).is_ok();
        let was_unwatched = self.is_unwatched;
        self.is_unwatched = parked == Parked::Unwatched || !is_watched;
        let needs_timer = self.is_unwatched && !was_unwatched;
        if parked == Parked::Ready || needs_timer || self.engine.has_ended() {
            sleep.eventfd.raise();
        }
    }

    fn park_if_needed(&mut self) {
        if !self.engine.waits_only_for_input() {
            self.park();
        }
    }

    /// Sleeps until something has changed, or the deadline comes. It may return sooner.
    fn sleep(mut self, deadline: Option<Instant>) -> Self {
        let shared = self.shared;
        if self.announced != self.engine.counters.changes {
            drop(self);
            return shared.lock_in_process();
        }
        self.sleepers += 1;
        let guard = self.guard.take().expect("locked");
        let woken =
            shared.changed.wait_timeout(guard, remaining(deadline).unwrap_or(Duration::MAX));
        self.guard = Some(woken.unwrap_or_else(PoisonError::into_inner).0);
        self.sleepers -= 1;
        self
    }
}

impl Deref for Locked<'_> {
    type Target = State;

    #[inline]
    fn deref(&self) -> &State {
        self.guard.as_ref().expect("locked")
    }
}

impl DerefMut for Locked<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut State {
        self.guard.as_mut().expect("locked")
    }
}

impl Drop for Locked<'_> {
    fn drop(&mut self) {
        set_endpoint_locked(false);
        let Some(mut guard) = self.guard.take() else { return };
        let state = &mut *guard;
        if state.announced == state.engine.counters.changes {
            return;
        }
        state.announced = state.engine.counters.changes;
        state.watchers.wake_ready(&state.engine);
        let has_sleepers = state.sleepers > 0;
        // A task's waker is the application's code, which may use the endpoint, or panic.
        drop(guard);
        if has_sleepers {
            self.shared.changed.notify_all();
        }
        #[cfg(feature = "tokio")]
        crate::sys::linux::callbacks::run(|| self.shared.tasks.notify_waiters());
    }
}
