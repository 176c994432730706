//! Gives turns to the connections that have calls waiting, one after the other, and predicts how long a call will wait.
//!
//! Each core of a reactor has one with a single turn, so all its connections are read between two slow calls. An
//! async server has one with a turn for each worker thread. `ServerOptions::max_running` replaces both.
//!
//! Invariant: while a turn is free, no connection is in line.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::task::Waker;
use std::time::{Duration, Instant};

use crate::lock;
use crate::shedding::Shedder;

/// What a sample may add to twice the present interval. A single long call then predicts little.
const INTERVAL_STEP: Duration = Duration::from_micros(200);

pub(crate) struct Scheduler {
    turns: usize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The turns that are held, or granted and yet to be taken.
    taken: usize,
    line: VecDeque<Arc<Waiter>>,
    /// The waiting calls of all connections.
    calls: usize,
    /// The usual time from one waiting call's start to the next one's. It is zero while none waits.
    interval: Duration,
    /// When a call last started while others were waiting.
    last_start: Option<Instant>,
    shedder: Shedder,
}

/// A connection that can wait in line for a turn.
pub(super) struct Waiter {
    waker: Waker,
    /// It is set under the scheduler's lock, and `waker` orders that before the connection reads it.
    is_granted: AtomicBool,
}

impl Waiter {
    pub(super) fn new(waker: Waker) -> Arc<Self> {
        Arc::new(Self { waker, is_granted: AtomicBool::new(false) })
    }

    #[inline]
    pub(super) fn is_granted(&self) -> bool {
        self.is_granted.load(Relaxed)
    }
}

/// The right to run calls. Dropping it passes that on.
pub(crate) struct Turn(Arc<Scheduler>);

impl Turn {
    /// Whether no [extra turn](Scheduler::extra_turn) has taken this one's place.
    pub(super) fn is_valid(&self) -> bool {
        lock(&self.0.state).taken <= self.0.turns
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        let mut state = lock(&self.0.state);
        state.taken -= 1;
        self.0.grant(&mut state);
    }
}

impl Scheduler {
    pub(crate) fn new(turns: usize) -> Arc<Self> {
        Arc::new(Self { turns, state: Mutex::default() })
    }

    fn grant(&self, state: &mut State) {
        while state.taken < self.turns
            && let Some(waiter) = state.line.pop_front()
        {
            state.taken += 1;
            waiter.is_granted.store(true, Relaxed);
            waiter.waker.wake_by_ref();
        }
    }

    /// Puts `waiter` in line. It is woken when it has been granted a turn.
    pub(super) fn join_line(&self, waiter: &Arc<Waiter>) {
        let mut state = lock(&self.state);
        state.line.push_back(waiter.clone());
        self.grant(&mut state);
    }

    /// Takes `waiter` out of the line, and passes on a turn that it was granted.
    pub(super) fn leave_line(self: &Arc<Self>, waiter: &Arc<Waiter>) {
        lock(&self.state).line.retain(|other| !Arc::ptr_eq(other, waiter));
        drop(self.take_turn(waiter));
    }

    pub(super) fn take_turn(self: &Arc<Self>, waiter: &Waiter) -> Option<Turn> {
        waiter.is_granted.swap(false, Relaxed).then(|| Turn(self.clone()))
    }

    /// A turn at once, if one is free.
    pub(super) fn try_turn(self: &Arc<Self>) -> Option<Turn> {
        let mut state = lock(&self.state);
        (state.taken < self.turns).then(|| {
            state.taken += 1;
            Turn(self.clone())
        })
    }

    /// A turn for a call that goes on after the turn in which it started, and takes that one's place.
    pub(crate) fn extra_turn(self: &Arc<Self>) -> Turn {
        lock(&self.state).taken += 1;
        Turn(self.clone())
    }

    /// Counts a call that is to wait behind `own_calls` of its connection, unless it should be refused since it
    /// cannot be in time for its `limit`. Returns whether it may wait.
    pub(super) fn add_call(&self, own_calls: usize, limit: Option<Duration>, now: Instant) -> bool {
        let mut state = lock(&self.state);
        if let Some(limit) = limit {
            // Each connection in line gets a turn before each of this one's.
            let ahead = state.calls.min((own_calls + 1) * state.line.len().max(1));
            let wait = state.interval.saturating_mul(ahead.try_into().unwrap_or(u32::MAX));
            if state.shedder.refuses(wait, limit, now) {
                return false;
            }
        }
        state.calls += 1;
        true
    }

    pub(super) fn remove_call(&self) {
        lock(&self.state).calls -= 1;
    }

    /// Records that a waiting call starts. `has_more` tells whether its connection has others.
    pub(super) fn record_start(&self, has_more: bool, now: Instant) {
        let mut state = lock(&self.state);
        let usual = state.interval;
        let sample = state.last_start.map(|last| now.saturating_duration_since(last));
        let has_backlog = has_more || !state.line.is_empty();
        state.interval = match sample {
            Some(sample) if has_backlog => (3 * usual + sample.min(2 * usual + INTERVAL_STEP)) / 4,
            _ => Duration::ZERO,
        };
        state.last_start = has_backlog.then_some(now);
    }

    /// The time until which a call that came at `arrival` with the time `limit` may wait. If that has passed, it
    /// is `None`, and the call must be refused.
    pub(super) fn wait_end(
        &self,
        arrival: Instant,
        limit: Duration,
        now: Instant,
    ) -> Option<Instant> {
        let shedder = &mut lock(&self.state).shedder;
        let is_refused = shedder.refuses(now.saturating_duration_since(arrival), limit, now);
        (!is_refused).then(|| arrival + shedder.allowed_wait(limit, now) + Duration::from_nanos(1))
    }
}
