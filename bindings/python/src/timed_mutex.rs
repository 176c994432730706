//! A mutex with a timeout, whose waiters take turns.
//!
//! Only the standard library's locks will do in this crate. Those of `parking_lot` keep waiting threads in a
//! global table, which a forked child inherits without the threads.

use std::collections::VecDeque;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use crate::handle::{Holder, lock};

/// The value is moved out while it is used, so a child that is forked meanwhile never drops it.
pub(crate) struct TimedMutex<T> {
    state: Mutex<State<T>>,
    changed: Condvar,
}

struct State<T> {
    value: Option<Box<T>>,
    is_locked: bool,
    /// The numbers of the threads that wait, in the order of their turns.
    queue: VecDeque<u64>,
    next_number: u64,
}

pub(crate) struct Guard<'a, T> {
    mutex: &'a TimedMutex<T>,
    pub(crate) value: Option<Box<T>>,
}

impl<T> TimedMutex<T> {
    /// The guard and what is left of `time`, unless that runs out. A call with no time does not queue.
    #[inline(always)]
    pub(crate) fn lock_within(&self, mut time: Duration) -> Option<(Guard<'_, T>, Duration)> {
        let mut state = lock(&self.state);
        if state.is_locked || !(time.is_zero() || state.queue.is_empty()) {
            (state, time) = self.wait_for_turn(state, time)?;
        }
        state.is_locked = true;
        Some((Guard { mutex: self, value: state.value.take() }, time))
    }

    #[cold]
    fn wait_for_turn<'a>(
        &self,
        mut state: MutexGuard<'a, State<T>>,
        time: Duration,
    ) -> Option<(MutexGuard<'a, State<T>>, Duration)> {
        if time.is_zero() {
            return None;
        }
        let (start, number) = (Instant::now(), state.next_number);
        state.next_number += 1;
        state.queue.push_back(number);
        let must_wait = |state: &mut State<T>| state.is_locked || state.queue[0] != number;
        let waited = self.changed.wait_timeout_while(state, time, must_wait);
        let (mut state, outcome) = waited.unwrap_or_else(PoisonError::into_inner);
        state.queue.retain(|&each| each != number);
        if outcome.timed_out() {
            if !state.is_locked {
                self.changed.notify_all();
            }
            return None;
        }
        Some((state, time.saturating_sub(start.elapsed())))
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        let mut state = lock(&self.mutex.state);
        state.value = self.value.take();
        state.is_locked = false;
        if !state.queue.is_empty() {
            self.mutex.changed.notify_all();
        }
    }
}

impl<T> Holder for TimedMutex<T> {
    type Value = T;

    fn new(value: T) -> Self {
        let state = State {
            value: Some(Box::new(value)),
            is_locked: false,
            queue: VecDeque::new(),
            next_number: 0,
        };
        Self { state: Mutex::new(state), changed: Condvar::new() }
    }

    fn replace(&self, value: Option<T>) -> Option<T> {
        let (mut guard, _) = self.lock_within(Duration::MAX)?;
        std::mem::replace(&mut guard.value, value.map(Box::new)).map(|value| *value)
    }
}
