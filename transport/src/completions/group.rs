//! The completion queues that the connections of one poller or reactor core share.
//!
//! Whoever polls them moves each completion to its connection's *inbox*, and wakes that connection. Usually
//! that is the group's *owner*, the poll set. But a member may be used from any thread, and then polls and
//! arms for itself and for all others. An inbox holds at most one completion for each slot of its queue
//! pair, since a slot is used again only after its completion has been handled.
//!
//! Invariant: whoever takes events from a channel arms its queues again, and then polls them. So it does
//! not matter which of several sleepers gets an event.
//!
//! A connection's receive lock is taken before the group's lock.

use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use ringway_ring::WakeOn;

use super::channel_wait::ChannelWait;
use super::device_queues::{DeviceQueues, FailedVerb, VectorChoice};
use super::inboxes::{InboxFlag, Inboxes};
use super::wake_slot::WakeSlots;
use crate::error::Result;
use crate::sys::linux::poll::WaitSet;
use crate::sys::linux::process::ForkGeneration;
use crate::sys::lock;
use crate::sys::verbs::cm::CmId;
use crate::sys::verbs::completion::{QpTag, WorkCompletion};
use crate::sys::verbs::cq::{CompletionQueue, PollBatch};
use crate::sys::verbs::qp::QueuePair;

/// Clones name the same group. It has no verbs object and no file descriptor while it has no member.
#[derive(Clone)]
pub(crate) struct CompletionGroup(Arc<GroupInner>);

struct GroupInner {
    state: Mutex<GroupState>,
    /// The owner reads this after it has been given a member, which orders the two. So it is relaxed.
    has_members: AtomicBool,
    /// The owner is awake and about to poll again, so a receive need not. It is a hint, and relaxed.
    is_owner_polling: AtomicBool,
    fork_generation: ForkGeneration,
}

#[derive(Default)]
struct GroupState {
    devices: Vec<DeviceQueues>,
    inboxes: Inboxes,
    /// How many members were last armed for urgent messages alone.
    urgent_only_members: usize,
    batch: PollBatch,
}

impl GroupState {
    /// Runs `verbs` on each device that has not failed. An error fails that device's members.
    #[inline]
    fn for_each_device(
        &mut self,
        mut verbs: impl FnMut(&DeviceQueues, &mut PollBatch, &mut Inboxes) -> Result<(), FailedVerb>,
    ) {
        for device in self.devices.iter_mut().filter(|device| device.failure.is_none()) {
            if let Err(failure) = verbs(device, &mut self.batch, &mut self.inboxes) {
                device.failure = Some(failure);
                self.inboxes.fail_members_of(&device.channel, failure);
            }
        }
    }

    /// `caller` is about to take its own completions, and so is not woken.
    #[inline]
    fn poll(&mut self, caller: Option<QpTag>) -> bool {
        let mut has_found_any = false;
        self.for_each_device(|device, batch, inboxes| {
            device.drain(batch, |completions| {
                has_found_any |= !completions.is_empty();
                inboxes.route(completions, caller);
            })
        });
        has_found_any
    }

    fn arm_and_poll(&mut self, caller: Option<QpTag>) {
        // A queue has one arming for all of its members.
        let solicited_only = self.urgent_only_members == self.inboxes.len();
        self.for_each_device(|device, _, _| device.arm(solicited_only));
        self.poll(caller);
    }

    /// The index in `devices` for the device of `id`.
    fn find_or_add_device(&mut self, id: &Arc<CmId>) -> Result<usize> {
        let is_usable =
            |device: &DeviceQueues| device.failure.is_none() && device.channel.is_on_device_of(id);
        if let Some(index) = self.devices.iter().position(is_usable) {
            return Ok(index);
        }
        self.devices.push(DeviceQueues::new(id)?);
        Ok(self.devices.len() - 1)
    }
}

/// The result of [`CompletionGroup::join`]. The fields are in the order in which they must be dropped.
pub(crate) struct Joined {
    pub(crate) qp: QueuePair,
    pub(crate) membership: Membership,
    pub(crate) wait: Arc<ChannelWait>,
    pub(crate) vector: u32,
}

impl CompletionGroup {
    pub(crate) fn new() -> Self {
        Self(Arc::new(GroupInner {
            state: Mutex::default(),
            has_members: AtomicBool::new(false),
            is_owner_polling: AtomicBool::new(false),
            fork_generation: ForkGeneration::current(),
        }))
    }

    pub(crate) fn fork_generation(&self) -> ForkGeneration {
        self.0.fork_generation
    }

    /// Has `create` make the queue pair of `id`, on a queue of this group that has `entries` free. Its
    /// completions wake `wake_slots`.
    pub(crate) fn join(
        &self,
        id: &Arc<CmId>,
        entries: u32,
        vector: VectorChoice<'_>,
        wake_slots: &Arc<WakeSlots>,
        create: impl FnOnce(&Arc<CompletionQueue>) -> Result<QueuePair>,
    ) -> Result<Joined> {
        let state = &mut *lock(&self.0.state);
        state.for_each_device(|device, batch, inboxes| {
            device.reclaim_entries(batch, |completions| inboxes.route(completions, None))
        });
        let index = state.find_or_add_device(id)?;
        let device = &mut state.devices[index];
        let joined = device.vector(vector).and_then(|vector| {
            let cq = device.add_member(entries, vector)?;
            let qp = create(&cq).inspect_err(|_| device.remove_member(&cq))?;
            device.channel.hold(id);
            let membership = Membership {
                group: self.clone(),
                tag: qp.tag(),
                flag: state.inboxes.add(qp.tag(), &device.channel, wake_slots),
                is_urgent_only: false,
                must_stop_polls_to_destroy: device.must_stop_polls_to_destroy,
                taken: Vec::new(),
                cq,
                id: id.clone(),
            };
            self.0.has_members.store(true, Ordering::Relaxed);
            Ok(Joined { qp, membership, wait: device.wait.clone(), vector })
        });
        state.devices.retain(|device| !device.is_unused());
        joined
    }

    #[inline]
    pub(crate) fn has_members(&self) -> bool {
        self.0.has_members.load(Ordering::Relaxed)
    }

    #[inline]
    pub(crate) fn set_owner_polling(&self, is_polling: bool) {
        self.0.is_owner_polling.store(is_polling, Ordering::Relaxed);
    }

    /// For the owner: polls all queues, and returns whether they had a completion.
    #[inline(never)]
    pub(crate) fn poll(&self) -> bool {
        lock(&self.0.state).poll(None)
    }

    /// For the owner, before it sleeps: arms all queues, polls them, and returns the channels to sleep on.
    pub(crate) fn arm(&self) -> WaitSet {
        let mut channels = WaitSet::default();
        if self.has_members() {
            let mut state = lock(&self.0.state);
            state.arm_and_poll(None);
            for device in state.devices.iter().filter(|device| device.failure.is_none()) {
                device.wait.add_channel_fd(&mut channels);
            }
        }
        channels
    }
}

impl fmt::Debug for CompletionGroup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CompletionGroup").finish_non_exhaustive()
    }
}

/// One connection's part in a group. Once it is dropped, that connection's completions are discarded.
pub(crate) struct Membership {
    group: CompletionGroup,
    tag: QpTag,
    flag: InboxFlag,
    is_urgent_only: bool,
    must_stop_polls_to_destroy: bool,
    /// Empty between uses. It changes places with the inbox's list, so that neither allocates again.
    taken: Vec<WorkCompletion>,
    /// Declared before `id`, so that the last member's id is destroyed after the queue and the channel.
    cq: Arc<CompletionQueue>,
    id: Arc<CmId>,
}

impl Membership {
    #[inline]
    pub(crate) fn is_in(&self, group: &CompletionGroup) -> bool {
        Arc::ptr_eq(&self.group.0, &group.0)
    }

    #[inline]
    pub(crate) fn is_owner_polling(&self) -> bool {
        self.group.0.is_owner_polling.load(Ordering::Relaxed)
    }

    /// Records what this member's halves want to be woken for, for the next arming.
    #[inline]
    pub(crate) fn set_wake_on(&mut self, wake_on: WakeOn) {
        let is_urgent_only = wake_on == WakeOn::Urgent;
        if is_urgent_only != std::mem::replace(&mut self.is_urgent_only, is_urgent_only) {
            let count = &mut lock(&self.group.0.state).urgent_only_members;
            *count = if is_urgent_only { *count + 1 } else { *count - 1 };
        }
    }

    /// Arms and polls the group's queues, for a sleep outside the group's owner.
    pub(crate) fn arm(&self) {
        lock(&self.group.0.state).arm_and_poll(Some(self.tag));
    }

    /// Passes this member's completions to `handle`, which is called once even if there are none. With
    /// `should_poll` the queues are polled first. An error comes after the last completion.
    #[inline]
    pub(crate) fn take_completions(
        &mut self,
        should_poll: bool,
        handle: impl FnOnce(&mut [WorkCompletion]),
    ) -> Result<(), FailedVerb> {
        let mut outcome = Ok(());
        if should_poll || self.flag.has_news() {
            let mut state = lock(&self.group.0.state);
            if should_poll {
                state.poll(Some(self.tag));
            }
            outcome = state.inboxes.take(self.tag, &mut self.taken);
        }
        handle(&mut self.taken);
        self.taken.clear();
        outcome
    }

    /// Calls `destroy`, which drops the member's queue pair, at a time when the device allows that.
    pub(crate) fn destroy_queue_pair(&self, destroy: impl FnOnce()) {
        let _no_polls = self.must_stop_polls_to_destroy.then(|| lock(&self.group.0.state));
        destroy();
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        // In a forked child the lock may be held for good.
        if !self.group.0.fork_generation.is_current() {
            return;
        }
        let state = &mut *lock(&self.group.0.state);
        state.inboxes.remove(self.tag);
        state.urgent_only_members -= usize::from(self.is_urgent_only);
        self.cq.channel().release(&self.id);
        for device in &mut state.devices {
            device.remove_member(&self.cq);
        }
        state.devices.retain(|device| !device.is_unused());
        self.group.0.has_members.store(!state.devices.is_empty(), Ordering::Relaxed);
    }
}
