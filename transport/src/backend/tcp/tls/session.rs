//! A TLS session on a socket, as a `Channel`. One thread may read while another writes.
//!
//! The lock of a direction is taken before that of `state`. A read that finds the socket empty takes only
//! the first, so a spinning receiver does not delay the sender.

use std::io::IoSliceMut;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};

use rustix::io::Errno;
use rustls::Connection;
use smallvec::SmallVec;

use super::errors::session_error;
use super::input::Input;
use super::output::Output;
use super::state::State;
use crate::backend::tcp::channel::{Channel, is_temporary};
use crate::error::Error;
use crate::sys::linux::gather::{IoVec, IoVecMut};
use crate::sys::lock;

pub(super) struct Session {
    input: Mutex<Input>,
    output: Mutex<Output>,
    pub(super) state: Mutex<State>,
}

impl Session {
    pub(super) fn new(fd: Arc<OwnedFd>, connection: Connection) -> Self {
        Self {
            input: Mutex::new(Input::new(fd.clone())),
            output: Mutex::default(),
            state: Mutex::new(State::new(fd, connection)),
        }
    }
}

impl Channel for Session {
    fn read(&self, parts: &mut [IoSliceMut<'_>]) -> Result<usize, Errno> {
        let mut parts: SmallVec<[_; 3]> =
            parts.iter_mut().map(|part| IoVecMut::from_slice(part)).collect();
        self.read_raw(&mut parts)
    }

    fn read_raw(&self, parts: &mut [IoVecMut<'_>]) -> Result<usize, Errno> {
        let mut index = 0;
        lock(&self.input).read(&self.state, |plaintext: &[u8]| {
            let mut copied = 0;
            while copied < plaintext.len() && index < parts.len() {
                copied += parts[index].fill_from(&plaintext[copied..]);
                index += usize::from(parts[index].len() == 0);
            }
            copied
        })
    }

    fn unread_len(&self) -> usize {
        lock(&self.input).look_ahead(&self.state)
    }

    fn peek(&self, _: usize, look: &mut dyn FnMut(&[u8])) {
        look(lock(&self.input).ahead());
    }

    fn has_buffered_input(&self) -> bool {
        lock(&self.input).has_buffered()
    }

    fn write(&self, parts: &[IoVec<'_>]) -> Result<usize, Errno> {
        lock(&self.output).write(&self.state, parts)
    }

    fn write_own_output(&self) -> bool {
        let output = lock(&self.output);
        !output.is_in_write() && lock(&self.state).flush().is_err_and(is_temporary)
    }

    fn socket_bytes_written(&self) -> Option<u64> {
        Some(lock(&self.state).socket.written)
    }

    fn close(&self) {
        let mut state = lock(&self.state);
        if !state.connection.is_handshaking() {
            state.connection.send_close_notify();
            // Ringway's own frames have told the peer all that it needs.
            let _ = state.flush();
        }
    }

    fn failure(&self) -> Option<Error> {
        lock(&self.state).failure.as_ref().map(session_error)
    }
}
