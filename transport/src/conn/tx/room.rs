//! Waiting for room to send, in a blocking call or in an event loop.
//!
//! Invariant: before a send waits or is refused, all queued messages are flushed and the stall is reported
//! to the peer. Otherwise the peer might never receive, and never make room.

use std::sync::Arc;

use ringway_ring::{Half, WakeOn};

use super::Tx;
use crate::backend::{Parking, Sleeper};
use crate::conn::readiness::ArmState;
use crate::conn::wait::Blocking;
use crate::conn::{Armable, End, Interest, Need, Source, Waiter};
use crate::error::{Error, Result};
use crate::timeout::Timeout;

impl Tx {
    /// Waits until `need` is met. Fails with `Full` or `TimedOut` if `timeout` expires first.
    #[inline(never)]
    pub(crate) fn wait_for_room(&mut self, need: Need, timeout: &mut Timeout) -> Result<()> {
        if self.has_room(need)? {
            return Ok(());
        }
        self.end.sent.stalls.add(1);
        self.flush_all()?;
        self.send_backend.get().report_stall(&mut self.writer);
        let poll = |tx: &mut Self| Ok(tx.has_room_or_report_stall(need)?.then_some(()));
        if self.wait(timeout, WakeOn::Anything, poll)?.is_some() {
            return Ok(());
        }
        self.unmet_need = need;
        // `rearm` discards the events that it finds ready, so a released buffer must stay unreported.
        let releases_reported = self.releases_reported;
        self.rearm(Interest::WRITABLE);
        self.releases_reported = releases_reported;
        Err(if *timeout == Timeout::Zero { Error::FULL } else { Error::TIMED_OUT })
    }

    fn has_room_or_report_stall(&mut self, need: Need) -> Result<bool> {
        let has_room = self.has_room(need)?;
        if !has_room {
            // Report it every time: the receiver may have asked for stall reports since the last check.
            self.send_backend.get().report_stall(&mut self.writer);
        }
        Ok(has_room)
    }

    /// Whether `need` is met, after asking the back end for more room if necessary.
    #[inline]
    fn has_room(&mut self, need: Need) -> Result<bool> {
        if !self.is_open() {
            return Err(self.send_error());
        }
        let size = match need {
            Need::Frame(size) => size,
            Need::Descriptor { frame_size, len, weight }
                if self.has_room_in_flight(len, weight) =>
            {
                frame_size
            }
            Need::Descriptor { .. } => return self.no_room(),
            Need::Progress(seen) => {
                return if self.in_flight_progress() > seen { Ok(true) } else { self.no_room() };
            }
        };
        if self.writer.fits(size)
            || self.send_backend.get().make_room(&mut self.writer, &mut self.ring, size)?
        {
            return Ok(true);
        }
        self.no_room()
    }

    /// The result of `has_room` when there is none. The check for room may itself have consumed the event
    /// that ended the connection. No second event would wake a sleeper, so this checks `is_open` again.
    fn no_room(&mut self) -> Result<bool> {
        if self.is_open() { Ok(false) } else { Err(self.send_error()) }
    }

    /// Why a send fails once `is_open` is false.
    #[cold]
    fn send_error(&self) -> Error {
        if self.common.fork_generation.is_current() {
            // So far only the back end's own flag may show that the peer has stopped. This call records
            // the stop in `common`.
            self.end.driver.release_completed();
        }
        self.common.send_error()
    }

    /// Whether one more payload is within the in-flight limits, and within the connection's share of the
    /// pool. Each of the three attempts costs more than the one before.
    fn has_room_in_flight(&self, len: usize, weight: usize) -> bool {
        let max_in_flight = self.common.params.max_in_flight;
        let slots = self.send_backend.get_ref().max_descriptors();
        let pool = &self.common.pool;
        let is_within_limits = || self.common.in_flight().has_room_for(len, max_in_flight, slots);
        let is_within_share = || {
            !pool.is_under_pressure(weight) || self.common.in_flight().is_within_share(pool, weight)
        };
        if is_within_limits() && is_within_share() {
            return true;
        }
        self.end.driver.release_completed();
        if !is_within_limits() {
            return false;
        }
        if is_within_share() {
            return true;
        }
        pool.refresh_counters();
        is_within_share()
    }

    /// A number that grows whenever the peer receives or releases a buffer.
    pub(super) fn in_flight_progress(&self) -> u64 {
        self.end.release_completed();
        self.common.in_flight().progress()
    }

    /// Whether `Interest::WRITABLE` is ready. An error counts as ready, and the next send reports it.
    fn is_writable(&mut self) -> bool {
        let is_writable = self.has_room_or_report_stall(self.unmet_need).unwrap_or(true);
        if is_writable {
            self.unmet_need = Need::SMALLEST_FRAME;
        }
        is_writable
    }

    /// Whether `Interest::COMPLETED` is ready. Each release is reported once.
    fn take_new_releases(&mut self) -> bool {
        if !self.common.fork_generation.is_current() {
            return true;
        }
        self.end.release_completed();
        let released = self.common.in_flight().released_count();
        let has_new_releases = released != self.releases_reported;
        self.releases_reported = released;
        has_new_releases || self.common.fault().is_some()
    }
}

impl Blocking for Tx {
    #[inline]
    fn end(&self) -> &Arc<End> {
        &self.end
    }

    #[inline]
    fn waiter(&mut self) -> &mut Waiter {
        &mut self.waiter
    }

    fn sleeper(&mut self) -> &mut dyn Sleeper {
        self.send_backend.get()
    }

    fn count_sleep(&self) {
        self.end.sent.sleeps.add(1);
    }
}

impl Source for Tx {
    #[inline]
    fn ready(&mut self, interest: Interest) -> Interest {
        interest.select_if(Interest::WRITABLE, || self.is_writable())
            | interest.select_if(Interest::COMPLETED, || self.take_new_releases())
    }

    fn park(&mut self, interest: Interest, parking: &mut Parking<'_>) -> Interest {
        if !(interest & Interest::SENDING).is_empty()
            && self.end.common.fork_generation.is_current()
        {
            self.sleeper().park(WakeOn::Anything, parking);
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

impl Armable for Tx {
    const HALF: Half = Half::Send;

    #[inline]
    fn arm_state(&mut self) -> &mut ArmState {
        &mut self.arm_state
    }
}
