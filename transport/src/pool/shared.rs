//! Read-only views of a buffer, and getting the buffer back from them.

use std::fmt;
use std::ops::{Bound, Deref, Range, RangeBounds};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use super::buf::Buf;
use super::state::Pool;
use super::users::InFlightState;
use super::wait::{MemorySource, MemoryWait};
use crate::error::{Error, Returned};
use crate::timeout::Timeout;

/// What the views of one buffer share.
pub(super) struct Frozen {
    buf: Buf,
    /// On a shared pool, how many loans it has, by `PoolCounter`. Mere counts, which order nothing.
    pub(super) in_flight: [AtomicUsize; 2],
    /// A peer whose connection has ended may go on reading it.
    pub(super) written_off: AtomicBool,
}

impl Frozen {
    /// The buffer, to be dropped.
    pub(super) fn take(&mut self) -> Buf {
        if *self.written_off.get_mut() {
            self.buf.write_off();
        }
        self.buf.take()
    }
}

impl Drop for Frozen {
    fn drop(&mut self) {
        if *self.written_off.get_mut() {
            self.buf.write_off();
        }
    }
}

pub(crate) enum ReclaimAttempt {
    Done(Result<Buf, Returned<SharedBuf>>),
    Wait(SharedBuf, MemoryWait),
}

/// A read-only view of a [`Buf`], cheap to clone and slice, that can be in flight to many peers at
/// once. The memory goes back to the pool with the last view.
///
/// ```
/// let (mut a, mut b) = ringway::Connection::pair("shm://")?;
/// let frame = a.pool().alloc(1 << 16)?.freeze();
/// a.send_shared(b"frame 1", &frame)?;
/// assert_eq!(b.recv()?.unwrap().header(), b"frame 1");
/// let mut buf = frame.reclaim()?; // waits until the peer is done with it
/// buf.fill(2);
/// # Ok::<(), ringway::Error>(())
/// ```
#[derive(Clone)]
pub struct SharedBuf {
    pub(super) frozen: Arc<Frozen>,
    range: Range<usize>,
}

impl Buf {
    /// Makes it read-only, so that it can be sliced and sent to many peers. It copies nothing.
    pub fn freeze(self) -> SharedBuf {
        SharedBuf::new(self)
    }
}

impl SharedBuf {
    fn new(buf: Buf) -> Self {
        let range = 0..buf.len();
        let frozen =
            Frozen { buf, in_flight: Default::default(), written_off: AtomicBool::new(false) };
        Self { frozen: Arc::new(frozen), range }
    }

    /// A view of part of this one. On shared memory, sending a part that does not start at a
    /// multiple of 64 costs one counted copy, since payloads arrive aligned.
    ///
    /// # Panics
    /// If `range` is out of bounds.
    #[must_use]
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Self {
        let bounds: (Bound<usize>, Bound<usize>) =
            (range.start_bound().cloned(), range.end_bound().cloned());
        let part = &self[bounds];
        let start = self.range.start + (part.as_ptr().addr() - self.as_ptr().addr());
        Self { frozen: self.frozen.clone(), range: start..start + part.len() }
    }

    /// The whole buffer, writable again. This blocks until every peer is done with it. If a shared-memory
    /// peer still has it after its connection has ended, the result is a copy in another buffer.
    ///
    /// # Errors
    /// [`InUse`](crate::ErrorKind::InUse) if the application holds another view and nothing of the pool is
    /// in flight. The view comes back in the error.
    pub fn reclaim(self) -> Result<Buf, Returned<Self>> {
        self.reclaim_within(Timeout::Never)
    }

    /// Like [`reclaim`](Self::reclaim), but never waits.
    ///
    /// # Errors
    /// [`InUse`](crate::ErrorKind::InUse) if a peer or the application holds another view.
    pub fn try_reclaim(self) -> Result<Buf, Returned<Self>> {
        self.reclaim_within(Timeout::Zero)
    }

    /// Like [`reclaim`](Self::reclaim), but waits for at most `timeout`.
    ///
    /// # Errors
    /// As for `reclaim`, and [`TimedOut`](crate::ErrorKind::TimedOut).
    pub fn reclaim_timeout(self, timeout: Duration) -> Result<Buf, Returned<Self>> {
        self.reclaim_within(Timeout::After(timeout))
    }

    /// The pool that it belongs to.
    pub fn pool(&self) -> &Pool {
        self.whole_buf().pool()
    }

    pub(crate) fn whole_buf(&self) -> &Buf {
        &self.frozen.buf
    }

    fn reclaim_within(mut self, mut timeout: Timeout) -> Result<Buf, Returned<Self>> {
        loop {
            let may_wait = timeout != Timeout::Zero && !self.pool().would_wait_for_this_thread();
            let (view, wait) = match self.attempt_reclaim(may_wait) {
                ReclaimAttempt::Done(outcome) => return outcome,
                ReclaimAttempt::Wait(view, wait) => (view, wait),
            };
            if let Err(error) = wait.block(&mut timeout) {
                return Err(Returned::new(error, view));
            }
            self = view;
        }
    }

    pub(crate) fn attempt_reclaim(mut self, may_wait: bool) -> ReclaimAttempt {
        if let Err(error) = self.pool().fork_generation().check() {
            return ReclaimAttempt::Done(Err(Returned::new(error, self)));
        }
        let in_flight = Arc::strong_count(&self.frozen) > 1
            && self.pool().collect_returns() > InFlightState::Staged;
        self.frozen = match Arc::try_unwrap(self.frozen) {
            Ok(frozen) => return ReclaimAttempt::Done(thaw(frozen, self.range)),
            Err(frozen) => frozen,
        };
        if !(in_flight && may_wait) {
            return ReclaimAttempt::Done(Err(Returned::new(Error::IN_USE, self)));
        }
        let views = Arc::downgrade(&self.frozen);
        let is_over = move |lent| views.strong_count() == 1 || lent <= InFlightState::Staged;
        match MemoryWait::new(MemorySource::Pool(self.pool().clone()), None, is_over) {
            Ok(wait) => ReclaimAttempt::Wait(self, wait),
            Err(error) => ReclaimAttempt::Done(Err(Returned::new(error, self))),
        }
    }
}

/// Makes the last view of a buffer writable.
fn thaw(mut frozen: Frozen, range: Range<usize>) -> Result<Buf, Returned<SharedBuf>> {
    if !*frozen.written_off.get_mut() {
        return Ok(frozen.take());
    }
    let (pool, capacity) = (frozen.buf.pool(), frozen.buf.capacity());
    match pool.alloc_within(capacity, Timeout::Zero).or_else(|_| pool.alloc_beyond_limit(capacity))
    {
        Ok(mut copy) => {
            copy.copy_from_slice(frozen.buf.pages().bytes(0..capacity));
            copy.set_len(frozen.buf.len());
            Ok(copy)
        }
        Err(error) => Err(Returned::new(error, SharedBuf { frozen: Arc::new(frozen), range })),
    }
}

impl Deref for SharedBuf {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.whole_buf()[self.range.clone()]
    }
}

impl AsRef<[u8]> for SharedBuf {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl From<Buf> for SharedBuf {
    fn from(buf: Buf) -> Self {
        buf.freeze()
    }
}

impl fmt::Debug for SharedBuf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SharedBuf").field("len", &self.len()).finish()
    }
}
