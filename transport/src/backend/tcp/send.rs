//! The sending half.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use ringway_ring::{Kind, Sleep, Space, WakeOn, Writer};

use super::driver::Tcp;
use super::frames::{padding, signoff};
use super::write_queue::Piece;
use crate::backend::{SendBackend, Sleeper};
use crate::error::Result;
use crate::pool::{MrRef, Payload};
use crate::sys::linux::pages::SendRing;
use crate::sys::linux::poll::{EventFd, HUNG_UP, READABLE, WRITABLE, WaitSet};
use crate::sys::linux::socket;
use crate::sys::lock;
use crate::wire::descriptor::PayloadAddress;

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
        let space = Space::carried(tcp.socket.common.params.ring_size);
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
        lock(&self.tcp.outbox).write(&self.tcp.socket)?;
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
            None => outbox.send(&self.tcp.socket, [frames]),
            Some((slot, len)) => outbox.send(
                &self.tcp.socket,
                [frames, Piece::Payload(slot), Piece::Padding(padding(len))],
            ),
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
        let _ = outbox.send(&self.tcp.socket, frames.map(Piece::Signoff));
    }

    fn backlog(&self, writer: &Writer) -> u64 {
        let outbox = lock(&self.tcp.outbox);
        let queued = outbox.queue.iter().map(|piece| match piece {
            Piece::Frames(range, _) => range.len(),
            _ => 0,
        });
        (writer.pending() + queued.sum::<usize>() + socket::unacknowledged(&self.tcp.socket.fd))
            as u64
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
        outbox.hand_on(&self.tcp.socket);
    }

    fn add_wait_fds(&self, waits: &mut WaitSet) {
        let events = if self.waits_to_write { WRITABLE | HUNG_UP } else { HUNG_UP };
        waits.add(self.tcp.socket.fd.clone(), events);
        self.signal.iter().for_each(|signal| waits.add(signal.clone(), READABLE));
    }
}
