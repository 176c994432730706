//! The pool buffers that large payloads are read into: one for each payload of the protocol's `Reads`, in
//! the same order.

use std::collections::VecDeque;
use std::io;

use super::proto::{BounceCopy, ReadRequest, ReadTarget};
use crate::pool::{Buf, MrRef};
use crate::sys::linux::pages::OwnedPages;
use crate::sys::verbs::completion::WorkCompletion;
use crate::sys::verbs::read_buffers::ReadBuffers;
use crate::sys::verbs::work_queues::WorkQueues;

pub(super) struct PayloadBuf(Buf);

impl AsMut<OwnedPages> for PayloadBuf {
    fn as_mut(&mut self) -> &mut OwnedPages {
        self.0.pages_mut()
    }
}

pub(super) struct PayloadBuffers {
    /// For each buffer, what keeps it registered. It is `None` for a payload that is complete, or that
    /// comes through the bounce buffer.
    registrations: VecDeque<Option<MrRef>>,
    buffers: ReadBuffers<PayloadBuf>,
    /// How many of the oldest buffers are the application's landing buffers, which it can ask for if the
    /// connection fails. No landing buffer comes after a buffer of another kind.
    pub(super) landing_count: usize,
}

impl PayloadBuffers {
    pub(super) fn new(buffers: ReadBuffers<PayloadBuf>) -> Self {
        Self { registrations: VecDeque::new(), buffers, landing_count: 0 }
    }

    pub(super) fn push(&mut self, buf: Buf, registration: Option<MrRef>) {
        self.registrations.push_back(registration);
        self.buffers.push_back(PayloadBuf(buf));
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.buffers.len()
    }

    pub(super) fn post_read(&mut self, queues: &WorkQueues, read: ReadRequest) -> io::Result<()> {
        let source = read.source.into();
        match read.target {
            ReadTarget::BounceBuffer => {
                self.buffers.post_bounce_read(queues, read.bytes.len(), source)
            }
            ReadTarget::Payload => {
                let registration = self.registrations[read.payload].as_ref();
                let key = registration.expect("registered until it is complete").keys().local;
                self.buffers.post_read(queues, read.payload, read.bytes, key, source)
            }
        }
    }

    pub(super) fn handle_read_completion(&mut self, completion: &mut WorkCompletion) {
        self.buffers.handle_completion(completion);
    }

    pub(super) fn copy_from_bounce_buffer(&mut self, queues: &WorkQueues, copy: BounceCopy) {
        let PayloadBuf(buf) = self.buffers.get_mut(copy.payload).expect("no read goes to it");
        queues.memory().bounce_buffer.copy_out(&mut buf[copy.bytes]);
    }

    /// The first `count` payloads are complete, so their memory may be deregistered.
    pub(super) fn release_registrations(&mut self, count: usize) {
        for registration in self.registrations.iter_mut().take(count) {
            *registration = None;
        }
    }

    /// Removes the oldest buffer, unless the device may still write it.
    pub(super) fn pop(&mut self) -> Option<Buf> {
        let PayloadBuf(buf) = self.buffers.remove(0)?;
        self.registrations.pop_front();
        self.landing_count = self.landing_count.saturating_sub(1);
        Some(buf)
    }

    /// Frees all buffers but the first `len`, unless the device may still write them.
    pub(super) fn truncate(&mut self, len: usize) {
        while let Some(PayloadBuf(buf)) = self.buffers.remove(len) {
            // Before the buffer, whose drop may free its chunk.
            self.registrations.remove(len);
            buf.discard();
        }
    }
}

impl Drop for PayloadBuffers {
    fn drop(&mut self) {
        self.truncate(0);
    }
}
