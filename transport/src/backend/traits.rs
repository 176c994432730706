//! The traits that a back end implements: one for each half, and one for work on other threads.

use std::ops::Range;
use std::task::Waker;
use std::time::Instant;

use ringway_ring::{Look, Reader, WakeOn, Writer};

use super::coalesce::{ExitProgress, Transmit};
use super::shm::PeerBuf;
use crate::background::TaskStatus;
use crate::completions::CompletionGroup;
use crate::error::Result;
use crate::pool::{Buf, Chunk, MrRef, Payload};
use crate::stats::Stats;
use crate::sys::linux::pages::{RecvRing, SendRing};
use crate::sys::linux::poll::WaitSet;
use crate::wire::descriptor::{Descriptor, PayloadAddress};

/// The event loop that a half is parked in.
pub(crate) struct Parking<'a> {
    /// The half adds the file descriptors whose readiness is to end the loop's sleep.
    pub(crate) fds: WaitSet,
    /// The half may call this in place of making one of them ready. It is the library's own, and may be called
    /// under any lock.
    pub(crate) waker: &'a Waker,
    /// The completion queues that the loop itself polls and arms.
    pub(crate) group: Option<&'a CompletionGroup>,
    /// Set by a member of `group`. It gains nothing from being polled.
    pub(crate) is_group_member: bool,
}

impl<'a> Parking<'a> {
    #[inline]
    pub(crate) fn new(waker: &'a Waker) -> Self {
        Self { fds: WaitSet::default(), waker, group: None, is_group_member: false }
    }
}

/// How a half sleeps. A blocking call uses `arm`, checks for work once more, and calls `block`. An event loop
/// uses `park` in place of both. Either calls `disarm` afterwards.
pub(crate) trait Sleeper {
    /// Asks that the events in `wake_on` end the next `block`.
    fn arm(&mut self, wake_on: WakeOn);
    /// Sleeps after `arm(wake_on)`. Spurious wake-ups are allowed.
    fn block(&mut self, wake_on: WakeOn, deadline: Option<Instant>);
    /// Asks that the events in `wake_on` wake an event loop.
    fn park(&mut self, wake_on: WakeOn, parking: &mut Parking<'_>);
    /// Withdraws the request of `arm` or `park`.
    fn disarm(&mut self);
    /// A waker with which another thread ends a `block`, at any time after the `arm` before it. It never blocks.
    /// With `None`, a half that has an interrupter sleeps through `park` instead, which costs it an eventfd.
    fn waker(&self) -> Option<Waker> {
        None
    }
}

/// A back end's sending half. No call blocks, and an error means that the connection has failed
/// unless the call says otherwise.
pub(crate) trait SendBackend: Sleeper {
    /// Tries to move the writer's window so that a frame of `size` bytes fits, and returns whether
    /// the frame fits. This call may flush.
    fn make_room(&mut self, writer: &mut Writer, ring: &mut SendRing, size: usize) -> Result<bool>;
    /// Transmits the committed frames. They reach the peer with no further call.
    fn flush(&mut self, writer: &mut Writer, ring: &mut SendRing, when: Transmit) -> Result<()>;
    /// A send was refused, so a receiver that waits for urgent messages must wake.
    fn report_stall(&mut self, _writer: &mut Writer) {}
    /// The most buffers that may be in flight at once.
    fn max_descriptors(&self) -> usize {
        Descriptor::SLOTS
    }
    /// Whether `bytes`, which lie in `chunk`, can be sent without a copy.
    fn can_send_zero_copy(&self, _chunk: &Chunk, _bytes: &[u8]) -> bool {
        true
    }
    /// Prepares a range of a chunk for a zero-copy send. On RDMA that registers the range with the
    /// device. An error leaves the connection working, and `Full` means that the peer must receive
    /// an earlier buffer first.
    fn register_range(&mut self, _chunk: &Chunk, _range: Range<usize>) -> Result<Option<MrRef>> {
        Ok(None)
    }
    /// Returns the address of `payload` for its descriptor, which must be the next frame. An error
    /// leaves the connection working.
    fn locate_payload(
        &mut self,
        payload: &Payload,
        mr: Option<&MrRef>,
        slot: u8,
    ) -> Result<PayloadAddress>;
    /// Ends the stream. The caller has flushed every frame, and none is deferred.
    fn finish(&mut self, writer: &mut Writer, ring: &mut SendRing);
}

/// The result of [`RecvBackend::refill`].
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Refill {
    /// The window has moved, so the caller should read again.
    Again,
    /// Nothing more has arrived.
    Empty,
    /// The peer has ended its stream, and every message has been read.
    Finished,
}

/// A large message's payload.
pub(crate) enum Fetched {
    /// In a buffer of this end. `is_copied` says whether the library copied the payload there.
    Owned { buf: Buf, is_copied: bool },
    /// In the peer's pages.
    Peer(PeerBuf),
}

/// A back end's receiving half. No call blocks. An error ends the connection, unless the call says
/// otherwise.
pub(crate) trait RecvBackend: Sleeper {
    /// Handles `found`, which the reader found in place of a message. No message is borrowed from
    /// the ring during this call.
    fn refill(&mut self, reader: &mut Reader, ring: &mut RecvRing, found: Look) -> Result<Refill>;
    /// A shortcut for `refill`: if the reader is at the end of its window and the next frames are known to
    /// have arrived, moves it there and returns true. No message is borrowed from the ring during this call.
    fn advance_window(&mut self, _reader: &mut Reader) -> bool {
        false
    }

    /// Gets the payload of the oldest descriptor, and returns `None` until the payload is complete.
    /// The back end may take the landing buffer out of `into`.
    ///
    /// `ResourceLimit` leaves the connection working: nothing has changed, `into` included, and the
    /// caller will repeat the call.
    fn fetch(
        &mut self,
        reader: &mut Reader,
        ring: &mut RecvRing,
        descriptor: &Descriptor,
        into: &mut Option<Buf>,
    ) -> Result<Option<Fetched>>;
    /// After `fetch` has ended the connection, returns the buffers of the unfinished payloads, one for
    /// each call and oldest first. No device can access them any more.
    fn take_unfinished(&mut self) -> Option<Buf> {
        None
    }
    /// Whether to `prefetch` one more descriptor, if it is the next frame.
    fn wants_prefetch(&self) -> bool {
        false
    }
    /// Starts to transfer a descriptor's payload before `fetch` asks for the payload.
    fn prefetch(&mut self, _descriptor: &Descriptor) -> Result<()> {
        Ok(())
    }
    /// Like `wants_prefetch`, for `prefetch_into`.
    fn wants_landing_buffer(&self) -> bool {
        false
    }
    /// Like `prefetch`, into the landing buffer that it takes out of `into`. Every earlier payload that
    /// `fetch` has not returned has a landing buffer too. Returns false if it has changed nothing.
    fn prefetch_into(&mut self, _descriptor: &Descriptor, _into: &mut Option<Buf>) -> bool {
        false
    }
    /// Whether an urgent message or the end of the stream waits, or the sender has stalled.
    fn has_urgent(&mut self, reader: &mut Reader, ring: &mut RecvRing) -> Result<bool>;
    /// Tells the peer that nothing more will be read.
    fn stop(&mut self);
}

/// Registers a range of a pool chunk with the connection's device, or finds it registered.
pub(crate) type Registrar = dyn Fn(&Chunk, Range<usize>) -> Result<MrRef> + Send + Sync;

/// The part of a back end that works while the application is elsewhere.
pub(crate) trait Driver: Send + Sync {
    /// Releases the in-flight buffers that the peer is done with.
    fn release_completed(&self);
    /// Does the background work of a connection that has not failed, and adds the file descriptors
    /// to watch to `waits`. Returns the latest time for the next call.
    fn run_background(&self, waits: &mut WaitSet) -> Option<Instant>;
    /// Returns `None` once the peer can read everything without this end's help. Until then,
    /// returns a number that changes whenever delivery makes progress.
    fn delivery_progress(&self) -> Option<u64>;
    /// Transmits the frames that are deferred, if there are any. An error has failed the connection.
    fn transmit_deferred(&self) -> Result<()> {
        Ok(())
    }

    /// Like `delivery_progress`, for a process that exits while the sender has not finished. No frame is
    /// deferred after the first call, and those that are sent after it are not waited for.
    fn exit_progress(&self) -> Option<ExitProgress> {
        None
    }

    /// Tells the peer why this end has aborted, as far as that is possible without blocking. The peer's back end
    /// passes it to `CommonState::set_peer_abort_reason`.
    ///
    /// `reason` has 1 to `MAX_ABORT_REASON` bytes, and `Features::ABORT_REASON` is agreed. The call comes at
    /// most once, on the aborting thread: after `transmit_deferred`, after the connection has failed with
    /// `Aborted`, and before `shut_down`. Another thread may still be inside a call of either half, and the
    /// sender may have finished. `shut_down` may wait a short, bounded time for the reason to leave.
    fn send_abort_reason(&self, _reason: &[u8]) {}

    /// Disconnects, wakes every waiter and frees what can be freed. The background task repeats the
    /// call until it returns `TaskStatus::Done`.
    fn shut_down(&self, waits: &mut WaitSet) -> TaskStatus;
    /// `Some` if pool memory must be registered with a device before it is sent or received into. A send
    /// or a receive registers what it needs, but any thread may do so ahead of it.
    fn registrar(&self) -> Option<&Registrar> {
        None
    }
    /// Fills in the back end's share of the sending half's counters. Its share of `backlog_bytes` is the ring
    /// bytes that have been flushed and not yet released.
    fn fill_stats(&self, stats: &mut Stats);
}
