//! The receiving half: many frames per read, and big payloads read straight into their buffers.

use std::io::IoSliceMut;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use ringway_ring::{FRAME_ALIGN, Kind, Look, Reader, Sleep, WakeOn, frame_size};

use super::driver::Tcp;
use super::frames::padding;
use super::input::unread;
use super::write_queue::Piece;
use crate::backend::{Fetched, RecvBackend, Refill, Sleeper};
use crate::error::{Error, Result};
use crate::pool::Buf;
use crate::sys::linux::pages::RecvRing;
use crate::sys::linux::poll::{READABLE, WaitSet};
use crate::sys::lock;
use crate::wire::descriptor::Descriptor;

/// All that is read after a big message, at first. Another is likely, and its payload should not
/// land among the frames.
const CAUTIOUS_READ: usize = frame_size(Descriptor::LEN);

/// A payload that is being read.
struct Landing {
    buf: Buf,
    /// Counts the padding too.
    got: usize,
    copied: bool,
}

pub(super) struct TcpRecv {
    tcp: Arc<Tcp>,
    filled: usize,
    landing: Option<Landing>,
    cautious: bool,
}

impl TcpRecv {
    pub(super) fn new(tcp: Arc<Tcp>) -> Self {
        Self { tcp, filled: 0, landing: None, cautious: false }
    }

    fn open(&self, reader: &mut Reader, buffer: &RecvRing, at: usize) {
        reader.open(at..self.filled, buffer.len());
    }

    /// Adds to the buffer. Returns whether anything came. `upto` is the size of the next frame, if
    /// nothing behind it should be read.
    fn read(
        &mut self,
        reader: &mut Reader,
        buffer: &mut RecvRing,
        upto: Option<usize>,
    ) -> Result<bool> {
        let (mut at, size) = (reader.offset(), buffer.len());
        let mut guard = lock(&self.tcp.socket.input);
        let input = &mut *guard;
        // After this the longest frame, a quarter of the buffer, always has room.
        if at == self.filled || (at > 0 && self.filled > size / 2) {
            buffer.bytes_mut(&mut input.buffer_key, 0..self.filled).copy_within(at.., 0);
            (at, self.filled) = (0, self.filled - at);
        }
        let end = if self.cautious && self.filled == 0 { CAUTIOUS_READ } else { size };
        let end = upto.map_or(end, |frame| at + frame);
        let room = IoSliceMut::new(buffer.bytes_mut(&mut input.buffer_key, self.filled..end));
        let got = input.socket_reader.read(&self.tcp.socket.fd, &mut [room]);
        self.filled += got.as_ref().map_or(0, |len| *len);
        input.unparsed = at..self.filled;
        let got = self.tcp.socket.after_read(guard, got);
        self.cautious &= self.filled == 0;
        self.open(reader, buffer, at);
        got.map(|got| got > 0).ok_or_else(|| self.fault())
    }

    fn fault(&self) -> Error {
        self.tcp.socket.common.fault().expect("a failed read records why").clone()
    }

    /// A buffer for the next payload. A lack of memory is not worth waiting out if the stream has
    /// ended before the payload does.
    fn allocate(&self, reader: &Reader, len: usize) -> Result<Buf> {
        let arrived = || self.filled - reader.offset() + unread(&self.tcp.socket.fd);
        self.tcp.socket.common.pool.alloc_for_recv(len).map_err(|shortage| {
            match self.tcp.socket.common.fault() {
                Some(fault) if arrived() < len => fault.clone(),
                _ => shortage,
            }
        })
    }

    /// Starts on a payload with the part of it that was read along with the frames.
    fn begin(&mut self, reader: &mut Reader, buffer: &RecvRing, mut buf: Buf) -> Landing {
        let (at, len) = (reader.offset(), buf.len());
        let got = (self.filled - at).min(len + padding(len));
        buf[..got.min(len)].copy_from_slice(buffer.bytes(at..at + got.min(len)));
        if at + got == self.filled {
            self.filled = 0;
        }
        self.open(reader, buffer, self.filled.min(at + got));
        Landing { buf, got, copied: got > 0 }
    }
}

impl RecvBackend for TcpRecv {
    fn refill(
        &mut self,
        reader: &mut Reader,
        buffer: &mut RecvRing,
        found: Look,
    ) -> Result<Refill> {
        match found {
            Look::Cut(header) if header.payload_len() > buffer.len() / 4 => {
                Err(Error::protocol("a frame that is too long"))
            }
            Look::Pause | Look::Cut(_) => {
                // A payload follows a descriptor, and belongs in its own buffer.
                let upto = match found {
                    Look::Cut(cut) if cut.kind() == Some(Kind::Descriptor) => Some(cut.size()),
                    _ => None,
                };
                Ok(if self.read(reader, buffer, upto)? { Refill::Again } else { Refill::Empty })
            }
            Look::Frame(Kind::Finish, _) => Ok(Refill::Finished),
            Look::Frame(Kind::Stop, header) if header.payload_len() == 8 => {
                reader.advance(header);
                self.tcp.socket.common.set_peer_stopped();
                Ok(Refill::Again)
            }
            _ => Err(Error::protocol("a malformed frame")),
        }
    }

    fn fetch(
        &mut self,
        reader: &mut Reader,
        buffer: &mut RecvRing,
        descriptor: &Descriptor,
        into: &mut Option<Buf>,
    ) -> Result<Option<Fetched>> {
        let len = descriptor.len;
        let mut landing = match self.landing.take() {
            Some(landing) => landing,
            None => {
                let buf = into.take().map_or_else(|| self.allocate(reader, len), Ok)?;
                self.begin(reader, buffer, buf)
            }
        };
        while let left @ 1.. = len + padding(len) - landing.got {
            let payload = &mut landing.buf[landing.got.min(len)..];
            let zeros = &mut [0; FRAME_ALIGN][..left - payload.len()];
            let mut guard = lock(&self.tcp.socket.input);
            let input = &mut *guard;
            let next = buffer.bytes_mut(&mut input.buffer_key, 0..CAUTIOUS_READ);
            let got = input
                .socket_reader
                .read(&self.tcp.socket.fd, &mut [payload, zeros, next].map(IoSliceMut::new));
            input.unparsed = 0..got.as_ref().map_or(0, |got| got.saturating_sub(left));
            match self.tcp.socket.after_read(guard, got) {
                None => {
                    self.landing = Some(landing);
                    return Err(self.fault());
                }
                Some(0) => {
                    self.landing = Some(landing);
                    return Ok(None);
                }
                Some(got) => {
                    landing.got += got.min(left);
                    self.filled = got.saturating_sub(left);
                    self.open(reader, buffer, 0);
                }
            }
        }
        self.cautious = len > buffer.len() / 4;
        Ok(Some(Fetched::Owned { buf: landing.buf, is_copied: landing.copied }))
    }

    fn take_unfinished(&mut self) -> Option<Buf> {
        self.landing.take().map(|landing| landing.buf)
    }

    /// The kernel cannot tell frames apart, so this end wakes for all and looks through them.
    fn has_urgent(&mut self, reader: &mut Reader, buffer: &mut RecvRing) -> Result<bool> {
        loop {
            let mut scout = reader.clone();
            loop {
                match scout.look(buffer) {
                    Look::Frame(Kind::Data | Kind::Stop, header) if !header.is_urgent() => {
                        scout.advance(header);
                    }
                    Look::Pause | Look::Cut(_) => break,
                    // A big payload counts as a full buffer, since nothing can be seen behind it.
                    _ => return Ok(true),
                }
            }
            if self.filled - reader.offset() == buffer.len() {
                return Ok(true);
            }
            if !self.read(reader, buffer, None)? {
                return Ok(false);
            }
        }
    }

    fn stop(&mut self) {
        let mut outbox = lock(&self.tcp.outbox);
        // Pairs with the acquire load in `run_background`, which does the reading from now on.
        self.tcp.stopped.store(true, Ordering::Release);
        // A failure is recorded in `common`.
        let _ = outbox.send(&self.tcp.socket, [Piece::Signoff(self.tcp.our_stop)]);
    }
}

impl Sleeper for TcpRecv {
    fn arm(&mut self, _: Sleep, _: WakeOn) {}

    fn disarm(&mut self) {}

    fn add_wait_fds(&self, waits: &mut WaitSet) {
        waits.add(self.tcp.socket.fd.clone(), READABLE);
    }
}
