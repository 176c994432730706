//! TCP: frames as a byte stream, with each big payload straight after its descriptor.
//!
//! A sender must learn that its peer has stopped reading even if nobody on its own side reads up to
//! the stop frame. So the background thread searches the unread input for it; see `input`.

mod assemble;
mod input;
mod recv;
mod send;

use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Instant;

pub(crate) use assemble::{assemble, local_addr};
use input::{Ended, Input};
use ringway_ring::{FRAME_ALIGN, Header, Kind};
use rustix::io::Errno;
use rustix::net::{self, Shutdown, sockopt};
use send::Outbox;
pub(crate) use send::TcpSend;

use super::{CommonState, Driver};
use crate::background::{TaskStatus, next_tick};
use crate::error::{Error, ErrorKind};
use crate::stats::Stats;
use crate::sys::linux::poll::{HUNG_UP, READABLE, WRITABLE, WaitSet, is_ready};
use crate::sys::linux::socket;
use crate::sys::lock;

/// A frame with at most 8 bytes of payload.
type Signoff = [u8; FRAME_ALIGN];

/// Reads of unwanted input in one turn of the background thread.
const DISCARDS_PER_TURN: usize = 16;

fn signoff(kind: Kind, payload: Option<u64>) -> Signoff {
    let header = Header::new(kind, if payload.is_some() { 8 } else { 0 });
    (u128::from(payload.unwrap_or(0)) << 64 | u128::from(header.word())).to_le_bytes()
}

/// The zeros that follow a payload, so that the next frame is aligned.
fn padding(len: usize) -> usize {
    len.wrapping_neg() % FRAME_ALIGN
}

struct Tcp {
    common: Arc<CommonState>,
    socket: Arc<OwnedFd>,
    outbox: Mutex<Outbox>,
    input: Mutex<Input>,
    our_stop: Signoff,
    /// Our receiver has gone, so the background thread throws input away.
    stopped: AtomicBool,
}

impl Tcp {
    /// Passes on what a read has found out, after unlocking the input. Gives the bytes read, or `None`
    /// at the end of the stream.
    #[inline]
    fn after_read(&self, input: MutexGuard<'_, Input>, got: Result<usize, Ended>) -> Option<usize> {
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

    fn search_for_stop(&self, mut input: MutexGuard<'_, Input>) {
        input.search(&self.socket);
        self.note_stop(input);
    }

    #[cold]
    fn fail_peer_lost(&self, cause: Option<Errno>) -> Error {
        self.search_for_stop(lock(&self.input));
        self.common.fail_peer_lost(match cause {
            None | Some(Errno::CONNRESET | Errno::PIPE) => {
                "its process ended, or it aborted the connection".into()
            }
            Some(cause) => format!("its host or the link to it is dead ({cause})"),
        });
        self.common.send_error()
    }

    fn discard_input(&self) {
        for _ in 0..DISCARDS_PER_TURN {
            let mut input = lock(&self.input);
            let got = input.discard(&self.socket);
            if self.after_read(input, got).is_none_or(|len| len == 0) {
                break;
            }
        }
    }
}

impl Driver for Tcp {
    fn release_completed(&self) {
        // A failure is recorded in `common`.
        let _ = lock(&self.outbox).write(self);
    }

    fn run_background(&self, waits: &mut WaitSet) -> Option<Instant> {
        let mut events = HUNG_UP;
        // Pairs with the release store in `TcpRecv::stop`.
        if self.stopped.load(Ordering::Acquire) {
            self.discard_input();
            events |= READABLE;
        } else {
            let input = lock(&self.input);
            if input.may_search() {
                self.search_for_stop(input);
            }
        }
        if lock(&self.outbox).write_in_background(self) {
            events |= WRITABLE;
        }
        let liveness = self.common.liveness;
        if is_ready(&self.socket, HUNG_UP) {
            self.fail_peer_lost(sockopt::socket_error(&self.socket).ok().and_then(Result::err));
        } else if socket::silence(&self.socket).is_some_and(|time| time > liveness * 7 / 10) {
            // Keep-alive covers only an idle socket, and TCP_USER_TIMEOUT would end a stopped peer.
            self.fail_peer_lost(Some(Errno::TIMEDOUT));
        }
        waits.add(self.socket.clone(), events);
        next_tick(liveness / 8)
    }

    fn delivery_progress(&self) -> Option<u64> {
        let outbox = lock(&self.outbox);
        let unacknowledged = socket::unacknowledged(&self.socket) as u64;
        let acknowledged = outbox.written.wrapping_sub(unacknowledged);
        (unacknowledged > 0 || !outbox.is_empty()).then_some(acknowledged)
    }

    fn shut_down(&self, _: &mut WaitSet) -> TaskStatus {
        // These fail only if the peer is gone already.
        if self.common.fault().is_some_and(|fault| fault.kind() != ErrorKind::PeerLost) {
            // A reset reaches the peer even through a full window.
            let _ = net::connect_unspec(&self.socket);
        }
        // This keeps what has come readable, and wakes our own waiters.
        let _ = net::shutdown(&self.socket, Shutdown::Both);
        lock(&self.outbox).abandon(self);
        TaskStatus::Done
    }

    fn fill_stats(&self, stats: &mut Stats) {
        stats.doorbells = lock(&self.outbox).writes;
        stats.ring_bytes = 2 * (self.common.params.ring_size + rustix::param::page_size()) as u64;
    }
}
