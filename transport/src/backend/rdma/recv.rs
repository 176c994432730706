//! The receiving half: it reads the segments that completions have announced, and asks for pulls.

use std::sync::Arc;

use ringway_ring::{Flags, Half, Look, Reader, Sleep, WakeOn};

use super::Rdma;
use super::pull::Pull;
use super::reaper::Reaper;
use crate::backend::{Fetched, RecvBackend, Refill, Sleeper};
use crate::error::{Error, Result};
use crate::pool::Buf;
use crate::sys::linux::pages::RecvRing;
use crate::sys::linux::poll::WaitSet;
use crate::sys::lock;
use crate::wire::descriptor::Descriptor;

pub(super) struct RdmaRecv {
    rdma: Arc<Rdma>,
    /// Where the reader was when its window was last opened.
    opened_at: usize,
    /// Frame bytes read before that.
    read: u64,
    /// The bytes after which the reader pauses to give space back; see `is_worth_returning`.
    stride: usize,
    /// Pulls that were started and not taken.
    pulling: usize,
    asked_for_stalls: bool,
}

impl RdmaRecv {
    pub(super) fn new(rdma: Arc<Rdma>) -> Self {
        let stride = rdma.common.params.ring_size / 16;
        Self { rdma, opened_at: 0, read: 0, stride, pulling: 0, asked_for_stalls: false }
    }

    fn start(&mut self, descriptor: &Descriptor, into: Option<Buf>) -> Result<()> {
        let chosen = into.is_some();
        let buf = into.map_or_else(|| self.allocate(descriptor.len), Ok)?;
        // Receiving never waits for locked memory, nor fails for lack of it.
        let mr = (!buf.is_empty())
            .then(|| (self.rdma.registrar)(buf.chunk(), buf.range()).ok())
            .flatten();
        let mut reaper = lock(&self.rdma.reaper);
        reaper.inbox.state.pulls.push(Pull::new(descriptor, buf, mr, chosen));
        reaper.inbox.settle(&self.rdma);
        self.pulling += 1;
        Ok(())
    }

    /// A buffer for a payload. A lack of memory is not worth waiting out if nothing can be read any more.
    fn allocate(&self, len: usize) -> Result<Buf> {
        self.rdma.common.pool.landing(len).or_else(|shortage| {
            check_alive(&self.rdma, &lock(&self.rdma.reaper))?;
            Err(shortage)
        })
    }
}

impl Drop for RdmaRecv {
    fn drop(&mut self) {
        if self.rdma.common.fork_generation.is_current() {
            let mut reaper = lock(&self.rdma.reaper);
            let is_torn_down = reaper.inbox.resources.is_none();
            let pulls = &mut reaper.inbox.state.pulls;
            pulls.disown();
            if is_torn_down {
                pulls.fail();
            }
        }
    }
}

/// The reason why nothing more will come, once all that did has been reaped.
#[inline]
fn check_alive(rdma: &Rdma, reaper: &Reaper) -> Result<()> {
    match reaper.inbox.resources {
        Some(_) => Ok(()),
        None => Err(rdma.common.fail_peer_lost("the connection has ended")),
    }
}

impl RecvBackend for RdmaRecv {
    fn refill(&mut self, reader: &mut Reader, _: &mut RecvRing, found: Look) -> Result<Refill> {
        if found != Look::Pause {
            return Err(Error::protocol("a malformed frame"));
        }
        let (rest, len) = (reader.rest(), reader.offset() - self.opened_at);
        self.read += len as u64;
        let mut reaper = lock(&self.rdma.reaper);
        let landing = &mut reaper.inbox.state.landing;
        landing.leave(len, rest.is_empty());
        let mut next = if rest.is_empty() { landing.enter() } else { Some(rest.clone()) };
        if next.is_none() || landing.is_worth_returning() {
            reaper.reap(&self.rdma, Some(Half::Receive));
            next = next.or_else(|| reaper.inbox.state.landing.enter());
        }
        let window = next.clone().unwrap_or(rest);
        self.opened_at = window.start;
        reader.open(window, self.stride);
        match next {
            Some(_) => Ok(Refill::Again),
            None if reaper.inbox.state.finished => Ok(Refill::Finished),
            None => check_alive(&self.rdma, &reaper).map(|()| Refill::Empty),
        }
    }

    fn fetch(
        &mut self,
        _: &mut Reader,
        _: &mut RecvRing,
        descriptor: &Descriptor,
        into: &mut Option<Buf>,
    ) -> Result<Option<Fetched>> {
        if self.pulling == 0 {
            self.start(descriptor, into.take())?;
        }
        let mut reaper = lock(&self.rdma.reaper);
        reaper.reap(&self.rdma, Some(Half::Receive));
        let fetched = reaper.inbox.state.pulls.take();
        match fetched {
            Some(_) => self.pulling -= 1,
            None => check_alive(&self.rdma, &reaper)?,
        }
        Ok(fetched)
    }

    fn take_unfinished(&mut self) -> Option<Buf> {
        let mut reaper = lock(&self.rdma.reaper);
        let is_torn_down = reaper.inbox.resources.is_none();
        if is_torn_down { reaper.inbox.state.pulls.take_unfinished() } else { None }
    }

    fn wants_prefetch(&self) -> bool {
        lock(&self.rdma.reaper).inbox.state.pulls.has_room()
    }

    fn prefetch(&mut self, descriptor: &Descriptor) -> Result<()> {
        self.start(descriptor, None)
    }

    fn has_urgent(&mut self, reader: &mut Reader, _: &mut RecvRing) -> Result<bool> {
        if !std::mem::replace(&mut self.asked_for_stalls, true) {
            lock(&self.rdma.poster).say(&self.rdma.common, Flags::REPORT_STALLS);
        }
        let mut reaper = lock(&self.rdma.reaper);
        reaper.reap(&self.rdma, Some(Half::Receive));
        let (state, read) =
            (&reaper.inbox.state, self.read + (reader.offset() - self.opened_at) as u64);
        Ok(state.finished || state.landing.pressing > read)
    }

    fn stop(&mut self) {
        lock(&self.rdma.reaper).stop(&self.rdma);
    }
}

impl Sleeper for RdmaRecv {
    fn arm(&mut self, sleep: Sleep, wake_on: WakeOn) {
        self.rdma.arm(Half::Receive, sleep, wake_on);
    }

    fn disarm(&mut self) {
        self.rdma.disarm(Half::Receive);
    }

    fn watch(&self, waits: &mut WaitSet) {
        self.rdma.watch(Half::Receive, waits);
    }
}
