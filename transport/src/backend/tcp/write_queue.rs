//! What waits to be written. Invariant: whatever the kernel has not taken stays queued in order, and the
//! background thread or the sleeping sender is watching the socket for as long as anything is.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use ringway_ring::FRAME_ALIGN;
use rustix::io::Errno;
use smallvec::SmallVec;

use super::frames::Signoff;
use super::socket::TcpSocket;
use crate::backend::in_flight::InFlight;
use crate::error::Result;
use crate::sys::linux::gather::{self, IoVec};
use crate::sys::linux::pages::Pages;
use crate::sys::linux::poll::EventFd;

/// Pieces in one write. A socket's buffer is full before more would help.
const PIECES_PER_WRITE: usize = 32;

pub(super) enum Piece {
    /// Bytes of the ring, and the position after them.
    Frames(Range<usize>, u64),
    /// The loan in this slot.
    Payload(u8),
    Padding(usize),
    Signoff(Signoff),
}

impl Piece {
    fn bytes<'a>(&'a self, ring: &'a Pages, in_flight: &'a InFlight) -> IoVec<'a> {
        match self {
            Self::Frames(range, _) => IoVec::from_pages(ring, range.clone()),
            Self::Payload(slot) => IoVec::from_slice(in_flight.bytes_of(*slot)),
            Self::Padding(len) => IoVec::from_slice(&[0; FRAME_ALIGN][..*len]),
            Self::Signoff(frame) => IoVec::from_slice(frame),
        }
    }
}

pub(super) struct Outbox {
    /// The send ring, which `Tx` owns. Only the kernel reads it through this.
    ring: Pages,
    pub(super) queue: VecDeque<Piece>,
    /// The bytes of the first piece that the kernel has.
    started: usize,
    /// The ring position before which the kernel has everything.
    pub(super) freed: u64,
    /// The background thread watches the socket, or has been asked to.
    watched: bool,
    /// The sender sleeps on the socket inside a call, and writes for itself. If the background thread
    /// filled the socket first, the sender would sleep on although it had room.
    pub(super) attended: bool,
    /// Others can still write for a sleeper: the background thread for an event loop, and any thread
    /// that asks the pool for its buffers. So whoever writes raises this, once for each arming. It is
    /// made on first need.
    pub(super) signal: Option<Arc<EventFd>>,
    pub(super) awaited: bool,
    pub(super) written: u64,
    pub(super) writes: u64,
}

impl Outbox {
    pub(super) fn new(ring: Pages) -> Self {
        let queue = VecDeque::new();
        Self {
            ring,
            queue,
            started: 0,
            freed: 0,
            watched: false,
            attended: false,
            signal: None,
            awaited: false,
            written: 0,
            writes: 0,
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    /// Queues pieces, and writes unless the socket is known to be full.
    pub(super) fn send(
        &mut self,
        socket: &TcpSocket,
        pieces: impl IntoIterator<Item = Piece>,
    ) -> Result<()> {
        let full = !self.is_empty();
        for piece in pieces {
            match (self.queue.back_mut(), piece) {
                (Some(Piece::Frames(last, end)), Piece::Frames(next, at))
                    if last.end == next.start =>
                {
                    (last.end, *end) = (next.end, at);
                }
                (_, piece) => self.queue.push_back(piece),
            }
        }
        if !full {
            self.write(socket)?;
        }
        self.hand_on(socket);
        Ok(())
    }

    /// Leaves what is queued to the background thread.
    pub(super) fn hand_on(&mut self, socket: &TcpSocket) {
        self.attended = false;
        if !self.is_empty() && !std::mem::replace(&mut self.watched, true) {
            socket.common.task_handle.schedule();
        }
    }

    /// Returns whether the background thread must go on watching.
    pub(super) fn write_in_background(&mut self, socket: &TcpSocket) -> bool {
        self.watched = !self.attended && self.write(socket).is_ok() && !self.is_empty();
        self.watched
    }

    /// Writes until the socket is full or the queue is empty.
    pub(super) fn write(&mut self, socket: &TcpSocket) -> Result<()> {
        while !self.is_empty() {
            let mut in_flight = socket.common.in_flight();
            let pieces = self.queue.iter().take(PIECES_PER_WRITE);
            let mut parts: SmallVec<[_; PIECES_PER_WRITE]> =
                pieces.map(|piece| piece.bytes(&self.ring, &in_flight)).collect();
            parts[0].advance(self.started);
            let offered: usize = parts.iter().map(|part| part.len()).sum();
            let sent = gather::send(&socket.fd, &parts);
            drop(parts);
            match sent {
                Ok(sent) => {
                    self.advance(sent, &mut in_flight);
                    if sent < offered {
                        break;
                    }
                }
                // A lack of kernel memory passes, and has taken no byte.
                Err(Errno::AGAIN | Errno::NOMEM | Errno::NOBUFS) => break,
                Err(cause) => return Err(socket.fail_peer_lost(Some(cause))),
            }
        }
        Ok(())
    }

    fn advance(&mut self, sent: usize, in_flight: &mut InFlight) {
        self.writes += 1;
        self.written += sent as u64;
        self.started += sent;
        while let Some(piece) = self.queue.front() {
            let Some(over) = self.started.checked_sub(piece.bytes(&self.ring, in_flight).len())
            else {
                return;
            };
            match *piece {
                Piece::Frames(_, position) => self.freed = position,
                Piece::Payload(slot) => _ = in_flight.release(1 << slot),
                Piece::Padding(_) | Piece::Signoff(_) => {}
            }
            self.started = over;
            self.queue.pop_front();
            if std::mem::take(&mut self.awaited) {
                self.signal.iter().for_each(|signal| signal.raise());
            }
        }
    }

    pub(super) fn abandon(&mut self, socket: &TcpSocket) {
        self.queue.clear();
        self.started = 0;
        socket.common.in_flight().release_from(0);
    }
}
