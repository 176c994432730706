//! The one sleep of a blocking call, in a way that an interrupt can end if the half has an interrupter.

use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use ringway_ring::{Half, WakeOn};

use super::End;
use crate::backend::{Parking, Sleeper};
use crate::error::Result;
use crate::sys::linux::poll::{EventFd, READABLE, WaitSet, earlier};

/// How often a sleep that nothing else can end checks for an interrupt. It keeps the cost of a long wait far
/// under 1% of a core.
const CHECK_PERIOD: Duration = Duration::from_millis(10);

#[derive(Clone, Default)]
pub(super) enum SleepMethod {
    /// In `Sleeper::block`. The half has no interrupter.
    #[default]
    Block,
    /// In `Sleeper::block`, which `Sleeper::waker` ends.
    BlockUntilWoken(Waker),
    /// As an event loop does, on the back end's file descriptors and this one.
    Park(Arc<EventFd>),
    /// In `Sleeper::block`, for `CHECK_PERIOD` at most, since no file descriptor is free for `Park`.
    BlockBriefly,
}

impl SleepMethod {
    /// Changes to a method that an interrupt can end, unless this is one.
    pub(super) fn make_interruptible(&mut self, sleeper: &dyn Sleeper) {
        if matches!(self, Self::Block | Self::BlockBriefly) {
            *self = match sleeper.waker() {
                Some(waker) => Self::BlockUntilWoken(waker),
                None => EventFd::new().map_or(Self::BlockBriefly, Self::Park),
            };
        }
    }

    /// Asks that the events in `wake_on` end the next `sleep`, and returns the file descriptors for it.
    pub(super) fn arm(&self, sleeper: &mut dyn Sleeper, wake_on: WakeOn) -> WaitSet {
        let Self::Park(eventfd) = self else {
            sleeper.arm(wake_on);
            return WaitSet::default();
        };
        let waker = Waker::from(eventfd.clone());
        let mut parking = Parking::new(&waker);
        sleeper.park(wake_on, &mut parking);
        parking.fds.add(eventfd.clone(), READABLE);
        parking.fds
    }

    /// Sleeps after `arm`, which has returned `fds`. Fails instead if an interrupt is pending.
    pub(super) fn sleep(
        &self,
        (end, half): (&End, Half),
        sleeper: &mut dyn Sleeper,
        wake_on: WakeOn,
        fds: &WaitSet,
        deadline: Option<Instant>,
    ) -> Result<()> {
        match self {
            Self::Block => sleeper.block(wake_on, deadline),
            Self::BlockUntilWoken(waker) => {
                end.interrupts.sleep(half, waker.clone(), || sleeper.block(wake_on, deadline))?;
            }
            Self::Park(eventfd) => {
                end.interrupts.sleep(half, eventfd.clone().into(), || fds.wait(deadline))?;
            }
            Self::BlockBriefly => {
                end.interrupts.check(half)?;
                sleeper.block(wake_on, earlier(deadline, Some(Instant::now() + CHECK_PERIOD)));
            }
        }
        Ok(())
    }

    /// Call this when a wake-up has brought no work. Clearing the eventfd only then saves most sleeps a system
    /// call, and an eventfd that is left raised costs a later sleep one needless wake-up.
    pub(super) fn clear_wakeup(&self) {
        if let Self::Park(eventfd) = self {
            eventfd.clear();
        }
    }
}
