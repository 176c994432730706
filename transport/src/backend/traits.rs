//! What a back end implements.

use std::ops::Range;
use std::time::Instant;

use ringway_ring::{Look, Reader, Sleep, WakeOn, Writer};

use super::shm::PeerBuf;
use crate::background::TaskStatus;
use crate::error::Result;
use crate::pool::{Buf, Chunk, MrRef, Payload};
use crate::stats::Stats;
use crate::sys::linux::pages::{RecvRing, SendRing};
use crate::sys::linux::poll::WaitSet;
use crate::wire::descriptor::{Descriptor, PayloadAddress};

/// How a half goes to sleep. After `arm` the caller looks for work once more.
pub(crate) trait Sleeper {
    fn arm(&mut self, sleep: Sleep, wake_on: WakeOn);
    fn disarm(&mut self);
    /// Adds the descriptors that end the sleep.
    fn add_wait_fds(&self, waits: &mut WaitSet);
    /// Sleeps after `arm(Sleep::Blocked, wake_on)`. It may return early for no reason.
    fn block(&mut self, _wish: WakeOn, deadline: Option<Instant>) {
        let mut waits = WaitSet::default();
        self.add_wait_fds(&mut waits);
        waits.wait(deadline);
    }
}

/// A back end's sending half. No call blocks, and an error means that the connection has failed
/// unless the call says otherwise.
pub(crate) trait SendBackend: Sleeper {
    /// Moves the writer's window so that a frame of `size` bytes fits, if it can. It may flush.
    fn make_room(&mut self, writer: &mut Writer, ring: &mut SendRing, size: usize) -> Result<bool>;
    /// Has the committed frames reach the peer with no further call.
    fn flush(&mut self, writer: &mut Writer, ring: &mut SendRing, urgent: bool) -> Result<()>;
    /// A send was refused, so a receiver that waits for urgent messages must wake.
    fn report_stall(&mut self, _writer: &mut Writer) {}
    /// How many loans may be out at once.
    fn max_descriptors(&self) -> usize {
        Descriptor::SLOTS
    }
    /// Whether the peer can be given `bytes`, which lie in `chunk`, where they are.
    fn can_send_zero_copy(&self, _chunk: &Chunk, _bytes: &[u8]) -> bool {
        true
    }
    /// Gets a range of a chunk ready to be lent: on RDMA, reachable by the device. An error leaves the
    /// connection working, and `Full` means that the peer must take an earlier loan first.
    fn register_range(&mut self, _chunk: &Chunk, _range: Range<usize>) -> Result<Option<MrRef>> {
        Ok(None)
    }
    /// Says where a payload lies. A descriptor for it must be the next frame. An error leaves the
    /// connection working.
    fn locate_payload(
        &mut self,
        payload: &Payload,
        mr: Option<&MrRef>,
        slot: u8,
    ) -> Result<PayloadAddress>;
    /// Ends the stream. Everything has been flushed.
    fn finish(&mut self, writer: &mut Writer, ring: &mut SendRing);
    /// Ring bytes that were written and not given back.
    fn backlog(&self, writer: &Writer) -> u64;
}

/// What a back end can say when the reader has no whole message.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Refill {
    /// The window has moved: look again.
    Again,
    Empty,
    Finished,
}

/// A big message's payload.
pub(crate) enum Fetched {
    /// In a buffer of ours, with whether the library copied it there.
    Owned { buf: Buf, is_copied: bool },
    /// In the peer's pages.
    Peer(PeerBuf),
}

/// A back end's receiving half. No call blocks. An error ends the connection, unless the call says
/// otherwise.
pub(crate) trait RecvBackend: Sleeper {
    /// Deals with what the reader found in place of a message. All that was lent is back by now.
    fn refill(&mut self, reader: &mut Reader, ring: &mut RecvRing, found: Look) -> Result<Refill>;
    /// Gets the payload of the oldest descriptor, over as many calls as that takes. It may take
    /// `into` to land in. `ResourceLimit` leaves the connection working: nothing has changed, `into`
    /// included, and the call will be repeated.
    fn fetch(
        &mut self,
        reader: &mut Reader,
        ring: &mut RecvRing,
        descriptor: &Descriptor,
        into: &mut Option<Buf>,
    ) -> Result<Option<Fetched>>;
    /// After `fetch` has ended the connection: the buffer that it took from `into`, if any. No device
    /// can touch it any more.
    fn take_unfinished(&mut self) -> Option<Buf> {
        None
    }
    /// Whether to `prefetch` one more descriptor, if it is the next frame.
    fn wants_prefetch(&self) -> bool {
        false
    }
    fn prefetch(&mut self, _descriptor: &Descriptor) -> Result<()> {
        Ok(())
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
    /// Ends the loans that the peer is done with.
    fn release_completed(&self);
    /// Background work on a sound connection. Returns when to be called again at the latest.
    fn run_background(&self, waits: &mut WaitSet) -> Option<Instant>;
    /// `None` once the peer can read everything without us; else a number that changes with progress.
    fn delivery_progress(&self) -> Option<u64>;
    /// Hangs up, wakes every waiter and frees what it can, over as many calls as that takes.
    fn shut_down(&self, waits: &mut WaitSet) -> TaskStatus;
    /// `Some` if pool memory must be registered with a device before it is sent or received into. A send
    /// or a receive registers what it needs, but any thread may do so ahead of it.
    fn registrar(&self) -> Option<&Registrar> {
        None
    }
    /// Fills in the back end's share of the sending half's counters.
    fn fill_stats(&self, stats: &mut Stats);
}
