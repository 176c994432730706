//! The sending handle of a stream.

use std::any::Any;
use std::borrow::Borrow;
use std::fmt;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use ringway::SharedBuf;

use super::channel::{Channel, Role};
use super::gather::Gatherer;
use super::wait::{block_on, poll_now};
use crate::codec::Encoder;
use crate::error::{Error, ErrorKind, Result};
use crate::time_slice::{TimeSlice, yield_now};

/// Sends the items of one direction of a call, in order: raw bytes, or the values of a
/// [declared service](crate::service). It needs no runtime, and can move to any task or thread.
///
/// A send waits while the peer has a window of items that it has not taken. Items that are sent in quick
/// succession share a message.
///
/// A client must [`finish`](Self::finish) it. If a client only drops it, the handler's receiver fails after
/// the last item, so an upload that broke off never looks whole. A handler may just drop it.
pub struct StreamSender<T: ?Sized = [u8]> {
    pub(crate) channel: Arc<Channel>,
    pub(crate) encoder: Encoder<T>,
    /// Where a typed item is encoded.
    pub(crate) scratch: Vec<u8>,
    pub(crate) next_attachment: Option<SharedBuf>,
    slice: TimeSlice,
    /// Keeps an async client's connection open.
    _client: Option<Arc<dyn Any + Send + Sync>>,
}

impl<T: ?Sized> StreamSender<T> {
    pub(crate) fn new(
        channel: Arc<Channel>,
        encoder: Encoder<T>,
        client: Option<Arc<dyn Any + Send + Sync>>,
    ) -> Self {
        Self {
            channel,
            encoder,
            scratch: Vec::new(),
            next_attachment: None,
            slice: TimeSlice::default(),
            _client: client,
        }
    }

    /// Sends an item. If cancelled, it sends nothing.
    ///
    /// # Errors
    /// [`TooLarge`](ErrorKind::TooLarge) or [`Codec`](ErrorKind::Codec) for this item alone. Otherwise the
    /// call has ended: with this error, or if it is [`Cancelled`](ErrorKind::Cancelled), perhaps in success.
    #[inline]
    pub fn send(&mut self, item: &T) -> impl Future<Output = Result<()>> {
        let mut attachment = self.next_attachment.take();
        poll_fn(
            #[inline(always)]
            move |cx| {
                if self.slice.is_over_after_step() {
                    return yield_now(cx);
                }
                let has_batch = ready!(self.poll_send(cx, item, &mut attachment))?;
                if has_batch {
                    self.slice.end();
                }
                Poll::Ready(Ok(()))
            },
        )
    }

    /// Sends each of `items`, which costs much less for small ones than a [`send`](Self::send) each. If it is
    /// cancelled or fails, the items up to some point have been sent. An item may wait for the next ones, so the
    /// iterator should not block.
    ///
    /// # Errors
    /// As for `send`.
    pub async fn send_all(&mut self, items: impl IntoIterator<Item: Borrow<T>>) -> Result<()> {
        let mut gatherer = Gatherer::new(items.into_iter());
        poll_fn(|cx| {
            let mut slice = TimeSlice::default();
            while let Some(has_batch) = ready!(gatherer.poll_step(cx, self))? {
                if has_batch || slice.is_over_after_step() {
                    return yield_now(cx);
                }
            }
            Poll::Ready(Ok(()))
        })
        .await
    }

    /// Like [`send`](Self::send), for a thread of your own. It would stop a server's or a runtime's thread for good.
    ///
    /// # Errors
    /// As for `send`.
    pub fn blocking_send(&mut self, item: &T) -> Result<()> {
        let mut attachment = self.next_attachment.take();
        block_on(|cx| self.poll_send(cx, item, &mut attachment)).map(drop)
    }

    /// Like [`send`](Self::send), but never waits.
    ///
    /// # Errors
    /// As for `send`, and [`Full`](ErrorKind::Full).
    pub fn try_send(&mut self, item: &T) -> Result<()> {
        let mut attachment = self.next_attachment.take();
        match poll_now(|cx| self.poll_send(cx, item, &mut attachment)) {
            Poll::Ready(sent) => sent.map(drop),
            Poll::Pending => Err(Error::full()),
        }
    }

    /// Puts a pool buffer beside the item of the next send, as in `sender.attach(buf).send(&item)`. If that
    /// send fails or is cancelled, it is dropped. In a `send_all` it goes with the first item. One from the
    /// connection's pool goes with no copy, and any other with one.
    pub fn attach(&mut self, attachment: impl Into<SharedBuf>) -> &mut Self {
        self.next_attachment = Some(attachment.into());
        self
    }

    /// Ends the stream in order, after the items that were sent. A handler's call then ends as soon as the handler has
    /// returned, even if its receiver is still in use.
    pub fn finish(self) {
        self.channel.end_sender(Ok(()));
    }

    /// Ends the stream as failed, after the items that were sent. A handler's call fails with `error`. A
    /// client's handler gets [`Cancelled`](ErrorKind::Cancelled) from its receiver.
    pub fn fail(self, error: Error) {
        self.channel.end_sender(Err(error));
    }

    /// Queues `item` with `attachment`, if there is credit. Returns whether that completes a batch.
    #[inline(always)]
    pub(crate) fn poll_send(
        &mut self,
        cx: &Context<'_>,
        item: &T,
        attachment: &mut Option<SharedBuf>,
    ) -> Poll<Result<bool>> {
        let item = self.encoder.encode(item, &mut self.scratch)?;
        let sent = self.channel.poll_push(cx, |outbound| outbound.push(item, attachment));
        if sent.is_pending() {
            self.slice = TimeSlice::default();
        }
        sent
    }
}

impl<T: ?Sized> Drop for StreamSender<T> {
    fn drop(&mut self) {
        if self.channel.role == Role::Server && !std::thread::panicking() {
            return self.channel.drop_servers_sender();
        }
        self.channel
            .end_sender(Err(Error::new(ErrorKind::Internal, "the stream's sender broke off")));
    }
}

impl<T: ?Sized> fmt::Debug for StreamSender<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("StreamSender").field(&self.channel).finish()
    }
}
