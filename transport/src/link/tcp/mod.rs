//! TCP: frames as a byte stream, with each big payload straight after its descriptor.
//!
//! A sender must learn that its peer has stopped reading even if nobody on its own side reads up to
//! the stop frame. So that frame carries a number from the handshake and is always the stream's last,
//! and it can be recognised at the stream's end without parsing what comes before.

mod inlet;
mod outlet;
mod setup;

use std::io::IoSliceMut;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use outlet::Outbox;
pub(crate) use outlet::TcpOutlet;
use ringway_ring::{FRAME_ALIGN, Header, Kind};
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, Shutdown, sockopt};
pub(super) use setup::{connect, listen};

use super::{Common, Driver};
use crate::error::{Error, ErrorKind};
use crate::os::poll::{HUNG_UP, READABLE, WRITABLE, WaitSet, is_ready};
use crate::os::{lock, socket};
use crate::service::{Next, next_beat};
use crate::stats::Stats;

/// A frame with at most 8 bytes of payload.
type Signoff = [u8; FRAME_ALIGN];

/// How much unread input is looked through for a stop frame while the peer is still there.
const PEEK_LIMIT: usize = 16 << 10;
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

/// Appends `bytes` to the stream whose last bytes are `tail`.
fn follow(tail: &mut Signoff, bytes: &[u8]) {
    let new = bytes.len().min(tail.len());
    tail.copy_within(new.., 0);
    tail[FRAME_ALIGN - new..].copy_from_slice(&bytes[bytes.len() - new..]);
}

struct Tcp {
    common: Arc<Common>,
    socket: Arc<OwnedFd>,
    outbox: Mutex<Outbox>,
    /// The last bytes read. The lock is held across every read.
    tail: Mutex<Signoff>,
    our_stop: Signoff,
    their_stop: Signoff,
    /// Our receiver has gone, so the background thread throws input away.
    stopped: AtomicBool,
}

impl Tcp {
    /// Reads what has come. `None` is the end of the stream, and 0 is nothing yet.
    fn read(&self, parts: &mut [IoSliceMut<'_>]) -> Option<usize> {
        let mut tail = lock(&self.tail);
        let got = match parts {
            [only] => net::recv(&self.socket, &mut **only, RecvFlags::empty()).map(|(len, _)| len),
            _ => rustix::io::readv(&self.socket, parts),
        };
        match got {
            Err(Errno::AGAIN) => Some(0),
            Ok(len @ 1..) => {
                parts.iter().fold(len, |left, part| {
                    follow(&mut tail, &part[..left.min(part.len())]);
                    left.saturating_sub(part.len())
                });
                if *tail == self.their_stop {
                    self.common.note_peer_stopped();
                }
                Some(len)
            }
            Ok(0) | Err(_) => {
                drop(tail);
                self.lose_peer(got.err());
                None
            }
        }
    }

    /// The bytes that wait in the socket.
    fn unread(&self) -> usize {
        // It fails only on a listening socket.
        rustix::io::ioctl_fionread(&self.socket).unwrap_or(0) as usize
    }

    /// Looks for the stop frame at the end of the unread input, if that is short enough.
    fn peek_for_stop(&self, limit: usize) {
        let tail = lock(&self.tail);
        let unread = self.unread();
        if (1..=limit).contains(&unread) && !self.common.peer_stopped() {
            let (mut bytes, mut tail) = (vec![0; unread], *tail);
            let peeked = net::recv(&self.socket, &mut bytes[..], RecvFlags::PEEK);
            follow(&mut tail, &bytes[..peeked.map_or(0, |(len, _)| len)]);
            if tail == self.their_stop {
                self.common.note_peer_stopped();
            }
        }
    }

    #[cold]
    fn lose_peer(&self, cause: Option<Errno>) -> Error {
        self.peek_for_stop(usize::MAX);
        self.common.lose_peer(match cause {
            None | Some(Errno::CONNRESET | Errno::PIPE) => {
                "its process ended, or it aborted the connection".into()
            }
            Some(cause) => format!("its host or the link to it is dead ({cause})"),
        });
        self.common.send_error()
    }

    fn discard_input(&self) {
        let mut sink = [0; 64 << 10];
        let mut read = |_| self.read(&mut [IoSliceMut::new(&mut sink)]).is_some_and(|len| len > 0);
        let _ = (0..DISCARDS_PER_TURN).all(&mut read);
    }
}

impl Driver for Tcp {
    fn reclaim(&self) {
        // A failure is recorded in `common`.
        let _ = lock(&self.outbox).write(self);
    }

    fn attend(&self, waits: &mut WaitSet) -> Option<Instant> {
        let mut events = HUNG_UP;
        // Pairs with the release store in `TcpInlet::stop`.
        if self.stopped.load(Ordering::Acquire) {
            self.discard_input();
            events |= READABLE;
        } else {
            self.peek_for_stop(PEEK_LIMIT);
        }
        if lock(&self.outbox).write_in_background(self) {
            events |= WRITABLE;
        }
        let liveness = self.common.liveness;
        if is_ready(&self.socket, HUNG_UP) {
            self.lose_peer(sockopt::socket_error(&self.socket).ok().and_then(Result::err));
        } else if socket::silence(&self.socket).is_some_and(|time| time > liveness * 7 / 10) {
            // Keep-alive covers only an idle socket, and TCP_USER_TIMEOUT would end a stopped peer.
            self.lose_peer(Some(Errno::TIMEDOUT));
        }
        waits.add(self.socket.clone(), events);
        next_beat(liveness / 8)
    }

    fn undelivered(&self) -> Option<u64> {
        let outbox = lock(&self.outbox);
        let unacknowledged = socket::unacknowledged(&self.socket) as u64;
        let acknowledged = outbox.written.wrapping_sub(unacknowledged);
        (unacknowledged > 0 || !outbox.is_empty()).then_some(acknowledged)
    }

    fn hang_up(&self, _: &mut WaitSet) -> Next {
        // These fail only if the peer is gone already.
        if self.common.fault().is_some_and(|fault| fault.kind() != ErrorKind::PeerLost) {
            // A reset reaches the peer even through a full window.
            let _ = net::connect_unspec(&self.socket);
        }
        // This keeps what has come readable, and wakes our own waiters.
        let _ = net::shutdown(&self.socket, Shutdown::Both);
        lock(&self.outbox).abandon(self);
        Next::Done
    }

    fn count(&self, stats: &mut Stats) {
        stats.doorbells = lock(&self.outbox).writes;
        stats.ring_bytes = 2 * (self.common.terms.ring_size + rustix::param::page_size()) as u64;
    }
}
