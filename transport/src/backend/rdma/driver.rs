//! What both halves of an RDMA connection and its background task share. It polls and arms the completion
//! queue, and wakes the half that another caller's poll has found work for. The queue is the connection's
//! own, or else that of a `CompletionGroup`.
//!
//! There are two locks, so that a half that spins on the completion queue does not hold up the other
//! half's sends. The receive lock is taken first. Neither is held across the application's code or a sleep.

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::Waker;
use std::time::Instant;

use ringway_ring::{Completions, Half, Sleepers, WakeOn, Wakeups};

use super::errors::fatal_verb_error;
use super::recv_side::RecvSide;
use super::resources::Resources;
use super::send_side::SendSide;
use crate::backend::{CommonState, Parking, Registrar};
use crate::completions::{ChannelWait, FailedVerb, Membership, WakeSlots};
use crate::error::Result;
use crate::pool::{Chunk, MrRef};
use crate::sys::lock;
use crate::sys::verbs::completion::WorkCompletion;
use crate::sys::verbs::cq::PollBatch;

/// How a connection gets its completions, and sleeps until it has some.
pub(super) struct CompletionPath {
    /// `None` if the connection has a completion queue of its own.
    pub(super) membership: Option<Membership>,
    pub(super) wait: Arc<ChannelWait>,
    pub(super) wake_slots: Arc<WakeSlots>,
}

pub(super) struct RdmaDriver {
    pub(super) common: Arc<CommonState>,
    /// Declared before `recv_lock`, which must drop the last reference to the queue pair.
    send_lock: Mutex<SendSide>,
    recv_lock: Mutex<RecvState>,
    wait: Arc<ChannelWait>,
    wake_slots: Arc<WakeSlots>,
    pub(super) registrar: Box<Registrar>,
}

/// All that the receive lock guards.
pub(super) struct RecvState {
    pub(super) sleepers: Sleepers,
    /// `None` after teardown, when every completion that will ever come has been handled. Declared before
    /// `side`, so that the queue pair is destroyed before the buffers of its reads are freed.
    resources: Option<Arc<Resources>>,
    /// Also `None` after teardown.
    membership: Option<Membership>,
    pub(super) side: RecvSide,
    batch: PollBatch,
    /// This end has aborted, and the teardown waits for the reason to reach the peer.
    pub(super) is_aborting: bool,
}

impl RecvState {
    #[inline]
    pub(super) fn is_torn_down(&self) -> bool {
        self.resources.is_none()
    }
}

/// Why a connection reaps its completions. That decides what a member of a group leaves to others.
#[derive(Clone, Copy, PartialEq)]
enum Reason {
    /// To receive. The group's owner may be about to poll anyway.
    Receive,
    /// To sleep in the group's owner, which polls and arms for all members.
    SleepInOwner,
    /// To sleep anywhere else. Arming the group polls it too.
    SleepElsewhere,
    Other,
}

impl RdmaDriver {
    pub(super) fn new(
        common: Arc<CommonState>,
        resources: Arc<Resources>,
        send_side: SendSide,
        recv_side: RecvSide,
        path: CompletionPath,
    ) -> Arc<Self> {
        let registrar = Box::new(resources.domain_ref.registrar());
        let recv_state = RecvState {
            sleepers: Sleepers::default(),
            resources: Some(resources),
            membership: path.membership,
            side: recv_side,
            batch: Default::default(),
            is_aborting: false,
        };
        Arc::new(Self {
            common,
            recv_lock: Mutex::new(recv_state),
            send_lock: Mutex::new(send_side),
            wait: path.wait,
            wake_slots: path.wake_slots,
            registrar,
        })
    }

    #[inline]
    pub(super) fn lock_recv(&self) -> MutexGuard<'_, RecvState> {
        lock(&self.recv_lock)
    }

    #[inline]
    pub(super) fn lock_send(&self) -> MutexGuard<'_, SendSide> {
        lock(&self.send_lock)
    }

    pub(super) fn register(&self, chunk: &Chunk, range: Range<usize>) -> Result<MrRef> {
        (self.registrar)(chunk, range)
    }

    /// Handles all completions that wait, and wakes the sleeping halves that they concern, except `caller`.
    #[inline]
    pub(super) fn poll(&self, state: &mut RecvState, caller: Option<Half>) {
        let reason = if caller == Some(Half::Receive) { Reason::Receive } else { Reason::Other };
        let (sleepers, mut cq) = self.split(state, reason);
        sleepers.reap(&mut cq, caller);
    }

    /// Arms the completion queue for a blocking call of `half`, and polls it once more.
    pub(super) fn arm(&self, half: Half, wake_on: WakeOn) {
        let waker = Waker::from(self.wait.clone());
        self.arm_with(&mut self.lock_recv(), half, wake_on, &waker, Reason::SleepElsewhere);
    }

    pub(super) fn block(&self, half: Half, deadline: Option<Instant>) {
        self.wait.block(&self.wake_slots[half], deadline);
    }

    /// A waker that ends the `block` of `half`.
    pub(super) fn waker(&self, half: Half) -> Waker {
        self.wake_slots.waker(half)
    }

    /// Like `arm`, for an event loop.
    pub(super) fn park(&self, half: Half, wake_on: WakeOn, parking: &mut Parking<'_>) {
        let state = &mut *self.lock_recv();
        let in_owner = state.membership.as_ref().zip(parking.group);
        parking.is_group_member = in_owner.is_some_and(|(member, group)| member.is_in(group));
        if parking.is_group_member {
            return self.arm_with(state, half, wake_on, parking.waker, Reason::SleepInOwner);
        }
        self.arm_with(state, half, wake_on, parking.waker, Reason::SleepElsewhere);
        if !state.is_torn_down() {
            self.wait.add_channel_fd(&mut parking.fds);
        }
    }

    fn arm_with(
        &self,
        state: &mut RecvState,
        half: Half,
        wake_on: WakeOn,
        waker: &Waker,
        reason: Reason,
    ) {
        self.wake_slots[half].arm(waker);
        let (sleepers, mut cq) = self.split(state, reason);
        sleepers.arm(&mut cq, half, wake_on);
    }

    pub(super) fn disarm(&self, half: Half) {
        self.wake_slots[half].disarm();
        self.lock_recv().sleepers.disarm(half);
    }

    /// Posts the requests that follow from a change that the receiving half has made to the protocol.
    pub(super) fn update_send_side(&self, state: &mut RecvState) {
        if let Some(resources) = &state.resources {
            state.side.update_send_side(&self.send_lock, &resources.queues, &self.common);
            // No completion was handled, so these can concern only the caller.
            state.side.handler.take_wakeups();
        }
    }

    /// Ends the waits of both halves after an abort, ahead of a teardown that has to wait.
    pub(super) fn announce_abort(&self) {
        let state = &mut *self.lock_recv();
        state.is_aborting = true;
        let (sleepers, mut cq) = self.split(state, Reason::Other);
        sleepers.announce(&mut cq, Wakeups::ALL, None);
    }

    /// Destroys the verbs objects, and only then frees what the device might have touched. The receive
    /// memory stays mapped, so the frames that have arrived can still be read.
    pub(super) fn tear_down(&self) {
        let state = &mut *self.lock_recv();
        self.poll(state, None);
        self.lock_send().resources = None;
        state.resources = None;
        state.membership = None;
        state.side.free_incomplete_payloads();
        self.common.in_flight().release_from(0);
        let (sleepers, mut cq) = self.split(state, Reason::Other);
        sleepers.announce(&mut cq, Wakeups::ALL, None);
    }

    #[inline(always)]
    fn split<'a>(
        &'a self,
        state: &'a mut RecvState,
        reason: Reason,
    ) -> (&'a mut Sleepers, LockedCq<'a>) {
        let RecvState { sleepers, resources, membership, side, batch, .. } = state;
        let resources = resources.as_deref();
        (sleepers, LockedCq { driver: self, resources, membership, side, batch, reason })
    }

    #[inline]
    fn check(&self, outcome: Result<(), FailedVerb>) {
        if let Err(failure) = outcome {
            self.common.fail(fatal_verb_error(failure.action, failure.cause()));
        }
    }

    #[inline(always)]
    fn handle(
        &self,
        side: &mut RecvSide,
        resources: &Resources,
        completions: &mut [WorkCompletion],
    ) {
        side.handle_completions(completions, &resources.queues, &self.common);
        if side.handler.needs_update() {
            side.update_send_side(&self.send_lock, &resources.queues, &self.common);
        }
    }

    /// Handles the completions in a member's inbox.
    #[inline(never)]
    fn reap_inbox(
        &self,
        side: &mut RecvSide,
        resources: &Resources,
        membership: &mut Membership,
        reason: Reason,
    ) -> Result<(), FailedVerb> {
        let should_poll = match reason {
            Reason::Receive => !membership.is_owner_polling(),
            Reason::SleepInOwner | Reason::SleepElsewhere => false,
            Reason::Other => true,
        };
        membership.take_completions(should_poll, |taken| self.handle(side, resources, taken))
    }
}

/// The completion queue under the receive lock, in the form that `Sleepers` works on.
struct LockedCq<'a> {
    driver: &'a RdmaDriver,
    resources: Option<&'a Resources>,
    membership: &'a mut Option<Membership>,
    side: &'a mut RecvSide,
    batch: &'a mut PollBatch,
    reason: Reason,
}

impl Completions for LockedCq<'_> {
    /// A group takes its events when it is armed.
    fn take_events(&mut self) {
        if let (Some(resources), None) = (self.resources, &self.membership) {
            let taken = resources.completion_queue().channel().take_events();
            self.driver.check(taken.map_err(FailedVerb::reading_events));
        }
    }

    fn request_event(&mut self, wake_on: WakeOn) {
        if let Some(membership) = self.membership {
            membership.set_wake_on(wake_on);
            if self.reason != Reason::SleepInOwner {
                membership.arm();
            }
        } else if let Some(resources) = self.resources {
            let solicited_only = wake_on == WakeOn::Urgent;
            let armed = resources.completion_queue().arm(solicited_only);
            self.driver.check(armed.map_err(FailedVerb::arming));
        }
    }

    #[inline]
    fn reap(&mut self) -> Wakeups {
        let Self { driver, side, .. } = self;
        let Some(resources) = self.resources else { return Wakeups::default() };
        let outcome = match self.membership {
            Some(membership) => driver.reap_inbox(side, resources, membership, self.reason),
            None => resources
                .completion_queue()
                .drain(self.batch, |completions| driver.handle(side, resources, completions))
                .map_err(FailedVerb::polling),
        };
        driver.check(outcome);
        side.handler.take_wakeups()
    }

    fn signal(&mut self, half: Half, raised: bool) {
        if raised {
            self.driver.wake_slots[half].wake();
        }
    }
}
