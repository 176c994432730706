//! The receiving handle of a stream.

use std::any::Any;
use std::fmt;
use std::future::poll_fn;
use std::ops::Range;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use ringway::{Message, TryRecv};

use super::channel::{Channel, TakenChunk};
use super::wait::{block_on, poll_now};
use crate::codec::Decoder;
use crate::error::{Error, ErrorKind, Result};
use crate::metadata::Metadata;
use crate::time_slice::{TimeSlice, yield_now};
use crate::wire::{FIELD_PREFIX_LEN, take_field};

/// Receives the items of one direction of a call, in order: raw bytes, or the values of a
/// [declared service](crate::service). It needs no runtime, and can move to any task or thread. With the
/// `tokio` feature it is a `Stream`.
///
/// A client's receiver gives the call's outcome after the last item, and dropping it cancels the call. If a
/// handler drops its receiver, further items are discarded.
pub struct StreamReceiver<T = Vec<u8>> {
    channel: Arc<Channel>,
    decoder: Decoder<T>,
    /// Whole items, each after its length.
    chunk: Vec<u8>,
    /// Where in `chunk` the most recent item lies.
    item: Range<usize>,
    /// The attachment of the most recent item.
    attachment: Option<Message>,
    slice: TimeSlice,
    /// As a `Stream`, it has given its error.
    #[cfg(feature = "tokio")]
    has_failed: bool,
    /// Keeps an async client's connection open.
    _client: Option<Arc<dyn Any + Send + Sync>>,
}

impl<T> StreamReceiver<T> {
    pub(crate) fn new(
        channel: Arc<Channel>,
        decoder: Decoder<T>,
        client: Option<Arc<dyn Any + Send + Sync>>,
    ) -> Self {
        Self {
            channel,
            decoder,
            chunk: Vec::new(),
            item: 0..0,
            attachment: None,
            slice: TimeSlice::default(),
            #[cfg(feature = "tokio")]
            has_failed: false,
            _client: client,
        }
    }

    /// The next item, or `None` once the stream has ended in order. If cancelled, it takes nothing.
    ///
    /// # Errors
    /// [`Codec`](ErrorKind::Codec) for an item that cannot be decoded, after which the next can be received.
    /// Otherwise the call has failed, and the error comes again.
    #[inline]
    pub async fn recv(&mut self) -> Result<Option<T>> {
        let has_item = poll_fn(|cx| self.poll_advance_in_turn(cx)).await?;
        self.decode_if(has_item)
    }

    /// Like [`recv`](Self::recv), but lends the item's bytes, which have no alignment, and decodes nothing.
    ///
    /// # Errors
    /// If the call has failed.
    #[inline]
    pub async fn recv_ref(&mut self) -> Result<Option<&[u8]>> {
        let has_item = poll_fn(|cx| self.poll_advance_in_turn(cx)).await?;
        Ok(has_item.then(|| self.item()))
    }

    /// Like [`recv`](Self::recv), for a thread of your own. It would stop a server's or a runtime's thread for good.
    ///
    /// # Errors
    /// As for `recv`.
    pub fn blocking_recv(&mut self) -> Result<Option<T>> {
        let has_item = block_on(|cx| self.poll_advance(cx))?;
        self.decode_if(has_item)
    }

    /// Like [`recv`](Self::recv), but never waits.
    ///
    /// # Errors
    /// As for `recv`.
    pub fn try_recv(&mut self) -> Result<TryRecv<T>> {
        let Poll::Ready(has_item) = self.try_advance()? else { return Ok(TryRecv::Empty) };
        Ok(self.decode_if(has_item)?.map_or(TryRecv::Closed, TryRecv::Message))
    }

    /// Waits for a stream of exactly one item to end, and returns that item. That is how a method answers
    /// a stream from the client.
    ///
    /// # Errors
    /// As for [`recv`](Self::recv), and [`Codec`](ErrorKind::Codec) for any other number of items.
    pub async fn reply(&mut self) -> Result<T> {
        let item = self.recv().await?;
        let attachment = self.attachment.take();
        let has_more = self.recv_ref().await?.is_some();
        self.only_item(item, attachment, has_more)
    }

    /// Takes the attachment of the item that was last received, with no copy.
    pub fn take_attachment(&mut self) -> Option<Message> {
        self.attachment.take()
    }

    /// For a client, the metadata of the reply that has ended the stream. Until then it is empty.
    pub fn metadata(&self) -> Metadata {
        self.channel.reply_metadata()
    }

    /// Checks that `item` was the stream's only one, and puts its `attachment` back.
    pub(crate) fn only_item(
        &mut self,
        item: Option<T>,
        attachment: Option<Message>,
        has_more: bool,
    ) -> Result<T> {
        self.attachment = attachment;
        let error = || Error::new(ErrorKind::Codec, "the stream did not have exactly one item");
        item.filter(|_| !has_more).ok_or_else(error)
    }

    #[inline]
    pub(crate) fn item(&self) -> &[u8] {
        &self.chunk[self.item.clone()]
    }

    #[inline]
    pub(crate) fn decode_if(&self, has_item: bool) -> Result<Option<T>> {
        has_item.then(|| self.decoder.decode(self.item())).transpose()
    }

    #[inline(always)]
    pub(crate) fn try_advance(&mut self) -> Poll<Result<bool>> {
        poll_now(|cx| self.poll_advance(cx))
    }

    /// Moves on to the next item. Returns false at the orderly end.
    #[inline(always)]
    fn poll_advance(&mut self, cx: &Context<'_>) -> Poll<Result<bool>> {
        if self.attachment.is_some() {
            self.attachment = None;
        }
        if self.item.end == self.chunk.len() && !ready!(self.poll_next_chunk(cx))? {
            return Poll::Ready(Ok(false));
        }
        let len = take_field(&mut &self.chunk[self.item.end..]).expect("checked on arrival").len();
        let start = self.item.end + FIELD_PREFIX_LEN;
        self.item = start..start + len;
        Poll::Ready(Ok(true))
    }

    #[inline(never)]
    fn poll_next_chunk(&mut self, cx: &Context<'_>) -> Poll<Result<bool>> {
        loop {
            let Poll::Ready(chunk) = self.channel.poll_chunk(cx)? else {
                self.slice = TimeSlice::default();
                return Poll::Pending;
            };
            let Some(TakenChunk { chunk, is_credit_due }) = chunk else {
                return Poll::Ready(Ok(false));
            };
            if is_credit_due {
                // The connection's task should send it now, so that both ends work at once.
                self.slice.end();
            }
            if !chunk.bytes.is_empty() {
                self.chunk = chunk.bytes;
                self.attachment = chunk.attachment;
                self.item = 0..0;
                return Poll::Ready(Ok(true));
            }
        }
    }

    /// Like `poll_advance`, but lets other tasks run after each time slice.
    #[inline(always)]
    fn poll_advance_in_turn(&mut self, cx: &Context<'_>) -> Poll<Result<bool>> {
        if self.slice.is_over_after_step() { yield_now(cx) } else { self.poll_advance(cx) }
    }
}

/// It ends after the call's error, which it gives once.
#[cfg(feature = "tokio")]
impl<T> futures_core::Stream for StreamReceiver<T> {
    type Item = Result<T>;

    fn poll_next(
        mut self: std::pin::Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<T>>> {
        if self.has_failed {
            return Poll::Ready(None);
        }
        let has_item = ready!(self.poll_advance_in_turn(cx));
        self.has_failed = has_item.is_err();
        Poll::Ready(has_item.and_then(|has_item| self.decode_if(has_item)).transpose())
    }
}

impl<T> Drop for StreamReceiver<T> {
    fn drop(&mut self) {
        self.channel.drop_receiver();
    }
}

impl<T> fmt::Debug for StreamReceiver<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("StreamReceiver").field(&self.channel).finish()
    }
}
