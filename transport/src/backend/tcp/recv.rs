//! The receiving half: many frames per read, and large payloads read straight into their buffers.
//!
//! The `RecvRing` serves as a linear buffer here: unread frames are moved to its start to make
//! room.

use std::io::IoSliceMut;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use ringway_ring::{FRAME_ALIGN, Kind, Look, Reader, WakeOn, frame_size};

use super::driver::Tcp;
use super::frames::{NUMBER_LEN, padding};
use super::write_queue::Piece;
use crate::backend::{Driver, Fetched, Parking, RecvBackend, Refill, Sleeper};
use crate::error::{Error, Result};
use crate::pool::Buf;
use crate::sys::linux::pages::RecvRing;
use crate::sys::linux::poll::{READABLE, WaitSet};
use crate::sys::lock;
use crate::wire::descriptor::Descriptor;

/// The length of the first read after a large message. Another large message is likely, and its
/// payload should not be read into the frame buffer.
const DESCRIPTOR_READ_LEN: usize = frame_size(Descriptor::LEN);

/// A payload that is being read.
struct PartialPayload {
    buf: Buf,
    /// The bytes received so far, padding included.
    received: usize,
    /// Some of the payload was copied from the frame buffer.
    is_copied: bool,
}

pub(super) struct TcpRecv {
    tcp: Arc<Tcp>,
    /// How many bytes at the start of the buffer hold input.
    filled: usize,
    partial: Option<PartialPayload>,
    /// The last message was large, so the next read is limited to `DESCRIPTOR_READ_LEN`.
    expects_descriptor: bool,
}

impl TcpRecv {
    pub(super) fn new(tcp: Arc<Tcp>) -> Self {
        Self { tcp, filled: 0, partial: None, expects_descriptor: false }
    }

    /// Moves the reader's window to the buffered input from `offset` on.
    fn open(&self, reader: &mut Reader, buffer: &RecvRing, offset: usize) {
        reader.open(offset..self.filled, buffer.len());
    }

    /// Reads from the socket into the buffer, and returns whether anything arrived.
    /// `frame_size_limit` is the size of the next frame, if nothing behind that frame should be
    /// read.
    fn read(
        &mut self,
        reader: &mut Reader,
        buffer: &mut RecvRing,
        frame_size_limit: Option<usize>,
    ) -> Result<bool> {
        if self.tcp.sending_thread.record_read() {
            // A failure is recorded in `common`, and what has arrived can still be read.
            let _ = self.tcp.transmit_deferred();
        }
        let mut offset = reader.offset();
        let size = buffer.len();
        let mut guard = lock(&self.tcp.socket.input);
        let input = &mut *guard;
        // Compact the buffer, so that the longest frame, a quarter of the buffer, always has room.
        if offset == self.filled || (offset > 0 && self.filled > size / 2) {
            buffer.bytes_mut(&mut input.buffer_key, 0..self.filled).copy_within(offset.., 0);
            self.filled -= offset;
            offset = 0;
        }
        let end =
            if self.expects_descriptor && self.filled == 0 { DESCRIPTOR_READ_LEN } else { size };
        let end = frame_size_limit.map_or(end, |frame| offset + frame);
        let room = IoSliceMut::new(buffer.bytes_mut(&mut input.buffer_key, self.filled..end));
        let result = input.socket_reader.read(&*self.tcp.socket.channel, &mut [room]);
        self.filled += result.as_ref().map_or(0, |len| *len);
        input.unparsed = offset..self.filled;
        let read_len = self.tcp.socket.after_read(guard, result);
        self.expects_descriptor &= self.filled == 0;
        self.open(reader, buffer, offset);
        match read_len {
            Some(len) => Ok(len > 0),
            None => Err(self.fault()),
        }
    }

    fn fault(&self) -> Error {
        self.tcp.socket.common.fault().expect("a failed read records why").clone()
    }

    /// Allocates a buffer for the next payload. If memory is short and the stream has ended before
    /// the payload does, returns the connection's fault, since waiting for memory would be of no
    /// use.
    fn allocate(&self, reader: &Reader, len: usize) -> Result<Buf> {
        let arrived = || self.filled - reader.offset() + self.tcp.socket.channel.unread_len();
        self.tcp.socket.common.pool.alloc_for_recv(len).map_err(|shortage| {
            match self.tcp.socket.common.fault() {
                Some(fault) if arrived() < len => fault.clone(),
                _ => shortage,
            }
        })
    }

    /// Starts a payload with the part of it that was read along with the frames.
    fn begin_payload(
        &mut self,
        reader: &mut Reader,
        buffer: &RecvRing,
        mut buf: Buf,
    ) -> PartialPayload {
        let offset = reader.offset();
        let len = buf.len();
        let received = (self.filled - offset).min(len + padding(len));
        let copied_len = received.min(len);
        buf[..copied_len].copy_from_slice(buffer.bytes(offset..offset + copied_len));
        if offset + received == self.filled {
            self.filled = 0;
        }
        self.open(reader, buffer, self.filled.min(offset + received));
        PartialPayload { buf, received, is_copied: received > 0 }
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
                let frame_size_limit = match found {
                    Look::Cut(cut) if cut.kind() == Some(Kind::Descriptor) => Some(cut.size()),
                    _ => None,
                };
                Ok(if self.read(reader, buffer, frame_size_limit)? {
                    Refill::Again
                } else {
                    Refill::Empty
                })
            }
            Look::Frame(Kind::Finish, _) => Ok(Refill::Finished),
            Look::Frame(Kind::Stop, header) if header.payload_len() == NUMBER_LEN => {
                reader.advance(header);
                self.tcp.socket.common.set_peer_stopped();
                Ok(Refill::Again)
            }
            Look::Frame(Kind::Stop, header) if header.payload_len() > NUMBER_LEN => {
                let payload = buffer.bytes(reader.advance(header));
                Err(self.tcp.socket.fail_peer_aborted(&payload[NUMBER_LEN..]))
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
        let mut partial = match self.partial.take() {
            Some(partial) => partial,
            None => {
                let buf = match into.take() {
                    Some(buf) => buf,
                    None => self.allocate(reader, len)?,
                };
                self.begin_payload(reader, buffer, buf)
            }
        };
        while let remaining @ 1.. = len + padding(len) - partial.received {
            // One read fills the payload, its padding, and the start of the frame buffer.
            let payload = &mut partial.buf[partial.received.min(len)..];
            let zeros = &mut [0; FRAME_ALIGN][..remaining - payload.len()];
            let mut guard = lock(&self.tcp.socket.input);
            let input = &mut *guard;
            let next_frame = buffer.bytes_mut(&mut input.buffer_key, 0..DESCRIPTOR_READ_LEN);
            let result = input.socket_reader.read(
                &*self.tcp.socket.channel,
                &mut [payload, zeros, next_frame].map(IoSliceMut::new),
            );
            input.unparsed =
                0..result.as_ref().map_or(0, |read_len| read_len.saturating_sub(remaining));
            match self.tcp.socket.after_read(guard, result) {
                None => {
                    self.partial = Some(partial);
                    return Err(self.fault());
                }
                Some(0) => {
                    self.partial = Some(partial);
                    return Ok(None);
                }
                Some(read_len) => {
                    partial.received += read_len.min(remaining);
                    self.filled = read_len.saturating_sub(remaining);
                    self.open(reader, buffer, 0);
                }
            }
        }
        self.expects_descriptor = len > buffer.len() / 4;
        Ok(Some(Fetched::Owned { buf: partial.buf, is_copied: partial.is_copied }))
    }

    fn take_unfinished(&mut self) -> Option<Buf> {
        self.partial.take().map(|partial| partial.buf)
    }

    /// The kernel cannot tell frames apart, so this end wakes for every frame and scans for an
    /// urgent one.
    fn has_urgent(&mut self, reader: &mut Reader, buffer: &mut RecvRing) -> Result<bool> {
        loop {
            let mut lookahead = reader.clone();
            loop {
                match lookahead.look(buffer) {
                    Look::Frame(Kind::Data | Kind::Stop, header) if !header.is_urgent() => {
                        lookahead.advance(header);
                    }
                    Look::Pause | Look::Cut(_) => break,
                    // A large payload counts as a full buffer, since no frame behind it can be
                    // seen.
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
        let mut write_queue = lock(&self.tcp.write_queue);
        // Pairs with the acquire load in `run_background`, which does the reading from now on.
        self.tcp.has_stopped.store(true, Ordering::Release);
        // A failure is recorded in `common`.
        let _ = write_queue.send(&self.tcp.socket, [Piece::ControlFrame(self.tcp.our_stop_frame)]);
    }
}

impl Sleeper for TcpRecv {
    fn arm(&mut self, _: WakeOn) {}

    fn block(&mut self, _: WakeOn, deadline: Option<Instant>) {
        let mut waits = WaitSet::default();
        waits.add(self.tcp.socket.fd.clone(), READABLE);
        waits.wait(deadline);
    }

    fn park(&mut self, _: WakeOn, parking: &mut Parking<'_>) {
        parking.fds.add(self.tcp.socket.fd.clone(), READABLE);
    }

    fn disarm(&mut self) {}
}
