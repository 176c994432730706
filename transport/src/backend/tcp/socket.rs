//! One end's socket, and how the results of reading it reach `CommonState`.

use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, MutexGuard};

use rustix::io::Errno;

use super::channel::Channel;
use super::input::{Input, ReadEnded};
use crate::backend::CommonState;
use crate::error::Error;
use crate::sys::lock;

/// The most reads of unwanted input in one turn of the background thread.
const DISCARDS_PER_TURN: usize = 16;

pub(super) struct TcpSocket {
    pub(super) common: Arc<CommonState>,
    /// For waiting, and for asking the kernel. Only `channel` reads and writes it.
    pub(super) fd: Arc<OwnedFd>,
    pub(super) channel: Arc<dyn Channel>,
    pub(super) input: Mutex<Input>,
}

impl TcpSocket {
    /// Reports a stop or abort frame that a read has found, unlocks `input`, and fails the connection if the
    /// stream has ended. Returns the number of bytes read, or `None` at the end of the stream.
    #[inline]
    pub(super) fn after_read(
        &self,
        input: MutexGuard<'_, Input>,
        result: Result<usize, ReadEnded>,
    ) -> Option<usize> {
        self.report_stop(input);
        match result {
            Ok(len) => Some(len),
            Err(ReadEnded(cause)) => {
                self.fail_peer_lost(cause);
                None
            }
        }
    }

    #[inline]
    fn report_stop(&self, input: MutexGuard<'_, Input>) {
        let scanner = &input.socket_reader.scanner;
        if scanner.has_found_stop {
            self.common.set_peer_stopped();
        }
        if let Some(reason) = scanner.abort_reason() {
            self.fail_peer_aborted(reason);
        }
    }

    /// Fails the connection with the reason in the peer's abort frame, and returns its fault.
    #[cold]
    pub(super) fn fail_peer_aborted(&self, reason: &[u8]) -> Error {
        match self.common.set_peer_abort_reason(reason) {
            Ok(()) => self.common.fail_peer_lost("it aborted the connection"),
            Err(error) => error,
        }
    }

    /// Searches, unless the last search was too recent for what it cost.
    pub(super) fn search_for_stop_if_due(&self) {
        let input = lock(&self.input);
        if input.may_search() {
            self.search_for_stop(input);
        }
    }

    fn search_for_stop(&self, mut input: MutexGuard<'_, Input>) {
        input.search(&*self.channel);
        self.report_stop(input);
    }

    /// Fails the connection, and returns the error for a send. The input is searched first, since a
    /// peer that sent a stop frame has closed in an orderly way, and one that aborted may have said why.
    #[cold]
    pub(super) fn fail_peer_lost(&self, cause: Option<Errno>) -> Error {
        self.search_for_stop(lock(&self.input));
        if let Some(failure) = self.channel.failure() {
            self.common.fail(failure);
        }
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
            let result = input.discard(&*self.channel);
            if self.after_read(input, result).is_none_or(|len| len == 0) {
                return;
            }
        }
        if self.channel.has_buffered_input() {
            self.common.task_handle.schedule();
        }
    }
}
