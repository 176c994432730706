//! The pool thread's side of a wait for memory: it checks each wait, and wakes the waiter.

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

/// The thread collects after a quarter of the time that the newest wait has lasted, within these bounds.
/// The first is the kernel's timer slack, and the second keeps a long wait under 1% of a core.
const SHORTEST_PAUSE: Duration = Duration::from_micros(50);
const LONGEST_PAUSE: Duration = Duration::from_millis(5);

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
                let pools = domain::pools_with_registrations().into_iter();
                pools.map(|pool| pool.collect_returns()).max().unwrap_or(InFlightState::Nothing)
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

/// Says whether it is worth trying again, given what is still lent.
type Condition = Box<dyn Fn(InFlightState) -> bool + Send + Sync>;

pub(super) struct WaitState {
    pub(super) source: WaitSource,
    pub(super) condition: Condition,
    pub(super) deadline: Option<Instant>,
    pub(super) since: Instant,
    pub(super) progress: Mutex<Progress>,
}

pub(super) enum Progress {
    New,
    Thread(Thread),
    Task(Waker),
    Over,
}

impl WaitState {
    pub(super) fn is_over(&self, lent: InFlightState) -> bool {
        self.deadline.is_some_and(|deadline| deadline <= Instant::now()) || (self.condition)(lent)
    }

    fn end(&self) {
        let before = std::mem::replace(&mut *lock(&self.progress), Progress::Over);
        match before {
            Progress::Thread(thread) => thread.unpark(),
            Progress::Task(waker) => WAKERS.push(|| waker.wake()),
            Progress::New | Progress::Over => {}
        }
    }
}

/// Ends the waits that are over, oldest first, and returns when to check the rest.
pub(super) fn check_all(waits: &mut Vec<Weak<WaitState>>) -> Option<Instant> {
    let start = Instant::now();
    let mut collected: Vec<(WaitSource, InFlightState)> = Vec::new();
    let mut newest = None;
    let mut goes_on = |wait: &WaitState| {
        let known = collected.iter().find(|(source, _)| *source == wait.source);
        let lent = known.map(|(_, lent)| *lent).unwrap_or_else(|| {
            let lent = wait.source.collect_returns();
            collected.push((wait.source.clone(), lent));
            lent
        });
        if wait.is_over(lent) {
            wait.end();
            return false;
        }
        newest = newest.max(Some(wait.since));
        true
    };
    waits.retain(|wait| {
        // A panic, which the hook has reported, must not end the other waits.
        let check = AssertUnwindSafe(|| wait.upgrade().is_some_and(|wait| goes_on(&wait)));
        catch_unwind(check).unwrap_or(false)
    });
    let next_check = newest.map(|since: Instant| {
        let pause = (since.elapsed() / 4).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
        // With thousands of connections to collect from, the thread still rests most of the time.
        Instant::now() + pause.max(4 * start.elapsed())
    });
    earlier(next_check, WAKERS.supervise())
}
