//! An endpoint's thread. It steps the engine whenever no call of the application does, and ends when the
//! endpoint holds nothing any more.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use super::shared::{Locked, Shared, State};
use crate::background::{TaskHandle, is_exiting};
use crate::config::Wait;
use crate::conn::Waiter;
use crate::error::{Error, ErrorKind, Result};
use crate::sys::linux::process::spawn_background;
use crate::timeout::Timeout;

/// How often the engine is stepped while nothing reports its next work.
const UNWATCHED_PERIOD: Duration = Duration::from_millis(1);
/// How often a close that somebody waits for is checked for progress.
pub(super) const LINGER_CHECK_PERIOD: Duration = Duration::from_millis(100);

/// Tells for how long an endpoint has made no progress.
#[derive(Default)]
pub(crate) struct Stall(Option<(u64, Instant)>);

impl Stall {
    /// `steps` is the engine's count. The first call starts the clock.
    pub(super) fn update(&mut self, steps: u64) -> Duration {
        match self.0 {
            Some((known, since)) if known == steps => since.elapsed(),
            _ => self.0.insert((steps, Instant::now())).1.elapsed(),
        }
    }
}

/// Starts a thread, which waits to be sent its endpoint. So the connection need not be given up before the last
/// step that can fail.
pub(super) fn start(
    task_handle: TaskHandle,
    linger: Duration,
) -> Result<mpsc::SyncSender<Arc<Shared>>> {
    let (sender, receiver) = mpsc::sync_channel::<Arc<Shared>>(1);
    spawn_background("ringway-rma", move || {
        let Ok(shared) = receiver.recv() else { return };
        let mut waiter = shared.lock_in_process().waiter.clone();
        if waiter.strategy == Wait::Spin {
            waiter.strategy = Wait::Adaptive;
        }
        let mut thread =
            Thread { shared: &shared, waiter, task_handle, linger, stall: Stall::default() };
        if catch_unwind(AssertUnwindSafe(|| thread.run())).is_err() {
            let text = "an endpoint's thread has panicked, which is a bug in Ringway";
            let mut state = shared.lock_in_process();
            state.exit_hold = None;
            state.engine.fail(Error::new(ErrorKind::Other, text));
            // The count of drivers may be wrong now, so this relies on no parking.
            while !state.engine.has_ended() {
                drop(state);
                std::thread::sleep(LINGER_CHECK_PERIOD);
                state = shared.lock_in_process();
                state.engine.step();
            }
        }
    })?;
    Ok(sender)
}

struct Thread<'a> {
    shared: &'a Shared,
    waiter: Waiter,
    task_handle: TaskHandle,
    linger: Duration,
    stall: Stall,
}

impl<'a> Thread<'a> {
    fn run(&mut self) {
        loop {
            let mut state = self.shared.lock_in_process();
            if state.drivers == 0 {
                state = self.drive(state);
            }
            self.check_exit_hold(&mut state);
            if state.engine.has_ended() {
                return;
            }
            let period = if state.is_unwatched {
                Some(UNWATCHED_PERIOD)
            } else {
                state.exit_hold.is_some().then_some(LINGER_CHECK_PERIOD)
            };
            drop(state);
            self.shared.sleep.epoll.wait(period, |_, _| {});
            self.shared.sleep.eventfd.clear();
        }
    }

    /// Steps the engine until a call takes over or it is idle. It spins only after it has moved a payload,
    /// since more is then likely to follow.
    fn drive(&mut self, state: Locked<'a>) -> Locked<'a> {
        let first = state.engine.counters;
        let mut steps = first.steps;
        let should_stop = |state: &mut State| {
            let counters = state.engine.counters;
            let is_idle = std::mem::replace(&mut steps, counters.steps) == counters.steps;
            let should_stop = state.drivers > 1
                || state.engine.has_ended()
                || (is_idle && counters.bytes == first.bytes);
            Ok(should_stop.then_some(()))
        };
        // It comes back now and then, for `check_exit_hold`.
        let timeout = &mut Timeout::After(LINGER_CHECK_PERIOD);
        state.drive(&mut self.waiter, timeout, should_stop).0
    }

    /// Lets the process exit once the endpoint has closed or failed, or its peer has made no progress for the
    /// linger time.
    fn check_exit_hold(&mut self, state: &mut State) {
        if state.exit_hold.is_none() {
            return;
        }
        let mut should_release = !matches!(state.engine.close_outcome(), Ok(None));
        if is_exiting() {
            // The exit goes ahead if the background thread seems to be stuck.
            self.task_handle.schedule();
            should_release |= self.stall.update(state.engine.counters.steps) >= self.linger;
        }
        if should_release {
            state.exit_hold = None;
        }
    }
}
