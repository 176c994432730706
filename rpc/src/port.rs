//! A connection's sending calls behind one trait, and what their refusals mean.

use ringway::reactor::Context;
use ringway::{Batch, Pool, SharedBuf, Slot, Ticket};

use crate::error::Error;
use crate::shortage::lacks_memory;

/// The calls that a batch and a reactor's context have in common.
pub(crate) trait Port {
    fn try_reserve(&mut self, len: usize) -> ringway::Result<Slot<'_>>;
    fn try_send(&mut self, message: &[u8]) -> ringway::Result<()>;
    fn try_send_shared(&mut self, header: &[u8], payload: &SharedBuf) -> ringway::Result<Ticket>;
    fn flush(&mut self) -> ringway::Result<()>;
    fn pool(&self) -> &Pool;
    /// What the error of the send just before means.
    fn refusal(&mut self, error: ringway::Error) -> Refusal;
}

/// Why a message did not go.
pub(crate) enum Refusal {
    /// It will once the peer has read more.
    Full,
    /// Other connections hold the memory. A batch cannot tell whether that will pass, so its owner
    /// tries again with a port that can wait for memory.
    NoMemory,
    /// It cannot, though others can.
    Unfit(Error),
    /// The peer takes no more messages.
    Ended(Error),
}

impl From<ringway::Error> for Refusal {
    #[cold]
    fn from(error: ringway::Error) -> Self {
        use ringway::ErrorKind::*;
        match error.kind() {
            Full => Self::Full,
            Closed | PeerLost | Aborted | Protocol | DeviceRemoved | Undelivered | Forked => {
                Self::Ended(error.into())
            }
            _ => Self::Unfit(error.into()),
        }
    }
}

macro_rules! sending_calls {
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

        #[inline]
        fn flush(&mut self) -> ringway::Result<()> {
            self.flush()
        }
    };
}

macro_rules! batch_port {
    ($batch:ty) => {
        impl Port for $batch {
            sending_calls!();

            fn pool(&self) -> &Pool {
                self.pool()
            }

            fn refusal(&mut self, error: ringway::Error) -> Refusal {
                if lacks_memory(&error) { Refusal::NoMemory } else { error.into() }
            }
        }
    };
}

batch_port!(Batch<'_>);
#[cfg(feature = "tokio")]
batch_port!(ringway::tokio::Batch<'_>);

impl<S> Port for Context<'_, S> {
    sending_calls!();

    fn pool(&self) -> &Pool {
        self.pool().expect("nothing is sent before the connection is established")
    }

    /// The reactor reports a shortage that will pass as `Full`.
    fn refusal(&mut self, error: ringway::Error) -> Refusal {
        error.into()
    }
}
