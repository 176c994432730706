//! The background thread's part of an RDMA connection: rdma_cm events, liveness probes, control sends that
//! found no slot, and teardown.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use ringway_verbs_sys as ffi;

use super::abort::OutgoingReason;
use super::cm_events::{CmEvents, CmSubscription};
use super::driver::RdmaDriver;
use super::errors::{device_removed, peer_lost};
use super::limits::keeps_own_ack_timeout;
use crate::backend::{Driver, ExitProgress, Registrar};
use crate::background::{TaskStatus, next_tick};
use crate::error::{Error, ErrorKind, Result};
use crate::stats::Stats;
use crate::sys::linux::poll::WaitSet;
use crate::sys::lock;
use crate::sys::verbs::removal::release_removed_devices;

/// How soon to try again to post a control send that found no slot, or to check on an abort's reason.
const RETRY_PERIOD: Duration = Duration::from_millis(1);

/// The least time that a peer gets to disconnect after its device has refused a request. A dying process
/// must first unpin all its memory, and may have to wait for a core.
const MIN_DISCONNECT_WAIT: Duration = Duration::from_secs(1);

/// After how many probe periods without a completion the peer is lost, on a device that would go on
/// retrying. With the period before the probe, that is three quarters of the liveness time.
const MAX_SILENT_PERIODS: u32 = 2;

pub(super) struct ConnMonitor {
    driver: Arc<RdmaDriver>,
    state: Mutex<MonitorState>,
    /// The length of the connection's own memory regions, for `Stats`.
    locked_bytes: usize,
}

struct MonitorState {
    /// `None` after teardown.
    subscription: Option<CmSubscription>,
    establishment: Establishment,
    next_probe: Option<Instant>,
    /// When `RecvSide::remote_error` was first seen.
    remote_error_at: Option<Instant>,
    /// `Some` while the teardown must wait for it.
    abort_reason: Option<OutgoingReason>,
}

/// Whether the client has finished rdma_cm's handshake.
#[derive(Clone, Copy)]
pub(super) enum Establishment {
    /// The accepting side waits for that until `deadline`. `None` is never.
    Awaited {
        deadline: Option<Instant>,
    },
    Done,
}

impl Establishment {
    fn deadline(self) -> Option<Instant> {
        match self {
            Self::Awaited { deadline } => deadline,
            Self::Done => None,
        }
    }
}

impl MonitorState {
    /// Whether the event that was awaited until `deadline` has failed to come. While the shared channel has
    /// a backlog, it may be in there.
    fn is_overdue(&self, deadline: Instant) -> bool {
        deadline <= Instant::now()
            && !self.subscription.as_ref().is_some_and(CmSubscription::has_backlog)
    }
}

impl ConnMonitor {
    pub(super) fn new(
        driver: Arc<RdmaDriver>,
        subscription: CmSubscription,
        establishment: Establishment,
        locked_bytes: usize,
    ) -> Self {
        subscription.notify(&driver.common.task_handle);
        let state = MonitorState {
            subscription: Some(subscription),
            establishment,
            next_probe: next_tick(driver.common.liveness / 4),
            remote_error_at: None,
            abort_reason: None,
        };
        Self { driver, state: Mutex::new(state), locked_bytes }
    }

    fn poll_completions(&self) {
        self.driver.poll(&mut self.driver.lock_recv(), None);
    }

    /// Returns the error that rdma_cm's events end the connection with, if any.
    fn handle_cm_events(&self, events: CmEvents, state: &mut MonitorState) -> Option<Error> {
        if events.contains(ffi::RDMA_CM_EVENT_ESTABLISHED) {
            state.establishment = Establishment::Done;
            let mut send_side = self.driver.lock_send();
            send_side.queue.handle_peer_ready();
            send_side.post_pending(&self.driver.common);
        }
        if events.contains(ffi::RDMA_CM_EVENT_DEVICE_REMOVAL) {
            return Some(device_removed());
        }
        if events.contains(ffi::RDMA_CM_EVENT_DISCONNECTED)
            || events.contains(ffi::RDMA_CM_EVENT_REJECTED)
        {
            return Some(peer_lost("its process ended, or it aborted the connection"));
        }
        // A working connection gets these too when a neighbour entry changes. So they end only the wait
        // for establishment, and the probe decides about an established connection.
        if (events.contains(ffi::RDMA_CM_EVENT_UNREACHABLE)
            || events.contains(ffi::RDMA_CM_EVENT_CONNECT_ERROR))
            && let Establishment::Awaited { deadline } = &mut state.establishment
        {
            *deadline = Some(Instant::now());
        }
        events.error.or_else(|| self.check_establishment(state))
    }

    /// Once the deadline for establishment has passed, only a send from the client shows that it is there.
    fn check_establishment(&self, state: &mut MonitorState) -> Option<Error> {
        if !state.is_overdue(state.establishment.deadline()?) {
            return None;
        }
        state.establishment = Establishment::Done;
        self.poll_completions();
        if self.driver.lock_send().queue.is_peer_ready() {
            return None;
        }
        Some(peer_lost("it never finished the handshake"))
    }

    /// The kernel invalidates a dying process's keys first, and disconnects only after that. So a request
    /// that the peer's device has refused is a protocol error only if no disconnect follows within a
    /// quarter of the liveness time. Returns when that time runs out.
    fn check_remote_error(&self, state: &mut MonitorState) -> Option<Instant> {
        let common = &self.driver.common;
        let error = self.driver.lock_recv().side.remote_error.clone()?;
        let seen_at = *state.remote_error_at.get_or_insert_with(Instant::now);
        let deadline = seen_at.checked_add((common.liveness / 4).max(MIN_DISCONNECT_WAIT))?;
        if state.is_overdue(deadline) {
            common.fail(error);
        }
        Some(deadline)
    }

    /// Whether the reason of our abort is still on its way to a peer that is still there.
    fn is_sending_abort_reason(&self, state: &mut MonitorState) -> bool {
        let (Some(mut reason), Some(subscription)) =
            (state.abort_reason.take(), &state.subscription)
        else {
            return false;
        };
        let is_connected = self.handle_cm_events(subscription.take_events(), state).is_none();
        self.poll_completions();
        if is_connected && reason.advance(&self.driver) {
            state.abort_reason = Some(reason);
        }
        state.abort_reason.is_some()
    }
}

impl Driver for ConnMonitor {
    fn release_completed(&self) {
        self.poll_completions();
    }

    fn run_background(&self, _: &mut WaitSet) -> Option<Instant> {
        let common = &self.driver.common;
        // This comes first, since the peer may be waiting for deferred frames.
        self.driver.lock_send().end_congestion(common);
        let mut state = lock(&self.state);
        let events = state.subscription.as_ref()?.take_events();
        let cm_error = self.handle_cm_events(events, &mut state);
        // Before the connection is failed, since the peer's last send may say that it has closed in order.
        self.poll_completions();
        if let Some(error) = cm_error {
            common.fail(error);
        }
        let remote_error_deadline = self.check_remote_error(&mut state);

        let mut send_side = self.driver.lock_send();
        if state.next_probe.is_some_and(|due| due <= Instant::now()) {
            if send_side.queue.count_probe_period() >= MAX_SILENT_PERIODS
                && keeps_own_ack_timeout(&state.subscription.as_ref()?.id, common.liveness)
            {
                common.fail(peer_lost("its host or the link to it is dead (no acknowledgement)"));
            }
            if let Some(probe) = send_side.queue.probe() {
                send_side.post_or_fail(common, probe);
            }
            state.next_probe = next_tick(common.liveness / 4);
        }
        let retry = send_side.queue.keep_retrying().then(|| Instant::now() + RETRY_PERIOD);
        let deadlines =
            [retry, remote_error_deadline, state.next_probe, state.establishment.deadline()];
        deadlines.into_iter().flatten().min()
    }

    fn delivery_progress(&self) -> Option<u64> {
        let is_stopping = self.driver.lock_recv().side.handler.is_stopping();
        let send_side = self.driver.lock_send();
        let is_undelivered = is_stopping
            || send_side.queue.has_unacknowledged_flags()
            || self.driver.common.in_flight().count() > 0;
        is_undelivered.then(|| send_side.queue.progress())
    }

    fn transmit_deferred(&self) -> Result<()> {
        self.driver.lock_send().post_deferred(&self.driver.common)
    }

    fn exit_progress(&self) -> Option<ExitProgress> {
        let mut send_side = self.driver.lock_send();
        send_side.flush_timer.disable();
        send_side.end_congestion(&self.driver.common);
        let progress = ExitProgress { progress: send_side.queue.progress(), needs_process: true };
        send_side.queue.has_unacknowledged_deferred().then_some(progress)
    }

    fn send_abort_reason(&self, reason: &[u8]) {
        lock(&self.state).abort_reason = OutgoingReason::start(&self.driver, reason);
    }

    fn shut_down(&self, _: &mut WaitSet) -> TaskStatus {
        let mut state = lock(&self.state);
        if self.is_sending_abort_reason(&mut state) {
            self.driver.announce_abort();
            return TaskStatus::Wait(Some(Instant::now() + RETRY_PERIOD));
        }
        if let Some(subscription) = &state.subscription {
            subscription.id.disconnect();
            self.driver.tear_down();
        }
        // Cleared last, so that a call after a panic repeats the steps above.
        state.subscription = None;
        drop(state);
        let fault = self.driver.common.fault();
        if fault.is_some_and(|fault| fault.kind() == ErrorKind::DeviceRemoved) {
            release_removed_devices();
        }
        TaskStatus::Done
    }

    fn registrar(&self) -> Option<&Registrar> {
        Some(&*self.driver.registrar)
    }

    fn fill_stats(&self, stats: &mut Stats) {
        let send_side = self.driver.lock_send();
        stats.doorbells = send_side.queue.requests();
        stats.send_completions = send_side.queue.send_completions();
        stats.backlog_bytes = send_side.queue.backlog(self.driver.common.params);
        stats.ring_bytes = self.locked_bytes as u64;
    }
}
