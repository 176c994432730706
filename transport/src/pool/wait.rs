//! The one way to wait for memory, for threads, tasks and reactor connections alike.
//!
//! A waiter sleeps until the pool thread wakes it. A buffer that is dropped in this process notifies
//! the pool thread at once. But a peer that releases a buffer tells only the connection that sent it,
//! whose owner may be busy elsewhere. So while any caller waits, the pool thread also collects returns
//! from the connections that have buffers in flight. A task's waker is the application's code, so yet
//! another thread calls it.

use std::sync::{Arc, Mutex};
use std::task::{Poll, Waker};
use std::thread;
use std::time::{Duration, Instant};

use super::maintenance;
use super::state::Pool;
use super::users::InFlightState;
use super::waiters::{WaitSource, WaitState, Waiter};
use crate::error::{Error, Result};
use crate::sys::linux::poll::remaining;
use crate::sys::lock;
use crate::timeout::Timeout;

/// How long a blocking caller spins, and collects returns itself, before it sleeps. Two wake-ups take
/// about this long.
const SPIN_TIME: Duration = Duration::from_micros(100);

/// The pools whose returned buffers can end a wait.
pub(crate) enum MemorySource {
    Pool(Pool),
    /// Every pool that has memory registered with a device.
    LockedMemory,
}

/// One wait for memory, which ends when the caller should try again. Dropping it cancels the wait.
pub(crate) struct MemoryWait(Arc<WaitState>);

impl MemoryWait {
    /// A wait that ends when `condition` holds, or at `deadline`. `condition` is given the state of the
    /// buffers that `source` still has in flight. Fails if the pool thread cannot be started.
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
            started_at: Instant::now(),
            waiter: Mutex::new(Waiter::Unregistered),
        })))
    }

    /// Ready once the wait has ended. Otherwise `waker` is woken when it ends.
    pub(crate) fn poll(&self, waker: &Waker) -> Poll<()> {
        self.register(Waiter::Task(waker.clone()))
    }

    /// Sets whom to wake, unless the wait has ended. The first call gives the wait to the pool thread.
    fn register(&self, waiter: Waiter) -> Poll<()> {
        let mut current = lock(&self.0.waiter);
        if matches!(*current, Waiter::Woken) {
            return Poll::Ready(());
        }
        let previous = std::mem::replace(&mut *current, waiter);
        drop(current);
        if matches!(previous, Waiter::Unregistered) {
            maintenance::add_wait(Arc::downgrade(&self.0));
        }
        Poll::Pending
    }

    /// Blocks the thread until the wait ends. Fails with `TimedOut` if `timeout` expires first.
    pub(crate) fn block(self, timeout: &mut Timeout) -> Result<()> {
        self.block_with(timeout, |park| {
            park();
            Ok(())
        })
    }

    /// Like `block`, and each `thread::park` goes through `around_park`, whose error ends the wait.
    pub(crate) fn block_with(
        self,
        timeout: &mut Timeout,
        around_park: impl Fn(&dyn Fn()) -> Result<()>,
    ) -> Result<()> {
        while self.0.started_at.elapsed() < SPIN_TIME {
            if timeout.has_expired() {
                return Err(Error::TIMED_OUT);
            }
            thread::yield_now();
            let in_flight = self.0.source.collect_returns();
            if self.0.is_over(in_flight) {
                return Ok(());
            }
        }
        while !timeout.has_expired() {
            if self.register(Waiter::Thread(thread::current())).is_ready() {
                return Ok(());
            }
            let time_left = remaining(timeout.deadline()).unwrap_or(Duration::MAX);
            around_park(&|| thread::park_timeout(time_left))?;
        }
        Err(Error::TIMED_OUT)
    }
}
