//! The one way to wait for memory, for threads, tasks and reactor connections alike.
//!
//! A waiter sleeps until the pool thread wakes it. A buffer that is dropped in this process notifies
//! that thread at once. A peer that is done with a buffer tells only the connection that sent it, whose
//! owner may be elsewhere, so while anyone waits the thread also collects from the connections that have
//! buffers out. A task's waker is the application's code, so yet another thread calls it.

use std::sync::{Arc, Mutex};
use std::task::{Poll, Waker};
use std::thread;
use std::time::{Duration, Instant};

use super::maintenance;
use super::state::Pool;
use super::users::InFlightState;
use super::waiters::{Progress, WaitSource, WaitState};
use crate::error::{Error, Result};
use crate::sys::linux::poll::remaining;
use crate::sys::lock;
use crate::timeout::Timeout;

/// How long a blocking caller checks for itself before it sleeps: what two wake-ups take.
const SPIN: Duration = Duration::from_micros(100);

/// Whose returned buffers can end a wait.
pub(crate) enum MemorySource {
    Pool(Pool),
    /// Every pool that has memory registered with a device.
    LockedMemory,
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
        let source = match source {
            MemorySource::Pool(pool) => WaitSource::Pool(pool.0),
            MemorySource::LockedMemory => WaitSource::LockedMemory,
        };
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
