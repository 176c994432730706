//! The one way to wait for memory, for threads, tasks and reactor connections alike.
//!
//! A waiter sleeps until the pool thread wakes it. A buffer that is dropped in this process notifies
//! that thread at once. A peer that is done with a buffer tells only the connection that sent it, whose
//! owner may be elsewhere, so while anyone waits the thread also collects from the connections that have
//! buffers out. A task's waker is the application's code, so yet another thread calls it.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, Weak};
use std::task::{Poll, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use super::{InFlightState, Pool, domain, maintenance};
use crate::error::{Error, Result};
use crate::sys::linux::callbacks::Callbacks;
use crate::sys::linux::poll::{earlier, remaining};
use crate::sys::lock;
use crate::timeout::Timeout;

/// How long a blocking caller checks for itself before it sleeps: what two wake-ups take.
const SPIN: Duration = Duration::from_micros(100);
/// The thread collects after a quarter of the time that the newest wait has lasted, within these bounds.
/// The first is the kernel's timer slack, and the second keeps a long wait under 1% of a core.
const SHORTEST_PAUSE: Duration = Duration::from_micros(50);
const LONGEST_PAUSE: Duration = Duration::from_millis(5);

static WAKERS: Callbacks = Callbacks::new("ringway-wake");

/// Whose returned buffers can end a wait.
#[derive(Clone, PartialEq)]
pub(crate) enum MemorySource {
    Pool(Pool),
    /// Every pool that has memory registered with a device.
    LockedMemory,
}

impl MemorySource {
    fn collect_returns(&self) -> InFlightState {
        match self {
            Self::Pool(pool) => pool.collect_returns(),
            Self::LockedMemory => {
                let lent = domain::pools_with_registrations()
                    .into_iter()
                    .map(|pool| pool.collect_returns());
                lent.max().unwrap_or(InFlightState::Nothing)
            }
        }
    }
}

/// Says whether it is worth trying again, given what is still lent.
type Condition = Box<dyn Fn(InFlightState) -> bool + Send + Sync>;

pub(super) struct WaitState {
    source: MemorySource,
    condition: Condition,
    deadline: Option<Instant>,
    since: Instant,
    progress: Mutex<Progress>,
}

enum Progress {
    New,
    Thread(Thread),
    Task(Waker),
    Over,
}

impl WaitState {
    fn is_over(&self, lent: InFlightState) -> bool {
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

/// One wait, which ends when it is worth trying again. Dropping it gives it up.
pub(crate) struct MemoryWait(Arc<WaitState>);

impl MemoryWait {
    /// It ends when `condition` holds, or at `deadline`.
    pub(crate) fn new(
        source: MemorySource,
        deadline: Option<Instant>,
        condition: impl Fn(InFlightState) -> bool + Send + Sync + 'static,
    ) -> Result<Self> {
        maintenance::start()?;
        Ok(Self(Arc::new(WaitState {
            source,
            condition: Box::new(condition),
            deadline,
            since: Instant::now(),
            progress: Mutex::new(Progress::New),
        })))
    }

    pub(crate) fn poll(&self, waker: &Waker) -> Poll<()> {
        self.register(Progress::Task(waker.clone()))
    }

    fn register(&self, waiting: Progress) -> Poll<()> {
        let mut progress = lock(&self.0.progress);
        if matches!(*progress, Progress::Over) {
            return Poll::Ready(());
        }
        let before = std::mem::replace(&mut *progress, waiting);
        drop(progress);
        if matches!(before, Progress::New) {
            maintenance::add_wait(Arc::downgrade(&self.0));
        }
        Poll::Pending
    }

    /// Blocks the thread. Fails with `TimedOut` if `timeout` expires first.
    pub(crate) fn block(self, timeout: &mut Timeout) -> Result<()> {
        while self.0.since.elapsed() < SPIN {
            if timeout.has_expired() {
                return Err(Error::TIMED_OUT);
            }
            thread::yield_now();
            if self.0.is_over(self.0.source.collect_returns()) {
                return Ok(());
            }
        }
        while !timeout.has_expired() {
            if self.register(Progress::Thread(thread::current())).is_ready() {
                return Ok(());
            }
            thread::park_timeout(remaining(timeout.deadline()).unwrap_or(Duration::MAX));
        }
        Err(Error::TIMED_OUT)
    }
}

/// Ends the waits that are over, oldest first, and returns when to check the rest.
pub(super) fn check_all(waits: &mut Vec<Weak<WaitState>>) -> Option<Instant> {
    let start = Instant::now();
    let mut collected: Vec<(MemorySource, InFlightState)> = Vec::new();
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
