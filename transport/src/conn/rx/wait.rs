//! Waiting for a message, in a blocking call or in an event loop.

use std::sync::Arc;

use ringway_ring::{Half, WakeOn};

use super::{NextMessage, Rx};
use crate::backend::{Parking, Sleeper};
use crate::conn::readiness::ArmState;
use crate::conn::wait::Blocking;
use crate::conn::{Armable, End, Interest, Source, TryRecv, Waiter};
use crate::error::{Error, Result};
use crate::sys::linux::pages::CACHE_LINE;
use crate::timeout::Timeout;

/// The longest back-off of a reader that has caught up with a streaming writer, in pauses of some 25 ns.
const MAX_BACK_OFF_PAUSES: u64 = 64;
/// How often `spin_on_header` polls before the general wait takes over. That lasts several round trips
/// between distant cores.
const HEADER_POLLS: u32 = 96;

/// While messages are longer than this, `spin_on_header` polls the header's cache line alone. A prefetch of the
/// next line would take it from the writer in the middle of its work, and further lines would still be missed.
const MAX_PREFETCHED_LEN: u64 = 2 * CACHE_LINE as u64;

impl Rx {
    /// The first microseconds of a wait on a shared ring, with nothing in the loop but the load of the next
    /// header. Returns whether a frame has arrived.
    #[inline(never)]
    pub(super) fn spin_on_header(&mut self) -> bool {
        if !self.waiter.should_spin() || !self.reader.is_blank(&self.ring) {
            return false;
        }
        let (messages, bytes) = (self.end.received.messages.get(), self.end.received.bytes.get());
        let burst = messages - std::mem::replace(&mut self.received_at_last_spin, messages);
        let burst_bytes = bytes - std::mem::replace(&mut self.bytes_at_last_spin, bytes);
        let expects_short = burst_bytes <= burst * MAX_PREFETCHED_LEN;
        if burst > 1 {
            let has_sent = self.end.common.traffic_hints.has_sent.take();
            if !has_sent {
                // We have caught up with a one-way stream. Polling now would take each cache line away
                // from the writer while it is being filled, which cuts the rate to a third.
                for _ in 0..MAX_BACK_OFF_PAUSES.min(8 * burst) {
                    std::hint::spin_loop();
                }
            }
        }
        self.end.common.traffic_hints.has_waited.set();
        for _ in 0..HEADER_POLLS {
            std::hint::spin_loop();
            if expects_short {
                self.prefetch_line_after_header();
            }
            if !self.reader.is_blank(&self.ring) {
                return true;
            }
        }
        false
    }

    /// Most messages run into the cache line after their header's. If every poll prefetches that line, it
    /// arrives together with the header, and not a whole cache miss later.
    #[inline(always)]
    fn prefetch_line_after_header(&self) {
        self.ring.pages().prepare_to_read(self.reader.offset() + CACHE_LINE);
    }

    /// Repeats `attempt` while it finds `Empty`. Returns `Empty` if `timeout` expires first.
    #[inline(never)]
    pub(super) fn wait_for_message<T>(
        &mut self,
        timeout: &mut Timeout,
        attempt: impl Fn(&mut Self) -> Result<TryRecv<T>>,
    ) -> Result<TryRecv<T>> {
        let poll = |rx: &mut Self| match attempt(rx)? {
            TryRecv::Empty => Ok(None),
            found => Ok(Some(found)),
        };
        if let Some(found) = poll(self)? {
            return Ok(found);
        }
        if let Some(found) = self.wait(timeout, WakeOn::Anything, poll)? {
            return Ok(found);
        }
        self.rearm(Interest::READABLE);
        Ok(TryRecv::Empty)
    }

    pub(crate) fn wait_urgent(&mut self, mut timeout: Timeout) -> Result<()> {
        self.end.common.fork_generation.check()?;
        if self.has_urgent() {
            return Ok(());
        }
        let poll = |rx: &mut Self| Ok(rx.has_urgent().then_some(()));
        self.wait(&mut timeout, WakeOn::Urgent, poll)?.ok_or(Error::TIMED_OUT)
    }

    /// Whether `Interest::READABLE` is ready: a receive would find a message, the end or an error. A large
    /// message whose fetch has not started counts, so that the application can choose where it lands.
    #[inline(always)]
    fn is_readable(&mut self) -> bool {
        if self.is_ring_shared && self.fast_path.is_current() {
            self.prefetch_line_after_header();
            if self.reader.clone().take_data(&self.ring).is_some() {
                self.end.common.traffic_hints.has_waited.set();
                return true;
            }
        }
        self.is_readable_slow()
    }

    #[inline(never)]
    fn is_readable_slow(&mut self) -> bool {
        match self.find_next() {
            Ok(TryRecv::Empty) => false,
            Ok(TryRecv::Message(NextMessage::Large)) if self.large_messages[0].is_fetch_started => {
                self.fetch().unwrap_or(true)
            }
            _ => true,
        }
    }

    /// Whether `Interest::URGENT` is ready. The end of the stream and any error count, and so does a large
    /// message whose descriptor has been read.
    fn has_urgent(&mut self) -> bool {
        if !self.end.common.fork_generation.is_current() {
            return true;
        }
        self.release_forgotten();
        self.outcome.is_some()
            || !self.large_messages.is_empty()
            || self.recv_backend.has_urgent(&mut self.reader, &mut self.ring).unwrap_or(true)
            || self.end.common.fault().is_some()
    }
}

impl Blocking for Rx {
    #[inline]
    fn end(&self) -> &Arc<End> {
        &self.end
    }

    #[inline]
    fn waiter(&mut self) -> &mut Waiter {
        &mut self.waiter
    }

    fn sleeper(&mut self) -> &mut dyn Sleeper {
        &mut *self.recv_backend
    }

    fn count_sleep(&self) {
        self.end.received.sleeps.add(1);
    }
}

impl Source for Rx {
    #[inline]
    fn ready(&mut self, interest: Interest) -> Interest {
        // `URGENT` must be checked first. Either check may poll the completion queue, and a completion that
        // one of them consumes causes no wake-up. If the `READABLE` check consumes an urgent message's
        // completion, it still reports that message. In the other order, the `URGENT` check could consume an
        // ordinary message's completion, and neither would report it.
        interest.select_if(Interest::URGENT, || self.has_urgent())
            | interest.select_if(Interest::READABLE, || self.is_readable())
    }

    fn park(&mut self, interest: Interest, parking: &mut Parking<'_>) -> Interest {
        if !(interest & Interest::RECEIVING).is_empty()
            && self.end.common.fork_generation.is_current()
        {
            let wake_on = if interest.contains(Interest::READABLE) {
                WakeOn::Anything
            } else {
                WakeOn::Urgent
            };
            self.sleeper().park(wake_on, parking);
        }
        self.ready(interest)
    }

    fn unpark(&mut self) {
        if self.end.common.fork_generation.is_current() {
            self.sleeper().disarm();
        }
    }

    fn is_cheap(&self) -> bool {
        self.end.properties().is_cheap_to_poll
    }
}

impl Armable for Rx {
    const HALF: Half = Half::Receive;

    #[inline]
    fn arm_state(&mut self) -> &mut ArmState {
        &mut self.arm_state
    }
}
