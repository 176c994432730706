//! Waiting: spin for a bounded time, then arm, look again, and sleep.
//!
//! Spinning is worth about as long as a few sleeps would cost, so its bound is set in system calls
//! and not in seconds, and suits a fast machine and an emulated one alike.

use std::sync::OnceLock;
use std::time::{Duration, Instant};

use ringway_ring::{Sleep, WakeOn};

use crate::backend::Sleeper;
use crate::config::Wait;
use crate::error::Result;
use crate::timeout::Timeout;

/// How many waits go without yielding after a yield lost a whole time slice to some other program.
const WAITS_AFTER_LOST_SLICE: u8 = 32;

#[derive(Clone, Copy)]
struct Scale {
    /// A yield that takes longer than this let another thread run.
    bare_yield: Duration,
    /// The time between yields: many round trips on shared memory, so busy ends never yield.
    unbroken: Duration,
    /// The longest spin.
    longest: Duration,
}

fn scale() -> Scale {
    static SCALE: OnceLock<Scale> = OnceLock::new();
    *SCALE.get_or_init(|| {
        let timed_call = |_| {
            let start = Instant::now();
            std::hint::black_box(rustix::process::getppid());
            start.elapsed()
        };
        let call = (0..16).map(timed_call).min().unwrap_or_default();
        let call = call.clamp(Duration::from_nanos(100), Duration::from_micros(2));
        Scale { bare_yield: 8 * call, unbroken: 50 * call, longest: 1000 * call }
    })
}

/// What one half has learnt about its waits.
#[derive(Clone)]
pub(crate) struct Waiter {
    pub(crate) strategy: Wait,
    scale: Scale,
    budget: Duration,
    /// Looks between two readings of the clock.
    stride: u32,
    /// Another thread wants this core, likely the peer, so spinning would only delay it.
    crowded: bool,
    waits_without_yield: u8,
    pub(crate) sleeps: u64,
}

/// The state of one wait.
#[derive(Default)]
pub(crate) struct Spin {
    looks: u32,
    started: Option<Instant>,
    /// The time spun at the last yield.
    yielded: Duration,
    spent: bool,
    /// The sources beyond the first that a sleep would have to arm.
    pub(crate) extra_sources: u32,
}

impl Spin {
    /// Counts looks that were made with no pause between them.
    #[inline]
    pub(crate) fn add_polls(&mut self, looks: u32) {
        self.looks += looks;
    }
}

impl Waiter {
    pub(crate) fn new(strategy: Wait, stride: u32) -> Self {
        let scale = scale();
        let budget = scale.longest;
        Self { strategy, scale, budget, stride, crowded: false, waits_without_yield: 0, sleeps: 0 }
    }

    /// Whether a wait should begin by spinning.
    #[inline]
    pub(crate) fn spins(&self) -> bool {
        !self.crowded && self.strategy != Wait::Sleep
    }

    /// Passes the time between two looks. Returns false when it is time to sleep or to give up.
    #[inline]
    pub(crate) fn pause(&mut self, spin: &mut Spin, timeout: &mut Timeout) -> bool {
        spin.looks += 1;
        if spin.looks < self.stride && self.spins() {
            std::hint::spin_loop();
            return true;
        }
        self.consult_clock(spin, timeout)
    }

    #[cold]
    fn consult_clock(&mut self, spin: &mut Spin, timeout: &mut Timeout) -> bool {
        let now = Instant::now();
        let spun = now - *spin.started.get_or_insert(now);
        let budget = match self.strategy {
            Wait::Sleep => Duration::ZERO,
            Wait::Spin => Duration::MAX,
            Wait::Adaptive if self.waits_without_yield > 0 => self.budget.min(self.scale.unbroken),
            // Arming a crowd takes longer than its peers spin. They would sleep in turn, and so on.
            Wait::Adaptive => self.budget + self.scale.unbroken * spin.extra_sources,
        };
        spin.spent = spun >= budget || timeout.deadline().is_some_and(|deadline| deadline <= now);
        if spin.spent {
            return false;
        }
        spin.looks = 0;
        if self.crowded || spun - spin.yielded >= self.scale.unbroken {
            std::thread::yield_now();
            let away = now.elapsed();
            let lost_slice = away > 8 * self.scale.longest && self.strategy == Wait::Adaptive;
            self.crowded = away > self.scale.bare_yield && !lost_slice;
            if lost_slice {
                self.waits_without_yield = WAITS_AFTER_LOST_SLICE;
            }
            spin.yielded = spun;
        }
        true
    }

    /// Learns from a wait that is over: spins in full if that would have been enough, else less.
    #[inline]
    pub(crate) fn adapt_budget(&mut self, spin: &Spin) {
        self.waits_without_yield = self.waits_without_yield.saturating_sub(1);
        if spin.spent && self.strategy == Wait::Adaptive {
            let short = spin.started.is_some_and(|started| started.elapsed() < self.scale.longest);
            self.budget = if short { self.scale.longest } else { self.budget / 2 };
        }
    }
}

/// A half that can block.
pub(super) trait Blocking: Sized {
    fn waiter(&mut self) -> &mut Waiter;
    fn sleeper(&mut self) -> &mut dyn Sleeper;
    /// A blocking call has replaced whatever an event loop had armed.
    fn lose_arming(&mut self);

    /// Repeats `look`, which has just come back empty, until it gives something or patience runs out.
    #[inline]
    fn wait<T>(
        &mut self,
        timeout: &mut Timeout,
        wake_on: WakeOn,
        mut look: impl FnMut(&mut Self) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        if matches!(*timeout, Timeout::Zero | Timeout::After(Duration::ZERO)) {
            return Ok(None);
        }
        let mut spin = Spin::default();
        let found = loop {
            if !self.waiter().pause(&mut spin, timeout) {
                break self.sleep(timeout, wake_on, &mut look);
            }
            match look(self) {
                Ok(None) => {}
                found => break found,
            }
        };
        self.waiter().adapt_budget(&spin);
        found
    }

    #[cold]
    fn sleep<T>(
        &mut self,
        timeout: &mut Timeout,
        wake_on: WakeOn,
        look: &mut dyn FnMut(&mut Self) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        let found = loop {
            self.sleeper().arm(Sleep::Blocked, wake_on);
            match look(self) {
                Ok(None) if !timeout.has_expired() => {}
                found => break found,
            }
            self.waiter().sleeps += 1;
            self.sleeper().block(wake_on, timeout.deadline());
            match look(self) {
                Ok(None) => {}
                found => break found,
            }
        };
        self.sleeper().disarm();
        self.lose_arming();
        found
    }
}
