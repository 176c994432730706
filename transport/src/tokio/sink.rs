//! The sending halves as a `Sink`.

use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll};

use super::sender::{SendHalf, Sender};
use crate::error::{Error, Result};

macro_rules! impl_sink {
    ($($handle:ty),*) => {$(
        impl $handle {
            /// Flushes this `Sink`, with no need to name the type of its items, and does what the blocking
            /// [`flush`](crate::Sender::flush) does. Cancel safe.
            ///
            /// # Errors
            /// As for [`send`](Self::send).
            pub async fn flush(&mut self) -> Result<()> {
                poll_fn(|context| self.outbound.poll_flush(context)).await
            }
        }

        /// Items share a doorbell until the sink is flushed. An item that finds no room is copied and
        /// kept. Dropping the sink while that item still cannot go aborts the connection. Closing
        /// finishes this direction, and waits as [`Sender::close`] does.
        impl<T: AsRef<[u8]>> futures_sink::Sink<T> for $handle {
            type Error = Error;

            fn poll_ready(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
                self.outbound.poll(context, |_| Ok(()))
            }

            fn start_send(mut self: Pin<&mut Self>, message: T) -> Result<()> {
                self.outbound.start_send(message.as_ref())
            }

            fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
                self.outbound.poll_flush(context)
            }

            fn poll_close(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
                self.outbound.poll_close(context)
            }
        }
    )*};
}

impl_sink!(Sender, SendHalf<'_>);
