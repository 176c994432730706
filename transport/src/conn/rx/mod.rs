//! The receiving half. Invariant: a message is consumed only by the step that hands it to the caller;
//! all progress before that is kept here, so a receive that times out, is cancelled or lacks memory
//! loses nothing.
//!
//! Ring space goes back to the sender only inside a later call, when the borrow of the last message
//! has ended.

mod held;

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use ringway_ring::{FRAME_ALIGN, Half, Header, Kind, Look, Reader, WakeOn};

use self::held::Arrival;
use super::readiness::{ArmState, Armable};
use super::wait::Blocking;
use super::{Body, End, Interest, TryRecv, Waiter};
use crate::backend::{AnyRecvBackend, Refill, Sleeper};
use crate::error::{Error, Result};
use crate::pool::Buf;
use crate::stats::Stats;
use crate::sys::linux::pages::{CACHE_LINE, RecvRing};
use crate::sys::linux::process::ForkGeneration;
use crate::timeout::Timeout;

/// Frames that carry no message come a few in a row at most. Far more than that end the connection, so a
/// peer cannot hold a thread with them.
const REFILLS_PER_LOOK: usize = 1 << 20;

/// The most pauses, of some 25 ns each, for which a reader leaves a streaming writer alone.
const STAND_BACK: u64 = 64;
/// Pauses before the general wait takes over: several round trips between distant cores.
const HEADER_LOOKS: u32 = 96;

/// Where a message that has been consumed is.
pub(crate) enum Received {
    Ring(Range<usize>),
    /// In `Rx::held`.
    Held,
}

/// The next message, not yet consumed.
#[derive(Clone, Copy)]
enum Front {
    Ring(Header),
    /// The first of `Rx::arrivals`.
    Big,
}

pub(crate) struct Rx {
    reader: Reader,
    ring: RecvRing,
    /// Set while the next ring message can simply be lent, to the process in which that is so.
    direct: ForkGeneration,
    /// Whether frames appear in the ring by themselves, as on shared memory.
    polled: bool,
    stats: Stats,
    received_at_wait: u64,
    pub(crate) held: Option<Body>,
    recv_backend: AnyRecvBackend,
    pub(crate) end: Arc<End>,
    arrivals: VecDeque<Arrival>,
    /// Where the application wants the next message, while the back end is not landing it there.
    destination: Option<Buf>,
    /// It has said so for this message, though the back end may have taken the buffer since.
    has_landing: bool,
    /// The application chooses where payloads land, so none is fetched ahead.
    chooses: bool,
    /// If set, a receive avoids mapping or registering this many bytes or more for a payload. Such a
    /// payload is never prefetched, and the first receive that reaches it finds `Empty`.
    pub(crate) setup_limit: Option<usize>,
    /// The length of the payload that the last receive left alone because of `setup_limit`. The caller
    /// may get the memory ready, since the next receive fetches the payload whatever that costs.
    pub(crate) deferred_len: Option<usize>,
    /// The peer could change ring bytes while they are lent.
    distrusts_ring: bool,
    /// How the stream ended.
    ended: Option<Result<()>>,
    stopped: bool,
    pub(crate) waiter: Waiter,
    watch: ArmState,
}

impl Rx {
    pub(super) fn new(
        end: Arc<End>,
        recv_backend: AnyRecvBackend,
        ring: RecvRing,
        distrusts_ring: bool,
        waiter: Waiter,
    ) -> Self {
        Self {
            reader: Reader::with_limit(end.info.max_ring_message_size as u32),
            ring,
            direct: end.common.fork_generation.only_if(!distrusts_ring),
            polled: end.properties().has_shared_rings,
            stats: Stats::default(),
            received_at_wait: 0,
            held: None,
            recv_backend,
            end,
            arrivals: VecDeque::new(),
            destination: None,
            has_landing: false,
            chooses: false,
            setup_limit: None,
            deferred_len: None,
            distrusts_ring,
            ended: None,
            stopped: false,
            waiter,
            watch: ArmState::default(),
        }
    }

    /// Consumes the next message.
    #[inline(always)]
    pub(crate) fn take(&mut self, timeout: Timeout) -> Result<TryRecv<Received>> {
        if let Some(place) = self.take_fast() {
            return Ok(TryRecv::Message(Received::Ring(place)));
        }
        if timeout != Timeout::Zero
            && self.polled
            && self.watch_header()
            && let Some(place) = self.take_fast()
        {
            return Ok(TryRecv::Message(Received::Ring(place)));
        }
        self.await_with(&mut { timeout }, Self::try_take)
    }

    /// The first microseconds of a wait on a polled ring, with nothing in the loop but the load.
    /// Returns whether a frame has come.
    #[inline(never)]
    fn watch_header(&mut self) -> bool {
        if !self.waiter.spins() || !self.reader.is_blank(&self.ring) {
            return false;
        }
        let burst = self.stats.messages_received - self.received_at_wait;
        self.received_at_wait = self.stats.messages_received;
        if burst > 1 && !self.end.common.traffic_hints.has_sent.take() {
            // We have caught up with a one-way stream. Polling now would take each cache line away
            // from the writer while it is being filled, which cuts the rate to a third.
            (0..STAND_BACK.min(8 * burst)).for_each(|_| std::hint::spin_loop());
        }
        self.end.common.traffic_hints.has_waited.set();
        (0..HEADER_LOOKS).any(|_| {
            std::hint::spin_loop();
            self.look_past_header();
            !self.reader.is_blank(&self.ring)
        })
    }

    /// Most messages run into the cache line after their header's. Asked for with every poll, it comes
    /// together with the header, and not a whole transfer later.
    #[inline(always)]
    fn look_past_header(&self) {
        self.ring.pages().prepare_to_read(self.reader.offset() + CACHE_LINE);
    }

    #[inline(always)]
    pub(crate) fn take_fast(&mut self) -> Option<Range<usize>> {
        if !self.direct.is_current() {
            return None;
        }
        let place = self.reader.take_data(&self.ring)?;
        self.count(place.end - place.start);
        Some(place)
    }

    #[inline(always)]
    fn count(&mut self, len: usize) {
        self.stats.messages_received += 1;
        self.stats.bytes_received += len as u64;
    }

    #[inline(always)]
    pub(crate) fn ring_bytes(&self, place: Range<usize>) -> &[u8] {
        self.ring.bytes(place)
    }

    /// Drops the message that was lent from outside the ring.
    #[inline(never)]
    pub(crate) fn release_held(&mut self) {
        self.held = None;
    }

    /// Makes a consumed message independent of the ring and, if need be, of the sender's pool.
    #[inline]
    pub(crate) fn take_body(&mut self, taken: Received) -> Body {
        if let Received::Ring(place) = taken {
            self.stats.copies += 1;
            return Body::copy_of(self.ring.bytes(place));
        }
        let body = self.held.take().expect("just taken");
        let Some(buf) = body.refuge(&self.end.common.pool) else { return body };
        self.stats.copies += 1;
        body.moved_to(buf)
    }

    /// Hands over what has come, up to about one ring's worth, and returns the count.
    #[inline(always)]
    pub(crate) fn drain(
        &mut self,
        timeout: Timeout,
        mut each: impl FnMut(&[u8]),
    ) -> Result<TryRecv<usize>> {
        let weight =
            |stats: &Stats| stats.bytes_received + stats.messages_received * FRAME_ALIGN as u64;
        let (before, enough) =
            (self.stats.messages_received, weight(&self.stats) + self.ring.len() as u64);
        let mut taken = match self.take(timeout)? {
            TryRecv::Message(taken) => taken,
            other => return Ok(other.map(|_| 0)),
        };
        loop {
            match taken {
                Received::Ring(place) => each(self.ring.bytes(place)),
                Received::Held => each(self.held.take().expect("just taken").payload()),
            }
            while let Some(place) = self.take_fast() {
                each(self.ring.bytes(place));
            }
            // An error or the end stays, and the next call reports it.
            match (weight(&self.stats) < enough).then(|| self.try_take()) {
                Some(Ok(TryRecv::Message(next))) => taken = next,
                _ => return Ok(TryRecv::Message((self.stats.messages_received - before) as usize)),
            }
        }
    }

    pub(crate) fn wait_urgent(&mut self, mut timeout: Timeout) -> Result<()> {
        let look = |rx: &mut Self| Ok(rx.has_urgent().then_some(()));
        self.end.common.fork_generation.check()?;
        if self.has_urgent() {
            return Ok(());
        }
        self.wait(&mut timeout, WakeOn::Urgent, look)?.ok_or(Error::TIMED_OUT)
    }

    #[inline(never)]
    fn await_with<T>(
        &mut self,
        timeout: &mut Timeout,
        attempt: impl Fn(&mut Self) -> Result<TryRecv<T>>,
    ) -> Result<TryRecv<T>> {
        let look =
            |rx: &mut Self| Ok(Some(attempt(rx)?).filter(|got| !matches!(got, TryRecv::Empty)));
        let found = match look(self)? {
            None => self.wait(timeout, WakeOn::Anything, look)?,
            found => found,
        };
        Ok(found.unwrap_or_else(|| {
            self.rearm(Interest::READABLE);
            TryRecv::Empty
        }))
    }

    #[inline]
    fn try_take(&mut self) -> Result<TryRecv<Received>> {
        match self.front()? {
            TryRecv::Message(Front::Ring(header)) if self.direct.is_current() => {
                self.count(header.payload_len());
                Ok(TryRecv::Message(Received::Ring(self.reader.advance(header))))
            }
            TryRecv::Message(front) => self.take_held(front),
            other => Ok(other.map(|_| Received::Held)),
        }
    }

    /// Finds the next message.
    #[inline]
    fn front(&mut self) -> Result<TryRecv<Front>> {
        self.end.common.fork_generation.check()?;
        self.release_forgotten();
        if let Some(ended) = &self.ended {
            return ended.clone().map(|()| TryRecv::Closed);
        }
        if !self.arrivals.is_empty() {
            return Ok(TryRecv::Message(Front::Big));
        }
        for _ in 0..REFILLS_PER_LOOK {
            let refill = match self.reader.look(&self.ring) {
                Look::Frame(Kind::Data, header) => {
                    self.check_len(header.payload_len())?;
                    return Ok(TryRecv::Message(Front::Ring(header)));
                }
                Look::Frame(Kind::Descriptor, header) => return self.arrive(header),
                found => self.recv_backend.refill(&mut self.reader, &mut self.ring, found),
            };
            match refill {
                Ok(Refill::Again) => {}
                Ok(Refill::Empty) => return Ok(TryRecv::Empty),
                Ok(Refill::Finished) => {
                    (self.ended, self.direct) = (Some(Ok(())), ForkGeneration::NONE);
                    return Ok(TryRecv::Closed);
                }
                Err(error) => return Err(self.fail(error)),
            }
        }
        Err(self.fail(Error::protocol("frames without end that carry no message")))
    }

    /// Drops a message whose borrow was forgotten, since its sender may need it back before it can send
    /// the next. No borrow is alive while anyone looks for a message.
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

    #[cold]
    fn fail(&mut self, error: Error) -> Error {
        let common = &self.end.common;
        let first = common.fail(error.clone());
        // Garbage from a peer that has since hung up is still garbage.
        let error =
            if first.kind() == error.kind() { first } else { error.with_subject(&common.peer) };
        (self.ended, self.direct) = (Some(Err(error.clone())), ForkGeneration::NONE);
        error
    }

    /// Whether a receive would find something. A payload that nobody has asked for yet counts, so
    /// that the application can choose where it lands.
    #[inline(always)]
    pub(super) fn is_readable(&mut self) -> bool {
        if self.polled && self.direct.is_current() {
            self.look_past_header();
            if self.reader.clone().take_data(&self.ring).is_some() {
                self.end.common.traffic_hints.has_waited.set();
                return true;
            }
        }
        self.finds_more()
    }

    #[inline(never)]
    fn finds_more(&mut self) -> bool {
        match self.front() {
            Ok(TryRecv::Empty) => false,
            Ok(TryRecv::Message(Front::Big)) if self.arrivals[0].started => {
                self.fetch().unwrap_or(true)
            }
            _ => true,
        }
    }

    pub(super) fn has_urgent(&mut self) -> bool {
        if !self.end.common.fork_generation.is_current() {
            return true;
        }
        self.release_forgotten();
        self.ended.is_some()
            || !self.arrivals.is_empty()
            || self.recv_backend.has_urgent(&mut self.reader, &mut self.ring).unwrap_or(true)
            || self.end.common.fault().is_some()
    }

    pub(crate) fn stop(&mut self) {
        if self.end.common.fork_generation.is_current()
            && !std::mem::replace(&mut self.stopped, true)
        {
            self.ended.get_or_insert(Ok(()));
            (self.direct, self.held, self.destination) = (ForkGeneration::NONE, None, None);
            self.arrivals.clear();
            // After a failure the peer must not take our end for an orderly one.
            if self.end.common.fault().is_none() {
                self.recv_backend.stop();
            }
            self.end.close_half(Half::Receive);
        }
    }

    pub(crate) fn add_stats(&self, mut stats: Stats) -> Stats {
        stats.messages_received = self.stats.messages_received;
        stats.bytes_received = self.stats.bytes_received;
        stats.copies += self.stats.copies;
        stats.sleeps += self.waiter.sleeps;
        stats
    }
}

impl Drop for Rx {
    fn drop(&mut self) {
        self.stop();
    }
}

impl Blocking for Rx {
    #[inline]
    fn waiter(&mut self) -> &mut Waiter {
        &mut self.waiter
    }

    fn sleeper(&mut self) -> &mut dyn Sleeper {
        &mut *self.recv_backend
    }

    fn lose_arming(&mut self) {
        self.nudge();
    }
}

impl Armable for Rx {
    const HALF: Half = Half::Receive;

    #[inline]
    fn arm_state(&mut self) -> &mut ArmState {
        &mut self.watch
    }
}
