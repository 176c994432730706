//! An endpoint's calls that send and receive notices.

use std::time::Duration;

use super::{Endpoint, no_room};
use crate::conn::{Interest, TryRecv};
use crate::error::Result;
use crate::timeout::Timeout;

impl Endpoint {
    /// Sends a notice of up to 1 MiB. It arrives once and in order, after every transfer that this endpoint has
    /// started before it has taken effect. It blocks only while the peer has about 4 MiB of notices unread,
    /// counting 64 bytes more for each.
    ///
    /// # Errors
    /// [`TooLarge`](crate::ErrorKind::TooLarge), [`Closed`](crate::ErrorKind::Closed) if the peer has closed, or whatever has
    /// ended the connection.
    pub fn notify(&self, notice: &[u8]) -> Result<()> {
        self.notify_within(notice, Timeout::Never)
    }

    /// Like [`notify`](Self::notify), but never blocks.
    ///
    /// # Errors
    /// As for `notify`, and [`Full`](crate::ErrorKind::Full).
    pub fn try_notify(&self, notice: &[u8]) -> Result<()> {
        self.notify_within(notice, Timeout::Zero)
    }

    /// Like [`notify`](Self::notify), but blocks for at most `timeout`.
    ///
    /// # Errors
    /// As for `notify`, and [`TimedOut`](crate::ErrorKind::TimedOut), after which nothing has been sent.
    pub fn notify_timeout(&self, notice: &[u8], timeout: Duration) -> Result<()> {
        self.notify_within(notice, Timeout::After(timeout))
    }

    fn notify_within(&self, notice: &[u8], mut timeout: Timeout) -> Result<()> {
        let sent =
            self.shared.wait(&mut timeout, Interest::WRITABLE, |engine| engine.notify(notice));
        sent?.ok_or_else(|| no_room(timeout))
    }

    /// Blocks for the peer's next notice. `None` means that the peer has closed, and all have been received.
    ///
    /// # Errors
    /// [`PeerLost`](crate::ErrorKind::PeerLost), or whatever else has ended the connection, after the notices that
    /// came before it.
    pub fn recv_notice(&self) -> Result<Option<Vec<u8>>> {
        self.recv_notice_within(Timeout::Never)?.or_timed_out()
    }

    /// Like [`recv_notice`](Self::recv_notice), but never blocks.
    ///
    /// # Errors
    /// As for `recv_notice`.
    pub fn try_recv_notice(&self) -> Result<TryRecv<Vec<u8>>> {
        self.recv_notice_within(Timeout::Zero)
    }

    /// Like [`recv_notice`](Self::recv_notice), but blocks for at most `timeout`.
    ///
    /// # Errors
    /// As for `recv_notice`, and [`TimedOut`](crate::ErrorKind::TimedOut).
    pub fn recv_notice_timeout(&self, timeout: Duration) -> Result<Option<Vec<u8>>> {
        self.recv_notice_within(Timeout::After(timeout))?.or_timed_out()
    }

    fn recv_notice_within(&self, mut timeout: Timeout) -> Result<TryRecv<Vec<u8>>> {
        let found = self.shared.wait(&mut timeout, Interest::READABLE, |engine| {
            Ok(Some(engine.recv_notice()?).filter(|found| *found != TryRecv::Empty))
        });
        Ok(found?.unwrap_or(TryRecv::Empty))
    }
}
