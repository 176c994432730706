//! Buffers. Invariant: a buffer that is in flight is owned by its connection, so safe code can
//! neither write nor free it.

use std::fmt;
use std::ops::{Bound, Deref, DerefMut, Range, RangeBounds};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{Block, Chunk, Lent, Pool};
use crate::error::{Error, Returned};
use crate::os::lock;
use crate::os::pages::Pages;
use crate::patience::Patience;

/// A buffer of a [`Pool`], to be filled and sent without a copy. Dropping it gives it back.
pub struct Buf {
    /// `None` only while it is being dropped.
    block: Option<Block>,
    len: usize,
    pool: Pool,
}

impl Buf {
    #[inline]
    pub(super) fn new(pool: Pool, block: Block, len: usize) -> Self {
        Self { block: Some(block), len, pool }
    }

    /// The most bytes that it can hold.
    pub fn capacity(&self) -> usize {
        self.block().pages.len()
    }

    /// Shortens it to `len` bytes. It does nothing if the buffer is no longer than that.
    pub fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
    }

    /// Sets its length, and writes nothing: added bytes hold whatever they held before.
    ///
    /// # Panics
    /// If `len` is over the [capacity](Self::capacity).
    pub fn set_len(&mut self, len: usize) {
        assert!(len <= self.capacity(), "{len} bytes in a buffer of {}", self.capacity());
        self.len = len;
    }

    /// Makes it read-only, so that it can be sliced and sent to many peers. It copies nothing.
    pub fn freeze(self) -> SharedBuf {
        SharedBuf { range: 0..self.len, buf: Arc::new(self) }
    }

    /// The pool that it belongs to.
    pub fn pool(&self) -> &Pool {
        &self.pool
    }

    #[inline]
    fn block(&self) -> &Block {
        self.block.as_ref().expect("present until drop")
    }

    pub(crate) fn chunk(&self) -> &Arc<Chunk> {
        &self.block().chunk
    }

    pub(crate) fn pages(&self) -> &Pages {
        &self.block().pages
    }
}

impl Deref for Buf {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        self.block().pages.lend(0..self.len)
    }
}

impl DerefMut for Buf {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        self.block.as_mut().expect("present until drop").pages.lend_mut(0..self.len)
    }
}

impl AsRef<[u8]> for Buf {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl AsMut<[u8]> for Buf {
    fn as_mut(&mut self) -> &mut [u8] {
        self
    }
}

impl Drop for Buf {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(block @ Block { class: Some(class), .. }) = self.block.take()
            && self.pool.0.birth.is_here()
        {
            lock(&self.pool.0.shelves).put(class, block);
        }
    }
}

impl fmt::Debug for Buf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buf").field("len", &self.len).field("capacity", &self.capacity()).finish()
    }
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
    buf: Arc<Buf>,
    range: Range<usize>,
}

impl SharedBuf {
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
        Self { buf: self.buf.clone(), range: start..start + part.len() }
    }

    /// The whole buffer, writable again. This blocks until every peer is done with it.
    ///
    /// # Errors
    /// [`InUse`](crate::ErrorKind::InUse) if the application holds another view and nothing of the pool is
    /// in flight. The view comes back in the error.
    pub fn reclaim(self) -> Result<Buf, Returned<Self>> {
        self.reclaim_within(Patience::Forever)
    }

    /// Like [`reclaim`](Self::reclaim), but never waits.
    ///
    /// # Errors
    /// [`InUse`](crate::ErrorKind::InUse) if a peer or the application holds another view.
    pub fn try_reclaim(self) -> Result<Buf, Returned<Self>> {
        self.reclaim_within(Patience::None)
    }

    /// Like [`reclaim`](Self::reclaim), but waits for at most `timeout`.
    ///
    /// # Errors
    /// As for `reclaim`, and [`TimedOut`](crate::ErrorKind::TimedOut).
    pub fn reclaim_timeout(self, timeout: Duration) -> Result<Buf, Returned<Self>> {
        self.reclaim_within(Patience::For(timeout))
    }

    /// The pool that it belongs to.
    pub fn pool(&self) -> &Pool {
        &self.buf.pool
    }

    pub(crate) fn whole(&self) -> &Buf {
        &self.buf
    }

    fn reclaim_within(mut self, mut patience: Patience) -> Result<Buf, Returned<Self>> {
        let mut since = None;
        loop {
            match self.attempt_reclaim() {
                Err((refused, true)) if patience != Patience::None => self = refused.into_inner(),
                outcome => return outcome.map_err(|(refused, _)| refused),
            }
            if !patience.nap(*since.get_or_insert_with(Instant::now)) {
                return Err(Returned::new(Error::TIMED_OUT, self));
            }
        }
    }

    /// A refusal comes with whether waiting may help.
    pub(crate) fn attempt_reclaim(self) -> Result<Buf, (Returned<Self>, bool)> {
        if let Err(error) = self.pool().birth().check() {
            return Err((Returned::new(error, self), false));
        }
        let in_flight = Arc::strong_count(&self.buf) > 1 && self.pool().reclaim() != Lent::Nothing;
        Arc::try_unwrap(self.buf).map_err(|buf| {
            (Returned::new(Error::IN_USE, Self { buf, range: self.range }), in_flight)
        })
    }
}

impl Deref for SharedBuf {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.buf[self.range.clone()]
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

/// A buffer of either kind, on its way to a peer.
pub(crate) enum Payload {
    Own(Buf),
    Shared(SharedBuf),
}

impl Payload {
    pub(crate) fn buf(&self) -> &Buf {
        match self {
            Self::Own(buf) => buf,
            Self::Shared(shared) => shared.whole(),
        }
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        match self {
            Self::Own(buf) => buf,
            Self::Shared(shared) => shared,
        }
    }

    pub(crate) fn address(&self) -> u64 {
        self.bytes().as_ptr().expose_provenance() as u64
    }
}
