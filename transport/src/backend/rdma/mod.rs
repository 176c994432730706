//! RDMA verbs over one reliable connection.
//!
//! Frames are built in a registered mirror, and each flush is one post: an RDMA write into the same
//! place of the peer's ring, or a send into one of its posted buffers. The immediate carries credits.
//! The receiver reads only what completions have announced, and pulls big payloads by RDMA read.
//!
//! The halves share two short locks, never held across user code or sleep. In lock order: the
//! reaper's, around the completion queue; the poster's, around the send queue and the credits.
//!
//! Invariant: memory that the device may touch is freed only after its completion, or once the
//! queue pair is gone.

pub(crate) mod endpoint;
mod landing;
pub(crate) mod path;
mod poster;
mod pull;
mod reaper;
mod recv;
mod send;

use std::io;
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use poster::Poster;
use reaper::Reaper;
use ringway_ring::{Half, Sleep, WakeOn};
use ringway_verbs_sys as ffi;
pub(crate) use send::RdmaSend;

use super::{CommonState, Driver};
use crate::background::{TaskStatus, next_tick};
use crate::error::{Error, ErrorKind, Result};
use crate::pool::{Chunk, MrRef};
use crate::stats::Stats;
use crate::sys::linux::poll::{EventFd, READABLE, ReplaceableFd, WaitSet};
use crate::sys::lock;
use crate::sys::verbs::cm::{CmId, release_removed_devices};

/// How soon the background thread tries again to post what found the send queue full, or to read an
/// event for which there was no memory.
const RETRY: Duration = Duration::from_millis(1);

/// The least time that a peer whose device has refused a request gets to disconnect. A dying process
/// must first unpin all its memory, and may have to wait for a core.
const LEAST_TIME_TO_DIE: Duration = Duration::from_secs(1);

type Registrar = Box<dyn Fn(&Chunk, Range<usize>) -> Result<MrRef> + Send + Sync>;

struct Rdma {
    common: Arc<CommonState>,
    reaper: Mutex<Reaper>,
    poster: Mutex<Poster>,
    /// By `Half`: raised when someone else has reaped that half's news.
    signals: [Arc<EventFd>; 2],
    /// The completion channel. A removed device is freed only when that is closed.
    channel: Arc<ReplaceableFd>,
    registrar: Registrar,
    watch: Mutex<Watch>,
    locked_bytes: usize,
}

/// The background task's own state.
struct Watch {
    id: Option<Arc<CmId>>,
    /// On the accepting side, until the client has answered: by when it must.
    unconfirmed: Option<Option<Instant>>,
    next_probe: Option<Instant>,
    /// When the peer's device was found to have refused a request.
    refused_at: Option<Instant>,
    /// The last try to read the connection manager's events lacked memory.
    has_unread_events: bool,
}

pub(crate) fn device_removed() -> Error {
    Error::new(ErrorKind::DeviceRemoved, "the RDMA device was removed")
}

/// A verb that fails on a device that worked before.
#[cold]
pub(crate) fn verb_failed(action: &str, cause: io::Error) -> Error {
    match cause.raw_os_error() {
        Some(libc::EIO | libc::ENODEV) => device_removed(),
        Some(libc::EACCES) => path::explain_user_change(Error::os(action, cause)),
        _ => Error::os(action, cause),
    }
}

/// A failed verb that ends an open connection. It is never `ResourceLimit`, which tells a receiver to
/// try again.
#[cold]
fn fatal_verb_error(action: &str, cause: io::Error) -> Error {
    match verb_failed(action, cause) {
        error if error.kind() == ErrorKind::ResourceLimit => {
            error.explained(ErrorKind::Other, "the connection has ended")
        }
        error => error,
    }
}

impl Rdma {
    /// Reaps on behalf of a caller that is neither half.
    fn reap(&self) {
        lock(&self.reaper).reap(self, None);
    }

    fn arm(&self, half: Half, _: Sleep, wake_on: WakeOn) {
        lock(&self.reaper).arm(self, half, wake_on);
    }

    fn disarm(&self, half: Half) {
        lock(&self.reaper).sleepers.disarm(half);
    }

    fn watch(&self, half: Half, waits: &mut WaitSet) {
        waits.add(self.channel.clone(), READABLE);
        waits.add(self.signals[half as usize].clone(), READABLE);
    }

    /// Reads the connection manager's events. Returns the error that they end the connection with.
    fn serve_events(&self, id: &CmId, watch: &mut Watch) -> Option<Error> {
        watch.has_unread_events = false;
        let lost = |how| Error::new(ErrorKind::PeerLost, format_args!("the peer is lost: {how}"));
        let mut end = None;
        loop {
            match id.next_event().map(|event| event.map(|event| event.kind)) {
                Ok(None) => break,
                Ok(Some(ffi::RDMA_CM_EVENT_ESTABLISHED)) => {
                    watch.unconfirmed = None;
                    lock(&self.poster).confirm(&self.common);
                }
                Ok(Some(ffi::RDMA_CM_EVENT_DEVICE_REMOVAL)) => return Some(device_removed()),
                Ok(Some(ffi::RDMA_CM_EVENT_DISCONNECTED | ffi::RDMA_CM_EVENT_REJECTED)) => {
                    end = Some(lost("its process ended, or it aborted the connection"));
                }
                // After a neighbour's change this comes on sound connections too; the probe decides.
                Ok(Some(ffi::RDMA_CM_EVENT_UNREACHABLE | ffi::RDMA_CM_EVENT_CONNECT_ERROR)) => {
                    watch.unconfirmed = watch.unconfirmed.map(|_| Some(Instant::now()));
                }
                Ok(Some(_)) => {}
                // librdmacm allocates each event before it reads it, so none is lost.
                Err(cause) if cause.raw_os_error() == Some(libc::ENOMEM) => {
                    watch.has_unread_events = true;
                    return end;
                }
                Err(cause) => return Some(fatal_verb_error("read a connection event", cause)),
            }
        }
        if watch.unconfirmed.flatten().is_some_and(|deadline| deadline <= Instant::now()) {
            watch.unconfirmed = None;
            self.reap();
            if !lock(&self.poster).is_confirmed() {
                end = Some(lost("it never finished the handshake"));
            }
        }
        end
    }

    /// The kernel frees a dying process's keys first, and disconnects only after that. So a refused
    /// request is a breach of the protocol only if no disconnect follows within a quarter of the
    /// liveness time. Returns when that runs out.
    fn judge_refusal(&self, watch: &mut Watch, events_read_at: Instant) -> Option<Instant> {
        let refusal = lock(&self.reaper).inbox.state.refusal.clone()?;
        let time_to_die = (self.common.liveness / 4).max(LEAST_TIME_TO_DIE);
        let due = watch.refused_at.get_or_insert_with(Instant::now).checked_add(time_to_die)?;
        if due <= events_read_at {
            self.common.fail(refusal);
        }
        Some(due)
    }
}

impl Driver for Rdma {
    fn reclaim(&self) {
        self.reap();
    }

    fn run_background(&self, waits: &mut WaitSet) -> Option<Instant> {
        let mut watch = lock(&self.watch);
        let id = watch.id.clone()?;
        let now = Instant::now();
        let end = self.serve_events(&id, &mut watch);
        // Before the verdict, since the peer's last words may tell that it closed in order.
        self.reap();
        if let Some(error) = end {
            self.common.fail(error);
        }
        let verdict = self.judge_refusal(&mut watch, now);
        let mut poster = lock(&self.poster);
        if watch.next_probe.is_some_and(|due| due <= Instant::now()) {
            poster.probe(&self.common);
            watch.next_probe = next_tick(self.common.liveness / 4);
        }
        if !watch.has_unread_events {
            waits.add(id.channel().clone(), READABLE);
        }
        let retry = (poster.is_behind() || watch.has_unread_events).then(|| Instant::now() + RETRY);
        [retry, verdict, watch.next_probe, watch.unconfirmed.flatten()].into_iter().flatten().min()
    }

    fn undelivered(&self) -> Option<u64> {
        let stopping = lock(&self.reaper).is_stopping();
        let poster = lock(&self.poster);
        let owes = stopping || poster.has_unacknowledged() || self.common.in_flight().count() > 0;
        owes.then(|| poster.progress())
    }

    fn hang_up(&self, _: &mut WaitSet) -> TaskStatus {
        let mut watch = lock(&self.watch);
        if let Some(id) = &watch.id {
            id.disconnect();
            lock(&self.reaper).tear_down(self);
        }
        // Only now, so that a call after a panic does all of it again.
        watch.id = None;
        drop(watch);
        if self.common.fault().is_some_and(|fault| fault.kind() == ErrorKind::DeviceRemoved) {
            release_removed_devices();
        }
        TaskStatus::Done
    }

    #[cfg(feature = "tokio")]
    fn register(&self, location: &crate::pool::Location) {
        // The send or the receive that needs the buffer tries again, and deals with a failure.
        let _ = (self.registrar)(&location.chunk, location.range.clone());
    }

    fn count(&self, stats: &mut Stats) {
        lock(&self.poster).count(stats);
        stats.ring_bytes = self.locked_bytes as u64;
    }
}
