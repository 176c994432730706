//! One end's socket.

use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, MutexGuard};

use rustix::io::Errno;

use super::input::{Ended, Input};
use crate::backend::CommonState;
use crate::error::Error;
use crate::sys::lock;

/// Reads of unwanted input in one turn of the background thread.
const DISCARDS_PER_TURN: usize = 16;

pub(super) struct TcpSocket {
    pub(super) common: Arc<CommonState>,
    pub(super) fd: Arc<OwnedFd>,
    pub(super) input: Mutex<Input>,
}

impl TcpSocket {
    /// Passes on what a read has found out, after unlocking the input. Gives the bytes read, or `None`
    /// at the end of the stream.
    #[inline]
    pub(super) fn after_read(
        &self,
        input: MutexGuard<'_, Input>,
        got: Result<usize, Ended>,
    ) -> Option<usize> {
        self.note_stop(input);
        match got {
            Ok(len) => Some(len),
            Err(Ended(cause)) => {
                self.fail_peer_lost(cause);
                None
            }
        }
    }

    #[inline]
    fn note_stop(&self, input: MutexGuard<'_, Input>) {
        if input.socket_reader.has_found_stop {
            self.common.set_peer_stopped();
        }
    }

    pub(super) fn search_for_stop(&self, mut input: MutexGuard<'_, Input>) {
        input.search(&self.fd);
        self.note_stop(input);
    }

    #[cold]
    pub(super) fn fail_peer_lost(&self, cause: Option<Errno>) -> Error {
        self.search_for_stop(lock(&self.input));
        self.common.fail_peer_lost(match cause {
            None | Some(Errno::CONNRESET | Errno::PIPE) => {
                "its process ended, or it aborted the connection".into()
            }
            Some(cause) => format!("its host or the link to it is dead ({cause})"),
        });
        self.common.send_error()
    }

    pub(super) fn discard_input(&self) {
        for _ in 0..DISCARDS_PER_TURN {
            let mut input = lock(&self.input);
            let got = input.discard(&self.fd);
            if self.after_read(input, got).is_none_or(|len| len == 0) {
                break;
            }
        }
    }
}
