//! Gathers the items of a `send_all` into chunks, so that the channel is locked once for each chunk.

use std::borrow::Borrow;
use std::task::{Context, Poll, ready};
use std::time::Instant;

use ringway::SharedBuf;

use super::outbound::new_chunk;
use super::{Chunk, StreamSender};
use crate::error::Result;
use crate::time_slice::TimeSlice;
use crate::wire::{FIELD_PREFIX_LEN, HEADER_LEN, push_field};

pub(crate) struct Gatherer<I: Iterator> {
    /// `None` once it has ended.
    items: Option<I>,
    /// The item that follows `chunk`. It has been taken from `items`, and was not gathered.
    next: Option<I::Item>,
    /// The attachment of `next`. It is dropped with the gatherer if that item is never sent.
    attachment: Option<SharedBuf>,
    /// Items that wait for credit.
    chunk: Option<Vec<u8>>,
    /// The most bytes of a chunk. It is zero until the first item has gone alone, with any attachment.
    chunk_len: usize,
}

impl<I: Iterator> Gatherer<I> {
    pub(crate) fn new(items: I) -> Self {
        Self { items: Some(items), next: None, attachment: None, chunk: None, chunk_len: 0 }
    }

    /// Queues one chunk or one item. Returns whether that completes a batch, or `None` if nothing was left.
    pub(crate) fn poll_step<T: ?Sized>(
        &mut self,
        cx: &Context<'_>,
        sender: &mut StreamSender<T>,
    ) -> Poll<Result<Option<bool>>>
    where
        I::Item: Borrow<T>,
    {
        if self.chunk.is_none() {
            self.chunk = self.gather(sender);
        }
        if self.chunk.is_some() {
            return sender.channel.poll_push(cx, |outbound| {
                let bytes = self.chunk.take().expect("just seen");
                outbound.push_chunk(Chunk { bytes, attachment: None });
                Ok(Some(outbound.has_batch()))
            });
        }
        let Some(item) = &self.next else { return Poll::Ready(Ok(None)) };
        let attachment = &mut self.attachment;
        if attachment.is_none() {
            *attachment = sender.next_attachment.take();
        }
        let item = sender.encoder.encode(item.borrow(), &mut sender.scratch)?;
        let has_batch;
        (has_batch, self.chunk_len) = ready!(sender.channel.poll_push(cx, |outbound| {
            outbound.push(item, attachment).map(|has_batch| (has_batch, outbound.chunk_len()))
        }))?;
        self.next = None;
        Poll::Ready(Ok(Some(has_batch)))
    }

    /// Gathers items until the chunk is full, or a time slice has passed. An item that does not fit, or cannot be
    /// encoded, is left in `next`.
    fn gather<T: ?Sized>(&mut self, sender: &mut StreamSender<T>) -> Option<Vec<u8>>
    where
        I::Item: Borrow<T>,
    {
        let mut items = self.items.take()?;
        let mut chunk = new_chunk(self.chunk_len);
        let mut slice = TimeSlice::default();
        let mut next = self.next.take().or_else(|| items.next());
        while let Some(item) = next {
            match sender.encoder.encode(item.borrow(), &mut sender.scratch) {
                Ok(bytes) if chunk.len() + FIELD_PREFIX_LEN + bytes.len() <= self.chunk_len => {
                    push_field(&mut chunk, bytes);
                }
                _ => {
                    self.next = Some(item);
                    self.items = Some(items);
                    break;
                }
            }
            if !slice.add_step(Instant::now) {
                self.items = Some(items);
                break;
            }
            next = items.next();
        }
        (chunk.len() > HEADER_LEN).then_some(chunk)
    }
}
