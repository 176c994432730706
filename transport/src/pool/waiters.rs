//! The pool thread's side of a wait for memory: it checks each wait, and wakes the waiter. `wait.rs`
//! has the waiter's side.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, Weak};
use std::task::Waker;
use std::thread::Thread;
use std::time::{Duration, Instant};

use super::domain;
use super::users::{CollectReturns, InFlightState};
use crate::sys::linux::callbacks::Callbacks;
use crate::sys::linux::poll::earlier;
use crate::sys::lock;

/// The shortest back-off between two checks. It is the kernel's timer slack.
const MIN_BACKOFF: Duration = Duration::from_micros(50);
/// The longest back-off between two checks. It keeps the cost of a long wait under 1% of a core.
const MAX_BACKOFF: Duration = Duration::from_millis(5);

static WAKERS: Callbacks = Callbacks::new("ringway-wake");

/// A `MemorySource` with the pool's type erased, since a pool depends on the pool thread.
#[derive(Clone)]
pub(super) enum WaitSource {
    Pool(Arc<dyn CollectReturns>),
    LockedMemory,
}

impl WaitSource {
    pub(super) fn collect_returns(&self) -> InFlightState {
        match self {
            Self::Pool(pool) => pool.collect_returns(),
            Self::LockedMemory => {
                let mut combined = InFlightState::Nothing;
                for pool in domain::pools_with_regions() {
                    combined = combined.max(pool.collect_returns());
                }
                combined
            }
        }
    }
}

impl PartialEq for WaitSource {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Pool(ours), Self::Pool(theirs)) => Arc::ptr_eq(ours, theirs),
            (Self::LockedMemory, Self::LockedMemory) => true,
            _ => false,
        }
    }
}

/// Says whether the waiter should try again, given the state of the buffers still in flight.
type Condition = Box<dyn Fn(InFlightState) -> bool + Send + Sync>;

/// What a `MemoryWait` shares with the pool thread.
pub(super) struct WaitState {
    pub(super) source: WaitSource,
    pub(super) condition: Condition,
    pub(super) deadline: Option<Instant>,
    pub(super) started_at: Instant,
    pub(super) waiter: Mutex<Waiter>,
}

/// Whom to wake when a wait ends.
pub(super) enum Waiter {
    /// The pool thread has not been given the wait yet.
    Unregistered,
    Thread(Thread),
    Task(Waker),
    /// The wait has ended.
    Woken,
}

impl WaitState {
    pub(super) fn is_over(&self, in_flight: InFlightState) -> bool {
        let has_expired = self.deadline.is_some_and(|deadline| deadline <= Instant::now());
        has_expired || (self.condition)(in_flight)
    }

    fn wake(&self) {
        let waiter = std::mem::replace(&mut *lock(&self.waiter), Waiter::Woken);
        match waiter {
            Waiter::Thread(thread) => thread.unpark(),
            Waiter::Task(waker) => WAKERS.push(|| waker.wake()),
            Waiter::Unregistered | Waiter::Woken => {}
        }
    }
}

/// One pass of the pool thread over all waits.
#[derive(Default)]
struct Pass {
    /// The result of `collect_returns` for each source, which is called once in a pass.
    collected: Vec<(WaitSource, InFlightState)>,
    /// When the newest of the waits that go on began.
    newest_start: Option<Instant>,
}

impl Pass {
    /// Wakes the waiter if `wait` is over. Returns whether the wait goes on.
    fn check(&mut self, wait: &WaitState) -> bool {
        if wait.is_over(self.collect_once(&wait.source)) {
            wait.wake();
            return false;
        }
        self.newest_start = self.newest_start.max(Some(wait.started_at));
        true
    }

    fn collect_once(&mut self, source: &WaitSource) -> InFlightState {
        if let Some((_, in_flight)) = self.collected.iter().find(|(known, _)| known == source) {
            return *in_flight;
        }
        let in_flight = source.collect_returns();
        self.collected.push((source.clone(), in_flight));
        in_flight
    }
}

/// Wakes and removes the waits that are over, oldest first. Returns when to check the rest: after a
/// quarter of the time that the newest of them has lasted, within the bounds of the back-off, or after
/// four times the duration of this pass if that is longer.
pub(super) fn check_all(waits: &mut Vec<Weak<WaitState>>) -> Option<Instant> {
    let pass_start = Instant::now();
    let mut pass = Pass::default();
    waits.retain(|wait| {
        // A panic in one check, which the panic hook has reported, must not stop the other checks.
        let check = AssertUnwindSafe(|| wait.upgrade().is_some_and(|wait| pass.check(&wait)));
        catch_unwind(check).unwrap_or(false)
    });
    let next_check = pass.newest_start.map(|newest_start| {
        let backoff = (newest_start.elapsed() / 4).clamp(MIN_BACKOFF, MAX_BACKOFF);
        // Even with thousands of connections to collect from, the thread sleeps most of the time.
        Instant::now() + backoff.max(4 * pass_start.elapsed())
    });
    earlier(next_check, WAKERS.supervise())
}
