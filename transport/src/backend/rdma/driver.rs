//! What both halves of an RDMA connection and its background task share. It polls and arms the completion
//! queue, and wakes the half that another caller's poll has found work for.
//!
//! There are two locks, so that a half that spins on the completion queue does not hold up the other
//! half's sends. The receive lock is taken first. Neither is held across the application's code or a sleep.

use std::io;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};

use ringway_ring::{Completions, Half, Sleepers, WakeOn, Wakeups};

use super::errors::fatal_verb_error;
use super::recv_side::RecvSide;
use super::resources::Resources;
use super::send_side::SendSide;
use crate::backend::{CommonState, Registrar};
use crate::error::Result;
use crate::pool::{Chunk, MrRef};
use crate::sys::linux::poll::{EventFd, READABLE, ReplaceableFd, WaitSet};
use crate::sys::lock;
use crate::sys::verbs::completion::WorkCompletion;
use crate::sys::verbs::cq::CompletionQueue;

/// The most completions that one call of `ibv_poll_cq` takes.
const POLL_BATCH: usize = 16;

/// The file descriptors that a sleeping half waits on.
pub(super) struct WakeFds {
    /// A copy of the completion channel's. A removed device is freed only when that file is closed, so
    /// teardown replaces it under any waiter.
    channel: Arc<ReplaceableFd>,
    /// Indexed by `Half`. Raised when another caller has handled completions that concern that half.
    halves: [Arc<EventFd>; 2],
}

impl WakeFds {
    pub(super) fn new(cq: &CompletionQueue) -> Result<Self> {
        let halves = [EventFd::new()?, EventFd::new()?];
        Ok(Self { channel: ReplaceableFd::of(cq)?, halves })
    }
}

pub(super) struct RdmaDriver {
    pub(super) common: Arc<CommonState>,
    /// Declared before `recv_lock`, which must drop the last reference to the queue pair.
    send_lock: Mutex<SendSide>,
    recv_lock: Mutex<RecvState>,
    wake_fds: WakeFds,
    pub(super) registrar: Box<Registrar>,
}

/// All that the receive lock guards.
pub(super) struct RecvState {
    pub(super) sleepers: Sleepers,
    /// `None` after teardown, when every completion that will ever come has been handled. Declared before
    /// `side`, so that the queue pair is destroyed before the buffers of its reads are freed.
    resources: Option<Arc<Resources>>,
    pub(super) side: RecvSide,
    batch: [WorkCompletion; POLL_BATCH],
}

impl RecvState {
    #[inline]
    pub(super) fn is_torn_down(&self) -> bool {
        self.resources.is_none()
    }
}

impl RdmaDriver {
    pub(super) fn new(
        common: Arc<CommonState>,
        resources: Arc<Resources>,
        send_side: SendSide,
        recv_side: RecvSide,
        wake_fds: WakeFds,
    ) -> Arc<Self> {
        let registrar = Box::new(resources.domain_ref.registrar());
        let recv_state = RecvState {
            sleepers: Sleepers::default(),
            resources: Some(resources),
            side: recv_side,
            batch: Default::default(),
        };
        Arc::new(Self {
            common,
            recv_lock: Mutex::new(recv_state),
            send_lock: Mutex::new(send_side),
            wake_fds,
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
        let (sleepers, mut cq) = self.split(state);
        sleepers.reap(&mut cq, caller);
    }

    /// Arms the completion queue for `half`, and polls it once more.
    pub(super) fn arm(&self, half: Half, wake_on: WakeOn) {
        let state = &mut *self.lock_recv();
        let (sleepers, mut cq) = self.split(state);
        sleepers.arm(&mut cq, half, wake_on);
    }

    pub(super) fn disarm(&self, half: Half) {
        self.lock_recv().sleepers.disarm(half);
    }

    pub(super) fn add_wake_fds(&self, half: Half, waits: &mut WaitSet) {
        waits.add(self.wake_fds.channel.clone(), READABLE);
        waits.add(self.wake_fds.halves[half as usize].clone(), READABLE);
    }

    /// Posts the requests that follow from a change that the receiving half has made to the protocol.
    pub(super) fn update_send_side(&self, state: &mut RecvState) {
        if let Some(resources) = &state.resources {
            state.side.update_send_side(&self.send_lock, &resources.queues, &self.common);
            // No completion was handled, so these can concern only the caller.
            state.side.handler.take_wakeups();
        }
    }

    /// Destroys the verbs objects, and only then frees what the device might have touched. The receive
    /// memory stays mapped, so the frames that have arrived can still be read.
    pub(super) fn tear_down(&self) {
        let state = &mut *self.lock_recv();
        self.poll(state, None);
        self.wake_fds.channel.replace(&self.wake_fds.halves[0]);
        self.lock_send().resources = None;
        state.resources = None;
        state.side.free_incomplete_payloads();
        self.common.in_flight().release_from(0);
        let (sleepers, mut cq) = self.split(state);
        sleepers.announce(&mut cq, Wakeups::ALL, None);
    }

    #[inline(always)]
    fn split<'a>(&'a self, state: &'a mut RecvState) -> (&'a mut Sleepers, LockedCq<'a>) {
        let RecvState { sleepers, resources, side, batch } = state;
        (sleepers, LockedCq { driver: self, resources: resources.as_deref(), side, batch })
    }
}

/// The completion queue under the receive lock, in the form that `Sleepers` works on.
struct LockedCq<'a> {
    driver: &'a RdmaDriver,
    resources: Option<&'a Resources>,
    side: &'a mut RecvSide,
    batch: &'a mut [WorkCompletion; POLL_BATCH],
}

impl LockedCq<'_> {
    fn call(&self, action: &str, verb: impl FnOnce(&CompletionQueue) -> io::Result<()>) {
        if let Some(resources) = self.resources
            && let Err(cause) = verb(resources.completion_queue())
        {
            self.driver.common.fail(fatal_verb_error(action, cause));
        }
    }
}

impl Completions for LockedCq<'_> {
    fn take_events(&mut self) {
        self.call("read the completion channel", CompletionQueue::take_events);
    }

    fn request_event(&mut self, wake_on: WakeOn) {
        let solicited_only = wake_on == WakeOn::Urgent;
        self.call("arm the completion queue", |cq| cq.arm(solicited_only));
    }

    /// Polls the completion queue until it is empty.
    #[inline]
    fn reap(&mut self) -> Wakeups {
        let Some(resources) = self.resources else { return Wakeups::default() };
        let common = &*self.driver.common;
        let cq = resources.completion_queue();
        // A busy peer could keep the queue from ever being empty. One queue's worth is enough: any later
        // completion was added after the last arming, and so has raised an event.
        let mut remaining = cq.capacity();
        loop {
            let completions = cq.poll(self.batch).unwrap_or_else(|cause| {
                common.fail(fatal_verb_error("poll the completion queue", cause));
                &mut []
            });
            let count = completions.len();
            self.side.handle_completions(completions, &resources.queues, common);
            if self.side.handler.needs_update() {
                self.side.update_send_side(&self.driver.send_lock, &resources.queues, common);
            }
            if count < POLL_BATCH || remaining <= count {
                return self.side.handler.take_wakeups();
            }
            remaining -= count;
        }
    }

    fn signal(&mut self, half: Half, raised: bool) {
        let event_fd = &self.driver.wake_fds.halves[half as usize];
        if raised { event_fd.raise() } else { event_fd.clear() }
    }
}
