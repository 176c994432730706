//! [`SharedBuf`], a read-only view of a buffer, and reclaiming the writable buffer from its last view.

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
pub(super) struct SharedState {
    buf: Buf,
    /// On a shared pool, how many sends of the buffer each `PoolCounter` covers. The counts publish no
    /// other data, so all accesses are relaxed.
    pub(super) send_counts: [AtomicUsize; 2],
    /// A peer whose connection has ended may go on reading the buffer.
    pub(super) is_written_off: AtomicBool,
}

impl SharedState {
    /// Moves the buffer out. If it has been written off, the result may only be dropped.
    pub(super) fn take(&mut self) -> Buf {
        if *self.is_written_off.get_mut() {
            self.buf.write_off();
        }
        self.buf.take()
    }
}

impl Drop for SharedState {
    fn drop(&mut self) {
        if *self.is_written_off.get_mut() {
            self.buf.write_off();
        }
    }
}

/// The outcome of [`SharedBuf::attempt_reclaim`].
pub(crate) enum ReclaimAttempt {
    Done(Result<Buf, Returned<SharedBuf>>),
    /// Attempt again with this view once the wait has ended.
    Wait(SharedBuf, MemoryWait),
}

/// A read-only view of a [`Buf`], cheap to clone and slice, that can be in flight to many peers at
/// once. The memory returns to the pool when the last view is dropped.
///
/// ```
/// let (mut a, mut b) = ringway::Connection::pair("shm://")?;
/// let frame = a.pool().alloc(1 << 16)?.freeze();
/// a.send_shared(b"frame 1", &frame)?;
/// assert_eq!(b.recv()?.unwrap().header(), b"frame 1");
/// let mut buf = frame.reclaim()?; // waits until the peer has released it
/// buf.fill(2);
/// # Ok::<(), ringway::Error>(())
/// ```
#[derive(Clone)]
pub struct SharedBuf {
    pub(super) state: Arc<SharedState>,
    range: Range<usize>,
}

impl Buf {
    /// Makes the buffer read-only, so that it can be sliced and sent to many peers. This copies nothing.
    pub fn freeze(self) -> SharedBuf {
        SharedBuf::new(self)
    }
}

impl SharedBuf {
    fn new(buf: Buf) -> Self {
        let range = 0..buf.len();
        let state = SharedState {
            buf,
            send_counts: Default::default(),
            is_written_off: AtomicBool::new(false),
        };
        Self { state: Arc::new(state), range }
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
        Self { state: self.state.clone(), range: start..start + part.len() }
    }

    /// Returns the whole buffer, writable again. This blocks until every peer has released the buffer.
    /// If a shared-memory peer still holds it after the connection has ended, the result is a copy in
    /// another buffer.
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

    /// The [capacity](Buf::capacity) of the whole buffer, all of which this view keeps out of the pool.
    pub fn capacity(&self) -> usize {
        self.whole_buf().capacity()
    }

    /// The pool that the buffer belongs to.
    pub fn pool(&self) -> &Pool {
        self.whole_buf().pool()
    }

    /// The buffer that this is a view of.
    pub(crate) fn whole_buf(&self) -> &Buf {
        &self.state.buf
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

    /// One attempt to reclaim the buffer, which never blocks. Unless `may_wait` is set, the outcome is
    /// always `Done`.
    pub(crate) fn attempt_reclaim(mut self, may_wait: bool) -> ReclaimAttempt {
        if let Err(error) = self.pool().fork_generation().check() {
            return ReclaimAttempt::Done(Err(Returned::new(error, self)));
        }
        // Connections hold views too. Collecting returns drops those that peers have released.
        let has_other_views = Arc::strong_count(&self.state) > 1;
        let in_flight =
            if has_other_views { self.pool().collect_returns() } else { InFlightState::Nothing };
        self.state = match Arc::try_unwrap(self.state) {
            Ok(state) => return ReclaimAttempt::Done(into_writable(state, self.range)),
            Err(state) => state,
        };
        if in_flight <= InFlightState::Staged || !may_wait {
            return ReclaimAttempt::Done(Err(Returned::new(Error::IN_USE, self)));
        }
        let views = Arc::downgrade(&self.state);
        let is_over = move |latest| views.strong_count() == 1 || latest <= InFlightState::Staged;
        match MemoryWait::new(MemorySource::Pool(self.pool().clone()), None, is_over) {
            Ok(wait) => ReclaimAttempt::Wait(self, wait),
            Err(error) => ReclaimAttempt::Done(Err(Returned::new(error, self))),
        }
    }
}

/// Makes a buffer writable, given the `state` and the `range` of its last view. A buffer that has been
/// written off is copied.
fn into_writable(mut state: SharedState, range: Range<usize>) -> Result<Buf, Returned<SharedBuf>> {
    if !*state.is_written_off.get_mut() {
        return Ok(state.take());
    }
    let pool = state.buf.pool();
    let capacity = state.buf.capacity();
    let allocated =
        pool.alloc_within(capacity, Timeout::Zero).or_else(|_| pool.alloc_beyond_limit(capacity));
    match allocated {
        Ok(mut copy) => {
            copy.copy_from_slice(state.buf.pages().bytes(0..capacity));
            copy.set_len(state.buf.len());
            Ok(copy)
        }
        Err(error) => Err(Returned::new(error, SharedBuf { state: Arc::new(state), range })),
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
