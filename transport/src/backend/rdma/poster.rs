//! The send queue and the credits.
//!
//! Ring bytes, the peer's receives and send-queue slots are three separate budgets. Invariant: once
//! `may_post_data` has held, the next data post succeeds, whatever else is posted in between.

use std::ops::Range;
use std::sync::Arc;

use ringway_ring::{Credit, CreditLimits, Flags, Immediate, PendingCredits};
use ringway_verbs_sys as ffi;

use super::endpoint::Resources;
use super::fatal_verb_error;
use crate::backend::CommonState;
use crate::error::{Error, Result};
use crate::stats::Stats;
use crate::sys::linux::pages::Pages;
use crate::sys::verbs::memory::{LocalKey, RemoteKey};
use crate::sys::verbs::queue::{Span, Work};
use crate::wire::handshake::{Params, RdmaMode};

/// One post in this many asks for a completion, which frees the slots of all before it.
const SIGNAL_PERIOD: u32 = 16;
/// Slots that data leaves to credits and reads.
const SLOTS_FOR_CONTROL: u32 = 4;
/// Send-queue slots beyond one for each receive of the peer.
pub(super) const EXTRA_SLOTS: u32 = SIGNAL_PERIOD + 2 * SLOTS_FOR_CONTROL;

/// A send's id: this bit, its number in 30 bits, and the low 32 bits of the mirror position. A
/// receive's id is its index. On error a completion's opcode is not valid, so the id must tell.
pub(super) const SEND_ID: u64 = 1 << 63;
pub(super) const READ_ID: u64 = 1 << 62;
const NUMBER_MASK: u32 = (1 << 30) - 1;

/// A post from the mirror, fully decided.
struct Post {
    id: u64,
    flags: u32,
    immediate: Immediate,
    bytes: Range<usize>,
}

#[cold]
fn hold(held: &mut Vec<Post>, post: Post) -> Result<()> {
    held.push(post);
    Ok(())
}

pub(super) struct Poster {
    pub(super) resources: Option<Arc<Resources>>,
    mirror: Pages,
    key: LocalKey,
    opcode: u32,
    /// The peer's ring.
    remote: (u64, RemoteKey),
    budget: CreditLimits,
    depth: u32,
    /// Posts that wait for the client's queue pair, which takes nothing before it has our answer.
    held: Option<Vec<Post>>,

    /// Data credits in hand.
    receives: u32,
    /// Mirror positions: posted, asked about, completed, and read by the peer.
    sent: u64,
    signalled: u64,
    completed: u64,
    credited: u64,
    /// Counts of posts, which wrap.
    posts: u32,
    unsignalled: u32,
    finished_posts: u32,
    /// The count after the last post that had a flag for the peer.
    last_flagged: Option<u32>,

    pub(super) pending_credits: PendingCredits,
    /// Flags that wait for a slot.
    unsaid: Flags,
    /// The background thread has been asked to post what waits.
    deferred: bool,
    pub(super) peer_wants_stalls: bool,
    /// Signs that the peer is reading.
    pub(super) heard: u64,
    doorbells: u64,
    pub(super) completions: u64,
}

impl Poster {
    pub(super) fn new(
        resources: Arc<Resources>,
        mirror: Pages,
        params: Params,
        remote: (u64, RemoteKey),
        confirmed: bool,
    ) -> Self {
        let budget = CreditLimits::new(params.receives.into());
        let writes = params.mode == RdmaMode::WriteRing;
        Self {
            key: resources.outgoing_key(),
            depth: resources.send_depth,
            resources: Some(resources),
            mirror,
            opcode: if writes {
                ffi::IBV_WR_RDMA_WRITE_WITH_IMM
            } else {
                ffi::IBV_WR_SEND_WITH_IMM
            },
            remote,
            budget,
            held: (!confirmed).then(Vec::new),
            receives: budget.receives(),
            sent: 0,
            signalled: 0,
            completed: 0,
            // A send needs no room in a ring of the peer's.
            credited: if writes { 0 } else { u64::MAX },
            posts: 0,
            unsignalled: 0,
            finished_posts: 0,
            last_flagged: None,
            pending_credits: PendingCredits::new(params.ring_size, budget),
            unsaid: Flags::NONE,
            deferred: false,
            peer_wants_stalls: false,
            heard: 0,
            doorbells: 0,
            completions: 0,
        }
    }

    #[inline]
    fn free_slots(&self) -> u32 {
        self.depth - self.posts.wrapping_sub(self.finished_posts)
    }

    /// One credit is kept back, to report a stall with.
    #[inline]
    pub(super) fn may_post_data(&self) -> bool {
        self.receives >= 2 && self.free_slots() > SLOTS_FOR_CONTROL
    }

    /// One slot is kept back, for the data that `may_post_data` has allowed.
    pub(super) fn may_post_other(&self) -> bool {
        self.free_slots() > 1
    }

    /// The position before which the mirror may be written again.
    #[inline]
    pub(super) fn freed(&self) -> u64 {
        self.completed.min(self.credited)
    }

    /// Posts mirror bytes that end at `position`.
    #[inline(always)]
    pub(super) fn post_data(
        &mut self,
        common: &CommonState,
        bytes: Range<usize>,
        position: u64,
        flags: Flags,
    ) -> Result<()> {
        self.receives -= 1;
        self.sent = position;
        // Mirror space comes back only with a completion.
        let signal = position - self.signalled >= self.mirror.len() as u64 / 8;
        self.post(common, bytes, flags, signal, flags.any(Flags::URGENT))
    }

    /// Posts no bytes on a data credit, if `spare` more would be left. Returns whether it did.
    #[inline(never)]
    pub(super) fn post_empty(&mut self, common: &CommonState, flags: Flags, spare: u32) -> bool {
        self.receives > spare
            && self.may_post_other()
            && self.post_data(common, 0..0, self.sent, flags).is_ok()
    }

    /// Tells the peer `flags`, and repays what is due. What finds no slot goes out later.
    #[inline]
    pub(super) fn say(&mut self, common: &CommonState, flags: Flags) {
        self.unsaid = self.unsaid | flags;
        if self.is_behind() {
            self.post_control(common);
        }
    }

    #[inline]
    pub(super) fn is_behind(&self) -> bool {
        self.unsaid != Flags::NONE || self.pending_credits.are_due()
    }

    #[inline(never)]
    fn post_control(&mut self, common: &CommonState) {
        if !self.may_post_other() {
            if !std::mem::replace(&mut self.deferred, true) {
                common.task_handle.schedule();
            }
            return;
        }
        self.deferred = false;
        let flags = std::mem::take(&mut self.unsaid);
        let flagged = flags != Flags::NONE;
        // A failure is recorded in `common`.
        let _ = self.post(common, 0..0, flags | Flags::CONTROL, flagged, flagged);
        if flagged {
            self.last_flagged = Some(self.posts);
        }
    }

    #[inline(always)]
    fn post(
        &mut self,
        common: &CommonState,
        bytes: Range<usize>,
        flags: Flags,
        signal: bool,
        solicit: bool,
    ) -> Result<()> {
        let (id, signalled) = self.number(signal);
        let immediate = Immediate::new(self.pending_credits.repay(), flags);
        let post = Post {
            id,
            flags: signalled | if solicit { ffi::IBV_SEND_SOLICITED } else { 0 },
            immediate,
            bytes,
        };
        match &mut self.held {
            None => self.submit(common, &post),
            Some(held) => hold(held, post),
        }
    }

    /// Takes a slot. Returns the post's id, and its flag if it is to be signalled.
    #[inline(always)]
    fn number(&mut self, signal: bool) -> (u64, u32) {
        self.posts = self.posts.wrapping_add(1);
        self.doorbells += 1;
        self.unsignalled += 1;
        if !signal && self.unsignalled < SIGNAL_PERIOD {
            return (SEND_ID, 0);
        }
        (self.unsignalled, self.signalled) = (0, self.sent);
        (
            SEND_ID | u64::from(self.posts & NUMBER_MASK) << 32 | u64::from(self.sent as u32),
            ffi::IBV_SEND_SIGNALED,
        )
    }

    #[inline(always)]
    fn submit(&self, common: &CommonState, post: &Post) -> Result<()> {
        self.ring_doorbell(
            common,
            &Work {
                id: post.id,
                // Never an empty write: Soft-RoCE fails a read that is repeated after one.
                opcode: if post.bytes.is_empty() { ffi::IBV_WR_SEND_WITH_IMM } else { self.opcode },
                flags: post.flags,
                immediate: post.immediate.bits(),
                local: Span::new(&self.mirror, post.bytes.clone(), self.key),
                remote: (self.remote.0.wrapping_add(post.bytes.start as u64), self.remote.1),
            },
        )
    }

    #[inline(always)]
    fn ring_doorbell(&self, common: &CommonState, work: &Work<'_>) -> Result<()> {
        // After a fault an earlier post may be missing, and the peer must not see a later one.
        match self.resources.as_ref().filter(|_| common.fault().is_none()) {
            Some(resources) => resources
                .queue
                .post(work)
                .map_err(|cause| common.fail(fatal_verb_error("post a send", cause))),
            None => Err(common.send_error()),
        }
    }

    /// The caller has checked `may_post_other`. A failure is recorded in `common`.
    pub(super) fn read(&mut self, common: &CommonState, local: Span<'_>, remote: (u64, RemoteKey)) {
        let (id, flags) = self.number(true);
        let work = Work {
            id: id | READ_ID,
            opcode: ffi::IBV_WR_RDMA_READ,
            flags,
            immediate: 0,
            local,
            remote,
        };
        let _ = self.ring_doorbell(common, &work);
    }

    /// An empty write needs no key and no receive, and the peer's card answers it even while the
    /// process is stopped. On a dead link it fails when its retries run out.
    pub(super) fn probe(&mut self, common: &CommonState) {
        // A signalled post that is under way probes as well. If it is a read, no empty write may
        // follow it: see `submit`.
        let awaits_nothing = self.posts.wrapping_sub(self.finished_posts) == self.unsignalled;
        if awaits_nothing && self.is_confirmed() && self.may_post_other() {
            let (id, flags) = self.number(true);
            let (local, remote) = (Span::new(&self.mirror, 0..0, self.key), self.remote);
            // A failure is recorded in `common`.
            let _ = self.ring_doorbell(
                common,
                &Work { id, opcode: ffi::IBV_WR_RDMA_WRITE, flags, immediate: 0, local, remote },
            );
        }
    }

    pub(super) fn is_confirmed(&self) -> bool {
        self.held.is_none()
    }

    /// The client is known to be ready.
    #[cold]
    pub(super) fn confirm(&mut self, common: &CommonState) {
        // A failure is recorded in `common`.
        let _ =
            self.held.take().into_iter().flatten().try_for_each(|post| self.submit(common, &post));
    }

    /// A signalled post has completed, and so have all before it.
    pub(super) fn complete(&mut self, id: u64) {
        let later = self.posts.wrapping_sub((id >> 32) as u32) & NUMBER_MASK;
        self.finished_posts = self.posts.wrapping_sub(later);
        self.completed = self.sent - u64::from((self.sent as u32).wrapping_sub(id as u32));
        self.last_flagged =
            self.last_flagged.filter(|&flagged| self.posts.wrapping_sub(flagged) < later);
    }

    pub(super) fn credit(&mut self, common: &CommonState, credit: Credit) -> Result<()> {
        let credited = self.credited.saturating_add(credit.ring_bytes(common.params.ring_size));
        let sound = self.receives + credit.receives <= self.budget.receives()
            && (credited <= self.sent || self.credited == u64::MAX)
            && (0..credit.descriptors)
                .all(|_| common.in_flight().end_oldest() || common.peer_stopped());
        if !sound {
            return Err(Error::protocol("credit for more than it was sent"));
        }
        self.credited = credited;
        self.receives += credit.receives;
        self.heard += 1;
        Ok(())
    }

    /// Whether a finish or a stop, and so anything before it, has yet to reach the peer's memory.
    pub(super) fn has_unacknowledged(&self) -> bool {
        self.unsaid != Flags::NONE || self.last_flagged.is_some()
    }

    pub(super) fn progress(&self) -> u64 {
        self.completed + self.heard
    }

    /// Data posts whose receives have not come back.
    pub(super) fn receives_out(&self) -> u64 {
        (self.budget.receives() - self.receives).into()
    }

    pub(super) fn max_descriptors(&self) -> usize {
        self.budget.descriptors() as usize
    }

    pub(super) fn count(&self, stats: &mut Stats) {
        (stats.doorbells, stats.send_completions) = (self.doorbells, self.completions);
    }
}
