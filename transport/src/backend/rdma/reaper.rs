//! The completion queue. Whoever reaps records what it finds for both halves, and wakes the other.
//!
//! Invariant: a receive that a control post used is posted again before that post's credit is
//! applied. That is what bounds the control posts in flight.

use std::sync::Arc;

use ringway_ring::{Completions, Credit, Flags, Half, Immediate, Sleepers, WakeOn, Wakeups};
use ringway_verbs_sys as ffi;

use super::endpoint::Resources;
use super::landing::Landing;
use super::poster::{READ_ID, SEND_ID};
use super::pull::Pulls;
use super::{Rdma, device_removed, fatal_verb_error};
use crate::error::{Error, ErrorKind, Result};
use crate::sys::lock;
use crate::sys::verbs::queue::{Completion, Queue};
use crate::wire::handshake::RdmaMode;

/// Completions taken in one poll.
const POLL_BATCH: usize = 16;

pub(super) struct Reaper {
    pub(super) sleepers: Sleepers,
    pub(super) inbox: Inbox,
}

pub(super) struct Inbox {
    /// `None` once the queue pair is gone, when all that will ever arrive has been reaped.
    pub(super) resources: Option<Arc<Resources>>,
    completions: [Completion; POLL_BATCH],
    pub(super) state: State,
}

pub(super) struct State {
    pub(super) landing: Landing,
    pub(super) pulls: Pulls,
    pub(super) finished: bool,
    receiver: Receiver,
    /// The opcode of a receive of frames in this mode. Posts of no bytes are always sends.
    opcode: u32,
    /// Nothing more is taken from a peer that has broken the protocol.
    broken: bool,
    /// The peer's device has refused a request, which has failed the queue pair. Either the peer broke
    /// the protocol or it is dying, and the background task waits to see which.
    pub(super) refusal: Option<Error>,
    tally: Tally,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Receiver {
    Reading,
    /// Gone, but the peer must not reuse its buffers while our reads are in flight.
    Stopping,
    Stopped,
}

/// What completions have said that concerns the poster.
#[derive(Default)]
struct Tally {
    /// Whether anything below is set, or a control receive waits to be posted again.
    any: bool,
    credit: Credit,
    flags: Flags,
    heartbeats: u64,
    last_send: Option<u64>,
    sends: u64,
    heard_from_peer: bool,
    refused: bool,
    error: Option<Error>,
}

impl Reaper {
    pub(super) fn new(
        resources: Arc<Resources>,
        landing: Landing,
        pulls: Pulls,
        mode: RdmaMode,
    ) -> Self {
        let writes = mode == RdmaMode::WriteRing;
        let opcode = if writes { ffi::IBV_WC_RECV_RDMA_WITH_IMM } else { ffi::IBV_WC_RECV };
        let (receiver, tally) = (Receiver::Reading, Tally::default());
        let state = State {
            landing,
            pulls,
            finished: false,
            receiver,
            opcode,
            broken: false,
            refusal: None,
            tally,
        };
        let inbox = Inbox { resources: Some(resources), completions: Default::default(), state };
        Self { sleepers: Sleepers::default(), inbox }
    }

    #[inline]
    pub(super) fn reap(&mut self, rdma: &Rdma, caller: Option<Half>) {
        self.sleepers.reap(&mut Reaping(rdma, &mut self.inbox), caller);
    }

    pub(super) fn arm(&mut self, rdma: &Rdma, half: Half, wake_on: WakeOn) {
        self.sleepers.arm(&mut Reaping(rdma, &mut self.inbox), half, wake_on);
    }

    pub(super) fn stop(&mut self, rdma: &Rdma) {
        self.sleepers.disarm(Half::Receive);
        self.inbox.state.receiver = Receiver::Stopping;
        self.inbox.state.landing.discard();
        self.inbox.settle(rdma);
    }

    pub(super) fn is_stopping(&self) -> bool {
        self.inbox.state.receiver == Receiver::Stopping
    }

    /// Destroys the verbs objects, and only then frees what the device might have touched. The ring
    /// stays mapped, so what has arrived can still be read.
    pub(super) fn tear_down(&mut self, rdma: &Rdma) {
        self.reap(rdma, None);
        rdma.channel.replace(&rdma.signals[0]);
        let theirs = lock(&rdma.poster).resources.take();
        drop((theirs, self.inbox.resources.take()));
        self.inbox.state.pulls.fail();
        rdma.common.in_flight().end_from(0);
        self.sleepers.announce(&mut Reaping(rdma, &mut self.inbox), Wakeups::ALL, None);
    }
}

impl Inbox {
    /// Returns what the reader has left, and moves the pulls along.
    pub(super) fn settle(&mut self, rdma: &Rdma) {
        if let Some(resources) = &self.resources {
            self.state.settle(rdma, &resources.queue, &mut Wakeups::default());
        }
    }
}

impl State {
    #[inline]
    fn digest(&mut self, completion: &Completion, queue: &Queue, news: &mut Wakeups) {
        let result = if completion.status != ffi::IBV_WC_SUCCESS {
            self.note_failure(completion.status, queue)
        } else if completion.wr_id & SEND_ID == 0 {
            self.receive(completion, news).inspect_err(|_| self.broken = true)
        } else {
            if completion.wr_id & READ_ID != 0 {
                self.pulls.complete();
            }
            self.tally.sends += 1;
            (self.tally.any, self.tally.last_send) = (true, Some(completion.wr_id));
            Ok(())
        };
        if let Err(error) = result {
            self.tally.any = true;
            self.tally.error.get_or_insert(error);
        }
    }

    #[cold]
    fn note_failure(&mut self, status: u32, queue: &Queue) -> Result<()> {
        match status {
            // All that follows a refusal is flushed, which tells nothing new.
            _ if self.refusal.is_some() => {}
            // A dead key gives the first for a read or a write, and one of the others for a send.
            ffi::IBV_WC_REM_ACCESS_ERR | ffi::IBV_WC_REM_OP_ERR | ffi::IBV_WC_REM_INV_REQ_ERR => {
                self.refusal = Some(failure(status, queue));
                self.tally.refused = true;
                self.tally.any = true;
            }
            _ => return Err(failure(status, queue)),
        }
        Ok(())
    }

    #[inline]
    fn receive(&mut self, completion: &Completion, news: &mut Wakeups) -> Result<()> {
        let opcode = if completion.byte_len == 0 { ffi::IBV_WC_RECV } else { self.opcode };
        let sound = completion.opcode == opcode && completion.wc_flags & ffi::IBV_WC_WITH_IMM != 0;
        let immediate = Immediate::from_bits(u32::from_be(completion.imm_data))
            .filter(|_| sound && !self.broken);
        let immediate = immediate.ok_or_else(|| Error::protocol("a malformed notice"))?;
        let (index, len, flags) =
            (completion.wr_id as u32, completion.byte_len as usize, immediate.flags());
        if let Some(credit) = immediate.credit() {
            self.tally.any = true;
            self.tally.credit.ring += credit.ring;
            self.tally.credit.receives += credit.receives;
            self.tally.credit.descriptors += credit.descriptors;
        }
        let plain = flags == Flags::NONE && len > 0 && !self.finished;
        if !(plain && self.receiver == Receiver::Reading && self.tally.heard_from_peer) {
            return self.receive_special(index, len, flags, news);
        }
        news.receive = true;
        self.landing.land(index, len)
    }

    #[inline(never)]
    fn receive_special(
        &mut self,
        index: u32,
        len: usize,
        flags: Flags,
        news: &mut Wakeups,
    ) -> Result<()> {
        let control = flags.any(Flags::CONTROL);
        if len > 0 && (control || self.finished) {
            return Err(Error::protocol("data where none may be"));
        }
        if len > 0 && self.receiver == Receiver::Reading {
            if flags.any(Flags::WRAP) {
                self.landing.wrap()?;
            }
            self.landing.land(index, len)?;
        } else {
            self.landing.recycle(index, !control);
        }
        if flags.any(Flags::URGENT) {
            self.landing.press();
        }
        self.finished |= flags.any(Flags::FINISH);
        news.urgent |= flags.any(Flags::URGENT | Flags::FINISH);
        news.receive |= len > 0 || flags.any(Flags::URGENT | Flags::FINISH);
        self.tally.heartbeats += u64::from(len == 0 && !control);
        self.tally.flags = self.tally.flags | flags;
        (self.tally.any, self.tally.heard_from_peer) = (true, true);
        Ok(())
    }

    /// Acts on the tally, under one hold of the poster's lock.
    #[inline(never)]
    fn settle(&mut self, rdma: &Rdma, queue: &Queue, news: &mut Wakeups) {
        let (common, heard_from_peer) = (&*rdma.common, self.tally.heard_from_peer);
        let mut tally =
            std::mem::replace(&mut self.tally, Tally { heard_from_peer, ..Tally::default() });
        let owed = self.landing.give_back(queue).unwrap_or_else(|cause| {
            tally.error.get_or_insert(fatal_verb_error("post a receive", cause));
            (0, 0)
        });
        let mut poster = lock(&rdma.poster);
        poster.pending_credits.receives += owed.0;
        poster.pending_credits.bytes += owed.1 as u64;
        poster.completions += tally.sends;
        poster.heard += tally.heartbeats;
        poster.peer_wants_stalls |= tally.flags.any(Flags::REPORT_STALLS);
        if let Some(id) = tally.last_send {
            poster.complete(id);
        }
        if tally.credit != Credit::default() {
            tally.error = tally.error.or(poster.credit(common, tally.credit).err());
        }
        if tally.flags.any(Flags::STOP) {
            common.set_peer_stopped();
        }
        if common.peer_stopped() {
            common.in_flight().end_from(0);
        }
        news.send |= tally.any;
        // After the stop, so that an orderly end is never taken for a loss.
        if let Some(error) = tally.error {
            common.fail(error);
        }
        if tally.refused {
            common.task_handle.schedule();
        }
        if heard_from_peer && !poster.is_confirmed() {
            poster.confirm(common);
        }
        if self.receiver == Receiver::Stopping && self.pulls.abandon() {
            self.receiver = Receiver::Stopped;
            poster.say(common, Flags::STOP);
        }
        news.receive |= self.pulls.has_work() && self.pulls.advance(common, &mut poster);
        poster.say(common, Flags::NONE);
    }
}

#[cold]
fn failure(status: u32, queue: &Queue) -> Error {
    let said = queue.describe(status);
    let lost =
        |how| Error::new(ErrorKind::PeerLost, format_args!("the peer is lost: {how} ({said})"));
    match status {
        ffi::IBV_WC_RETRY_EXC_ERR => lost("its host or the link to it is dead"),
        ffi::IBV_WC_WR_FLUSH_ERR => lost("the queue pair has failed"),
        ffi::IBV_WC_FATAL_ERR => device_removed(),
        ffi::IBV_WC_REM_ACCESS_ERR => {
            Error::protocol(format_args!("a key or an address that is not valid ({said})"))
        }
        ffi::IBV_WC_LOC_PROT_ERR | ffi::IBV_WC_GENERAL_ERR => {
            Error::new(ErrorKind::Other, format_args!("the device reports: {said}"))
        }
        _ => {
            Error::protocol(format_args!("or expected something that the device refuses ({said})"))
        }
    }
}

struct Reaping<'a>(&'a Rdma, &'a mut Inbox);

impl Reaping<'_> {
    fn call(&self, action: &str, verb: impl FnOnce(&Queue) -> std::io::Result<()>) {
        if let Some(Err(cause)) = self.1.resources.as_ref().map(|resources| verb(&resources.queue))
        {
            self.0.common.fail(fatal_verb_error(action, cause));
        }
    }
}

impl Completions for Reaping<'_> {
    fn take_events(&mut self) {
        self.call("read the completion channel", Queue::take_events);
    }

    fn request_event(&mut self, wake_on: WakeOn) {
        self.call("arm the completion queue", |queue| {
            queue.request_event(wake_on == WakeOn::Urgent)
        });
    }

    #[inline]
    fn reap(&mut self) -> Wakeups {
        let Self(rdma, Inbox { resources, completions, state }) = self;
        let mut news = Wakeups::default();
        let Some(resources) = resources else { return news };
        // No more than the queue holds: what comes after that came after any arming, too.
        let mut left = resources.capacity;
        loop {
            let count = resources.queue.poll(completions).unwrap_or_else(|cause| {
                rdma.common.fail(fatal_verb_error("poll the completion queue", cause));
                0
            });
            for completion in &completions[..count] {
                state.digest(completion, &resources.queue, &mut news);
            }
            if state.tally.any || state.landing.is_worth_returning() {
                state.settle(rdma, &resources.queue, &mut news);
            }
            if count < POLL_BATCH || left <= count {
                return news;
            }
            left -= count;
        }
    }

    fn signal(&mut self, half: Half, raised: bool) {
        let signal = &self.0.signals[half as usize];
        if raised { signal.raise() } else { signal.clear() }
    }
}
