//! The stream on TCP, without frames. Reads and writes are vectored, and without TLS make no copy of ours.

use super::inbox::Target;
use super::outbox::Outbox;
use crate::backend::{Parking, TcpPort};
use crate::error::Result;
use crate::sys::linux::gather::{IoVecMut, MAX_PARTS};
use crate::sys::linux::poll::{READABLE, WRITABLE};

pub(super) struct Socket {
    pub(super) port: TcpPort,
    /// The start of the stream, if it was read together with the last frame, and how much of it has been taken.
    read_ahead: Vec<u8>,
    taken: usize,
}

impl Socket {
    pub(super) fn new(port: TcpPort) -> Self {
        Self { port, read_ahead: Vec::new(), taken: 0 }
    }

    /// The peer's last frame ends at `offset` in the receive buffer.
    pub(super) fn end_frames(&mut self, offset: usize) {
        self.read_ahead = self.port.end_frames(offset);
    }

    fn has_read_ahead(&self) -> bool {
        self.taken < self.read_ahead.len()
    }

    pub(super) fn write(&mut self, outbox: &mut Outbox) -> Result<bool> {
        let len = self.port.write(&outbox.parts())?;
        outbox.advance(len);
        Ok(len > 0)
    }

    /// As `Stream::read`.
    pub(super) fn read(&mut self, first: Target<'_>, second: &mut [u8]) -> Result<usize> {
        if self.has_read_ahead() {
            let len = first.copy_from(&self.read_ahead[self.taken..]);
            self.taken += len;
            return Ok(len);
        }
        let span = match first {
            Target::Bytes(bytes) => {
                return self.port.read(&mut [bytes, second].map(IoVecMut::from_slice));
            }
            Target::Payload(span) => span,
        };
        let mut parts = Vec::from_iter(span.targets().take(MAX_PARTS - 1));
        if parts.iter().map(IoVecMut::len).sum::<usize>() == span.remaining() {
            parts.push(IoVecMut::from_slice(second));
        }
        let len = self.port.read(&mut parts)?;
        span.advance(len.min(span.remaining()));
        Ok(len)
    }

    /// Returns whether there is input that the socket will not report.
    pub(super) fn park_input(&self, parking: &mut Parking<'_>) -> bool {
        parking.fds.add(self.port.fd(), READABLE);
        self.has_read_ahead() || self.port.has_buffered_input()
    }

    pub(super) fn park_output(&self, parking: &mut Parking<'_>) {
        parking.fds.add(self.port.fd(), WRITABLE);
    }
}
