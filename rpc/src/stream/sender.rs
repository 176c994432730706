//! The sending handle of a stream.

use std::any::Any;
use std::fmt;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll};

use ringway::SharedBuf;

use super::channel::{Channel, Role};
use super::wait::{block_on, poll_now, yield_now};
use crate::codec::Encoder;
use crate::error::{Error, ErrorKind, Result};
use crate::time_slice::TimeSlice;
use crate::wire::{FIELD_PREFIX_LEN, HEADER_LEN, Header, Kind};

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
    encoder: Encoder<T>,
    /// The message for the most recent item alone: a header, the item's length, and the item.
    message: Vec<u8>,
    next_attachment: Option<SharedBuf>,
    slice: TimeSlice,
    /// Keeps an async client's connection open.
    _client: Option<Arc<dyn Any + Send + Sync>>,
}

#[cold]
pub(crate) fn full() -> Error {
    Error::new(ErrorKind::Full, "the stream has no credit until the peer takes more items")
}

impl<T: ?Sized> StreamSender<T> {
    pub(crate) fn new(
        channel: Arc<Channel>,
        encoder: Encoder<T>,
        client: Option<Arc<dyn Any + Send + Sync>>,
    ) -> Self {
        let message = Header::new(Kind::Items, channel.id).encode().into();
        Self {
            channel,
            encoder,
            message,
            next_attachment: None,
            slice: TimeSlice::default(),
            _client: client,
        }
    }

    /// Sends an item. If cancelled, it is sent whole or not at all.
    ///
    /// # Errors
    /// [`TooLarge`](ErrorKind::TooLarge) or [`Codec`](ErrorKind::Codec) for this item alone. Otherwise the
    /// call has ended: with this error, or if it is [`Cancelled`](ErrorKind::Cancelled), perhaps in success.
    pub async fn send(&mut self, item: &T) -> Result<()> {
        let attachment = self.encode(item)?;
        self.send_encoded(attachment).await
    }

    /// Sends the item that was last [encoded](Self::encode).
    #[inline]
    pub(crate) async fn send_encoded(&mut self, mut attachment: Option<SharedBuf>) -> Result<()> {
        poll_fn(|cx| self.poll_send(cx, &mut attachment)).await?;
        if self.slice.is_over_after_step() {
            yield_now().await;
        }
        Ok(())
    }

    /// Like [`send`](Self::send), for a thread of your own. It would stop a server's or a runtime's thread for good.
    ///
    /// # Errors
    /// As for `send`.
    pub fn blocking_send(&mut self, item: &T) -> Result<()> {
        let mut attachment = self.encode(item)?;
        block_on(|cx| self.poll_send(cx, &mut attachment))
    }

    /// Like [`send`](Self::send), but never waits.
    ///
    /// # Errors
    /// As for `send`, and [`Full`](ErrorKind::Full).
    pub fn try_send(&mut self, item: &T) -> Result<()> {
        let mut attachment = self.encode(item)?;
        match poll_now(|cx| self.poll_send(cx, &mut attachment)) {
            Poll::Ready(sent) => sent,
            Poll::Pending => Err(full()),
        }
    }

    /// Puts a pool buffer beside the item of the next send, as in `sender.attach(buf).send(&item)`. If that
    /// send fails, it is dropped. One from the connection's pool goes with no copy, and any other with one.
    pub fn attach(&mut self, attachment: impl Into<SharedBuf>) -> &mut Self {
        self.next_attachment = Some(attachment.into());
        self
    }

    /// Ends the stream in order, after the items that were sent.
    pub fn finish(self) {
        self.channel.end_sender(Ok(()));
    }

    /// Ends the stream as failed, after the items that were sent. A handler's call fails with `error`. A
    /// client's handler gets [`Cancelled`](ErrorKind::Cancelled) from its receiver.
    pub fn fail(self, error: Error) {
        self.channel.end_sender(Err(error));
    }

    /// Writes `item` to `self.message`, and returns its attachment.
    #[inline]
    pub(crate) fn encode(&mut self, item: &T) -> Result<Option<SharedBuf>> {
        const ITEM_START: usize = HEADER_LEN + FIELD_PREFIX_LEN;
        let attachment = self.next_attachment.take();
        self.message.resize(ITEM_START, 0);
        self.encoder.encode(item, &mut self.message)?;
        // An item whose length does not fit is refused as too large.
        let len = (self.message.len() - ITEM_START) as u32;
        self.message[HEADER_LEN..ITEM_START].copy_from_slice(&len.to_le_bytes());
        Ok(attachment)
    }

    /// The message for the item that was last encoded.
    #[inline]
    pub(crate) fn message(&self) -> &[u8] {
        &self.message
    }

    #[inline]
    fn poll_send(
        &mut self,
        cx: &Context<'_>,
        attachment: &mut Option<SharedBuf>,
    ) -> Poll<Result<()>> {
        let sent = self.channel.poll_send(cx, &self.message[HEADER_LEN..], attachment);
        if sent.is_pending() {
            self.slice = TimeSlice::default();
        }
        sent
    }
}

impl<T: ?Sized> Drop for StreamSender<T> {
    fn drop(&mut self) {
        let is_whole = self.channel.role == Role::Server && !std::thread::panicking();
        let broken_off = || Error::new(ErrorKind::Internal, "the stream's sender panicked");
        self.channel.end_sender(if is_whole { Ok(()) } else { Err(broken_off()) });
    }
}

impl<T: ?Sized> fmt::Debug for StreamSender<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("StreamSender").field(&self.channel).finish()
    }
}
