//! The sending half: frames are built in a private ring, and a flush queues them for the socket.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use ringway_ring::{Kind, Space, WakeOn, Writer};

use super::burst::Burst;
use super::driver::Tcp;
use super::frames::{control_frame, padding};
use super::port::TcpPort;
use super::write_queue::Piece;
use crate::backend::{Parking, SendBackend, Sleeper, Transmit};
use crate::error::Result;
use crate::pool::{MrRef, Payload};
use crate::sys::linux::pages::SendRing;
use crate::sys::linux::poll::{EventFd, HUNG_UP, READABLE, WRITABLE, WaitSet};
use crate::sys::lock;
use crate::wire::descriptor::PayloadAddress;

pub(crate) struct TcpSend {
    tcp: Arc<Tcp>,
    space: Space,
    burst: Burst,
    /// The slot and length of the payload whose descriptor is being written.
    next_payload: Option<(u8, usize)>,
    /// Whether anything was queued at the last `arm` or `park`. If not, a writable socket is no reason
    /// to wake.
    waits_to_write: bool,
    /// A blocking call's `WriteQueue::sender_waker`. It is created on first need.
    eventfd: Option<Arc<EventFd>>,
}

impl TcpSend {
    pub(super) fn new(tcp: Arc<Tcp>) -> Self {
        let space = Space::carried(tcp.socket.common.params.ring_size);
        let burst = Burst::new();
        Self { tcp, space, burst, next_payload: None, waits_to_write: false, eventfd: None }
    }

    pub(crate) fn port(&self) -> TcpPort {
        lock(&self.tcp.write_queue).has_frames = false;
        TcpPort(self.tcp.clone())
    }

    fn add_socket(&self, waits: &mut WaitSet) {
        let events = if self.waits_to_write { WRITABLE | HUNG_UP } else { HUNG_UP };
        waits.add(self.tcp.socket.fd.clone(), events);
    }

    /// Writes the frames of a plain send, which end at `position`, or defers them if they are part of a burst.
    #[inline]
    fn send_soon(&mut self, frames: Range<usize>, position: u64) -> Result<()> {
        let Tcp { socket, write_queue, sending_thread, .. } = &*self.tcp;
        let now = Instant::now();
        let is_in_burst = self.burst.count_send(now, sending_thread.record_send());
        let delay_factor = self.burst.delay_factor();
        let mut write_queue = lock(write_queue);
        let deadline = write_queue.flush_timer.deadline();
        if is_in_burst && write_queue.try_defer(socket, frames.clone(), position, now, delay_factor)
        {
            // On a virtual machine, setting the timer can take longer than the pause that ends a burst.
            if write_queue.flush_timer.deadline() != deadline {
                self.burst.record_write(Instant::now());
            }
            return Ok(());
        }
        let sent = write_queue.send(socket, [Piece::Frames(frames, position)]);
        self.burst.record_write(Instant::now());
        sent
    }

    /// Frees the ring space that the kernel has taken. Returns whether `size` bytes then fit.
    fn widen(&mut self, writer: &mut Writer, size: usize) -> bool {
        self.space
            .free_to(writer, lock(&self.tcp.write_queue).written_position)
            .expect("a position of our own");
        self.space.widen(writer, size)
    }
}

impl SendBackend for TcpSend {
    fn make_room(&mut self, writer: &mut Writer, ring: &mut SendRing, size: usize) -> Result<bool> {
        if self.widen(writer, size) {
            return Ok(true);
        }
        self.flush(writer, ring, Transmit::Now)?;
        lock(&self.tcp.write_queue).write(&self.tcp.socket)?;
        self.burst.record_write(Instant::now());
        let fits = self.widen(writer, size);
        if !fits && self.space.should_wrap(writer, size) {
            self.space.wrap(writer);
        }
        Ok(writer.fits(size))
    }

    fn flush(&mut self, writer: &mut Writer, ring: &mut SendRing, when: Transmit) -> Result<()> {
        let run = writer.seal(&ring.headers());
        if run.is_empty() {
            return Ok(());
        }
        let position = self.space.position(writer);
        if when == Transmit::Soon {
            return self.send_soon(run, position);
        }
        let frames = Piece::Frames(run, position);
        let mut write_queue = lock(&self.tcp.write_queue);
        match self.next_payload.take() {
            None => write_queue.send(&self.tcp.socket, [frames]),
            Some((slot, len)) => write_queue.send(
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
        self.next_payload = Some((slot, payload.bytes().len()));
        Ok(PayloadAddress::default())
    }

    fn finish(&mut self, _: &mut Writer, _: &mut SendRing) {
        let mut write_queue = lock(&self.tcp.write_queue);
        // `has_stopped` is set under this lock, so the stream ends with a stop frame whichever half
        // ends last.
        let stop = self.tcp.has_stopped.load(Ordering::Relaxed).then_some(self.tcp.our_stop_frame);
        let frames = [control_frame(Kind::Finish, None)].into_iter().chain(stop);
        // A failure is recorded in `common`.
        let _ = write_queue.send(&self.tcp.socket, frames.map(Piece::ControlFrame));
    }
}

impl Sleeper for TcpSend {
    fn arm(&mut self, _: WakeOn) {
        let mut write_queue = lock(&self.tcp.write_queue);
        self.waits_to_write = write_queue.prepare_to_sleep(&self.tcp.socket);
        write_queue.is_sender_blocked = true;
        if !self.waits_to_write {
            return;
        }
        if self.eventfd.is_none() {
            // If no file descriptor is free, the wake-up comes when the peer reads again.
            self.eventfd = EventFd::new().ok();
        }
        if let Some(eventfd) = &self.eventfd {
            eventfd.clear();
            write_queue.sender_waker = Some(eventfd.clone().into());
        }
    }

    fn block(&mut self, _: WakeOn, deadline: Option<Instant>) {
        let mut waits = WaitSet::default();
        self.add_socket(&mut waits);
        if let Some(eventfd) = self.eventfd.as_ref().filter(|_| self.waits_to_write) {
            waits.add(eventfd.clone(), READABLE);
        }
        waits.wait(deadline);
    }

    fn park(&mut self, _: WakeOn, parking: &mut Parking<'_>) {
        let mut write_queue = lock(&self.tcp.write_queue);
        self.waits_to_write = write_queue.prepare_to_sleep(&self.tcp.socket);
        write_queue.sender_waker = self.waits_to_write.then(|| parking.waker.clone());
        self.add_socket(&mut parking.fds);
    }

    fn disarm(&mut self) {
        let mut write_queue = lock(&self.tcp.write_queue);
        write_queue.sender_waker = None;
        write_queue.hand_to_background(&self.tcp.socket);
    }
}
