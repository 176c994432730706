//! The sending half as a task sees it. Invariant: a message goes out in the poll that reports it, so a
//! send that is cancelled has sent nothing.

use std::future::poll_fn;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use ringway_ring::frame_size;

use super::gate::Gate;
use super::memory::{self, SLOW_BYTES};
use crate::api::Slot;
use crate::conn::{Armable, Flush, Interest, Need, Ticket, Tx, Urgency};
use crate::error::{Error, ErrorKind, Result, Returned};
use crate::pool::{Buf, SharedBuf};
use crate::timeout::Timeout;
use crate::wire::descriptor::{Descriptor, MAX_HEADER};

pub(super) struct Outbound {
    pub(super) tx: Tx,
    pub(super) gate: Gate,
    /// What a `Sink` took and found no room for. Everything else waits behind it.
    held: Option<Vec<u8>>,
    closing: bool,
}

impl Outbound {
    pub(super) fn new(mut tx: Tx) -> Self {
        tx.reset_readiness();
        let gate = Gate::new(tx.waiter.strategy);
        Self { tx, gate, held: None, closing: false }
    }

    /// The half, for a call that does not wait.
    #[inline]
    pub(super) fn now(&mut self) -> Result<&mut Tx> {
        if let Some(held) = &self.held {
            self.tx.send(held, Urgency::Normal, Timeout::Zero)?;
            self.held = None;
        }
        Ok(&mut self.tx)
    }

    /// Repeats `send` until there is room for it.
    #[inline]
    pub(super) fn poll<T>(
        &mut self,
        context: &mut Context<'_>,
        send: impl FnMut(&mut Tx) -> Result<T>,
    ) -> Poll<Result<T>> {
        if self.held.is_some() {
            ready!(self.poll_held(context))?;
        }
        self.poll_alone(context, send)
    }

    #[inline]
    fn poll_alone<T>(
        &mut self,
        context: &mut Context<'_>,
        mut send: impl FnMut(&mut Tx) -> Result<T>,
    ) -> Poll<Result<T>> {
        loop {
            let sent =
                self.gate.poll(context, &mut self.tx, Interest::WRITABLE, |tx| match send(tx) {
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

    /// Sends what a `Sink` holds. If that can never go, the connection must not close in order.
    pub(super) fn poll_held(&mut self, context: &mut Context<'_>) -> Poll<Result<()>> {
        let Some(held) = self.held.take() else { return Poll::Ready(Ok(())) };
        let sent = self.poll_alone(context, |tx| tx.send(&held, Urgency::Normal, Timeout::Zero));
        match &sent {
            Poll::Pending => self.held = Some(held),
            Poll::Ready(Err(_)) if self.tx.end.common.is_open() => self.tx.end.abort(),
            Poll::Ready(_) => {}
        }
        sent
    }

    pub(super) fn poll_flush(&mut self, context: &mut Context<'_>) -> Poll<Result<()>> {
        ready!(self.poll_held(context))?;
        Poll::Ready(self.tx.flush())
    }

    pub(super) fn start_send(&mut self, message: &[u8]) -> Result<()> {
        use ErrorKind::{Full, LockedMemory, PoolExhausted};
        match self.now()?.queue(message, Timeout::Zero) {
            Err(error) if matches!(error.kind(), Full | PoolExhausted | LockedMemory) => {
                self.held = Some(message.to_vec());
                Ok(())
            }
            queued => queued,
        }
    }

    pub(super) fn poll_room(&mut self, context: &mut Context<'_>, len: usize) -> Poll<Result<()>> {
        if len > self.tx.ring_limit {
            ready!(self.poll_memory(context));
        }
        self.poll(context, |tx| check_room_for_any_send(tx, len))
    }

    #[inline]
    async fn with<T>(&mut self, mut send: impl FnMut(&mut Tx) -> Result<T>) -> Result<T> {
        poll_fn(|context| self.poll(context, &mut send)).await
    }

    /// Sends a copy. One that fits the ring waits for a flush unless `flushes` is set.
    #[inline]
    pub(super) async fn send(
        &mut self,
        message: &[u8],
        urgency: Urgency,
        flush: Flush,
    ) -> Result<()> {
        if message.len() > self.tx.ring_limit {
            return self.send_long(message, urgency, None).await;
        }
        self.with(|tx| match flush {
            Flush::OnSend => tx.send(message, urgency, Timeout::Zero),
            Flush::Later => tx.queue(message, Timeout::Zero),
        })
        .await
    }

    /// As in the blocking calls, the time limits the wait for room and not the copy.
    pub(super) async fn send_within(
        &mut self,
        timeout: Duration,
        message: &[u8],
        urgency: Urgency,
        flush: Flush,
    ) -> Result<()> {
        if message.len() > self.tx.ring_limit {
            return self.send_long(message, urgency, Some(timeout)).await;
        }
        super::within(timeout, self.send(message, urgency, flush)).await
    }

    async fn send_long(
        &mut self,
        message: &[u8],
        urgency: Urgency,
        timeout: Option<Duration>,
    ) -> Result<()> {
        let mut slot = at_most(timeout, self.reserve(message.len(), Flush::OnSend)).await?;
        for (step, (to, from)) in
            slot.chunks_mut(SLOW_BYTES / 4).zip(message.chunks(SLOW_BYTES / 4)).enumerate()
        {
            if step > 0 {
                tokio::task::yield_now().await;
            }
            to.copy_from_slice(from);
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
            // First, since the buffers that come back meanwhile are the ones to use.
            self.tx.check_len(len)?;
            self.with(|tx| tx.wait_for_room(Need::descriptor(0, len), &mut Timeout::Zero)).await?;
            if self.tx.end.setup_cost(len) >= SLOW_BYTES {
                self.tx.flush()?;
                let _ = memory::prepare_buffer(&self.tx.end, len).await;
            }
        }
        self.with(|tx| Slot::make_room(tx, len, Timeout::Zero)).await?;
        Ok(Slot::in_room(&mut self.tx, len, flush))
    }

    pub(super) async fn send_shared(
        &mut self,
        header: &[u8],
        payload: &SharedBuf,
    ) -> Result<Ticket> {
        memory::register(&self.tx.end, payload.whole_buf()).await;
        self.with(|tx| tx.send_shared(header, payload, Timeout::Zero)).await
    }

    pub(super) async fn send_buf(
        &mut self,
        buf: Buf,
        timeout: Option<Duration>,
    ) -> Result<(), Returned<Buf>> {
        let mut unsent = Some(buf);
        let sending = async {
            memory::register(&self.tx.end, unsent.as_ref().expect("not sent yet")).await;
            self.with(|tx| {
                let buf = unsent.take().expect("put back below");
                tx.send_buf(buf, Timeout::Zero).map_err(|refused| {
                    let (error, buf) = refused.into_parts();
                    unsent = Some(buf);
                    error
                })
            })
            .await
        };
        let sent = at_most(timeout, sending).await;
        sent.map_err(|error| Returned::new(error, unsent.expect("kept unless it was sent")))
    }

    pub(super) async fn wait_complete(&mut self, ticket: Ticket) -> Result<()> {
        let look = |tx: &mut Tx| tx.poll_ticket(ticket);
        poll_fn(|context| self.gate.poll(context, &mut self.tx, Interest::COMPLETED, look)).await
    }

    pub(super) fn poll_close(&mut self, context: &mut Context<'_>) -> Poll<Result<()>> {
        if !self.closing {
            ready!(self.poll_held(context))?;
            // The outcome repeats any failure.
            let _ = self.tx.finish();
            self.tx.end.begin_close(None)?;
            self.closing = true;
        }
        self.tx.end.poll_close(context.waker())
    }

    pub(super) async fn close(mut self, timeout: Option<Duration>) -> Result<()> {
        let (start, limit) = (Instant::now(), timeout.unwrap_or(self.tx.end.linger));
        if self.held.is_some() {
            let text = "closed with a message undelivered: the peer made no room for it";
            let sent =
                tokio::time::timeout(limit, poll_fn(|context| self.poll_held(context))).await;
            sent.map_err(|_| Error::new(ErrorKind::Undelivered, text))??;
        }
        // Again even if a `Sink` has closed it, since the other half may have stopped since.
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

async fn at_most<T>(timeout: Option<Duration>, call: impl Future<Output = Result<T>>) -> Result<T> {
    match timeout {
        Some(timeout) => super::within(timeout, call).await,
        None => call.await,
    }
}

impl Drop for Outbound {
    fn drop(&mut self) {
        // The peer must not take a stream that lacks its last message for a whole one.
        if self.now().is_err() && self.tx.end.common.is_open() {
            self.tx.end.abort();
        }
    }
}
