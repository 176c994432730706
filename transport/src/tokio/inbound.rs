//! The receiving half for tasks, which the async handles share. Each call repeats a receive that does not
//! wait.
//!
//! Invariant: a message is consumed in the poll that returns it, so a receive that is cancelled has
//! consumed nothing.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::task::JoinHandle;

use super::memory;
use super::task_waiter::TaskWaiter;
use crate::conn::{Armable, Interest, Received, Rx, Source, TryRecv};
use crate::error::Result;
use crate::timeout::Timeout;

pub(super) struct Inbound {
    pub(super) rx: Rx,
    pub(super) waiter: TaskWaiter,
    /// The blocking thread that is preparing a buffer for the payload in `Rx::deferred_len`.
    preparing: Option<JoinHandle<()>>,
    /// Whether the `Stream` has yielded its final error.
    pub(super) has_stream_failed: bool,
}

impl Inbound {
    pub(super) fn new(mut rx: Rx) -> Self {
        rx.reset_readiness();
        rx.setup_limit = Some(memory::SLOW_BYTES);
        let waiter = TaskWaiter::new(rx.waiter.for_task());
        Self { rx, waiter, preparing: None, has_stream_failed: false }
    }

    /// Repeats `receive` until it finds a message or the end.
    #[inline]
    pub(super) fn poll<T>(
        &mut self,
        context: &mut Context<'_>,
        mut receive: impl FnMut(&mut Rx) -> Result<TryRecv<T>>,
    ) -> Poll<Result<Option<T>>> {
        loop {
            if self.rx.deferred_len.is_some() {
                // A forked child lacks the blocking thread that this would wait for.
                self.rx.end.common.fork_generation.check()?;
                ready!(self.poll_buffer_prepared(context));
            }
            let attempt = |rx: &mut Rx| match receive(rx)? {
                TryRecv::Empty if rx.deferred_len.is_none() => Ok(None),
                found => Ok(Some(found)),
            };
            match ready!(self.waiter.poll(context, &mut self.rx, Interest::READABLE, attempt))? {
                // A payload was deferred, so the next round prepares its buffer.
                TryRecv::Empty => {}
                found => return Poll::Ready(Ok(found.message())),
            }
        }
    }

    #[cold]
    fn poll_buffer_prepared(&mut self, context: &mut Context<'_>) -> Poll<()> {
        let Some(len) = self.rx.deferred_len else { return Poll::Ready(()) };
        let preparing =
            self.preparing.get_or_insert_with(|| memory::prepare_buffer(&self.rx.end, len));
        // If the thread fails, the receive gets the buffer itself.
        let _ = ready!(Pin::new(preparing).poll(context));
        self.preparing = None;
        Poll::Ready(())
    }

    /// Polls `Rx::take`.
    #[inline]
    pub(super) fn poll_take(
        &mut self,
        context: &mut Context<'_>,
    ) -> Poll<Result<Option<Received>>> {
        self.poll(context, |rx| rx.take(Timeout::Zero))
    }

    pub(super) fn poll_urgent(&mut self, context: &mut Context<'_>) -> Poll<Result<()>> {
        self.rx.end.common.fork_generation.check()?;
        self.waiter.poll(context, &mut self.rx, Interest::URGENT, |rx| {
            let has_urgent = rx.ready(Interest::URGENT).contains(Interest::URGENT);
            Ok(has_urgent.then_some(()))
        })
    }
}
