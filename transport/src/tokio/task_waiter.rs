//! How a task waits for one `Source`: it spins briefly by waking itself, and then parks in the runtime.
//!
//! Invariant: a task is left asleep only if the source was armed and then found not ready, none of its file
//! descriptors has an event, and the runtime's poller has the task's waker. While no file descriptor is free
//! for that poller, a `RetryTimer` wakes the task instead.

use std::task::{Context, Poll, ready};

use super::retry_timer::RetryTimer;
use super::runtime_poller::Registration;
use crate::backend::Parking;
use crate::conn::{Interest, Source, Spin, Waiter};
use crate::error::{Error, ErrorKind, Result};
use crate::timeout::Timeout;

/// How often a spinning task checks its source before it yields to other tasks. That takes about a
/// microsecond, as one turn of the runtime does.
const CHECKS_PER_YIELD: u32 = 32;

pub(super) struct TaskWaiter {
    registration: Option<Registration>,
    waiter: Waiter,
    /// `Some` while a wait is under way.
    spin: Option<Spin>,
    is_parked: bool,
    retry_timer: RetryTimer,
}

impl TaskWaiter {
    pub(super) fn new(waiter: Waiter) -> Self {
        Self {
            registration: None,
            waiter,
            spin: None,
            is_parked: false,
            retry_timer: RetryTimer::default(),
        }
    }

    /// Registers with the current runtime, unless this has been done. After that a shortage of file
    /// descriptors cannot slow the waits down.
    pub(super) fn register(&mut self) -> Result<&mut Registration> {
        match &mut self.registration {
            Some(registration) => Ok(registration),
            empty => Ok(empty.insert(Registration::new()?)),
        }
    }

    /// Stops the runtime from watching the source's file descriptors, until the next wait.
    pub(super) fn deregister(&mut self) {
        self.registration = None;
    }

    /// Repeats `attempt` until it returns a value or an error, and waits for `interest` in between. It yields
    /// when the task has used up its cooperative budget.
    #[inline]
    pub(super) fn poll<S: Source, T>(
        &mut self,
        context: &mut Context<'_>,
        source: &mut S,
        interest: Interest,
        mut attempt: impl FnMut(&mut S) -> Result<Option<T>>,
    ) -> Poll<Result<T>> {
        loop {
            let coop = ready!(tokio::task::coop::poll_proceed(context));
            if let Some(outcome) = attempt(source).transpose() {
                coop.made_progress();
                self.end_wait(source);
                return Poll::Ready(outcome);
            }
            ready!(self.wait(context, source, interest))?;
            coop.made_progress();
        }
    }

    #[inline]
    fn end_wait(&mut self, source: &mut impl Source) {
        if let Some(spin) = self.spin.take() {
            self.waiter.adapt_budget(&spin);
            if self.is_parked {
                self.is_parked = false;
                source.unpark();
                self.registration.iter().for_each(Registration::clear_task_waker);
            }
        }
    }

    /// Spins or parks. `Ready` means that the attempt is worth repeating.
    fn wait<S: Source>(
        &mut self,
        context: &mut Context<'_>,
        source: &mut S,
        interest: Interest,
    ) -> Poll<Result<()>> {
        let spin = self.spin.get_or_insert_default();
        if self.is_parked || !source.is_cheap() {
            return self.park(context, source, interest);
        }
        // Any time may have passed since the task was last polled, so make `pause` read the clock.
        spin.add_polls(u16::MAX.into());
        let may_spin = self.waiter.pause(spin, &mut Timeout::Never);
        if !may_spin {
            return self.park(context, source, interest);
        }
        for _ in 0..CHECKS_PER_YIELD {
            if !source.ready(interest).is_empty() {
                return Poll::Ready(Ok(()));
            }
            std::hint::spin_loop();
        }
        // Wake this task again. Unlike `wake_by_ref`, `yield_now` first gives the runtime's I/O driver and
        // its main future their turn.
        let _ = std::pin::pin!(tokio::task::yield_now()).poll(context);
        Poll::Pending
    }

    fn park(
        &mut self,
        context: &mut Context<'_>,
        source: &mut dyn Source,
        interest: Interest,
    ) -> Poll<Result<()>> {
        self.is_parked = true;
        match self.try_park(context, source, interest) {
            Ok(parked) => parked.map(Ok),
            Err(error) => self.retry_later(context, error),
        }
    }

    fn try_park(
        &mut self,
        context: &mut Context<'_>,
        source: &mut dyn Source,
        interest: Interest,
    ) -> Result<Poll<()>> {
        let registration = self.register()?;
        registration.set_task_waker(context.waker())?;
        let mut parking = Parking::new(&registration.source_waker);
        if !source.park(interest, &mut parking).is_empty() {
            return Ok(Poll::Ready(()));
        }
        if registration.watch(parking.fds)? {
            context.waker().wake_by_ref();
        }
        Ok(Poll::Pending)
    }

    /// Handles a failure to watch the source. After a shortage the task is woken soon, to poll again.
    #[cold]
    fn retry_later(&mut self, context: &Context<'_>, error: Error) -> Poll<Result<()>> {
        if error.kind() != ErrorKind::ResourceLimit {
            return Poll::Ready(Err(error));
        }
        tracing::debug!(%error, "polling");
        self.retry_timer.schedule(context.waker())?;
        Poll::Pending
    }
}
