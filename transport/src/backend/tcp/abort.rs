//! Sending an abort's reason. Its frame goes behind all that is queued, so it never splits another.

use std::time::{Duration, Instant};

use rustix::net::{self, Shutdown};

use super::driver::Tcp;
use super::frames::{abort_frame, stop_number};
use super::write_queue::Piece;
use crate::sys::linux::socket;
use crate::sys::lock;

/// The longest that the reset waits for the reason to leave. A peer that is reading empties a full socket in
/// a small part of that.
const MAX_WAIT: Duration = Duration::from_millis(100);
/// No file descriptor reports that bytes have left, so that is checked this often.
const CHECK_INTERVAL: Duration = Duration::from_millis(1);

impl Tcp {
    pub(super) fn queue_abort_reason(&self, reason: &[u8]) {
        let mut write_queue = lock(&self.write_queue);
        if !write_queue.has_frames {
            return;
        }
        let frame = abort_frame(stop_number(&self.our_stop_frame), reason);
        // The connection has failed already.
        let _ = write_queue.send(&self.socket, frame.into_iter().map(Piece::ControlFrame));
        self.reason_deadline.get_or_init(|| Instant::now() + MAX_WAIT);
    }

    /// Goes on writing a reason that a reset would drop. Returns when to call again, or `None` if the reset may
    /// follow.
    pub(super) fn wait_for_abort_reason(&self) -> Option<Instant> {
        let now = Instant::now();
        self.reason_deadline.get().filter(|&&deadline| now < deadline)?;
        let mut write_queue = lock(&self.write_queue);
        write_queue.write(&self.socket).ok()?;
        if write_queue.is_empty() && socket::unsent(&self.socket.fd) == 0 {
            return None;
        }
        // This wakes this end's own waiters, which need not wait for the reason.
        net::shutdown(&self.socket.fd, Shutdown::Read).ok()?;
        Some(now + CHECK_INTERVAL)
    }
}
