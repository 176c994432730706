//! Holding back an abort's reset, which drops all that the kernel has not transmitted. Congestion control may
//! delay even a few small messages on an idle connection.
//!
//! The frame with an abort's reason goes behind all that is queued, so it never splits another.

use std::time::{Duration, Instant};

use rustix::net::{self, Shutdown};

use super::driver::Tcp;
use super::frames::{abort_frame, stop_number};
use super::write_queue::Piece;
use crate::error::ErrorKind;
use crate::sys::linux::socket;
use crate::sys::lock;

/// The longest that the reset waits for the last bytes to leave. A peer that is reading empties a full socket in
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
        self.reset_deadline.get_or_init(|| Instant::now() + MAX_WAIT);
    }

    /// After an abort, goes on writing its reason, and lets the kernel transmit. Returns when to call again, or
    /// `None` if the reset may follow.
    pub(super) fn delay_reset(&self) -> Option<Instant> {
        self.socket.common.fault().filter(|fault| fault.kind() == ErrorKind::Aborted)?;
        let now = Instant::now();
        let mut write_queue = lock(&self.write_queue);
        // With a full socket and no reason to send, waiting would only keep the peer from learning of the abort.
        let wait = if write_queue.is_empty() { MAX_WAIT } else { Duration::ZERO };
        if *self.reset_deadline.get_or_init(|| now + wait) <= now {
            return None;
        }
        write_queue.write(&self.socket).ok()?;
        if write_queue.is_empty() && socket::unsent(&self.socket.fd) == 0 {
            return None;
        }
        // This wakes this end's own waiters, which need not wait for the reset.
        net::shutdown(&self.socket.fd, Shutdown::Read).ok()?;
        Some(now + CHECK_INTERVAL)
    }
}
