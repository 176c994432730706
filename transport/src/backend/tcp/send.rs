//! The sending half. Invariant: whatever the kernel has not taken stays queued in order, and the
//! background thread or the sleeping sender is watching the socket for as long as anything is.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use ringway_ring::{FRAME_ALIGN, Kind, Sleep, Space, WakeOn, Writer};
use rustix::io::Errno;
use smallvec::SmallVec;

use super::{Signoff, Tcp, padding, signoff};
use crate::backend::in_flight::InFlight;
use crate::backend::{SendBackend, Sleeper};
use crate::error::Result;
use crate::pool::{MrRef, Payload};
use crate::sys::linux::gather::{self, IoVec};
use crate::sys::linux::pages::{Pages, SendRing};
use crate::sys::linux::poll::{EventFd, HUNG_UP, READABLE, WRITABLE, WaitSet};
use crate::sys::linux::socket;
use crate::sys::lock;
use crate::wire::descriptor::PayloadAddress;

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
    queue: VecDeque<Piece>,
    /// The bytes of the first piece that the kernel has.
    started: usize,
    /// The ring position before which the kernel has everything.
    freed: u64,
    /// The background thread watches the socket, or has been asked to.
    watched: bool,
    /// The sender sleeps on the socket inside a call, and writes for itself. If the background thread
    /// filled the socket first, the sender would sleep on although it had room.
    attended: bool,
    /// Others can still write for a sleeper: the background thread for an event loop, and any thread
    /// that asks the pool for its buffers. So whoever writes raises this, once for each arming. It is
    /// made on first need.
    signal: Option<Arc<EventFd>>,
    awaited: bool,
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
        tcp: &Tcp,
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
            self.write(tcp)?;
        }
        self.hand_on(tcp);
        Ok(())
    }

    /// Leaves what is queued to the background thread.
    fn hand_on(&mut self, tcp: &Tcp) {
        self.attended = false;
        if !self.is_empty() && !std::mem::replace(&mut self.watched, true) {
            tcp.common.task_handle.schedule();
        }
    }

    /// Returns whether the background thread must go on watching.
    pub(super) fn write_in_background(&mut self, tcp: &Tcp) -> bool {
        self.watched = !self.attended && self.write(tcp).is_ok() && !self.is_empty();
        self.watched
    }

    /// Writes until the socket is full or the queue is empty.
    pub(super) fn write(&mut self, tcp: &Tcp) -> Result<()> {
        while !self.is_empty() {
            let mut in_flight = tcp.common.in_flight();
            let pieces = self.queue.iter().take(PIECES_PER_WRITE);
            let mut parts: SmallVec<[_; PIECES_PER_WRITE]> =
                pieces.map(|piece| piece.bytes(&self.ring, &in_flight)).collect();
            parts[0].advance(self.started);
            let offered: usize = parts.iter().map(|part| part.len()).sum();
            let sent = gather::send(&tcp.socket, &parts);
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
                Err(cause) => return Err(tcp.fail_peer_lost(Some(cause))),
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

    pub(super) fn abandon(&mut self, tcp: &Tcp) {
        self.queue.clear();
        self.started = 0;
        tcp.common.in_flight().release_from(0);
    }
}

pub(crate) struct TcpSend {
    tcp: Arc<Tcp>,
    space: Space,
    /// The slot and length of the payload whose descriptor is being written.
    placed: Option<(u8, usize)>,
    /// Whether anything was queued when we last armed. If not, a writable socket is no news.
    waits_to_write: bool,
    /// The outbox's signal, if it was part of that arming.
    signal: Option<Arc<EventFd>>,
}

impl TcpSend {
    pub(super) fn new(tcp: Arc<Tcp>) -> Self {
        let space = Space::carried(tcp.common.params.ring_size);
        Self { tcp, space, placed: None, waits_to_write: false, signal: None }
    }

    fn widen(&mut self, writer: &mut Writer, size: usize) -> bool {
        self.space.free_to(writer, lock(&self.tcp.outbox).freed).expect("a position of our own");
        self.space.widen(writer, size)
    }
}

impl SendBackend for TcpSend {
    fn make_room(&mut self, writer: &mut Writer, ring: &mut SendRing, size: usize) -> Result<bool> {
        if self.widen(writer, size) {
            return Ok(true);
        }
        self.flush(writer, ring, false)?;
        lock(&self.tcp.outbox).write(&self.tcp)?;
        if !self.widen(writer, size) && self.space.should_wrap(writer, size) {
            self.space.wrap(writer);
        }
        Ok(writer.fits(size))
    }

    fn flush(&mut self, writer: &mut Writer, ring: &mut SendRing, _: bool) -> Result<()> {
        let run = writer.seal(&ring.headers());
        if run.is_empty() {
            return Ok(());
        }
        let frames = Piece::Frames(run, self.space.position(writer));
        let mut outbox = lock(&self.tcp.outbox);
        match self.placed.take() {
            None => outbox.send(&self.tcp, [frames]),
            Some((slot, len)) => {
                outbox.send(&self.tcp, [frames, Piece::Payload(slot), Piece::Padding(padding(len))])
            }
        }
    }

    fn locate_payload(
        &mut self,
        payload: &Payload,
        _: Option<&MrRef>,
        slot: u8,
    ) -> Result<PayloadAddress> {
        self.placed = Some((slot, payload.bytes().len()));
        Ok(PayloadAddress::default())
    }

    fn finish(&mut self, _: &mut Writer, _: &mut SendRing) {
        let mut outbox = lock(&self.tcp.outbox);
        // Set under this lock, so the stream ends with a stop frame whichever half goes last.
        let stop = self.tcp.stopped.load(Ordering::Relaxed).then_some(self.tcp.our_stop);
        let frames = [signoff(Kind::Finish, None)].into_iter().chain(stop);
        // A failure is recorded in `common`.
        let _ = outbox.send(&self.tcp, frames.map(Piece::Signoff));
    }

    fn backlog(&self, writer: &Writer) -> u64 {
        let outbox = lock(&self.tcp.outbox);
        let queued = outbox.queue.iter().map(|piece| match piece {
            Piece::Frames(range, _) => range.len(),
            _ => 0,
        });
        (writer.pending() + queued.sum::<usize>() + socket::unacknowledged(&self.tcp.socket)) as u64
    }
}

impl Sleeper for TcpSend {
    fn arm(&mut self, sleep: Sleep, _: WakeOn) {
        let mut outbox = lock(&self.tcp.outbox);
        (self.waits_to_write, outbox.attended) = (!outbox.is_empty(), sleep == Sleep::Blocked);
        outbox.awaited = self.waits_to_write;
        if outbox.awaited && outbox.signal.is_none() {
            // Without a descriptor for it, the wake-up comes when the peer reads again.
            outbox.signal = EventFd::new().ok();
        }
        self.signal = outbox.signal.clone().filter(|_| outbox.awaited);
        self.signal.iter().for_each(|signal| signal.clear());
    }

    fn disarm(&mut self) {
        let mut outbox = lock(&self.tcp.outbox);
        outbox.awaited = false;
        outbox.hand_on(&self.tcp);
    }

    fn add_wait_fds(&self, waits: &mut WaitSet) {
        let events = if self.waits_to_write { WRITABLE | HUNG_UP } else { HUNG_UP };
        waits.add(self.tcp.socket.clone(), events);
        self.signal.iter().for_each(|signal| waits.add(signal.clone(), READABLE));
    }
}
