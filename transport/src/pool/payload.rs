//! Buffers that the library holds for the application: queued for a send, or in flight to a peer.

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::accounting::PendingSend;
use super::buf::Buf;
use super::shared::SharedBuf;
use super::users::PoolCounter;

/// The buffer of a zero-copy send.
pub(crate) enum Payload {
    Owned(Buf),
    Shared(SharedBuf),
}

impl Payload {
    /// The whole buffer, even if only a slice of it is sent.
    #[inline]
    pub(crate) fn buf(&self) -> &Buf {
        match self {
            Self::Owned(buf) => buf,
            Self::Shared(shared) => shared.whole_buf(),
        }
    }

    /// The bytes that are sent.
    #[inline]
    pub(crate) fn bytes(&self) -> &[u8] {
        match self {
            Self::Owned(buf) => buf,
            Self::Shared(shared) => shared,
        }
    }

    pub(crate) fn address(&self) -> u64 {
        self.bytes().as_ptr().expose_provenance() as u64
    }

    /// Whether both payloads are views of one buffer.
    pub(crate) fn shares_buffer_with(&self, other: &Self) -> bool {
        std::ptr::eq(self.buf(), other.buf())
    }

    /// The bytes of the pool's limit that the payload keeps from other uses while it is in flight.
    pub(crate) fn charged_bytes(&self) -> usize {
        self.buf().charged_bytes()
    }

    /// Whether some connection has the buffer in flight already. Only a shared pool keeps track.
    pub(crate) fn is_in_flight(&self) -> bool {
        self.send_count(PoolCounter::InFlight)
            .is_some_and(|count| count.load(Ordering::Relaxed) > 0)
    }

    /// Counts this send in one of the pool's counters, until `remove_from_counter`. Only the first
    /// send of a buffer adds its bytes.
    pub(crate) fn add_to_counter(&self, counter: PoolCounter) {
        let other_sends = match self.send_count(counter) {
            Some(count) => count.fetch_add(1, Ordering::Relaxed),
            None => 0,
        };
        if other_sends == 0 {
            self.pool_counter(counter).fetch_add(self.charged_bytes(), Ordering::Relaxed);
        }
    }

    /// Undoes `add_to_counter`. Only the last send of a buffer subtracts its bytes.
    pub(crate) fn remove_from_counter(&self, counter: PoolCounter) {
        let sends = match self.send_count(counter) {
            Some(count) => count.fetch_sub(1, Ordering::Relaxed),
            None => 1,
        };
        if sends == 1 {
            self.pool_counter(counter).fetch_sub(self.charged_bytes(), Ordering::Relaxed);
        }
    }

    /// How many sends of the buffer `counter` covers. `None` for an owned buffer, which has only one.
    #[inline]
    fn send_count(&self, counter: PoolCounter) -> Option<&AtomicUsize> {
        match self {
            Self::Owned(_) => None,
            Self::Shared(shared) => Some(&shared.state.send_counts[counter as usize]),
        }
    }

    #[inline]
    fn pool_counter(&self, counter: PoolCounter) -> &AtomicUsize {
        self.buf().pool().0.users.counter(counter)
    }

    /// Drops the payload as [`Buf::discard`] does.
    #[inline]
    pub(crate) fn discard(self) {
        match self {
            Self::Owned(buf) => buf.discard(),
            Self::Shared(shared) => {
                if let Some(mut state) = Arc::into_inner(shared.state) {
                    state.take().discard();
                }
            }
        }
    }

    /// Gives up a buffer that a peer may go on reading. Its memory is never used again.
    pub(crate) fn write_off(self) {
        match self {
            Self::Owned(mut buf) => buf.write_off(),
            // Relaxed: dropping this view releases the `Arc`'s count, which pairs with the acquire by
            // whoever drops or unwraps the last view.
            Self::Shared(shared) => shared.state.is_written_off.store(true, Ordering::Relaxed),
        }
    }
}

/// A view that waits in a queue to be sent. `SharedBuf::reclaim` waits for it as for a view in
/// flight.
pub(crate) struct QueuedBuf {
    /// `None` only during `drop`.
    view: Option<SharedBuf>,
    /// Dropped after the view, so that a waiter never sees the view without its count.
    _pending: PendingSend,
}

impl QueuedBuf {
    pub(crate) fn new(view: &SharedBuf) -> Self {
        Self { _pending: PendingSend::queued(view.pool()), view: Some(view.clone()) }
    }
}

impl Deref for QueuedBuf {
    type Target = SharedBuf;

    fn deref(&self) -> &SharedBuf {
        self.view.as_ref().expect("present until drop")
    }
}

impl Drop for QueuedBuf {
    fn drop(&mut self) {
        if let Some(view) = self.view.take() {
            Payload::Shared(view).discard();
        }
    }
}
