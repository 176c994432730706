//! The sending half. Invariant: the writer's window is open only while the post that will carry it is
//! sure to go out, so a message that has been accepted never waits for a later call.

use std::ops::Range;
use std::sync::Arc;

use ringway_ring::{Flags, Half, Sleep, Space, WakeOn, Writer};

use super::poster::Poster;
use super::{Rdma, device_removed};
use crate::backend::{SendBackend, Sleeper};
use crate::error::{Error, Result};
use crate::pool::{Chunk, LockedMemory, MrRef, Payload};
use crate::sys::linux::pages::{Pages, SendRing};
use crate::sys::linux::poll::WaitSet;
use crate::sys::lock;
use crate::sys::verbs::memory::enforced_locked_memory_limit;
use crate::wire::descriptor::PayloadAddress;
use crate::wire::handshake::RdmaMode;

/// A post starts with at least this much room before the mirror's end, so that a batch of small
/// messages is not split by the wrap.
const UNBROKEN_RUN: usize = 4096;

pub(crate) struct RdmaSend {
    rdma: Arc<Rdma>,
    mirror: Pages,
    window: Window,
    max_descriptors: usize,
    locked_memory_limit: Option<usize>,
    /// Data has been posted since a stall was last reported.
    unreported: bool,
}

struct Window {
    space: Space,
    /// The most bytes in one post.
    longest: usize,
    unbroken: usize,
    /// `WRAP`, if the next post starts a lap.
    wrapped: Flags,
}

impl Window {
    #[inline]
    fn open(&mut self, poster: &Poster, writer: &mut Writer, size: usize) -> bool {
        let starts_post = writer.pending() == 0;
        if starts_post && !poster.may_post_data() {
            writer.limit(0);
            return false;
        }
        self.space.free_to(writer, poster.freed()).expect("checked when it was credited");
        let wraps = |size| self.space.should_wrap(writer, size);
        if starts_post && (wraps(size) || wraps(self.unbroken.max(size))) {
            self.space.wrap(writer);
            self.wrapped = Flags::WRAP;
        }
        self.slide(writer);
        writer.fits(size)
    }

    /// Gives the next post what is known to be free.
    #[inline]
    fn slide(&self, writer: &mut Writer) {
        self.space.widen(writer, 0);
        writer.limit(self.longest);
    }
}

impl RdmaSend {
    pub(super) fn new(rdma: Arc<Rdma>, mirror: Pages) -> Self {
        let params = rdma.common.params;
        let window = Window {
            space: Space::carried(mirror.len()),
            longest: if params.mode == RdmaMode::WriteRing {
                mirror.len()
            } else {
                params.buffer_size
            },
            unbroken: UNBROKEN_RUN.min(mirror.len() / 8),
            wrapped: Flags::NONE,
        };
        let max_descriptors = lock(&rdma.poster).max_descriptors();
        let locked_memory_limit = enforced_locked_memory_limit();
        Self { rdma, mirror, window, max_descriptors, locked_memory_limit, unreported: false }
    }

    fn open(&mut self, writer: &mut Writer, size: usize) -> bool {
        self.window.open(&lock(&self.rdma.poster), writer, size)
    }
}

impl SendBackend for RdmaSend {
    fn make_room(&mut self, writer: &mut Writer, ring: &mut SendRing, size: usize) -> Result<bool> {
        if self.open(writer, size) && (writer.pending() > 0 || writer.fits(self.window.unbroken)) {
            return Ok(true);
        }
        lock(&self.rdma.reaper).reap(&self.rdma, Some(Half::Send));
        if self.open(writer, size) {
            return Ok(true);
        }
        if writer.pending() == 0 {
            return Ok(false);
        }
        self.flush(writer, ring, false)?;
        Ok(self.open(writer, size))
    }

    fn flush(&mut self, writer: &mut Writer, ring: &mut SendRing, urgent: bool) -> Result<()> {
        let bytes = writer.seal(&ring.headers());
        let mut flags = std::mem::take(&mut self.window.wrapped);
        if urgent {
            flags = flags | Flags::URGENT;
        }
        self.unreported = true;
        let mut poster = lock(&self.rdma.poster);
        let posted =
            poster.post_data(&self.rdma.common, bytes, self.window.space.position(writer), flags);
        if self.window.longest < self.mirror.len() {
            self.window.slide(writer);
        }
        if !(poster.may_post_data() && writer.fits(self.window.unbroken)) {
            self.window.open(&poster, writer, 0);
            if !writer.fits(self.window.unbroken) {
                // Has the next post reap first: the credit that allows the wrap may be waiting.
                writer.limit(0);
            }
        }
        posted
    }

    fn report_stall(&mut self, writer: &mut Writer) {
        if self.unreported {
            let mut poster = lock(&self.rdma.poster);
            if poster.peer_wants_stalls && poster.post_empty(&self.rdma.common, Flags::URGENT, 0) {
                self.unreported = false;
                self.window.open(&poster, writer, 0);
            }
        }
    }

    fn max_descriptors(&self) -> usize {
        self.max_descriptors
    }

    fn register_range(&mut self, chunk: &Chunk, range: Range<usize>) -> Result<Option<MrRef>> {
        if let Some(limit) = self.locked_memory_limit {
            let on_its_way = self.rdma.common.in_flight().bytes();
            if on_its_way > 0 && !LockedMemory::is_within_share(on_its_way + range.len(), limit) {
                return Err(Error::FULL);
            }
        }
        let pinned = (!range.is_empty()).then(|| (self.rdma.registrar)(chunk, range)).transpose();
        let common = &self.rdma.common;
        pinned.map_err(|error| {
            // The event that tells of the removal may not have been served yet.
            if matches!(error.raw_os_error(), Some(libc::EIO | libc::ENODEV)) {
                common.fail(device_removed());
            }
            if common.is_open() { error } else { common.send_error() }
        })
    }

    fn place(&mut self, payload: &Payload, mr: Option<&MrRef>, _: u8) -> Result<PayloadAddress> {
        let key = mr.map_or(0, |mr| mr.keys().remote.0);
        Ok(PayloadAddress { address: payload.address(), key, new_chunk: false })
    }

    fn finish(&mut self, _: &mut Writer, _: &mut SendRing) {
        self.disarm();
        lock(&self.rdma.poster).say(&self.rdma.common, Flags::FINISH);
    }

    fn backlog(&self, writer: &Writer) -> u64 {
        let (poster, params) = (lock(&self.rdma.poster), self.rdma.common.params);
        match params.mode {
            RdmaMode::WriteRing => self.window.space.position(writer) - poster.freed(),
            // The mirror is free once a send has landed. What stays taken is a whole buffer.
            RdmaMode::SendReceive => {
                writer.pending() as u64 + poster.receives_out() * params.buffer_size as u64
            }
        }
    }
}

impl Sleeper for RdmaSend {
    fn arm(&mut self, sleep: Sleep, wake_on: WakeOn) {
        self.rdma.arm(Half::Send, sleep, wake_on);
    }

    fn disarm(&mut self) {
        self.rdma.disarm(Half::Send);
    }

    fn watch(&self, waits: &mut WaitSet) {
        self.rdma.watch(Half::Send, waits);
    }
}
