//! The bytes that wait to be written to the socket.
//!
//! Invariant: whatever the kernel has not taken stays queued in order. While anything is queued,
//! the background thread or the sleeping sender watches the socket, or the `FlushTimer` is set.

use std::collections::VecDeque;
use std::ops::Range;
use std::task::Waker;
use std::time::{Duration, Instant};

use ringway_ring::FRAME_ALIGN;
use rustix::io::Errno;
use smallvec::SmallVec;

use super::channel::is_temporary;
use super::frames::ControlFrame;
use super::socket::TcpSocket;
use crate::backend::CommonState;
use crate::backend::coalesce::FlushTimer;
use crate::backend::in_flight::InFlight;
use crate::error::Result;
use crate::sys::linux::gather::IoVec;
use crate::sys::linux::pages::Pages;
use crate::sys::linux::socket::unacknowledged;

/// The most pieces in one write. A socket's buffer is full before more would help.
const PIECES_PER_WRITE: usize = 32;

/// Deferred frames are written once they have this many bytes. The system call then costs little beside the
/// kernel's copy.
const MAX_DEFERRED_BYTES: usize = 64 << 10;

/// A send writes the deferred frames if the first has waited this long.
const MAX_DEFERRED_AGE: Duration = Duration::from_micros(50);

/// The frames that are queued although the socket may have room.
#[derive(Clone, Copy)]
struct Deferred {
    since: Instant,
    bytes: usize,
}

/// A contiguous part of the outgoing stream.
pub(super) enum Piece {
    /// Bytes of the ring, and the position after them.
    Frames(Range<usize>, u64),
    /// The in-flight buffer in this slot.
    Payload(u8),
    /// This many zeros.
    Padding(usize),
    ControlFrame(ControlFrame),
}

impl Piece {
    fn bytes<'a>(&'a self, ring: &'a Pages, in_flight: &'a InFlight) -> IoVec<'a> {
        match self {
            Self::Frames(range, _) => IoVec::from_pages(ring, range.clone()),
            Self::Payload(slot) => IoVec::from_slice(in_flight.bytes_of(*slot)),
            Self::Padding(len) => IoVec::from_slice(&[0; FRAME_ALIGN][..*len]),
            Self::ControlFrame(frame) => IoVec::from_slice(frame),
        }
    }
}

pub(super) struct WriteQueue {
    /// The send ring, which `Tx` owns. Only the channel reads it through this.
    ring: Pages,
    pieces: VecDeque<Piece>,
    /// `Some` if all of `pieces` are deferred. Otherwise none is.
    deferred: Option<Deferred>,
    pub(super) flush_timer: FlushTimer,
    /// The length of the stream when the process began to exit.
    len_at_exit: Option<u64>,
    /// How many bytes of the first piece the kernel has taken.
    front_written: usize,
    /// The ring position before which the kernel has taken every frame.
    pub(super) written_position: u64,
    /// The background thread watches the socket, or has been asked to.
    is_watched: bool,
    /// The sender sleeps on the socket inside a blocking call, and writes the queue itself. If the
    /// background thread filled the socket first, the sender would stay asleep although the queue
    /// had made room.
    pub(super) is_sender_blocked: bool,
    /// Wakes a sleeping sender when another thread has written for it: the background thread does
    /// so for an event loop, and so does any thread that asks the pool for its buffers. Whoever
    /// completes a piece takes the waker and calls it.
    pub(super) sender_waker: Option<Waker>,
    /// The background task has stopped checking the peer's liveness, until the next write.
    is_idle: bool,
    /// `written_bytes` at the last `check_idle`.
    written_at_idle_check: u64,
    pub(super) written_bytes: u64,
    pub(super) write_calls: u64,
    /// False once the end has turned to one-sided access, whose peer would take a frame for a record.
    pub(super) has_frames: bool,
}

impl WriteQueue {
    pub(super) fn new(ring: Pages, common: &CommonState) -> Self {
        Self {
            ring,
            pieces: VecDeque::new(),
            deferred: None,
            flush_timer: FlushTimer::new(common),
            len_at_exit: None,
            front_written: 0,
            written_position: 0,
            is_watched: false,
            is_sender_blocked: false,
            sender_waker: None,
            is_idle: false,
            written_at_idle_check: 0,
            written_bytes: 0,
            write_calls: 0,
            has_frames: true,
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.pieces.is_empty()
    }

    /// The bytes of the ring that are queued.
    pub(super) fn queued_frame_bytes(&self) -> usize {
        let lens = self.pieces.iter().map(|piece| match piece {
            Piece::Frames(range, _) => range.len(),
            _ => 0,
        });
        lens.sum()
    }

    /// Queues pieces, and writes unless the socket is known to be full.
    pub(super) fn send(
        &mut self,
        socket: &TcpSocket,
        pieces: impl IntoIterator<Item = Piece>,
    ) -> Result<()> {
        let is_socket_full = self.is_socket_full();
        for piece in pieces {
            self.push(piece);
        }
        if self.is_idle {
            return self.write_after_idleness(socket);
        }
        if !is_socket_full {
            self.write(socket)?;
        }
        self.hand_to_background(socket);
        Ok(())
    }

    #[inline]
    fn is_socket_full(&self) -> bool {
        !self.is_empty() && self.deferred.is_none()
    }

    #[inline]
    fn push(&mut self, piece: Piece) {
        match (self.pieces.back_mut(), piece) {
            (Some(Piece::Frames(last, last_position)), Piece::Frames(next, next_position))
                if last.end == next.start =>
            {
                last.end = next.end;
                *last_position = next_position;
            }
            (_, piece) => self.pieces.push_back(piece),
        }
    }

    /// Queues frames that end at `position` without writing them. Returns false, and queues nothing, if
    /// it is time to write.
    #[inline]
    pub(super) fn try_defer(
        &mut self,
        socket: &TcpSocket,
        frames: Range<usize>,
        position: u64,
        now: Instant,
        delay_factor: u32,
    ) -> bool {
        self.flush_timer.set_delay_factor(delay_factor);
        let Deferred { since, bytes } = self.deferred.unwrap_or(Deferred { since: now, bytes: 0 });
        let bytes = bytes + frames.len();
        let is_due = bytes >= MAX_DEFERRED_BYTES || now > since + MAX_DEFERRED_AGE * delay_factor;
        if is_due || self.is_socket_full() || !self.flush_timer.start(&socket.common) {
            return false;
        }
        self.flush_timer.postpone(&socket.common, now);
        self.deferred = Some(Deferred { since, bytes });
        self.push(Piece::Frames(frames, position));
        true
    }

    pub(super) fn write_deferred(&mut self, socket: &TcpSocket) -> Result<()> {
        if self.deferred.is_some() { self.send(socket, []) } else { Ok(()) }
    }

    /// Writes what is deferred, and defers no more. Returns the length that the stream had at the first call.
    pub(super) fn prepare_for_exit(&mut self, socket: &TcpSocket) -> u64 {
        self.flush_timer.disable();
        // A failure is recorded in `common`.
        let _ = self.write_deferred(socket);
        *self.len_at_exit.get_or_insert_with(|| {
            let in_flight = socket.common.in_flight();
            let lens = self.pieces.iter().map(|piece| piece.bytes(&self.ring, &in_flight).len());
            self.written_bytes + (lens.sum::<usize>() - self.front_written) as u64
        })
    }

    /// Writes what is deferred, and withdraws an earlier sleep. Returns whether anything is still queued.
    pub(super) fn prepare_to_sleep(&mut self, socket: &TcpSocket) -> bool {
        self.sender_waker = None;
        // A failure is recorded in `common`.
        let _ = self.write_deferred(socket);
        self.is_sender_blocked = false;
        !self.is_empty()
    }

    /// Returns true if nothing has been written since the last call, and the peer has acknowledged all. The
    /// kernel's keep-alive then watches the peer, and the next write schedules the background task.
    pub(super) fn check_idle(&mut self, socket: &TcpSocket) -> bool {
        let has_written = self.written_bytes != self.written_at_idle_check;
        self.written_at_idle_check = self.written_bytes;
        self.is_idle = !has_written && self.is_empty() && unacknowledged(&socket.fd) == 0;
        self.is_idle
    }

    /// Nobody has looked for the peer's stop frame while the connection was idle, so this does.
    #[cold]
    fn write_after_idleness(&mut self, socket: &TcpSocket) -> Result<()> {
        self.is_idle = false;
        socket.search_for_stop_if_due();
        let has_peer_stopped = socket.common.has_peer_stopped();
        let written = self.write(socket);
        socket.common.task_handle.schedule();
        if has_peer_stopped { Err(socket.common.send_error()) } else { written }
    }

    /// Leaves what is queued to the background thread.
    pub(super) fn hand_to_background(&mut self, socket: &TcpSocket) {
        self.is_sender_blocked = false;
        if self.is_socket_full() && !self.is_watched {
            self.is_watched = true;
            socket.common.task_handle.schedule();
        }
    }

    /// Writes on the background thread, unless the sender is blocked and writes for itself. Returns
    /// whether the background thread must go on watching the socket.
    pub(super) fn write_in_background(&mut self, socket: &TcpSocket) -> bool {
        self.flush_timer.reset();
        self.is_watched = if self.is_sender_blocked {
            false
        } else {
            let result = self.write(socket);
            result.is_ok() && !self.is_empty()
        };
        self.is_watched
    }

    /// Writes until the socket is full or the queue is empty.
    pub(super) fn write(&mut self, socket: &TcpSocket) -> Result<()> {
        self.deferred = None;
        while !self.is_empty() {
            let mut in_flight = socket.common.in_flight();
            let pieces = self.pieces.iter().take(PIECES_PER_WRITE);
            let mut parts: SmallVec<[_; PIECES_PER_WRITE]> =
                pieces.map(|piece| piece.bytes(&self.ring, &in_flight)).collect();
            parts[0].advance(self.front_written);
            let offered: usize = parts.iter().map(|part| part.len()).sum();
            let sent = socket.channel.write(&parts);
            drop(parts);
            let Some(sent) = check_write(socket, sent)? else { break };
            self.advance(sent, &mut in_flight);
            if sent < offered {
                break;
            }
        }
        Ok(())
    }

    /// Writes `parts` behind all that is queued, and returns how many of their bytes the socket has taken.
    pub(super) fn write_unframed(
        &mut self,
        socket: &TcpSocket,
        parts: &[IoVec<'_>],
    ) -> Result<usize> {
        self.write(socket)?;
        if !self.is_empty() {
            return Ok(0);
        }
        if std::mem::take(&mut self.is_idle) {
            socket.common.task_handle.schedule();
        }
        let sent = check_write(socket, socket.channel.write(parts))?.unwrap_or(0);
        self.written_bytes += sent as u64;
        Ok(sent)
    }

    /// Records a write of `sent` bytes, and removes the pieces that are now complete.
    fn advance(&mut self, sent: usize, in_flight: &mut InFlight) {
        self.write_calls += 1;
        self.written_bytes += sent as u64;
        self.front_written += sent;
        while let Some(piece) = self.pieces.front() {
            let Some(excess) =
                self.front_written.checked_sub(piece.bytes(&self.ring, in_flight).len())
            else {
                return;
            };
            match *piece {
                Piece::Frames(_, position) => self.written_position = position,
                Piece::Payload(slot) => _ = in_flight.release(1 << slot),
                Piece::Padding(_) | Piece::ControlFrame(_) => {}
            }
            self.front_written = excess;
            self.pieces.pop_front();
            if let Some(waker) = self.sender_waker.take() {
                waker.wake();
            }
        }
    }

    /// Drops everything that is queued, and releases the in-flight buffers.
    pub(super) fn abandon(&mut self, socket: &TcpSocket) {
        self.pieces.clear();
        self.deferred = None;
        self.front_written = 0;
        socket.common.in_flight().release_from(0);
    }
}

/// The bytes that a write has taken, or `None` if it must be repeated. An error has failed the connection.
#[inline]
fn check_write(socket: &TcpSocket, result: Result<usize, Errno>) -> Result<Option<usize>> {
    match result {
        Ok(sent) => Ok(Some(sent)),
        Err(cause) if is_temporary(cause) => Ok(None),
        Err(cause) => Err(socket.fail_peer_lost(Some(cause))),
    }
}
