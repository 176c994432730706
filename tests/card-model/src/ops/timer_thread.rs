//! The card's own thread. It does the work that comes due while the application makes no call.

use std::sync::{Condvar, PoisonError};
use std::time::{Duration, Instant};

use crate::raw::Handle;
use crate::world::{World, world};

/// Wakes the thread when a timer is set that expires before all others.
static EARLIER_TIMER: Condvar = Condvar::new();

fn run_timer_thread() {
    loop {
        let mut world = world();
        let Some(&(time, handle)) = world.timers.by_time.first() else {
            drop(EARLIER_TIMER.wait(world).unwrap_or_else(PoisonError::into_inner));
            continue;
        };
        match time.saturating_duration_since(Instant::now()) {
            Duration::ZERO => world.handle_timer(handle),
            rest => drop(
                EARLIER_TIMER.wait_timeout(world, rest).unwrap_or_else(PoisonError::into_inner),
            ),
        }
    }
}

impl World {
    /// Has the card's thread process the QP or id `handle` no later than `time`.
    pub(super) fn set_timer(&mut self, handle: Handle, time: Instant) {
        let is_changed = self.timers.set(handle, time);
        if !is_changed {
            return;
        }
        if !self.timers.is_thread_started {
            self.timers.is_thread_started = true;
            let thread = std::thread::Builder::new().name("card-model".into());
            thread.spawn(run_timer_thread).expect("the card's thread starts");
        } else if self.timers.by_time.first() == Some(&(time, handle)) {
            EARLIER_TIMER.notify_one();
        }
    }

    /// Processes a QP or an id, and cancels its timer.
    fn handle_timer(&mut self, handle: Handle) {
        self.timers.cancel(handle);
        if self.qps.0.contains_key(&handle) {
            self.make_progress(handle);
        } else if self.ids.0.contains_key(&handle) {
            self.process_packets(handle);
        }
    }

    /// Processes every id and QP of a fabric, after a change that may have unblocked them.
    pub(crate) fn make_fabric_progress(&mut self, fabric: usize) {
        let ids = self.oldest_first(&self.ids, |entry| entry.fabric == Some(fabric));
        let qps = self.qps_of_fabric(fabric);
        for handle in ids.into_iter().chain(qps) {
            self.handle_timer(handle);
        }
    }
}
