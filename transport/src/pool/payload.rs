//! Buffers that the library holds for the application: queued for a send, or on loan to a peer.

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::accounting::PendingSend;
use super::buf::Buf;
use super::shared::SharedBuf;
use super::users::PoolCounter;

/// A buffer of either kind, on its way to a peer.
pub(crate) enum Payload {
    Owned(Buf),
    Shared(SharedBuf),
}

impl Payload {
    #[inline]
    pub(crate) fn buf(&self) -> &Buf {
        match self {
            Self::Owned(buf) => buf,
            Self::Shared(shared) => shared.whole_buf(),
        }
    }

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

    /// Whether both are views of one buffer.
    pub(crate) fn shares_buffer_with(&self, other: &Self) -> bool {
        std::ptr::eq(self.buf(), other.buf())
    }

    /// The bytes of the pool that a loan of it keeps from others.
    pub(crate) fn charged_bytes(&self) -> usize {
        self.buf().charged_bytes()
    }

    /// Whether some connection has its buffer on loan already.
    pub(crate) fn is_in_flight(&self) -> bool {
        matches!(self, Self::Shared(shared) if shared.frozen.in_flight[PoolCounter::InFlight as usize].load(Ordering::Relaxed) > 0)
    }

    /// Adds its buffer to one of the pool's tallies, unless another loan has, until `remove_from_counter`.
    pub(crate) fn add_to_counter(&self, tally: PoolCounter) {
        let first = match self {
            Self::Owned(_) => true,
            Self::Shared(shared) => {
                shared.frozen.in_flight[tally as usize].fetch_add(1, Ordering::Relaxed) == 0
            }
        };
        if first {
            self.buf()
                .pool()
                .0
                .borrowers
                .tally(tally)
                .fetch_add(self.charged_bytes(), Ordering::Relaxed);
        }
    }

    pub(crate) fn remove_from_counter(&self, tally: PoolCounter) {
        let last = match self {
            Self::Owned(_) => true,
            Self::Shared(shared) => {
                shared.frozen.in_flight[tally as usize].fetch_sub(1, Ordering::Relaxed) == 1
            }
        };
        if last {
            self.buf()
                .pool()
                .0
                .borrowers
                .tally(tally)
                .fetch_sub(self.charged_bytes(), Ordering::Relaxed);
        }
    }

    /// Drops it as [`Buf::discard`] does.
    #[inline]
    pub(crate) fn discard(self) {
        match self {
            Self::Owned(buf) => buf.discard(),
            Self::Shared(shared) => {
                if let Some(mut frozen) = Arc::into_inner(shared.frozen) {
                    frozen.take().discard();
                }
            }
        }
    }

    /// Lets go of a buffer that a peer may go on reading. Its memory is never used again.
    pub(crate) fn write_off(self) {
        match self {
            Self::Owned(mut buf) => buf.write_off(),
            // Dropping the view below publishes this to whoever has the last one.
            Self::Shared(shared) => shared.frozen.written_off.store(true, Ordering::Relaxed),
        }
    }
}

/// A view that waits in a queue to be sent. `SharedBuf::reclaim` waits for it as for one in flight.
pub(crate) struct QueuedBuf {
    /// `None` only while it is being dropped.
    view: Option<SharedBuf>,
    /// Dropped after the view.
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
