//! The sending half's back end. Each flush posts one work request, unless its frames are deferred.

use std::ops::Range;
use std::sync::Arc;
use std::task::Waker;
use std::time::Instant;

use ringway_ring::{Flags, Half, WakeOn, Writer};

use super::driver::RdmaDriver;
use super::errors::device_removed;
use super::port::RdmaPort;
use super::proto::SendWindow;
use crate::backend::{Parking, SendBackend, Sleeper, Transmit};
use crate::error::{Error, Result};
use crate::pool::{Chunk, LockedMemory, MrRef, Payload};
use crate::sys::linux::pages::SendRing;
use crate::sys::verbs::memory::enforced_locked_memory_limit;
use crate::wire::descriptor::PayloadAddress;

pub(crate) struct RdmaSend {
    driver: Arc<RdmaDriver>,
    window: SendWindow,
    max_descriptors: usize,
    locked_memory_limit: Option<usize>,
}

impl RdmaSend {
    pub(super) fn new(driver: Arc<RdmaDriver>) -> Self {
        let max_descriptors = driver.lock_send().queue.max_descriptors();
        Self {
            window: SendWindow::new(driver.common.params),
            driver,
            max_descriptors,
            locked_memory_limit: enforced_locked_memory_limit(),
        }
    }

    pub(crate) fn port(&self) -> Result<RdmaPort> {
        RdmaPort::new(&self.driver)
    }

    fn open_window(&mut self, writer: &mut Writer, size: usize) -> bool {
        self.window.open(&self.driver.lock_send().queue, writer, size)
    }

    /// Defers `frames` if they may wait. Otherwise it posts them, together with those that are deferred.
    #[inline(never)]
    fn flush_nearly_stalled(
        &mut self,
        writer: &mut Writer,
        frames: Range<usize>,
        when: Transmit,
    ) -> Result<()> {
        let common = &self.driver.common;
        let send_side = &mut *self.driver.lock_send();
        if when == Transmit::Soon
            && send_side.queue.should_defer()
            && send_side.flush_timer.start(common)
        {
            let is_poll_due = self.window.defer(&mut send_side.queue, writer, frames);
            if is_poll_due {
                send_side.flush_timer.postpone(common, Instant::now());
            }
            return Ok(());
        }
        let is_urgent = when == Transmit::Urgent;
        let request =
            self.window.send_with_deferred(&mut send_side.queue, writer, frames, is_urgent);
        let posted = request.map_or(Ok(()), |request| send_side.post(common, request));
        self.window.reopen(&send_side.queue, writer);
        posted
    }

    #[cold]
    fn registration_error(&self, error: Error) -> Error {
        let common = &self.driver.common;
        // The background thread may not have read the event for the removal yet.
        if matches!(error.raw_os_error(), Some(libc::EIO | libc::ENODEV)) {
            common.fail(device_removed());
        }
        if common.is_open() { error } else { common.send_error() }
    }
}

impl SendBackend for RdmaSend {
    fn make_room(&mut self, writer: &mut Writer, ring: &mut SendRing, size: usize) -> Result<bool> {
        if self.open_window(writer, size) && !self.window.is_nearly_full(writer) {
            return Ok(true);
        }
        self.driver.poll(&mut self.driver.lock_recv(), Some(Half::Send));
        if self.open_window(writer, size) {
            return Ok(true);
        }
        if writer.pending() > 0 {
            self.flush(writer, ring, Transmit::Now)?;
        } else {
            self.driver.lock_send().post_deferred(&self.driver.common)?;
        }
        Ok(self.open_window(writer, size))
    }

    fn flush(&mut self, writer: &mut Writer, ring: &mut SendRing, when: Transmit) -> Result<()> {
        let frames = writer.seal(&ring.headers());
        if self.window.is_nearly_stalled() {
            return self.flush_nearly_stalled(writer, frames, when);
        }
        let urgent = when == Transmit::Urgent;
        let send_side = &mut *self.driver.lock_send();
        let posted = match self.window.send(&mut send_side.queue, writer, frames, urgent) {
            Some(request) => send_side.post(&self.driver.common, request),
            None => Ok(()),
        };
        self.window.reopen(&send_side.queue, writer);
        posted
    }

    fn report_stall(&mut self, writer: &mut Writer) {
        if !self.window.has_sent_since_stall_report() {
            return;
        }
        let send_side = &mut *self.driver.lock_send();
        if let Some(request) = self.window.report_stall(&mut send_side.queue, writer) {
            send_side.post_or_fail(&self.driver.common, request);
        }
    }

    fn max_descriptors(&self) -> usize {
        self.max_descriptors
    }

    fn register_range(&mut self, chunk: &Chunk, range: Range<usize>) -> Result<Option<MrRef>> {
        if let Some(limit) = self.locked_memory_limit {
            let in_flight = self.driver.common.in_flight().bytes();
            if in_flight > 0 && !LockedMemory::is_within_share(in_flight + range.len(), limit) {
                return Err(Error::FULL);
            }
        }
        if range.is_empty() {
            return Ok(None);
        }
        self.driver.register(chunk, range).map(Some).map_err(|error| self.registration_error(error))
    }

    fn locate_payload(
        &mut self,
        payload: &Payload,
        mr: Option<&MrRef>,
        _: u8,
    ) -> Result<PayloadAddress> {
        let key = mr.map_or(0, |mr| mr.keys().remote.0);
        Ok(PayloadAddress { address: payload.address(), key, is_new_chunk: false })
    }

    fn finish(&mut self, _: &mut Writer, _: &mut SendRing) {
        self.disarm();
        self.driver.lock_send().send_flags(&self.driver.common, Flags::FINISH);
    }
}

impl Sleeper for RdmaSend {
    fn arm(&mut self, wake_on: WakeOn) {
        self.driver.arm(Half::Send, wake_on);
    }

    fn waker(&self) -> Option<Waker> {
        Some(self.driver.waker(Half::Send))
    }

    fn disarm(&mut self) {
        self.driver.disarm(Half::Send);
    }

    fn block(&mut self, _: WakeOn, deadline: Option<Instant>) {
        self.driver.block(Half::Send, deadline);
    }

    fn park(&mut self, wake_on: WakeOn, parking: &mut Parking<'_>) {
        self.driver.park(Half::Send, wake_on, parking);
    }
}
