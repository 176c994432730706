//! One trait over the transport's sending handles, and what their errors mean for a message.

use ringway::reactor::Context;
use ringway::{Batch, Pool, SharedBuf, Slot, Ticket};

use crate::error::Error;

/// The send methods that a batch, a connection and a reactor's context have in common.
pub(crate) trait MessageSink {
    fn try_reserve(&mut self, len: usize) -> ringway::Result<Slot<'_>>;
    fn try_send(&mut self, message: &[u8]) -> ringway::Result<()>;
    fn try_send_shared(&mut self, header: &[u8], payload: &SharedBuf) -> ringway::Result<Ticket>;
    fn flush(&mut self) -> ringway::Result<()>;
    fn pool(&self) -> &Pool;
    /// Classifies `error`, which the most recent send on this sink returned.
    fn classify_error(&mut self, error: ringway::Error) -> SendError;
}

/// Why a message was not sent.
pub(crate) enum SendError {
    /// The connection has no room until the peer has read more.
    Full,
    /// Other connections hold the memory that the message needs. A batch cannot tell whether that is
    /// temporary, so its owner tries again with a sink that can wait: `TimedSink` or `TaskSink`.
    NoMemory,
    /// This message can never be sent, but the connection still takes others.
    Rejected(Error),
    /// The peer takes no more messages.
    Disconnected(Error),
}

/// What keeps the next message from being sent.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Stall {
    /// The connection has no room for this many bytes.
    Room(usize),
    /// See [`SendError::NoMemory`].
    Memory,
}

impl From<ringway::Error> for SendError {
    #[cold]
    fn from(error: ringway::Error) -> Self {
        use ringway::ErrorKind::*;
        match error.kind() {
            Full => Self::Full,
            Closed | PeerLost | Aborted | Protocol | DeviceRemoved | Undelivered | Forked => {
                Self::Disconnected(error.into())
            }
            _ => Self::Rejected(error.into()),
        }
    }
}

/// Whether a `try_` send failed for lack of memory that may become free.
pub(crate) fn is_memory_shortage(error: &ringway::Error) -> bool {
    use ringway::ErrorKind::{LockedMemory, PoolExhausted};
    matches!(error.kind(), PoolExhausted | LockedMemory)
}

/// Ends a batch with no flush. Its messages stay queued in the connection, and the next batch flushes
/// them. A batch owns nothing, so nothing leaks.
#[cfg(feature = "tokio")]
#[inline]
pub(crate) fn flush_later(batch: ringway::tokio::Batch<'_>) {
    std::mem::forget(batch);
}

/// Implements the send methods of [`MessageSink`] by calling the inherent methods of the same names.
macro_rules! forward_send_methods {
    () => {
        #[inline(always)]
        fn try_reserve(&mut self, len: usize) -> ringway::Result<Slot<'_>> {
            self.try_reserve(len)
        }

        fn try_send(&mut self, message: &[u8]) -> ringway::Result<()> {
            self.try_send(message)
        }

        fn try_send_shared(
            &mut self,
            header: &[u8],
            payload: &SharedBuf,
        ) -> ringway::Result<Ticket> {
            self.try_send_shared(header, payload)
        }
    };
}

macro_rules! impl_sink {
    ($sink:ty, $flush:expr) => {
        impl MessageSink for $sink {
            forward_send_methods!();

            #[inline]
            fn flush(&mut self) -> ringway::Result<()> {
                $flush(self)
            }

            fn pool(&self) -> &Pool {
                self.pool()
            }

            fn classify_error(&mut self, error: ringway::Error) -> SendError {
                if is_memory_shortage(&error) { SendError::NoMemory } else { error.into() }
            }
        }
    };
}

impl_sink!(Batch<'_>, Batch::flush);
#[cfg(feature = "tokio")]
impl_sink!(ringway::tokio::Batch<'_>, ringway::tokio::Batch::flush);
#[cfg(feature = "tokio")]
impl_sink!(ringway::tokio::Sender, flush_sender);

/// Transmits all that was sent, also what the transport has deferred to share a write.
#[cfg(feature = "tokio")]
pub(crate) fn flush_sender(tx: &mut ringway::tokio::Sender) -> ringway::Result<()> {
    use std::task::{Context, Poll, Waker};
    match std::pin::pin!(tx.flush()).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(flushed) => flushed,
        Poll::Pending => unreachable!("only the item of a `Sink` can make a flush wait"),
    }
}

impl<S> MessageSink for Context<'_, S> {
    forward_send_methods!();

    #[inline]
    fn flush(&mut self) -> ringway::Result<()> {
        self.flush()
    }

    fn pool(&self) -> &Pool {
        self.pool().expect("nothing is sent before the connection is established")
    }

    /// The reactor reports a temporary shortage of memory as `Full`.
    fn classify_error(&mut self, error: ringway::Error) -> SendError {
        error.into()
    }
}
