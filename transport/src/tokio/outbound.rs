//! The sending half for tasks, which the async handles share. Each call repeats a send that does not wait.
//!
//! Invariant: a message is sent in the poll that reports it, so a send that is cancelled has sent nothing.

use std::future::poll_fn;
use std::io::IoSlice;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use ringway_ring::frame_size;

use super::memory::{self, SLOW_BYTES};
use super::runtime::{with_optional_timeout, with_timeout};
use super::task_waiter::TaskWaiter;
use crate::api::Slot;
use crate::conn::{Armable, Flush, Gather, Interest, Need, Ticket, Tx, Urgency};
use crate::error::{Error, ErrorKind, Result, Returned};
use crate::pool::{Buf, SharedBuf};
use crate::timeout::Timeout;
use crate::wire::descriptor::{Descriptor, MAX_HEADER};

/// The most bytes that a task copies without yielding.
const COPY_STEP: usize = SLOW_BYTES / 4;

pub(super) struct Outbound {
    pub(super) tx: Tx,
    pub(super) waiter: TaskWaiter,
    /// A copy of the item that a `Sink` accepted and found no room for. It must go before any other message.
    unsent_item: Option<Vec<u8>>,
    /// Whether `poll_close` has begun the close.
    is_closing: bool,
}

impl Outbound {
    pub(super) fn new(mut tx: Tx) -> Self {
        tx.reset_readiness();
        let waiter = TaskWaiter::new(tx.waiter.for_task());
        Self { tx, waiter, unsent_item: None, is_closing: false }
    }

    /// Returns the half for a call that does not wait, after sending `unsent_item`. Fails if that cannot go.
    #[inline]
    pub(super) fn ready_tx(&mut self) -> Result<&mut Tx> {
        if let Some(unsent_item) = &self.unsent_item {
            self.tx.send(unsent_item, Urgency::Normal, Timeout::Zero)?;
            self.unsent_item = None;
        }
        Ok(&mut self.tx)
    }

    /// Sends `unsent_item`, and then repeats `send` until there is room and memory for it.
    #[inline]
    pub(super) fn poll<T>(
        &mut self,
        context: &mut Context<'_>,
        send: impl FnMut(&mut Tx) -> Result<T>,
    ) -> Poll<Result<T>> {
        if self.unsent_item.is_some() {
            ready!(self.poll_unsent_item(context))?;
        }
        self.poll_until_sent(context, send)
    }

    /// Like `poll`, but ignores `unsent_item`.
    #[inline]
    fn poll_until_sent<T>(
        &mut self,
        context: &mut Context<'_>,
        mut send: impl FnMut(&mut Tx) -> Result<T>,
    ) -> Poll<Result<T>> {
        loop {
            let sent =
                self.waiter.poll(context, &mut self.tx, Interest::WRITABLE, |tx| match send(tx) {
                    Err(error) if error.kind() == ErrorKind::Full => Ok(None),
                    sent => sent.map(Some),
                });
            match ready!(sent) {
                Err(error) if self.tx.is_memory_wait(&error) => ready!(self.poll_memory(context)),
                sent => return Poll::Ready(sent),
            }
        }
    }

    fn poll_memory(&mut self, context: &mut Context<'_>) -> Poll<()> {
        self.tx.poll_memory(|| context.waker().clone())
    }

    /// Sends `unsent_item`. If that fails, it aborts the connection, which must not close in order with a
    /// message missing.
    pub(super) fn poll_unsent_item(&mut self, context: &mut Context<'_>) -> Poll<Result<()>> {
        let Some(unsent_item) = self.unsent_item.take() else { return Poll::Ready(Ok(())) };
        let sent = self
            .poll_until_sent(context, |tx| tx.send(&unsent_item, Urgency::Normal, Timeout::Zero));
        match &sent {
            Poll::Pending => self.unsent_item = Some(unsent_item),
            Poll::Ready(Err(_)) if self.tx.end.common.is_open() => self.tx.end.abort(),
            Poll::Ready(_) => {}
        }
        sent
    }

    pub(super) fn poll_flush(&mut self, context: &mut Context<'_>) -> Poll<Result<()>> {
        ready!(self.poll_unsent_item(context))?;
        Poll::Ready(self.tx.flush_all())
    }

    /// Queues the item of a `Sink`, or keeps it as `unsent_item` if room or memory is short.
    pub(super) fn start_send(&mut self, message: &[u8]) -> Result<()> {
        use ErrorKind::{Full, LockedMemory, PoolExhausted};
        match self.ready_tx()?.queue(message, Timeout::Zero) {
            Err(error) if matches!(error.kind(), Full | PoolExhausted | LockedMemory) => {
                self.unsent_item = Some(message.to_vec());
                Ok(())
            }
            queued => queued,
        }
    }

    pub(super) fn poll_writable(
        &mut self,
        context: &mut Context<'_>,
        len: usize,
    ) -> Poll<Result<()>> {
        if len > self.tx.ring_limit {
            ready!(self.poll_memory(context));
        }
        self.poll(context, |tx| check_room_for_any_send(tx, len))
    }

    /// `poll` as a future.
    #[inline]
    async fn retry<T>(&mut self, mut send: impl FnMut(&mut Tx) -> Result<T>) -> Result<T> {
        poll_fn(|context| self.poll(context, &mut send)).await
    }

    /// Sends a copy. `flush` applies only to a message that fits the ring. A ring message that
    /// is flushed later is never urgent.
    #[inline]
    pub(super) async fn send(
        &mut self,
        message: &[u8],
        urgency: Urgency,
        flush: Flush,
    ) -> Result<()> {
        if message.len() > self.tx.ring_limit {
            return self.send_large(&[IoSlice::new(message)], urgency, None).await;
        }
        self.retry(|tx| match flush {
            Flush::OnSend => tx.send(message, urgency, Timeout::Zero),
            Flush::Later => tx.queue(message, Timeout::Zero),
        })
        .await
    }

    /// As in the blocking calls, `timeout` limits the wait for room and not the copy.
    pub(super) async fn send_timeout(
        &mut self,
        timeout: Duration,
        message: &[u8],
        urgency: Urgency,
        flush: Flush,
    ) -> Result<()> {
        if message.len() > self.tx.ring_limit {
            return self.send_large(&[IoSlice::new(message)], urgency, Some(timeout)).await;
        }
        with_timeout(timeout, self.send(message, urgency, flush)).await
    }

    pub(super) async fn send_vectored(
        &mut self,
        parts: &[IoSlice<'_>],
        timeout: Option<Duration>,
    ) -> Result<()> {
        if Gather::total_len(parts) > self.tx.ring_limit {
            return self.send_large(parts, Urgency::Normal, timeout).await;
        }
        with_optional_timeout(timeout, self.retry(|tx| tx.send_vectored(parts, Timeout::Zero)))
            .await
    }

    /// Sends a copy of a message that is too long for the ring. It yields after each `COPY_STEP`.
    async fn send_large(
        &mut self,
        parts: &[IoSlice<'_>],
        urgency: Urgency,
        timeout: Option<Duration>,
    ) -> Result<()> {
        let mut slot =
            with_optional_timeout(timeout, self.reserve(Gather::total_len(parts), Flush::OnSend))
                .await?;
        let mut gather = Gather::new(parts);
        for (step, to) in slot.chunks_mut(COPY_STEP).enumerate() {
            if step > 0 {
                tokio::task::yield_now().await;
            }
            gather.copy_to(to);
        }
        match urgency {
            Urgency::Normal => slot.send()?,
            Urgency::Urgent => slot.send_urgent()?,
        }
        self.tx.count_copy();
        Ok(())
    }

    #[inline]
    pub(super) async fn reserve(&mut self, len: usize, flush: Flush) -> Result<Slot<'_>> {
        if len > self.tx.ring_limit {
            self.tx.check_len(len)?;
            // Wait for room before growing the pool, since a buffer that is released meanwhile can be reused.
            self.retry(|tx| tx.wait_for_room(Need::descriptor(0, len), &mut Timeout::Zero)).await?;
            if self.tx.end.setup_cost(len) >= SLOW_BYTES {
                self.tx.flush()?;
                let _ = memory::prepare_buffer(&self.tx.end, len).await;
            }
        }
        self.retry(|tx| Slot::make_room(tx, len, Timeout::Zero)).await?;
        Ok(Slot::in_room(&mut self.tx, len, flush))
    }

    pub(super) async fn send_shared(
        &mut self,
        header: &[u8],
        payload: &SharedBuf,
    ) -> Result<Ticket> {
        memory::register_if_slow(&self.tx.end, payload.whole_buf()).await;
        self.retry(|tx| tx.send_shared(header, payload, Timeout::Zero)).await
    }

    pub(super) async fn send_buf(
        &mut self,
        buf: Buf,
        timeout: Option<Duration>,
    ) -> Result<(), Returned<Buf>> {
        let mut unsent = Some(buf);
        let sending = async {
            memory::register_if_slow(&self.tx.end, unsent.as_ref().expect("not sent yet")).await;
            self.retry(|tx| {
                let buf = unsent.take().expect("put back below");
                tx.send_buf(buf, Timeout::Zero).map_err(|refused| {
                    let (error, buf) = refused.into_parts();
                    unsent = Some(buf);
                    error
                })
            })
            .await
        };
        let sent = with_optional_timeout(timeout, sending).await;
        sent.map_err(|error| Returned::new(error, unsent.expect("kept unless it was sent")))
    }

    pub(super) async fn wait_complete(&mut self, ticket: Ticket) -> Result<()> {
        let attempt = |tx: &mut Tx| tx.poll_ticket(ticket);
        poll_fn(|context| self.waiter.poll(context, &mut self.tx, Interest::COMPLETED, attempt))
            .await
    }

    pub(super) fn poll_close(&mut self, context: &mut Context<'_>) -> Poll<Result<()>> {
        if !self.is_closing {
            ready!(self.poll_unsent_item(context))?;
            // `End::poll_close` reports any failure again.
            let _ = self.tx.finish();
            self.tx.end.begin_close(None)?;
            self.is_closing = true;
        }
        self.tx.end.poll_close(context.waker())
    }

    pub(super) async fn close(mut self, timeout: Option<Duration>) -> Result<()> {
        let start = Instant::now();
        let limit = timeout.unwrap_or(self.tx.end.linger);
        if self.unsent_item.is_some() {
            let sending = poll_fn(|context| self.poll_unsent_item(context));
            let Ok(sent) = tokio::time::timeout(limit, sending).await else {
                let text = "closed with a message undelivered: the peer made no room for it";
                return Err(Error::new(ErrorKind::Undelivered, text));
            };
            sent?;
        }
        // Begin the close even if `poll_close` has done so, since the other half may have stopped since.
        let _ = self.tx.finish();
        self.tx.end.begin_close(timeout.map(|timeout| timeout.saturating_sub(start.elapsed())))?;
        poll_fn(|context| self.tx.end.poll_close(context.waker())).await
    }
}

/// Checks that there is room for `len` bytes, whether they are then sent in the ring or by descriptor.
/// It never waits.
fn check_room_for_any_send(tx: &mut Tx, len: usize) -> Result<()> {
    tx.check_len(len)?;
    // The last send lacked memory that is in flight, and this one would too.
    if matches!(tx.unmet_need, Need::Progress(_)) {
        tx.wait_for_room(tx.unmet_need, &mut Timeout::Zero)?;
    }
    let len_in_ring = if len <= tx.ring_limit { len } else { 0 };
    let frame_size = frame_size(len_in_ring.max(Descriptor::LEN + MAX_HEADER));
    // The buffer that was just refused may take more of the pool than its length.
    let weight = match tx.unmet_need {
        Need::Descriptor { len: refused, weight, .. } if refused == len => weight,
        _ => len,
    };
    tx.wait_for_room(Need::Descriptor { frame_size, len, weight }, &mut Timeout::Zero)
}

impl Drop for Outbound {
    fn drop(&mut self) {
        // The peer must not see an orderly end of a stream that lacks its last message.
        let has_unsent_item = self.ready_tx().is_err();
        if has_unsent_item && self.tx.end.common.is_open() {
            self.tx.end.abort();
        }
    }
}
