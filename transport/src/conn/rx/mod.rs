//! The receiving half. This file has the path of a ring message, and finds the next message of any kind.
//!
//! | File | Its job |
//! |---|---|
//! | `wait.rs` | Waiting for a message, in a blocking call or an event loop |
//! | `held.rs` | Messages that cannot be borrowed from the ring |
//! | `landing.rs` | The queue of buffers that the application has given for messages to land in |
//! | `copy.rs` | Receiving into the application's own bytes |
//! | `fetch.rs`, `large_message.rs` | Fetching a large message's payload; reading its descriptor |
//!
//! Invariant: a message is consumed only by the step that hands it to the caller. All progress before that
//! is kept in [`Rx`], so a receive that times out, is cancelled or lacks memory loses nothing.
//!
//! Ring space goes back to the sender only inside a later call, when the borrow of the last message
//! has ended.

mod copy;
mod fetch;
mod held;
mod landing;
mod large_message;
mod wait;

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use ringway_ring::{FRAME_ALIGN, Half, Header, Kind, Look, Reader};

use self::landing::LandingQueue;
use self::large_message::LargeMessage;
use super::counters::RecvCounters;
use super::readiness::ArmState;
use super::{Body, End, TryRecv, Waiter};
use crate::backend::{AnyRecvBackend, Refill};
use crate::error::{Error, Result};
use crate::stats::Stats;
use crate::sys::linux::pages::RecvRing;
use crate::sys::linux::process::ForkGeneration;
use crate::timeout::Timeout;

/// An honest peer sends only a few frames in a row that carry no message. This many refills with no message
/// end the connection, so that a peer cannot hold a thread with such frames.
const MAX_REFILLS: usize = 1 << 20;

/// Where a message that has been consumed is.
pub(crate) enum Received {
    Ring(Range<usize>),
    /// In `Rx::held`.
    Held,
}

/// The next message, not yet consumed.
#[derive(Clone, Copy)]
enum NextMessage {
    /// The frame at the reader's cursor.
    Ring(Header),
    /// The first of `Rx::large_messages`.
    Large,
}

pub(crate) struct Rx {
    reader: Reader,
    ring: RecvRing,
    /// The fork generation while the fast path is on, else `ForkGeneration::NONE`, so that one comparison
    /// also checks for a fork. The fast path borrows messages from the ring. It is off if the ring is
    /// untrusted, a large message or a landing buffer waits, or the stream has ended.
    fast_path: ForkGeneration,
    /// `Properties::has_shared_rings`: frames appear in the ring with no call to the back end.
    is_ring_shared: bool,
    /// The counts of messages and bytes as they were when `spin_on_header` last spun.
    received_at_last_spin: u64,
    bytes_at_last_spin: u64,
    /// The message that the application is borrowing, if it is not in the ring.
    pub(crate) held: Option<Body>,
    recv_backend: AnyRecvBackend,
    pub(crate) end: Arc<End>,
    /// The messages whose descriptors have been read, oldest first. They come before all frames in the ring.
    large_messages: VecDeque<LargeMessage>,
    landing: LandingQueue,
    /// Set by the first `peek`. The application may then choose where payloads land, so none is prefetched
    /// into a pool buffer.
    has_peeked: bool,
    /// If set, a receive avoids mapping or registering this many bytes or more for a payload. Such a
    /// payload is never prefetched, and the first receive that reaches it finds `Empty`.
    pub(crate) setup_limit: Option<usize>,
    /// The length of the payload that the last receive left alone because of `setup_limit`. The caller
    /// may get the memory ready, since the next receive fetches the payload whatever that costs.
    pub(crate) deferred_len: Option<usize>,
    /// Whether an untrusted peer could change ring bytes while the application borrows them.
    is_ring_untrusted: bool,
    /// How the stream ended, once it has. Every later receive repeats it.
    outcome: Option<Result<()>>,
    is_stopped: bool,
    pub(crate) waiter: Waiter,
    arm_state: ArmState,
}

impl Rx {
    pub(super) fn new(
        end: Arc<End>,
        recv_backend: AnyRecvBackend,
        ring: RecvRing,
        is_ring_untrusted: bool,
        waiter: Waiter,
    ) -> Self {
        Self {
            reader: Reader::with_limit(end.info.max_ring_message_size as u32),
            ring,
            fast_path: end.common.fork_generation.only_if(!is_ring_untrusted),
            is_ring_shared: end.properties().has_shared_rings,
            received_at_last_spin: 0,
            bytes_at_last_spin: 0,
            held: None,
            recv_backend,
            end,
            large_messages: VecDeque::new(),
            landing: LandingQueue::default(),
            has_peeked: false,
            setup_limit: None,
            deferred_len: None,
            is_ring_untrusted,
            outcome: None,
            is_stopped: false,
            waiter,
            arm_state: ArmState::default(),
        }
    }

    /// Consumes the next message.
    #[inline(always)]
    pub(crate) fn take(&mut self, timeout: Timeout) -> Result<TryRecv<Received>> {
        if let Some(range) = self.take_fast() {
            return Ok(TryRecv::Message(Received::Ring(range)));
        }
        self.take_slow(timeout)
    }

    /// The rest of `take`, after `take_fast` has found nothing.
    #[inline(always)]
    pub(crate) fn take_slow(&mut self, timeout: Timeout) -> Result<TryRecv<Received>> {
        if self.may_have_more(timeout)
            && let Some(range) = self.take_fast()
        {
            return Ok(TryRecv::Message(Received::Ring(range)));
        }
        // A copy, so that only this slow path has to keep the timeout in memory.
        let mut timeout = timeout;
        self.wait_for_message(&mut timeout, Self::try_take)
    }

    /// The cheap ways to a message after `take_fast` has found none. Returns whether to try that again.
    #[inline(always)]
    fn may_have_more(&mut self, timeout: Timeout) -> bool {
        if self.is_ring_shared {
            return timeout != Timeout::Zero && self.spin_on_header();
        }
        self.fast_path.is_current() && self.recv_backend.advance_window(&mut self.reader)
    }

    /// The fast path: consumes the next message if it is an ordinary one in the reader's window, and
    /// returns its range in the ring.
    #[inline(always)]
    pub(crate) fn take_fast(&mut self) -> Option<Range<usize>> {
        if !self.fast_path.is_current() {
            return None;
        }
        let range = self.reader.take_data(&self.ring)?;
        self.count_message(range.end - range.start);
        Some(range)
    }

    #[inline(always)]
    fn count_message(&mut self, len: usize) {
        let received = &self.end.received;
        received.messages.add(1);
        received.bytes.add(len as u64);
    }

    #[inline(always)]
    pub(crate) fn ring_bytes(&self, range: Range<usize>) -> &[u8] {
        self.ring.bytes(range)
    }

    pub(crate) fn has_landing_buffers(&self) -> bool {
        !self.landing.is_empty()
    }

    /// Where the next frame starts in the ring.
    pub(crate) fn ring_offset(&self) -> usize {
        self.reader.offset()
    }

    /// Drops the held message, whose borrow has ended.
    #[inline(never)]
    pub(crate) fn release_held(&mut self) {
        self.held = None;
    }

    /// Makes a consumed message independent of the ring and, if need be, of the sender's pool.
    #[inline(always)]
    pub(crate) fn take_body(&mut self, received: Received) -> Body {
        let Received::Ring(range) = received else { return self.take_held_body() };
        self.end.received.copies.add(1);
        let bytes = self.ring.bytes(range);
        Body::filled(bytes.len(), |to| to.copy_from_slice(bytes))
    }

    #[inline(never)]
    fn take_held_body(&mut self) -> Body {
        let body = self.held.take().expect("just taken");
        let Some(buf) = body.alloc_if_over_hold_limit(&self.end.common.pool) else { return body };
        self.end.received.copies.add(1);
        body.copy_into(buf)
    }

    /// Calls `each` with the messages that have arrived, up to about one ring's worth, and returns their
    /// count. It waits only for the first.
    #[inline(always)]
    pub(crate) fn drain(
        &mut self,
        timeout: Timeout,
        mut each: impl FnMut(&[u8]),
    ) -> Result<TryRecv<usize>> {
        // About the ring space that all messages so far would take. Empty messages count too.
        let volume =
            |counts: &RecvCounters| counts.bytes.get() + counts.messages.get() * FRAME_ALIGN as u64;
        let count_before = self.end.received.messages.get();
        let volume_limit = volume(&self.end.received) + self.ring.len() as u64;
        let mut received = match self.take(timeout)? {
            TryRecv::Message(received) => received,
            TryRecv::Empty => return Ok(TryRecv::Empty),
            TryRecv::Closed => return Ok(TryRecv::Closed),
        };
        loop {
            match received {
                Received::Ring(range) => each(self.ring.bytes(range)),
                Received::Held => each(self.held.take().expect("just taken").payload()),
            }
            let mut tally = self.end.received.tally();
            while self.fast_path.is_current()
                && let Some(range) = self.reader.take_data(&self.ring)
            {
                tally.count(range.end - range.start);
                each(self.ring.bytes(range));
            }
            if volume(&self.end.received) >= volume_limit {
                break;
            }
            match self.try_take() {
                Ok(TryRecv::Message(next)) => received = next,
                // The next call meets an error or the end of the stream again, and reports it.
                _ => break,
            }
        }
        Ok(TryRecv::Message((self.end.received.messages.get() - count_before) as usize))
    }

    /// One attempt of `take_slow`. It never waits.
    #[inline]
    fn try_take(&mut self) -> Result<TryRecv<Received>> {
        let found = self.find_next()?;
        self.take_found(found)
    }

    /// Consumes what `find_next` has just found.
    #[inline(always)]
    fn take_found(&mut self, found: TryRecv<NextMessage>) -> Result<TryRecv<Received>> {
        match found {
            TryRecv::Message(NextMessage::Ring(header)) if self.fast_path.is_current() => {
                self.count_message(header.payload_len());
                Ok(TryRecv::Message(Received::Ring(self.reader.advance(header))))
            }
            TryRecv::Message(next) => self.take_held(next),
            TryRecv::Empty => Ok(TryRecv::Empty),
            TryRecv::Closed => Ok(TryRecv::Closed),
        }
    }

    /// Finds the next message, and asks the back end to refill the window if necessary. It consumes nothing.
    #[inline]
    fn find_next(&mut self) -> Result<TryRecv<NextMessage>> {
        self.end.common.fork_generation.check()?;
        self.release_forgotten();
        if let Some(outcome) = &self.outcome {
            return outcome.clone().map(|()| TryRecv::Closed);
        }
        if !self.large_messages.is_empty() {
            return Ok(TryRecv::Message(NextMessage::Large));
        }
        for _ in 0..MAX_REFILLS {
            let refill = match self.reader.look(&self.ring) {
                Look::Frame(Kind::Data, header) => {
                    self.check_len(header.payload_len())?;
                    return Ok(TryRecv::Message(NextMessage::Ring(header)));
                }
                Look::Frame(Kind::Descriptor, header) => return self.enqueue_large_message(header),
                found => self.recv_backend.refill(&mut self.reader, &mut self.ring, found),
            };
            match refill {
                Ok(Refill::Again) => {}
                Ok(Refill::Empty) => return Ok(TryRecv::Empty),
                Ok(Refill::Finished) => {
                    self.outcome = Some(Ok(()));
                    self.fast_path = ForkGeneration::NONE;
                    return Ok(TryRecv::Closed);
                }
                Err(error) => return Err(self.fail(error)),
            }
        }
        Err(self.fail(Error::protocol("frames without end that carry no message")))
    }

    /// Drops a held message whose `MessageRef` was forgotten, since the sender may need that buffer before
    /// it can send the next message. No borrow is alive while `&mut self` is.
    #[inline]
    fn release_forgotten(&mut self) {
        if self.held.is_some() {
            self.release_held();
        }
    }

    #[inline]
    fn check_len(&mut self, len: usize) -> Result<()> {
        if len > self.end.info.max_ring_message_size {
            return Err(self.fail_too_long(len));
        }
        Ok(())
    }

    #[cold]
    fn fail_too_long(&mut self, len: usize) -> Error {
        let limit = self.end.info.max_ring_message_size;
        let what = format!("a ring message of {len} bytes, over the maximum of {limit}");
        self.fail(Error::protocol(what))
    }

    /// Fails the connection, ends the stream, and returns the error that receives report from now on.
    #[cold]
    fn fail(&mut self, error: Error) -> Error {
        let common = &self.end.common;
        let fault = common.fail(error.clone());
        // An earlier fault of another kind does not replace `error`. For example, a protocol error is
        // reported as such even if the peer has hung up since.
        let error =
            if fault.kind() == error.kind() { fault } else { error.with_subject(&common.peer) };
        self.outcome = Some(Err(error.clone()));
        self.fast_path = ForkGeneration::NONE;
        error
    }

    /// Discards all unread messages, and tells the peer that nothing more will be read.
    pub(crate) fn stop(&mut self) {
        if !self.end.common.fork_generation.is_current() || self.is_stopped {
            return;
        }
        self.is_stopped = true;
        self.outcome.get_or_insert(Ok(()));
        self.fast_path = ForkGeneration::NONE;
        self.held = None;
        self.landing = LandingQueue::default();
        self.large_messages.clear();
        // After a failure the peer must not see an orderly stop.
        if self.end.common.fault().is_none() {
            self.recv_backend.stop();
        }
        self.end.close_half(Half::Receive);
    }

    /// Adds this half's counters to `stats`.
    pub(crate) fn add_stats(&self, stats: Stats) -> Stats {
        self.end.received.add_to(stats)
    }
}

impl Drop for Rx {
    fn drop(&mut self) {
        self.stop();
    }
}
