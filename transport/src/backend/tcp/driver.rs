//! The state that both halves of one end share, and its `Driver`.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use rustix::io::Errno;
use rustix::net::{self, Shutdown, sockopt};

use super::burst::SendingThread;
use super::frames::ControlFrame;
use super::input::unread_len;
use super::socket::TcpSocket;
use super::write_queue::WriteQueue;
use crate::backend::{Driver, ExitProgress};
use crate::background::{TaskStatus, next_tick};
use crate::error::{ErrorKind, Result};
use crate::stats::Stats;
use crate::sys::linux::poll::{HUNG_UP, READABLE, WRITABLE, WaitSet, is_ready};
use crate::sys::linux::socket;
use crate::sys::lock;

pub(super) struct Tcp {
    pub(super) socket: TcpSocket,
    pub(super) write_queue: Mutex<WriteQueue>,
    pub(super) sending_thread: SendingThread,
    pub(super) our_stop_frame: ControlFrame,
    /// This end's receiver has stopped, so the background thread discards input.
    pub(super) has_stopped: AtomicBool,
}

impl Driver for Tcp {
    fn release_completed(&self) {
        // A failure is recorded in `common`. If deferred frames do not all fit in the socket, their timer
        // still runs the background task.
        let _ = lock(&self.write_queue).write(&self.socket);
    }

    fn run_background(&self, waits: &mut WaitSet) -> Option<Instant> {
        let mut events = HUNG_UP;
        // This comes first, since the peer may be waiting for deferred frames.
        if lock(&self.write_queue).write_in_background(&self.socket) {
            events |= WRITABLE;
        }
        // Pairs with the release store in `TcpRecv::stop`.
        if self.has_stopped.load(Ordering::Acquire) {
            self.socket.discard_input();
            events |= READABLE;
        } else {
            let input = lock(&self.socket.input);
            if input.may_search() {
                self.socket.search_for_stop(input);
            }
        }
        let liveness = self.socket.common.liveness;
        if is_ready(&self.socket.fd, HUNG_UP) {
            self.socket
                .fail_peer_lost(sockopt::socket_error(&self.socket.fd).ok().and_then(Result::err));
        } else if socket::silence(&self.socket.fd).is_some_and(|time| time > liveness * 7 / 10) {
            // Keep-alive covers only an idle socket, and `TCP_USER_TIMEOUT` would also disconnect a
            // peer that is alive but not reading.
            self.socket.fail_peer_lost(Some(Errno::TIMEDOUT));
        }
        waits.add(self.socket.fd.clone(), events);
        let is_idle = lock(&self.write_queue).check_idle(&self.socket);
        if is_idle { None } else { next_tick(liveness / 8) }
    }

    fn delivery_progress(&self) -> Option<u64> {
        let write_queue = lock(&self.write_queue);
        let unacknowledged = socket::unacknowledged(&self.socket.fd) as u64;
        let acknowledged = write_queue.written_bytes.wrapping_sub(unacknowledged);
        (unacknowledged > 0 || !write_queue.is_empty()).then_some(acknowledged)
    }

    fn transmit_deferred(&self) -> Result<()> {
        lock(&self.write_queue).write_deferred(&self.socket)
    }

    fn exit_progress(&self) -> Option<ExitProgress> {
        let mut write_queue = lock(&self.write_queue);
        let stream_len = write_queue.prepare_for_exit(&self.socket);
        let fd = &self.socket.fd;
        let written = write_queue.written_bytes;
        let acknowledged = written.saturating_sub(socket::unacknowledged(fd) as u64);
        // Input that is unread at the exit, or comes after it, resets the connection. That drops the bytes
        // that the kernel has.
        let needs_process = written < stream_len || unread_len(fd) > 0;
        let delivered = if needs_process {
            acknowledged
        } else {
            written.saturating_sub(socket::unsent(fd) as u64)
        };
        (delivered < stream_len).then_some(ExitProgress { progress: acknowledged, needs_process })
    }

    fn shut_down(&self, _: &mut WaitSet) -> TaskStatus {
        // These fail only if the peer is gone already.
        if self.socket.common.fault().is_some_and(|fault| fault.kind() != ErrorKind::PeerLost) {
            // A reset reaches the peer even through a full window.
            let _ = net::connect_unspec(&self.socket.fd);
        }
        // A shutdown keeps the received bytes readable, and wakes this end's own waiters.
        let _ = net::shutdown(&self.socket.fd, Shutdown::Both);
        lock(&self.write_queue).abandon(&self.socket);
        TaskStatus::Done
    }

    fn fill_stats(&self, stats: &mut Stats) {
        stats.doorbells = lock(&self.write_queue).write_calls;
        stats.ring_bytes =
            2 * (self.socket.common.params.ring_size + rustix::param::page_size()) as u64;
    }
}
