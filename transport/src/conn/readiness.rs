//! How an event loop waits on a half, a listener or a connect. The poller, the reactor and the async types
//! use [`Source`] directly. A loop of the user's own reaches it through [`Armable`].
//!
//! Invariant: a source is armed before its last readiness check, so no event between that check and the
//! loop's sleep is lost.

use std::sync::Arc;

use ringway_ring::Half;

use super::interest::Interest;
use super::readiness_fd::ReadinessFd;
use crate::backend::Parking;
use crate::error::Result;

/// What an event loop can wait on. No call blocks.
pub(crate) trait Source {
    /// The events of `interest` that are ready now. It arms nothing.
    fn ready(&mut self, interest: Interest) -> Interest;
    /// Arms the source, adds its file descriptors to `parking`, and returns `ready`. If that is empty, one
    /// of them has an event, or the waker has been called, by the time something of `interest` is ready. The
    /// arming lasts for one wake-up, or until the next blocking call.
    fn park(&mut self, interest: Interest, parking: &mut Parking<'_>) -> Interest;
    /// Disarms the source, which spares the peer a system call to wake it.
    fn unpark(&mut self);
    /// Whether `ready` makes no system call, so that spinning on it beats waiting on a file descriptor.
    fn is_cheap(&self) -> bool;
}

/// What a half keeps for an event loop of the user's own.
#[derive(Default)]
pub(crate) struct ArmState {
    /// Made on first use. The two halves of a whole connection share one.
    pub(crate) readiness_fd: Option<Arc<ReadinessFd>>,
    /// The argument of the last `arm`.
    interest: Interest,
}

/// A half that an event loop of the user's own can watch, through a [`ReadinessFd`].
pub(crate) trait Armable: Source {
    const HALF: Half;

    fn arm_state(&mut self) -> &mut ArmState;

    /// Drops this half's readiness descriptor, and forgets the interest that was armed.
    fn reset_readiness(&mut self) {
        *self.arm_state() = ArmState::default();
    }

    fn readiness_fd(&mut self) -> Result<&Arc<ReadinessFd>> {
        let readiness_fd = &mut self.arm_state().readiness_fd;
        match readiness_fd {
            Some(readiness_fd) => Ok(readiness_fd),
            None => Ok(readiness_fd.insert(ReadinessFd::new()?)),
        }
    }

    /// Makes the readiness descriptor readable once something of `interest` is ready. Returns what is
    /// ready now.
    fn arm(&mut self, interest: Interest) -> Result<Interest> {
        let readiness_fd = self.readiness_fd()?.clone();
        self.arm_state().interest = interest;
        let mut parking = Parking::new(readiness_fd.fresh_waker(Self::HALF));
        let ready = self.park(interest, &mut parking);
        readiness_fd.update(Self::HALF, parking.fds, !ready.is_empty())?;
        Ok(ready)
    }

    /// Arms for `event` after a call has found no message or no room. So, as on a socket, a `try_` call
    /// that would block is enough to be woken later. A receiver that was armed for urgent messages alone
    /// stays that way.
    #[inline]
    fn rearm(&mut self, event: Interest) {
        if self.arm_state().readiness_fd.is_some() {
            let armed = self.arm_state().interest;
            let is_urgent_only =
                armed & Interest::RECEIVING == Interest::URGENT && Self::HALF == Half::Receive;
            // An error leaves the readiness descriptor readable, and the user's own `arm` reports it.
            let _ = self.arm(if is_urgent_only { armed } else { armed | event });
        }
    }

    /// Wakes the user's event loop if it has armed this half, so that the loop arms it again.
    fn wake_event_loop(&mut self) {
        let own_events = match Self::HALF {
            Half::Send => Interest::SENDING,
            Half::Receive => Interest::RECEIVING,
        };
        if let ArmState { readiness_fd: Some(readiness_fd), interest } = self.arm_state()
            && !(*interest & own_events).is_empty()
        {
            readiness_fd.wake(Self::HALF);
        }
    }
}
