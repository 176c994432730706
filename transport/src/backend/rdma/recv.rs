//! The receiving half's back end. It gives the reader the frames that completions have announced, and
//! starts an RDMA read for each descriptor.

use std::sync::Arc;
use std::task::Waker;
use std::time::Instant;

use ringway_ring::{Flags, Half, Look, Reader, WakeOn};

use super::driver::{RdmaDriver, RecvState};
use super::proto::{ReadTarget, RecvWindow, RemoteAddress};
use crate::backend::{Fetched, Parking, RecvBackend, Refill, Sleeper};
use crate::error::{Error, Result};
use crate::pool::{Buf, MrRef};
use crate::sys::linux::pages::RecvRing;
use crate::wire::descriptor::Descriptor;

pub(super) struct RdmaRecv {
    driver: Arc<RdmaDriver>,
    window: RecvWindow,
    /// Whether `RecvQueue::has_segment` held when the window was last moved.
    has_next_segment: bool,
    /// How many payloads have been started and not returned by `fetch`.
    started_payloads: usize,
    /// Whether `prefetch_into` could not register its buffer. It is not tried again until `fetch` has returned
    /// a payload, whose memory can then be deregistered.
    has_registration_failed: bool,
    has_asked_for_stall_reports: bool,
}

impl RdmaRecv {
    pub(super) fn new(driver: Arc<RdmaDriver>) -> Self {
        Self {
            window: RecvWindow::new(driver.common.params),
            driver,
            has_next_segment: false,
            started_payloads: 0,
            has_registration_failed: false,
            has_asked_for_stall_reports: false,
        }
    }

    /// Starts to read a payload into `landing`, or else into a buffer from the pool.
    fn start_read(&mut self, descriptor: &Descriptor, landing: Option<Buf>) -> Result<()> {
        let is_landing = landing.is_some();
        let buf = match landing {
            Some(buf) => buf,
            None => self.allocate(descriptor.len)?,
        };
        let registration = self.register(&buf);
        self.queue_read(descriptor, buf, registration, is_landing);
        Ok(())
    }

    /// An empty buffer needs no registration.
    fn register(&self, buf: &Buf) -> Result<Option<MrRef>> {
        if buf.is_empty() {
            return Ok(None);
        }
        self.driver.register(buf.chunk(), buf.range()).map(Some)
    }

    fn queue_read(
        &mut self,
        descriptor: &Descriptor,
        buf: Buf,
        registration: Result<Option<MrRef>>,
        is_landing: bool,
    ) {
        let (target, registration) = match registration {
            Ok(registration) => (ReadTarget::Payload, registration),
            // Receiving never waits for locked memory, and never fails for lack of it.
            Err(_) => (ReadTarget::BounceBuffer, None),
        };
        let source =
            RemoteAddress { address: descriptor.location.address, key: descriptor.location.key };
        let state = &mut *self.driver.lock_recv();
        state.side.handler.reads.start(buf.len(), source, target);
        state.side.buffers.push(buf, registration);
        state.side.buffers.landing_count += usize::from(is_landing);
        self.driver.update_send_side(state);
        self.started_payloads += 1;
    }

    fn allocate(&self, len: usize) -> Result<Buf> {
        self.driver.common.pool.alloc_for_recv(len).or_else(|shortage| {
            // The caller would wait for memory, which is pointless once nothing can be read any more.
            check_connected(&self.driver, &self.driver.lock_recv())?;
            Err(shortage)
        })
    }
}

/// Fails after teardown, when no further completion can come.
#[inline]
fn check_connected(driver: &RdmaDriver, state: &RecvState) -> Result<()> {
    if state.is_torn_down() {
        return Err(driver.common.fail_peer_lost("the connection has ended"));
    }
    Ok(())
}

impl RecvBackend for RdmaRecv {
    fn refill(&mut self, reader: &mut Reader, _: &mut RecvRing, found: Look) -> Result<Refill> {
        if found != Look::Pause {
            return Err(Error::protocol("a malformed frame"));
        }
        let state = &mut *self.driver.lock_recv();
        let recv_queue = &mut state.side.handler.recv_queue;
        let mut frames = self.window.release(recv_queue, reader);
        if frames.is_none() || recv_queue.should_return_credits() {
            self.driver.poll(state, Some(Half::Receive));
            frames = frames.or_else(|| state.side.handler.recv_queue.next_segment());
        }
        let has_frames = frames.is_some();
        self.window.open(reader, frames);
        self.has_next_segment = state.side.handler.recv_queue.has_segment();
        if has_frames {
            return Ok(Refill::Again);
        }
        if state.side.handler.has_peer_finished() {
            return Ok(Refill::Finished);
        }
        if state.is_aborting {
            return Err(self.driver.common.send_error());
        }
        check_connected(&self.driver, state)?;
        Ok(Refill::Empty)
    }

    /// In send/receive mode each single message has a segment of its own.
    fn advance_window(&mut self, reader: &mut Reader) -> bool {
        if !self.has_next_segment || !reader.rest().is_empty() {
            return false;
        }
        let state = &mut *self.driver.lock_recv();
        let recv_queue = &mut state.side.handler.recv_queue;
        let frames = self.window.release(recv_queue, reader);
        self.window.open(reader, frames);
        self.has_next_segment = recv_queue.has_segment();
        if recv_queue.should_return_credits() {
            self.driver.update_send_side(state);
        }
        true
    }

    fn fetch(
        &mut self,
        _: &mut Reader,
        _: &mut RecvRing,
        descriptor: &Descriptor,
        landing: &mut Option<Buf>,
    ) -> Result<Option<Fetched>> {
        if self.started_payloads == 0 {
            self.start_read(descriptor, landing.take())?;
        }
        let state = &mut *self.driver.lock_recv();
        self.driver.poll(state, Some(Half::Receive));
        let Some(target) = state.side.handler.reads.take() else {
            check_connected(&self.driver, state)?;
            return Ok(None);
        };
        let buf = state.side.buffers.pop().expect("a complete payload has no read in flight");
        self.started_payloads -= 1;
        self.has_registration_failed = false;
        let is_copied = target == ReadTarget::BounceBuffer;
        Ok(Some(Fetched::Owned { buf, is_copied }))
    }

    fn take_unfinished(&mut self) -> Option<Buf> {
        let mut state = self.driver.lock_recv();
        if state.is_torn_down() { state.side.buffers.pop() } else { None }
    }

    fn wants_prefetch(&self) -> bool {
        self.driver.lock_recv().side.handler.reads.can_prefetch()
    }

    fn prefetch(&mut self, descriptor: &Descriptor) -> Result<()> {
        self.start_read(descriptor, None)
    }

    fn wants_landing_buffer(&self) -> bool {
        !self.has_registration_failed
            && self.driver.lock_recv().side.handler.reads.can_prefetch_into_landing_buffer()
    }

    fn prefetch_into(&mut self, descriptor: &Descriptor, landing: &mut Option<Buf>) -> bool {
        let Some(buf) = landing.take() else { return false };
        let registration = self.register(&buf);
        if registration.is_err() {
            // The bounce buffer would cost a copy, which waiting for the earlier payloads may avoid.
            self.has_registration_failed = true;
            *landing = Some(buf);
            return false;
        }
        self.queue_read(descriptor, buf, registration, true);
        true
    }

    fn has_urgent(&mut self, reader: &mut Reader, _: &mut RecvRing) -> Result<bool> {
        if !self.has_asked_for_stall_reports {
            self.has_asked_for_stall_reports = true;
            self.driver.lock_send().send_flags(&self.driver.common, Flags::REPORT_STALLS);
        }
        let state = &mut *self.driver.lock_recv();
        self.driver.poll(state, Some(Half::Receive));
        let handler = &state.side.handler;
        Ok(handler.has_peer_finished() || handler.has_urgent_after(self.window.bytes_read(reader)))
    }

    fn stop(&mut self) {
        let state = &mut *self.driver.lock_recv();
        state.sleepers.disarm(Half::Receive);
        state.side.handler.stop_reading();
        self.driver.update_send_side(state);
    }
}

impl Sleeper for RdmaRecv {
    fn arm(&mut self, wake_on: WakeOn) {
        self.driver.arm(Half::Receive, wake_on);
    }

    fn waker(&self) -> Option<Waker> {
        Some(self.driver.waker(Half::Receive))
    }

    fn disarm(&mut self) {
        self.driver.disarm(Half::Receive);
    }

    fn block(&mut self, _: WakeOn, deadline: Option<Instant>) {
        self.driver.block(Half::Receive, deadline);
    }

    fn park(&mut self, wake_on: WakeOn, parking: &mut Parking<'_>) {
        self.driver.park(Half::Receive, wake_on, parking);
    }
}

impl Drop for RdmaRecv {
    /// The application can no longer ask for its landing buffers, so they need not outlive the queue pair.
    fn drop(&mut self) {
        // In a forked child the lock may be held for good.
        if !self.driver.common.fork_generation.is_current() {
            return;
        }
        let mut state = self.driver.lock_recv();
        state.side.buffers.landing_count = 0;
        if state.is_torn_down() {
            state.side.free_incomplete_payloads();
        }
    }
}
