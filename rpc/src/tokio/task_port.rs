//! Sending from a task that can wait for memory which other connections hold. Invariant: after
//! [`Refusal::NoMemory`] the task is woken when the send is worth trying again.

use std::task::Context;

use ringway::tokio::{Connection, Sender};
use ringway::{Pool, SharedBuf, Slot, Ticket};

use crate::port::{Port, Refusal};
use crate::shortage::lacks_memory;

/// Each message rings the doorbell, so it is used only after a batch has lacked memory.
pub(super) struct TaskPort<'a, 'b, T> {
    pub(super) tx: &'a mut T,
    pub(super) cx: &'a mut Context<'b>,
}

macro_rules! task_port {
    ($($handle:ty),*) => {$(
        impl Port for TaskPort<'_, '_, $handle> {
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

            fn refusal(&mut self, error: ringway::Error) -> Refusal {
                // Only a message that is too long for the ring waits for memory.
                let len = self.tx.info().max_ring_message_size + 1;
                if lacks_memory(&error) && self.tx.poll_writable(self.cx, len).is_pending() {
                    return Refusal::NoMemory;
                }
                error.into()
            }
        }
    )*};
}

task_port!(Connection, Sender);
