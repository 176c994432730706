//! When a lossy subscriber holds its samples back, because the publisher has newer ones for it.
//!
//! While the application is away, the publisher fills the window and then keeps the newest samples itself. So
//! what has arrived is stale. The next receive acknowledges it, and waits for the publisher's backlog: that
//! is a *catch-up*.
//!
//! Invariant: a catch-up ends, however fast the publisher is and whatever it sends, and then the application
//! gets at least as much time as it took.

use std::time::{Duration, Instant};

use crate::record::{MAX_CHECKPOINTS, Trailer};

/// The longest catch-up, for a publisher that is stopped or far away. It is a round trip across a continent.
const MAX_CATCH_UP: Duration = Duration::from_millis(100);

/// A longer time between two readings means that the application has left a catch-up, as by cancelling a
/// receive.
const ABANDONED_AFTER: Duration = Duration::from_millis(5);

#[derive(Clone, Copy, PartialEq)]
enum State {
    Idle,
    /// `checkpoints` had arrived before the catch-up.
    Active {
        start: Instant,
        deadline: Instant,
        checkpoints: u64,
    },
    /// The time ran out with no sample to give, so the next is given as soon as it is here.
    Expired,
}

/// One reading of all that has arrived.
#[derive(Clone, Copy)]
pub(super) struct Read {
    pub(super) called_at: Instant,
    /// Whether it waited for its first record, for any length of time.
    pub(super) has_waited: bool,
    /// The checkpoints that had arrived before it.
    pub(super) checkpoints: u64,
    /// Whether more is known to be on its way.
    pub(super) has_unread: bool,
    /// Whether the queue has a sample after it.
    pub(super) has_sample: bool,
}

pub(super) struct CatchUp {
    /// Whether the last record said that newer samples wait at the publisher.
    is_behind: bool,
    /// Whether a `Behind` record has arrived since the last `decide`.
    has_fallen_behind: bool,
    /// How many checkpoints came before the last sample behind which none waited.
    checkpoints_when_current: u64,
    state: State,
    /// Whether the catch-up has begun again since the last sample was given out. It does so only once.
    has_restarted: bool,
    last_read: Instant,
    /// Until then, samples that have been read are given out and no more are read.
    pause_until: Instant,
}

impl CatchUp {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            is_behind: false,
            has_fallen_behind: false,
            checkpoints_when_current: 0,
            state: State::Idle,
            has_restarted: false,
            last_read: now,
            pause_until: now,
        }
    }

    pub(super) fn handle_behind(&mut self) {
        self.is_behind = true;
        self.has_fallen_behind = true;
    }

    /// `checkpoints` have arrived before this sample.
    #[inline]
    pub(super) fn handle_sample(&mut self, trailer: &Trailer<'_>, checkpoints: u64) {
        self.is_behind = trailer.has_more;
        if !trailer.has_more {
            self.checkpoints_when_current = checkpoints;
        }
    }

    /// Whether the publisher has had no backlog at some time since `checkpoints` had arrived. What follows a
    /// whole window can only have been sent after a later acknowledgement.
    #[inline]
    pub(super) fn was_current_since(&self, checkpoints: u64) -> bool {
        self.checkpoints_when_current >= checkpoints + MAX_CHECKPOINTS
    }

    #[inline]
    pub(super) fn is_paused(&self, now: Instant) -> bool {
        now < self.pause_until
    }

    /// When the catch-up that is under way gives up.
    #[inline]
    pub(super) fn deadline(&self) -> Option<Instant> {
        if let State::Active { deadline, .. } = self.state { Some(deadline) } else { None }
    }

    /// Returns whether a sample can be given out, after a read.
    #[inline]
    pub(super) fn decide(&mut self, read: Read, clock: impl FnOnce() -> Instant) -> bool {
        let is_stale = self.is_behind || read.has_unread;
        if is_stale || self.has_fallen_behind || self.state != State::Idle {
            return self.decide_when_delayed(read, is_stale, clock());
        }
        self.last_read = read.called_at;
        read.has_sample
    }

    fn decide_when_delayed(&mut self, read: Read, is_stale: bool, now: Instant) -> bool {
        let start = if read.has_waited { now } else { read.called_at };
        // Unless the publisher has just said that it had to stop, the link may be what is slow. Waiting for
        // it would drop samples for no gain, so then the wait only makes up for the application's absence.
        let absence = read.called_at.saturating_duration_since(self.last_read);
        let limit = if self.has_fallen_behind { MAX_CATCH_UP } else { absence.min(MAX_CATCH_UP) };
        if self.state != State::Idle
            && self.has_fallen_behind
            && absence > ABANDONED_AFTER
            && !self.has_restarted
        {
            self.has_restarted = true;
            self.state = State::Idle;
        }
        self.has_fallen_behind = false;
        self.last_read = now;
        if self.state == State::Idle {
            self.state =
                State::Active { start, deadline: start + limit, checkpoints: read.checkpoints };
        }
        if let State::Active { start, deadline, checkpoints } = self.state {
            if is_stale && now < deadline && !self.was_current_since(checkpoints) {
                return false;
            }
            self.pause_until = now + (now.min(deadline) - start);
        }
        self.state = if is_stale && !read.has_sample { State::Expired } else { State::Idle };
        self.has_restarted &= !read.has_sample;
        read.has_sample
    }

    /// Ends any catch-up, since the call that waits for it has no more time. Returns whether one was under way.
    pub(super) fn give_up(&mut self) -> bool {
        self.is_behind = false;
        self.has_restarted = false;
        matches!(std::mem::replace(&mut self.state, State::Idle), State::Active { .. })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: Duration = Duration::from_millis(1);

    fn handle_sample(catch_up: &mut CatchUp, has_more: bool, checkpoints: u64) {
        catch_up.handle_sample(&Trailer { has_more, ..Trailer::default() }, checkpoints);
    }

    /// `decide` for a read that takes no time, with no checkpoint before it.
    fn holds_back(catch_up: &mut CatchUp, now: Instant) -> bool {
        !catch_up.decide(read(now), || now)
    }

    fn read(called_at: Instant) -> Read {
        Read { called_at, has_waited: false, checkpoints: 0, has_unread: false, has_sample: true }
    }

    #[test]
    fn a_frame_that_was_awaited_on_a_slow_link_is_given_out_though_newer_ones_wait() {
        let start = Instant::now();
        let mut catch_up = CatchUp::new(start);
        assert!(
            !catch_up.decide(Read { has_unread: true, has_sample: false, ..read(start) }, || start)
        );
        handle_sample(&mut catch_up, false, 0);
        catch_up.handle_behind();
        assert!(catch_up.decide(Read { has_waited: true, ..read(start) }, || start + 30 * MS));
    }

    #[test]
    fn samples_are_held_back_until_the_backlog_has_arrived() {
        let start = Instant::now();
        let mut catch_up = CatchUp::new(start);
        catch_up.handle_behind();
        assert!(holds_back(&mut catch_up, start));
        handle_sample(&mut catch_up, true, 2);
        assert!(holds_back(&mut catch_up, start + MS));
        handle_sample(&mut catch_up, false, 2);
        assert!(!holds_back(&mut catch_up, start + 2 * MS));
        assert!(catch_up.is_paused(start + 3 * MS) && !catch_up.is_paused(start + 4 * MS));
    }

    #[test]
    fn a_publisher_that_gets_ahead_again_does_not_prolong_a_catch_up() {
        let start = Instant::now();
        let mut catch_up = CatchUp::new(start);
        handle_sample(&mut catch_up, false, 1);
        catch_up.handle_behind();
        assert!(holds_back(&mut catch_up, start), "that sample was sent before the call");
        handle_sample(&mut catch_up, false, 2);
        catch_up.handle_behind();
        assert!(!holds_back(&mut catch_up, start + MS));
    }

    #[test]
    fn a_catch_up_that_was_abandoned_begins_again_once() {
        let start = Instant::now();
        let mut catch_up = CatchUp::new(start);
        let held_back = [0, 500, 1000].map(|time| {
            catch_up.handle_behind();
            holds_back(&mut catch_up, start + time * MS)
        });
        assert_eq!(held_back, [true, true, false]);
    }

    #[test]
    fn a_stopped_publisher_is_waited_for_only_so_long() {
        let start = Instant::now();
        let mut catch_up = CatchUp::new(start);
        catch_up.handle_behind();
        assert!(holds_back(&mut catch_up, start) && holds_back(&mut catch_up, start + 99 * MS));
        assert!(!holds_back(&mut catch_up, start + MAX_CATCH_UP));
    }

    #[test]
    fn on_a_slow_link_the_wait_is_no_longer_than_the_application_was_away() {
        let start = Instant::now();
        let mut catch_up = CatchUp::new(start);
        handle_sample(&mut catch_up, true, 0);
        assert!(holds_back(&mut catch_up, start + 3 * MS));
        assert_eq!(catch_up.deadline(), Some(start + 6 * MS));
    }
}
