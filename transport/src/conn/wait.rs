//! How a blocking call waits: it spins for a bounded time, then arms, polls once more, and sleeps.
//!
//! Invariant: a half sleeps only after a poll that followed its arming, so no wake-up is lost.
//!
//! Spinning is worth about as long as a few sleeps would cost, so its bounds follow the machine's speed.

use std::sync::Arc;
use std::time::{Duration, Instant};

use ringway_ring::{Half, WakeOn};

use super::End;
use super::readiness::Armable;
use super::sleep::SleepMethod;
use crate::backend::{Sleeper, end_bursts};
use crate::config::Wait;
use crate::error::Result;
use crate::sys::linux::speed::{scaled, syscall_time};
use crate::timeout::Timeout;

/// How many waits go without yielding after a yield lost a whole time slice to some other program.
const WAITS_AFTER_LOST_SLICE: u8 = 32;

/// The default of `Config::spin_time`.
const DEFAULT_SPIN_TIME: Duration = Duration::from_micros(100);

/// After this many long waits, the next wait may spin for the whole time again. Two ends that have
/// both stopped spinning wait long only because each must wake the other, and this gets them out of that.
const LONG_WAITS_PER_FULL_SPIN: u8 = 32;

/// The bounds of spinning on this machine.
#[derive(Clone, Copy)]
struct SpinTimes {
    /// A yield that takes longer than this has let another thread run.
    uncontended_yield: Duration,
    /// The time between yields. It is many round trips on shared memory, so busy ends never yield.
    yield_interval: Duration,
    /// A yield that takes longer than this has lost a whole time slice.
    lost_slice: Duration,
    max_spin: Duration,
}

impl SpinTimes {
    fn new() -> Self {
        let syscall = syscall_time();
        Self {
            uncontended_yield: 8 * syscall,
            yield_interval: 50 * syscall,
            lost_slice: 8000 * syscall,
            max_spin: scaled(DEFAULT_SPIN_TIME),
        }
    }
}

/// Decides how long a half or an event loop spins, from how its earlier waits went.
#[derive(Clone)]
pub(crate) struct Waiter {
    pub(crate) strategy: Wait,
    times: SpinTimes,
    /// How long the next adaptive wait may spin.
    budget: Duration,
    polls_per_clock_read: u32,
    /// Whether another thread wants this core. That is likely the peer, which spinning would only delay.
    is_core_contended: bool,
    /// Counts down from `WAITS_AFTER_LOST_SLICE`.
    waits_without_yield: u8,
    /// The waits that have outlasted `max_spin` since the budget was last whole.
    long_waits: u8,
    /// Only a blocking call of a half uses it.
    sleep_method: SleepMethod,
}

/// The spinning of one wait.
#[derive(Default)]
pub(crate) struct Spin {
    /// The polls since the clock was last read.
    polls: u32,
    /// The first reading of the clock.
    start: Option<Instant>,
    /// How long the wait had spun when it last yielded.
    spun_at_last_yield: Duration,
    /// Whether the budget or the caller's timeout has run out.
    is_exhausted: bool,
    /// The sources beyond the first that a sleep would have to arm.
    pub(crate) extra_sources: u32,
}

impl Spin {
    /// Counts polls that were made with no `Waiter::pause` between them.
    #[inline]
    pub(crate) fn add_polls(&mut self, polls: u32) {
        self.polls += polls;
    }
}

impl Waiter {
    pub(crate) fn new(strategy: Wait, polls_per_clock_read: u32) -> Self {
        let times = SpinTimes::new();
        Self {
            strategy,
            times,
            budget: times.max_spin,
            polls_per_clock_read,
            is_core_contended: false,
            waits_without_yield: 0,
            long_waits: 0,
            sleep_method: SleepMethod::default(),
        }
    }

    /// Replaces the longest time that an adaptive wait spins, if `time` is set.
    pub(crate) fn with_spin_time(mut self, time: Option<Duration>) -> Self {
        self.times.max_spin = time.unwrap_or(self.times.max_spin);
        self.budget = self.times.max_spin;
        self
    }

    /// The same strategy and spin time, for another kind of poll.
    pub(crate) fn with_polls_per_clock_read(&self, polls: u32) -> Self {
        Self::new(self.strategy, polls).with_spin_time(Some(self.times.max_spin))
    }

    /// The same strategy and spin time, for a task that waits on the same half.
    #[cfg(feature = "tokio")]
    pub(crate) fn for_task(&self) -> Self {
        self.with_polls_per_clock_read(crate::backend::Properties::EVENT_LOOP_POLLS_PER_CLOCK_READ)
    }

    /// Whether a wait should begin by spinning.
    #[inline]
    pub(crate) fn should_spin(&self) -> bool {
        !self.is_core_contended && self.strategy != Wait::Sleep
    }

    /// Pauses between two polls. Returns false when it is time to sleep or to give up.
    #[inline]
    pub(crate) fn pause(&mut self, spin: &mut Spin, timeout: &mut Timeout) -> bool {
        spin.polls += 1;
        if spin.polls < self.polls_per_clock_read && self.should_spin() {
            std::hint::spin_loop();
            return true;
        }
        self.check_clock(spin, timeout)
    }

    /// The slow path of `pause`: checks the budget and the timeout, and yields if that is due.
    #[cold]
    fn check_clock(&mut self, spin: &mut Spin, timeout: &mut Timeout) -> bool {
        let now = Instant::now();
        let spun = now - *spin.start.get_or_insert(now);
        let budget = match self.strategy {
            Wait::Sleep => Duration::ZERO,
            Wait::Spin => Duration::MAX,
            // Stop spinning before the first yield would be due.
            Wait::Adaptive if self.waits_without_yield > 0 => {
                self.budget.min(self.times.yield_interval)
            }
            // Arming many sources takes longer than their peers spin. Those peers would then sleep too,
            // and each side would keep making the other sleep.
            Wait::Adaptive => {
                self.budget.saturating_add(self.times.yield_interval * spin.extra_sources)
            }
        };
        spin.is_exhausted =
            spun >= budget || timeout.deadline().is_some_and(|deadline| deadline <= now);
        if spin.is_exhausted {
            return false;
        }
        spin.polls = 0;
        if self.is_core_contended || spun - spin.spun_at_last_yield >= self.times.yield_interval {
            std::thread::yield_now();
            let yield_time = now.elapsed();
            let has_lost_slice =
                yield_time > self.times.lost_slice && self.strategy == Wait::Adaptive;
            self.is_core_contended = yield_time > self.times.uncontended_yield && !has_lost_slice;
            if has_lost_slice {
                self.waits_without_yield = WAITS_AFTER_LOST_SLICE;
            }
            spin.spun_at_last_yield = spun;
        }
        true
    }

    /// Call this after each wait. If the spin ran out, the budget goes back to `max_spin` if that would
    /// have been enough, and else is halved.
    #[inline]
    pub(crate) fn adapt_budget(&mut self, spin: &Spin) {
        self.waits_without_yield = self.waits_without_yield.saturating_sub(1);
        if spin.is_exhausted && self.strategy == Wait::Adaptive {
            let was_short = spin.start.is_some_and(|start| start.elapsed() < self.times.max_spin);
            self.long_waits += 1;
            if was_short || self.long_waits == LONG_WAITS_PER_FULL_SPIN {
                self.long_waits = 0;
                self.budget = self.times.max_spin;
            } else {
                self.budget /= 2;
            }
        }
    }
}

/// A half that can block.
pub(super) trait Blocking: Armable + Sized {
    fn end(&self) -> &Arc<End>;
    fn waiter(&mut self) -> &mut Waiter;
    fn sleeper(&mut self) -> &mut dyn Sleeper;
    fn count_sleep(&self);

    /// Repeats `poll`, which has just returned `None`, until it returns a value or an error. Returns
    /// `None` if `timeout` expires first, and `Interrupted` if an interrupt comes first.
    #[inline]
    fn wait<T>(
        &mut self,
        timeout: &mut Timeout,
        wake_on: WakeOn,
        mut poll: impl FnMut(&mut Self) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        if matches!(*timeout, Timeout::Zero | Timeout::After(Duration::ZERO)) {
            return Ok(None);
        }
        if Self::HALF == Half::Receive {
            end_bursts();
        }
        let mut spin = Spin::default();
        let found = loop {
            // This holds before the first pause, and after each reading of the clock.
            if spin.polls == 0
                && let Err(interrupted) = self.end().interrupts.check(Self::HALF)
            {
                break Err(interrupted);
            }
            if !self.waiter().pause(&mut spin, timeout) {
                break self.sleep(timeout, wake_on, &mut poll);
            }
            match poll(self) {
                Ok(None) => {}
                found => break found,
            }
        };
        self.waiter().adapt_budget(&spin);
        found
    }

    /// The part of `wait` that follows the spinning.
    #[cold]
    fn sleep<T>(
        &mut self,
        timeout: &mut Timeout,
        wake_on: WakeOn,
        poll: &mut dyn FnMut(&mut Self) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        let end = self.end().clone();
        let mut method = std::mem::take(&mut self.waiter().sleep_method);
        if end.interrupts.is_enabled(Self::HALF) {
            method.make_interruptible(self.sleeper());
        }
        let found = loop {
            let fds = method.arm(self.sleeper(), wake_on);
            match poll(self) {
                Ok(None) if !timeout.has_expired() => {}
                found => break found,
            }
            self.count_sleep();
            let deadline = timeout.deadline();
            let slept = method.sleep((&end, Self::HALF), self.sleeper(), wake_on, &fds, deadline);
            match slept.and_then(|()| poll(self)) {
                Ok(None) => method.clear_wakeup(),
                found => break found,
            }
            if let Err(interrupted) = end.interrupts.check(Self::HALF) {
                break Err(interrupted);
            }
        };
        self.waiter().sleep_method = method;
        self.sleeper().disarm();
        // This call has replaced whatever the user's event loop had armed.
        self.wake_event_loop();
        found
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_waits_spin_for_a_small_share_of_the_spin_time_but_now_and_then_for_all_of_it() {
        let spin_time = Duration::from_micros(64);
        let mut waiter = Waiter::new(Wait::Adaptive, 1).with_spin_time(Some(spin_time));
        let start = Instant::now().checked_sub(spin_time);
        let long_wait = Spin { start, is_exhausted: true, ..Spin::default() };
        let budgets = Vec::from_iter((0..320).map(|_| {
            waiter.adapt_budget(&long_wait);
            waiter.budget
        }));
        assert_eq!(budgets.iter().filter(|&&budget| budget == spin_time).count(), 10);
        assert!(budgets.iter().sum::<Duration>() / 320 < spin_time / 10);
    }
}
