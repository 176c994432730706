//! The stream without frames, for an end that has sent and received its last frame and goes on with one-sided access.
//! The background task still watches the peer's liveness, and still closes the socket.

use std::sync::Arc;

use super::driver::Tcp;
use super::input::{ReadEnded, check_read};
use crate::error::Result;
use crate::sys::linux::gather::{IoVec, IoVecMut};
use crate::sys::linux::poll::SharedFd;
use crate::sys::lock;

pub(crate) struct TcpPort(pub(super) Arc<Tcp>);

impl TcpPort {
    pub(crate) fn fd(&self) -> SharedFd {
        self.0.socket.fd.clone()
    }

    /// Writes as much of `parts` as the socket takes behind the last frame, and returns how many bytes that is.
    /// The next call must start with the rest.
    pub(crate) fn write(&self, parts: &[IoVec<'_>]) -> Result<usize> {
        lock(&self.0.write_queue).write_unframed(&self.0.socket, parts)
    }

    /// Reads what has arrived, and returns how many bytes that is. The end of the stream is an error.
    pub(crate) fn read(&self, parts: &mut [IoVecMut<'_>]) -> Result<usize> {
        let socket = &self.0.socket;
        match check_read(socket.channel.read_raw(parts)) {
            Ok(len) => Ok(len.unwrap_or(0)),
            Err(ReadEnded(cause)) => Err(socket.fail_peer_lost(cause)),
        }
    }

    /// Whether `read` has something to report although the socket may not be readable.
    pub(crate) fn has_buffered_input(&self) -> bool {
        self.0.socket.channel.has_buffered_input()
    }

    /// Says that the last frame ends at `offset` in the receive buffer, and returns the bytes that have been
    /// read behind it. Nobody searches the input for a stop frame any more.
    pub(crate) fn end_frames(&self, offset: usize) -> Vec<u8> {
        let mut input = lock(&self.0.socket.input);
        input.has_frames = false;
        input.buffer_key.bytes(offset.min(input.unparsed.end)..input.unparsed.end).to_vec()
    }

    /// Says that the peer has closed in order, so that its hang-up is no failure.
    pub(crate) fn set_peer_stopped(&self) {
        self.0.socket.common.set_peer_stopped();
    }
}
