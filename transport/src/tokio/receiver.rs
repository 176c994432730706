//! The async receiving calls, as a macro that `Connection` uses too, and the two types of receiving half.

use std::fmt;
use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use super::inbound::Inbound;
use crate::api::{Message, MessageRef, Preview};
use crate::conn::TryRecv;
use crate::stats::Stats;
use crate::timeout::Timeout;

/// The calls that every type with an `inbound` field has.
macro_rules! async_receiving_calls {
    () => {
        /// Waits for the next message, and returns it as an owned message, as the blocking
        /// [`recv`](crate::Receiver::recv) does. `None` means that the peer has finished.
        ///
        /// Cancel safe: a receive that is cancelled has consumed nothing.
        ///
        /// # Errors
        /// As for the blocking `recv`. After [`ResourceLimit`](crate::ErrorKind::ResourceLimit) the
        /// connection works and the message waits, so pause and receive again.
        #[inline]
        pub async fn recv(&mut self) -> crate::Result<Option<Message>> {
            poll_fn(|context| self.poll_recv(context)).await
        }

        /// Like [`recv`](Self::recv), but never waits.
        ///
        /// # Errors
        /// As for `recv`.
        #[inline]
        pub fn try_recv(&mut self) -> crate::Result<TryRecv<Message>> {
            Message::take(&mut self.inbound.rx, Timeout::Zero)
        }

        /// Like [`recv`](Self::recv), but waits for at most `timeout`. Cancel safe.
        ///
        /// # Errors
        /// As for `recv`, and [`TimedOut`](crate::ErrorKind::TimedOut).
        pub async fn recv_timeout(&mut self, timeout: Duration) -> crate::Result<Option<Message>> {
            super::runtime::with_timeout(timeout, self.recv()).await
        }

        /// [`recv`](Self::recv), for a hand-written future. Only the last waker is woken.
        #[inline]
        pub fn poll_recv(
            &mut self,
            context: &mut Context<'_>,
        ) -> Poll<crate::Result<Option<Message>>> {
            self.inbound.poll(context, |rx| Message::take(rx, Timeout::Zero))
        }

        /// Waits for the next message, and borrows it where it landed, with no copy. Cancel safe.
        ///
        /// # Errors
        /// As for [`recv`](Self::recv).
        #[inline]
        pub async fn recv_ref(&mut self) -> crate::Result<Option<MessageRef<'_>>> {
            let received = poll_fn(|context| self.inbound.poll_take(context)).await?;
            Ok(received.map(|received| MessageRef::new(&mut self.inbound.rx, received)))
        }

        /// Like [`recv_ref`](Self::recv_ref), but never waits.
        ///
        /// # Errors
        /// As for [`recv`](Self::recv).
        #[inline]
        pub fn try_recv_ref(&mut self) -> crate::Result<TryRecv<MessageRef<'_>>> {
            MessageRef::take(&mut self.inbound.rx, Timeout::Zero)
        }

        /// Like [`recv_ref`](Self::recv_ref), but waits for at most `timeout`. Cancel safe.
        ///
        /// # Errors
        /// As for [`recv_timeout`](Self::recv_timeout).
        pub async fn recv_ref_timeout(
            &mut self,
            timeout: Duration,
        ) -> crate::Result<Option<MessageRef<'_>>> {
            super::runtime::with_timeout(timeout, self.recv_ref()).await
        }

        /// [`recv_ref`](Self::recv_ref), for a hand-written future. Only the last waker is woken.
        #[inline]
        pub fn poll_recv_ref(
            &mut self,
            context: &mut Context<'_>,
        ) -> Poll<crate::Result<Option<MessageRef<'_>>>> {
            let received = ready!(self.inbound.poll_take(context))?;
            Poll::Ready(
                Ok(received.map(|received| MessageRef::new(&mut self.inbound.rx, received))),
            )
        }

        /// Waits for the next message, copies it to the start of `buffer`, and returns its length.
        /// Cancel safe: `buffer` is written only in the poll that returns.
        ///
        /// # Errors
        /// As for the blocking [`recv_into`](crate::Receiver::recv_into).
        #[inline]
        pub async fn recv_into(&mut self, buffer: &mut [u8]) -> crate::Result<Option<usize>> {
            poll_fn(|context| self.inbound.poll(context, |rx| rx.take_into(buffer, Timeout::Zero)))
                .await
        }

        /// Like [`recv_into`](Self::recv_into), but never waits.
        ///
        /// # Errors
        /// As for `recv_into`.
        #[inline]
        pub fn try_recv_into(&mut self, buffer: &mut [u8]) -> crate::Result<TryRecv<usize>> {
            self.inbound.rx.take_into(buffer, Timeout::Zero)
        }

        /// Like [`recv_into`](Self::recv_into), but waits for at most `timeout`. Cancel safe.
        ///
        /// # Errors
        /// As for `recv_into`, and [`TimedOut`](crate::ErrorKind::TimedOut).
        pub async fn recv_into_timeout(
            &mut self,
            buffer: &mut [u8],
            timeout: Duration,
        ) -> crate::Result<Option<usize>> {
            super::runtime::with_timeout(timeout, self.recv_into(buffer)).await
        }

        /// Waits for a message, then calls `each` with all that have arrived, as the blocking
        /// [`drain`](crate::Receiver::drain) does. Cancel safe: it does not wait once it has begun.
        ///
        /// # Errors
        /// As for [`recv`](Self::recv).
        #[inline]
        pub async fn drain(&mut self, mut each: impl FnMut(&[u8])) -> crate::Result<Option<usize>> {
            poll_fn(|context| self.inbound.poll(context, |rx| rx.drain(Timeout::Zero, &mut each)))
                .await
        }

        /// Like [`drain`](Self::drain), but never waits.
        ///
        /// # Errors
        /// As for [`recv`](Self::recv).
        #[inline]
        pub fn try_drain(&mut self, each: impl FnMut(&[u8])) -> crate::Result<TryRecv<usize>> {
            self.inbound.rx.drain(Timeout::Zero, each)
        }

        /// Like [`drain`](Self::drain), but waits for at most `timeout`. Cancel safe.
        ///
        /// # Errors
        /// As for `drain`, and [`TimedOut`](crate::ErrorKind::TimedOut).
        pub async fn drain_timeout(
            &mut self,
            timeout: Duration,
            each: impl FnMut(&[u8]),
        ) -> crate::Result<Option<usize>> {
            super::runtime::with_timeout(timeout, self.drain(each)).await
        }

        /// Waits for the next message's header and length, and consumes nothing. Cancel safe.
        ///
        /// # Errors
        /// As for [`recv`](Self::recv).
        pub async fn peek(&mut self) -> crate::Result<Option<Preview<'_>>> {
            let attempt = |rx: &mut crate::conn::Rx| Ok(rx.peek(Timeout::Zero)?.map(drop));
            poll_fn(|context| self.inbound.poll(context, attempt)).await?;
            self.try_peek()?.or_timed_out()
        }

        /// Like [`peek`](Self::peek), but never waits.
        ///
        /// # Errors
        /// As for [`recv`](Self::recv).
        pub fn try_peek(&mut self) -> crate::Result<TryRecv<Preview<'_>>> {
            Preview::take(&mut self.inbound.rx, Timeout::Zero)
        }

        /// Like [`peek`](Self::peek), but waits for at most `timeout`. Cancel safe.
        ///
        /// # Errors
        /// As for `peek`, and [`TimedOut`](crate::ErrorKind::TimedOut).
        pub async fn peek_timeout(
            &mut self,
            timeout: Duration,
        ) -> crate::Result<Option<Preview<'_>>> {
            super::runtime::with_timeout(timeout, self.peek()).await
        }

        /// Makes the message that [`peek`](Self::peek) showed land in `buf`. It never waits.
        ///
        /// # Errors
        /// As for the blocking [`land_in`](crate::Receiver::land_in).
        pub fn land_in(
            &mut self,
            buf: crate::Buf,
        ) -> crate::Result<(), crate::Returned<crate::Buf>> {
            self.inbound.rx.land_in(buf)
        }

        /// Queues `buf` for a later message to land in, as the blocking
        /// [`land_ahead`](crate::Receiver::land_ahead) does. It never waits.
        ///
        /// # Errors
        /// As for the blocking `land_ahead`.
        pub fn land_ahead(
            &mut self,
            buf: crate::Buf,
        ) -> crate::Result<(), crate::Returned<crate::Buf>> {
            self.inbound.rx.land_ahead(buf)
        }

        /// Takes back a buffer of [`land_in`](Self::land_in) or [`land_ahead`](Self::land_ahead), as the
        /// blocking [`take_landing`](crate::Receiver::take_landing) does. It never waits.
        pub fn take_landing(&mut self) -> Option<crate::Buf> {
            self.inbound.rx.take_landing()
        }

        /// Whether a large message's payload is still on its way; see the blocking
        /// [`is_arriving`](crate::Receiver::is_arriving).
        pub fn is_arriving(&self) -> bool {
            self.inbound.rx.end.is_arriving()
        }

        /// Sleeps through ordinary messages, as the blocking
        /// [`wait_urgent`](crate::Receiver::wait_urgent) does. Cancel safe: it consumes nothing.
        ///
        /// # Errors
        /// [`Forked`](crate::ErrorKind::Forked), or if its runtime has shut down. The connection's own
        /// end is left to the next receive.
        pub async fn wait_urgent(&mut self) -> crate::Result<()> {
            poll_fn(|context| self.inbound.poll_urgent(context)).await
        }

        /// Like [`wait_urgent`](Self::wait_urgent), but waits for at most `timeout`. Cancel safe.
        ///
        /// # Errors
        /// As for `wait_urgent`, and [`TimedOut`](crate::ErrorKind::TimedOut).
        pub async fn wait_urgent_timeout(&mut self, timeout: Duration) -> crate::Result<()> {
            super::runtime::with_timeout(timeout, self.wait_urgent()).await
        }
    };
}

/// The calls that a receiving half needs for itself. A whole connection has them from its sending side.
macro_rules! receiving_half_calls {
    () => {
        /// The pool that this connection's large messages land in.
        pub fn pool(&self) -> &crate::Pool {
            &self.inbound.rx.end.common.pool
        }

        /// What the two ends agreed on, and the path that they use.
        pub fn info(&self) -> &crate::Info {
            &self.inbound.rx.end.info
        }

        /// This half's counters.
        pub fn stats(&self) -> Stats {
            self.inbound.rx.add_stats(Stats::default())
        }
    };
}

macro_rules! impl_stream {
    ($($handle:ty),*) => {$(
        /// It ends when the peer has finished. A failure is its last item, except for
        /// [`ResourceLimit`](crate::ErrorKind::ResourceLimit) and a landing buffer's
        /// [`TooLarge`](crate::ErrorKind::TooLarge), after which the message still waits.
        impl futures_core::Stream for $handle {
            type Item = crate::Result<Message>;

            fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
                if self.inbound.has_stream_failed {
                    return Poll::Ready(None);
                }
                let received = ready!(self.poll_recv(context));
                self.inbound.has_stream_failed =
                    received.as_ref().is_err_and(|error| self.inbound.rx.is_final(error));
                Poll::Ready(received.transpose())
            }
        }
    )*};
}

/// The receiving half of a [`Connection`](super::Connection). Dropping it discards what is unread.
pub struct Receiver {
    pub(super) inbound: Inbound,
}

impl Receiver {
    async_receiving_calls!();
    receiving_half_calls!();

    /// Ends both directions at once; see [`Connection::abort`](crate::Connection::abort).
    pub fn abort(self) {
        self.inbound.rx.end.abort();
    }

    /// Like [`abort`](Self::abort), and tells the peer why; see
    /// [`Connection::abort_with`](crate::Connection::abort_with).
    pub fn abort_with(self, reason: &[u8]) {
        self.inbound.rx.end.abort_with(reason);
    }
}

impl From<crate::Receiver> for Receiver {
    fn from(receiver: crate::Receiver) -> Self {
        Self { inbound: Inbound::new(receiver.rx) }
    }
}

/// The receiving half of a [`Connection`](super::Connection), borrowed by
/// [`split`](super::Connection::split). Dropping it does nothing.
pub struct ReceiveHalf<'a> {
    pub(super) inbound: &'a mut Inbound,
}

impl ReceiveHalf<'_> {
    async_receiving_calls!();
    receiving_half_calls!();
}

impl_stream!(Receiver, ReceiveHalf<'_>);

impl fmt::Debug for Receiver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Receiver").field(&self.info().peer_addr).finish()
    }
}

impl fmt::Debug for ReceiveHalf<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ReceiveHalf").field(&self.inbound.rx.end.info.peer_addr).finish()
    }
}
