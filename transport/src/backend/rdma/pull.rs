//! Reading big payloads out of the sender's pool, in the order of their descriptors.
//!
//! Invariant: a buffer stays here until its last read has completed, or the queue pair is gone.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use ringway_ring::Flags;

use super::poster::Poster;
use crate::backend::{CommonState, Fetched};
use crate::pool::{Buf, MrRef};
use crate::sys::linux::pages::PeerPages;
use crate::sys::verbs::memory::{LocalKey, RemoteKey};
use crate::sys::verbs::queue::Span;
use crate::wire::descriptor::Descriptor;

/// Reads in flight, and payloads fetched ahead. Enough to hide a round trip between two.
pub(super) const READ_DEPTH: u8 = 4;
/// The longest read, which every device takes; and the bytes fetched ahead.
const READ_BYTES: usize = 4 << 20;
/// How often a long pull tells the sender that it is moving, so that its linger does not run out.
const HEARTBEAT: Duration = Duration::from_millis(100);
const SOFT_ROCE_VENDOR: u32 = 0xff_ffff;
/// The smallest MTU.
const ONE_PACKET: usize = 256;

/// The most that the last read of a payload may take on this vendor's device.
///
/// When a late acknowledgement interrupts the answer to a read, Soft-RoCE fails the queue pair, yet
/// reports that read as a success (`check_ack` in Linux 6.12's `rxe_comp.c`). A read of one packet
/// cannot be interrupted, and is flushed if the one before it was, so it vouches for the payload.
pub(super) fn longest_last_read(vendor: u32) -> usize {
    if vendor == SOFT_ROCE_VENDOR { ONE_PACKET } else { usize::MAX }
}

pub(super) struct Pull {
    buf: Buf,
    /// `None` if the buffer could not be registered. The bytes then come through the bounce buffer.
    mr: Option<MrRef>,
    bounced: bool,
    /// The application chose the buffer, and can ask for it if the pull fails. Only the oldest can be.
    chosen: bool,
    remote: (u64, RemoteKey),
    asked: usize,
    got: usize,
}

impl Pull {
    pub(super) fn new(descriptor: &Descriptor, buf: Buf, mr: Option<MrRef>, chosen: bool) -> Self {
        let remote = (descriptor.place.address, RemoteKey(descriptor.place.key));
        let bounced = mr.is_none() && !buf.is_empty();
        Self { buf, mr, bounced, chosen, remote, asked: 0, got: 0 }
    }
}

pub(super) struct Pulls {
    queue: VecDeque<Pull>,
    /// How many at the front are whole.
    whole: usize,
    /// The lengths of the reads in flight.
    reads: VecDeque<usize>,
    bounce: PeerPages,
    bounce_key: LocalKey,
    bounce_busy: bool,
    longest_last_read: usize,
    /// When the sender last heard of the pull that is under way.
    reported: Option<Instant>,
    /// No more reads are posted.
    abandoned: bool,
}

impl Pulls {
    pub(super) fn new(bounce: PeerPages, bounce_key: LocalKey, longest_last_read: usize) -> Self {
        let (queue, reads) = Default::default();
        Self {
            queue,
            whole: 0,
            reads,
            bounce,
            bounce_key,
            bounce_busy: false,
            longest_last_read,
            reported: None,
            abandoned: false,
        }
    }

    pub(super) fn push(&mut self, pull: Pull) {
        self.queue.push_back(pull);
    }

    /// Whether one more may be fetched ahead.
    pub(super) fn has_room(&self) -> bool {
        self.queue.len() < READ_DEPTH.into()
            && self.queue.iter().map(|pull| pull.buf.len()).sum::<usize>() < READ_BYTES
    }

    pub(super) fn is_reading(&self) -> bool {
        !self.reads.is_empty()
    }

    #[inline]
    pub(super) fn has_work(&self) -> bool {
        self.whole < self.queue.len()
    }

    /// The oldest read has completed.
    pub(super) fn complete(&mut self) {
        let Some(len) = self.reads.pop_front() else { return };
        let Some(pull) = self.queue.iter_mut().find(|pull| pull.got < pull.asked) else { return };
        if pull.bounced {
            pull.buf[pull.got..pull.got + len].copy_from_slice(self.bounce.bytes(0..len));
            self.bounce_busy = false;
        }
        pull.got += len;
    }

    /// Releases the payloads that are whole, and posts the reads that there is room for. Returns
    /// whether any became whole.
    pub(super) fn advance(&mut self, common: &CommonState, poster: &mut Poster) -> bool {
        let before = self.whole;
        while let Some(pull) =
            self.queue.get_mut(self.whole).filter(|pull| pull.got == pull.buf.len())
        {
            (pull.mr, self.reported) = (None, None);
            self.whole += 1;
            poster.pending_credits.descriptors += 1;
        }
        if self.queue.get(self.whole).is_some_and(|pull| pull.got > 0) {
            let now = Instant::now();
            // It leaves the two credits that the sending half may be counting on.
            if now - *self.reported.get_or_insert(now) > HEARTBEAT
                && poster.post_empty(common, Flags::NONE, 2)
            {
                self.reported = Some(now);
            }
        }
        // The release goes first, so that it does not queue behind long reads.
        poster.say(common, Flags::NONE);
        while !self.abandoned && self.reads.len() < READ_DEPTH.into() && poster.may_post_other() {
            let Some(pull) = self.queue.iter_mut().find(|pull| pull.asked < pull.buf.len()) else {
                break;
            };
            let mut left = pull.buf.len() - pull.asked;
            if left > self.longest_last_read {
                left -= self.longest_last_read;
            }
            let (len, local) = match &pull.mr {
                Some(mr) => {
                    let len = left.min(READ_BYTES);
                    (
                        len,
                        Span::new(
                            pull.buf.pages().pages(),
                            pull.asked..pull.asked + len,
                            mr.keys().local,
                        ),
                    )
                }
                None if std::mem::replace(&mut self.bounce_busy, true) => break,
                None => {
                    let len = left.min(self.bounce.len());
                    (len, Span::new(self.bounce.pages(), 0..len, self.bounce_key))
                }
            };
            poster.read(common, local, (pull.remote.0 + pull.asked as u64, pull.remote.1));
            pull.asked += len;
            self.reads.push_back(len);
        }
        self.whole > before
    }

    /// The oldest payload, if it is whole.
    pub(super) fn take(&mut self) -> Option<Fetched> {
        self.whole = self.whole.checked_sub(1)?;
        self.queue.pop_front().map(|pull| Fetched::Landed(pull.buf, pull.bounced))
    }

    /// Nobody will take these. Frees them all if no read is in flight, and returns whether it did.
    pub(super) fn abandon(&mut self) -> bool {
        self.abandoned = true;
        if !self.is_reading() {
            self.truncate(0);
            self.whole = 0;
        }
        !self.is_reading()
    }

    /// The queue pair is gone. What is whole can still be taken, and so can a chosen buffer.
    pub(super) fn fail(&mut self) {
        self.reads.clear();
        let chosen = self.queue.front().is_some_and(|pull| pull.chosen);
        self.truncate(self.whole.max(chosen.into()));
    }

    fn truncate(&mut self, len: usize) {
        for pull in self.queue.drain(len..) {
            drop(pull.mr);
            pull.buf.discard();
        }
    }

    /// The buffer of the oldest pull, once the queue pair is gone and `take` has nothing.
    pub(super) fn take_unfinished(&mut self) -> Option<Buf> {
        self.queue.pop_front().map(|pull| pull.buf)
    }

    /// The application can no longer ask for a buffer that it chose.
    pub(super) fn disown(&mut self) {
        if let Some(pull) = self.queue.front_mut() {
            pull.chosen = false;
        }
    }
}

impl Drop for Pulls {
    fn drop(&mut self) {
        self.truncate(0);
    }
}
