//! An endpoint's calls that end it, and its drop.

use std::time::Duration;

use super::Endpoint;
use crate::background::ExitHold;
use crate::conn::Interest;
use crate::error::{Error, ErrorKind, Result};
use crate::rma::thread::{LINGER_CHECK_PERIOD, Stall};
use crate::sys::linux::poll::remaining;
use crate::timeout::Timeout;

impl Endpoint {
    /// Revokes all grants, discards unread notices, and blocks until the transfers of both ends have completed
    /// and the peer has all our notices. The peer's later calls give [`Closed`](ErrorKind::Closed).
    ///
    /// # Errors
    /// [`Undelivered`](ErrorKind::Undelivered) if the peer makes no progress for the
    /// [linger](crate::Config::linger) time, which aborts the connection, or whatever else has ended it.
    pub fn close(self) -> Result<()> {
        self.close_within(Timeout::Never)
    }

    /// Like [`close`](Self::close), but gives up after `timeout` even if the peer is making progress.
    ///
    /// # Errors
    /// As for `close`.
    pub fn close_timeout(self, timeout: Duration) -> Result<()> {
        self.close_within(Timeout::After(timeout))
    }

    fn close_within(self, mut timeout: Timeout) -> Result<()> {
        let mut stall = Stall::default();
        while let Some(period) = self.advance_close(&mut timeout, &mut stall)? {
            let slice = &mut Timeout::After(period);
            self.shared.wait(slice, Interest::NONE, |engine| engine.close_outcome())?;
        }
        Ok(())
    }

    /// One check of a close that somebody waits for. Returns when to check again at the latest, or `None` if
    /// the endpoint has closed.
    pub(crate) fn advance_close(
        &self,
        timeout: &mut Timeout,
        stall: &mut Stall,
    ) -> Result<Option<Duration>> {
        self.shared.call(|engine| {
            engine.begin_close();
            let stalled_for = stall.update(engine.counters.steps);
            // The peer has to answer, so not even a linger time of zero gives up at once.
            if stalled_for >= self.linger.max(LINGER_CHECK_PERIOD) || timeout.has_expired() {
                let text = format!(
                    "closed with no answer from the peer, which has made no progress for \
                     {stalled_for:.1?} (Config::linger is {:?})",
                    self.linger
                );
                engine.fail(Error::new(ErrorKind::Undelivered, text));
            }
            let left = remaining(timeout.deadline());
            let period = left.map_or(LINGER_CHECK_PERIOD, |left| left.min(LINGER_CHECK_PERIOD));
            Ok(engine.close_outcome()?.is_none().then_some(period))
        })
    }

    /// Ends the connection at once, without blocking. Transfers in flight fail at both ends. Their bytes, and
    /// those of grants, stay held for as long as the peer or a device could touch them.
    pub fn abort(self) {
        // It fails only in a forked child, where the endpoint is the parent's.
        let _ = self.shared.call(|engine| {
            engine.abort();
            Ok(())
        });
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        // In a forked child the endpoint is the parent's.
        let Ok(mut state) = self.shared.lock() else { return };
        if std::thread::panicking() {
            state.engine.abort();
        }
        state.engine.begin_close();
        if matches!(state.engine.close_outcome(), Ok(None)) {
            state.exit_hold = Some(ExitHold::new(&self.task_handle));
        }
        state.park();
        self.shared.sleep.eventfd.raise();
    }
}
