//! The state that both halves of one end share, and its `Driver`.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, OnceLock};
use std::time::Instant;

use rustix::io::Errno;
use rustix::net::{self, Shutdown, sockopt};

use super::burst::SendingThread;
use super::channel::Channel;
use super::frames::ControlFrame;
use super::socket::TcpSocket;
use super::write_queue::WriteQueue;
use crate::backend::{Driver, ExitProgress};
use crate::background::{TaskStatus, next_tick};
use crate::error::{Error, ErrorKind, Result};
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
    /// How long the reset may wait after an abort.
    pub(super) reset_deadline: OnceLock<Instant>,
}

impl Tcp {
    /// The bytes of the socket's stream that the peer has acknowledged.
    fn progress(&self, write_queue: &WriteQueue, unacknowledged: u64) -> u64 {
        let written = self.socket.channel.socket_bytes_written();
        written.unwrap_or(write_queue.written_bytes).wrapping_sub(unacknowledged)
    }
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
        let is_queued = lock(&self.write_queue).write_in_background(&self.socket);
        if is_queued || self.socket.channel.write_own_output() {
            events |= WRITABLE;
        }
        // Pairs with the release store in `TcpRecv::stop`.
        if self.has_stopped.load(Ordering::Acquire) {
            self.socket.discard_input();
            events |= READABLE;
        } else {
            self.socket.search_for_stop_if_due();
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
        (unacknowledged > 0 || !write_queue.is_empty())
            .then(|| self.progress(&write_queue, unacknowledged))
    }

    fn transmit_deferred(&self) -> Result<()> {
        lock(&self.write_queue).write_deferred(&self.socket)
    }

    fn exit_progress(&self) -> Option<ExitProgress> {
        let mut write_queue = lock(&self.write_queue);
        let stream_len = write_queue.prepare_for_exit(&self.socket);
        let fd = &self.socket.fd;
        let written = write_queue.written_bytes;
        // Under TLS the kernel counts more bytes than the plaintext has, which errs on the side of waiting.
        let unacknowledged = socket::unacknowledged(fd) as u64;
        // Input that is unread at the exit, or comes after it, resets the connection. That drops the bytes
        // that the kernel has.
        let needs_process = written < stream_len || fd.unread_len() > 0;
        let delivered = if needs_process {
            written.saturating_sub(unacknowledged)
        } else {
            written.saturating_sub(socket::unsent(fd) as u64)
        };
        let progress = self.progress(&write_queue, unacknowledged);
        (delivered < stream_len).then_some(ExitProgress { progress, needs_process })
    }

    fn send_abort_reason(&self, reason: &[u8]) {
        self.queue_abort_reason(reason);
    }

    fn shut_down(&self, _: &mut WaitSet) -> TaskStatus {
        if let Some(next_check) = self.delay_reset() {
            return TaskStatus::Wait(Some(next_check));
        }
        // These fail only if the peer is gone already.
        match self.socket.common.fault().map(Error::kind) {
            None => self.socket.channel.close(),
            Some(ErrorKind::PeerLost) => {}
            // A reset reaches the peer even through a full window.
            Some(_) => _ = net::connect_unspec(&self.socket.fd),
        }
        // A shutdown keeps the received bytes readable, and wakes this end's own waiters.
        let _ = net::shutdown(&self.socket.fd, Shutdown::Both);
        lock(&self.write_queue).abandon(&self.socket);
        TaskStatus::Done
    }

    fn fill_stats(&self, stats: &mut Stats) {
        let write_queue = lock(&self.write_queue);
        stats.doorbells = write_queue.write_calls;
        stats.backlog_bytes =
            (write_queue.queued_frame_bytes() + socket::unacknowledged(&self.socket.fd)) as u64;
        stats.ring_bytes =
            2 * (self.socket.common.params.ring_size + rustix::param::page_size()) as u64;
    }
}
