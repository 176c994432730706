//! Fetching the payloads of large messages through the back end, and prefetching those that follow.
//!
//! Invariant: a message stays in `Rx::large_messages` until it is delivered, so a fetch can take many
//! calls, and can be repeated after a shortage.

use std::iter;

use ringway_ring::{Header, Kind, Look};

use super::large_message::LargeMessage;
use super::{NextMessage, Rx};
use crate::backend::Refill;
use crate::conn::{Armable, TryRecv};
use crate::error::{Error, ErrorKind, Result};
use crate::pool::Buf;
use crate::sys::linux::process::ForkGeneration;
use crate::wire::descriptor::Descriptor;

impl Rx {
    /// Moves the descriptor frame at the reader's cursor to `large_messages`, which must be empty.
    #[inline(never)]
    pub(super) fn enqueue_large_message(&mut self, header: Header) -> Result<TryRecv<NextMessage>> {
        let message = self.read_descriptor(header).map_err(|error| self.fail(error))?;
        self.large_messages.push_back(message);
        self.fast_path = ForkGeneration::NONE;
        Ok(TryRecv::Message(NextMessage::Large))
    }

    fn read_descriptor(&mut self, header: Header) -> Result<LargeMessage> {
        let range = self.reader.advance(header);
        LargeMessage::read(&self.ring, range, self.end.common.params.max_message)
    }

    /// Starts or continues the fetch of the first large message. Returns whether its payload is here.
    pub(super) fn fetch(&mut self) -> Result<bool> {
        let first = &self.large_messages[0];
        if !first.is_fetch_started && self.defer_once(first.descriptor.len) {
            return Ok(false);
        }
        let mut is_fetched = self.fetch_first()?;
        if self.wants_prefetch() {
            self.prefetch();
            // Prefetching may have consumed the first payload's completion, which then wakes nobody.
            is_fetched = self.fetch_first()?;
        }
        Ok(is_fetched)
    }

    /// Returns whether to leave the first payload, of `len` bytes, to the next receive.
    fn defer_once(&mut self, len: usize) -> bool {
        let was_deferred = self.deferred_len.take().is_some();
        if !was_deferred && self.landing.is_empty() && self.exceeds_setup_limit(len) {
            self.deferred_len = Some(len);
        }
        self.deferred_len.is_some()
    }

    fn exceeds_setup_limit(&self, len: usize) -> bool {
        let Some(limit) = self.setup_limit else { return false };
        // On shared memory a payload is read in the peer's pool, unless the peer is untrusted.
        let needs_buffer = !self.end.properties().maps_peer_pool || self.end.common.is_untrusted;
        needs_buffer && self.end.setup_cost(len) >= limit
    }

    /// Asks the back end for the first payload, unless that is here already. Returns whether it is here.
    fn fetch_first(&mut self) -> Result<bool> {
        let first = &mut self.large_messages[0];
        if first.payload.is_none() {
            let mut fetch = |into: &mut Option<Buf>| {
                self.recv_backend.fetch(&mut self.reader, &mut self.ring, &first.descriptor, into)
            };
            let fetched = if first.is_fetch_started {
                fetch(&mut None)
            } else {
                self.landing.lend(first.descriptor.len, fetch)
            };
            match fetched {
                Ok(payload) => {
                    first.is_fetch_started = true;
                    first.payload = payload;
                }
                Err(error) => return Err(self.handle_fetch_error(error)),
            }
        }
        Ok(self.large_messages[0].payload.is_some())
    }

    /// Whether a receive that failed with `error` can be tried again. `ResourceLimit` is temporary, unless
    /// the connection has failed with it: a back end repeats the connection's fault, which is final whatever
    /// its kind.
    fn can_retry(&self, error: &Error) -> bool {
        let is_shortage = |error: &Error| error.kind() == ErrorKind::ResourceLimit;
        is_shortage(error) && !self.end.common.fault().is_some_and(is_shortage)
    }

    /// Whether every later receive repeats `error`. A landing buffer that is too short can be taken back.
    #[cfg(feature = "tokio")]
    pub(crate) fn is_final(&self, error: &Error) -> bool {
        let is_short_buffer = error.kind() == ErrorKind::TooLarge && self.outcome.is_none();
        !is_short_buffer && !self.can_retry(error)
    }

    /// A shortage leaves the message for a later receive. Any other error ends the connection.
    #[cold]
    fn handle_fetch_error(&mut self, error: Error) -> Error {
        if self.can_retry(&error) {
            self.end.set_arriving(true);
            // No file descriptor will have another event for this message.
            self.wake_event_loop();
            let advice = "the message waits, so receive again when there is room";
            return error
                .with_advice(ErrorKind::ResourceLimit, advice)
                .with_subject(&self.end.common.peer);
        }
        // Keep the application's landing buffers for `take_landing`.
        let unfinished = iter::from_fn(|| self.recv_backend.take_unfinished()).collect();
        self.landing.restore_lent(unfinished);
        self.fail(error)
    }

    /// Whether to start on the payload that follows `large_messages`. While the application gives buffers
    /// ahead, none goes to a pool buffer, from which it would have to be copied.
    fn wants_prefetch(&self) -> bool {
        if self.landing.has_buffers_ahead() {
            return self.landing.can_lend(self.large_messages.len())
                && self.recv_backend.wants_landing_buffer();
        }
        !self.has_peeked && self.recv_backend.wants_prefetch()
    }

    /// Prefetches the payloads of the descriptors that come next in the ring, for as long as the back end
    /// wants more. It ignores errors. A later receive meets each of them again, after the messages before it.
    fn prefetch(&mut self) {
        loop {
            let has_advanced = match self.reader.look(&self.ring) {
                Look::Frame(Kind::Descriptor, header) => self.prefetch_descriptor(header),
                Look::Pause => {
                    let refill =
                        self.recv_backend.refill(&mut self.reader, &mut self.ring, Look::Pause);
                    matches!(refill, Ok(Refill::Again))
                }
                _ => false,
            };
            if !has_advanced || !self.wants_prefetch() {
                return;
            }
        }
    }

    /// Starts to fetch the payload of the descriptor at the reader's cursor. If that cannot be done, returns
    /// false and leaves the descriptor in the ring.
    fn prefetch_descriptor(&mut self, header: Header) -> bool {
        let reader_before = self.reader.clone();
        if let Ok(message) = self.read_descriptor(header)
            && self.start_prefetch(&message.descriptor)
        {
            self.large_messages.push_back(LargeMessage { is_fetch_started: true, ..message });
            return true;
        }
        self.reader = reader_before;
        false
    }

    /// Returns whether the back end has started on the payload.
    fn start_prefetch(&mut self, descriptor: &Descriptor) -> bool {
        if self.landing.has_buffers_ahead() {
            let start = |into: &mut Option<Buf>| self.recv_backend.prefetch_into(descriptor, into);
            return self.landing.lend(descriptor.len, start);
        }
        !self.exceeds_setup_limit(descriptor.len) && self.recv_backend.prefetch(descriptor).is_ok()
    }
}
