//! Waiting for one source as a task: spin briefly by waking oneself, then park in the runtime.
//!
//! Invariant: a task is left asleep only after the source was armed, found not ready, and the
//! runtime has its waker for a descriptor that is not readable. While descriptors are short, it is woken
//! after a pause instead.

use std::task::{Context, Poll, ready};

use super::registered::Registered;
use super::retry::Retry;
use crate::backend::Properties;
use crate::conn::{EventSource, Interest, Spin, Waiter};
use crate::error::{Error, ErrorKind, Result};
use crate::sys::linux::poll::{Epoll, READABLE, WaitSet, is_ready};
use crate::timeout::Timeout;

/// Looks before other tasks get their turn: about a microsecond, which a turn of the runtime takes too.
const LOOKS_PER_POLL: u32 = 32;

pub(super) struct Gate {
    /// An epoll of its own, since a source's descriptors change, and two halves share them.
    epoll: Option<Registered<Epoll>>,
    watched: WaitSet,
    waiter: Waiter,
    /// The wait that is under way.
    spin: Option<Spin>,
    parked: bool,
    retry: Retry,
}

impl Gate {
    pub(super) fn new(wait: crate::Wait) -> Self {
        let waiter = Waiter::new(wait, Properties::EVENT_LOOP_POLLS_PER_CLOCK_READ);
        Self {
            epoll: None,
            watched: WaitSet::default(),
            waiter,
            spin: None,
            parked: false,
            retry: Retry::default(),
        }
    }

    /// Takes its descriptor now, so that a later shortage cannot slow it down.
    pub(super) fn prepare(&mut self) -> Result<()> {
        if self.epoll.is_none() {
            self.epoll = Some(Registered::new(Epoll::new()?)?);
        }
        Ok(())
    }

    /// Repeats `attempt` until it gives something, and waits for `interest` in between. It yields
    /// when the task has used up its share of the runtime.
    #[inline]
    pub(super) fn poll<S: EventSource, T>(
        &mut self,
        context: &mut Context<'_>,
        source: &mut S,
        interest: Interest,
        mut attempt: impl FnMut(&mut S) -> Result<Option<T>>,
    ) -> Poll<Result<T>> {
        loop {
            let share = ready!(tokio::task::coop::poll_proceed(context));
            if let Some(outcome) = attempt(source).transpose() {
                share.made_progress();
                self.end_wait(source);
                return Poll::Ready(outcome);
            }
            ready!(self.wait(context, source, interest))?;
            share.made_progress();
        }
    }

    #[inline]
    fn end_wait(&mut self, source: &mut impl EventSource) {
        if let Some(spin) = self.spin.take() {
            self.waiter.adapt_budget(&spin);
            if std::mem::take(&mut self.parked) {
                source.unpark();
            }
        }
    }

    fn wait<S: EventSource>(
        &mut self,
        context: &mut Context<'_>,
        source: &mut S,
        interest: Interest,
    ) -> Poll<Result<()>> {
        let spin = self.spin.get_or_insert_default();
        let spins = !self.parked && source.is_cheap() && {
            // Any time may have passed since the last poll, so this has the clock read.
            spin.add_polls(u16::MAX.into());
            self.waiter.pause(spin, &mut Timeout::Never)
        };
        if !spins {
            return self.park(context, source, interest);
        }
        for _ in 0..LOOKS_PER_POLL {
            if !source.ready(interest).is_empty() {
                return Poll::Ready(Ok(()));
            }
            std::hint::spin_loop();
        }
        // Unlike a plain wake, this also gives the runtime's I/O and its main future their turn.
        let _ = std::pin::pin!(tokio::task::yield_now()).poll(context);
        Poll::Pending
    }

    fn park(
        &mut self,
        context: &mut Context<'_>,
        source: &mut dyn EventSource,
        interest: Interest,
    ) -> Poll<Result<()>> {
        if let Err(error) = self.prepare() {
            return self.pause(context, error);
        }
        let epoll = self.epoll.as_ref().expect("just prepared");
        let mut waits = WaitSet::default();
        self.parked = true;
        if !source.park(interest, &mut waits).is_empty() {
            return Poll::Ready(Ok(()));
        }
        if let Err(error) = epoll.get().update(0, &mut self.watched, &waits) {
            return self.pause(context, error);
        }
        loop {
            let mut news = ready!(epoll.poll_readable(context))?;
            // The runtime reports edges only, so it may forget just what has been dealt with.
            if is_ready(epoll.get(), READABLE) {
                context.waker().wake_by_ref();
                return Poll::Pending;
            }
            news.clear_ready();
        }
    }

    /// The source cannot be watched. If that is for a shortage, it is looked at again soon.
    #[cold]
    fn pause(&mut self, context: &Context<'_>, error: Error) -> Poll<Result<()>> {
        if error.kind() != ErrorKind::ResourceLimit {
            return Poll::Ready(Err(error));
        }
        tracing::debug!(%error, "polling");
        self.retry.schedule(context.waker())?;
        Poll::Pending
    }
}
