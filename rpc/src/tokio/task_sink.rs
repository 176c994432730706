//! A sink with which a task can wait for memory that other connections hold. Invariant: after
//! [`SendError::NoMemory`] the task is woken when the send is worth trying again.

use std::task::{Context, Poll};

use ringway::tokio::{Connection, Sender};
use ringway::{Pool, SharedBuf, Slot, Ticket};

use crate::sink::{MessageSink, SendError, is_memory_shortage};

/// It flushes every message by itself, so it is used only after a batch has run short of memory.
pub(super) struct TaskSink<'a, 'b, T> {
    pub(super) tx: &'a mut T,
    pub(super) cx: &'a mut Context<'b>,
}

macro_rules! impl_sink_for {
    ($($handle:ty),*) => {$(
        impl MessageSink for TaskSink<'_, '_, $handle> {
            fn try_reserve(&mut self, len: usize) -> ringway::Result<Slot<'_>> {
                self.tx.try_reserve(len)
            }

            fn try_send(&mut self, message: &[u8]) -> ringway::Result<()> {
                self.tx.try_send(message)
            }

            fn try_send_shared(&mut self, header: &[u8], payload: &SharedBuf) -> ringway::Result<Ticket> {
                self.tx.try_send_shared(header, payload)
            }

            fn flush(&mut self) -> ringway::Result<()> {
                self.tx.batch().flush()
            }

            fn pool(&self) -> &Pool {
                self.tx.pool()
            }

            fn classify_error(&mut self, error: ringway::Error) -> SendError {
                if !is_memory_shortage(&error) {
                    return error.into();
                }
                // Only a message that is too long for the ring makes `poll_writable` wait for memory.
                let len = self.tx.info().max_ring_message_size + 1;
                match self.tx.poll_writable(self.cx, len) {
                    Poll::Pending => SendError::NoMemory,
                    Poll::Ready(_) => error.into(),
                }
            }
        }
    )*};
}

impl_sink_for!(Connection, Sender);
