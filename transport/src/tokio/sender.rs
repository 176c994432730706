//! The async sending calls, as a macro that `Connection` uses too, and the two types of sending half.

use std::fmt;
use std::future::poll_fn;
use std::task::{Context, Poll};
use std::time::Duration;

use super::outbound::Outbound;
use crate::api::Slot;
use crate::conn::{Flush, Urgency};
use crate::error::Result;
use crate::stats::Stats;
use crate::timeout::Timeout;

/// The calls that every type with an `outbound` field has.
macro_rules! async_sending_calls {
    () => {
        /// Sends a message of any length up to the maximum, with one copy. It waits for room.
        ///
        /// Cancel safe: a send that is cancelled has sent nothing. A message over 1 MiB is copied in
        /// steps, and a new call starts its copy again. So in a `select!` loop, keep the future, or
        /// wait with [`reserve`](Self::reserve).
        ///
        /// # Errors
        /// As for the blocking [`send`](crate::Sender::send).
        #[inline]
        pub async fn send(&mut self, message: &[u8]) -> crate::Result<()> {
            self.outbound.send(message, Urgency::Normal, Flush::OnSend).await
        }

        /// Like [`send`](Self::send), but never waits.
        ///
        /// # Errors
        /// As for `send`, and [`Full`](crate::ErrorKind::Full).
        #[inline]
        pub fn try_send(&mut self, message: &[u8]) -> crate::Result<()> {
            self.outbound.ready_tx()?.send(message, Urgency::Normal, Timeout::Zero)
        }

        /// Like [`send`](Self::send), but waits for room for at most `timeout`. Cancel safe.
        ///
        /// # Errors
        /// As for `send`, and [`TimedOut`](crate::ErrorKind::TimedOut).
        pub async fn send_timeout(
            &mut self,
            message: &[u8],
            timeout: Duration,
        ) -> crate::Result<()> {
            self.outbound.send_timeout(timeout, message, Urgency::Normal, Flush::OnSend).await
        }

        /// Like [`send`](Self::send), for one message that is made of `parts`. Cancel safe.
        ///
        /// # Errors
        /// As for `send`.
        pub async fn send_vectored(&mut self, parts: &[std::io::IoSlice<'_>]) -> crate::Result<()> {
            self.outbound.send_vectored(parts, None).await
        }

        /// Like [`send_vectored`](Self::send_vectored), but never waits.
        ///
        /// # Errors
        /// As for [`try_send`](Self::try_send).
        pub fn try_send_vectored(&mut self, parts: &[std::io::IoSlice<'_>]) -> crate::Result<()> {
            self.outbound.ready_tx()?.send_vectored(parts, Timeout::Zero)
        }

        /// Like [`send_vectored`](Self::send_vectored), but waits for room for at most `timeout`.
        /// Cancel safe.
        ///
        /// # Errors
        /// As for [`send_timeout`](Self::send_timeout).
        pub async fn send_vectored_timeout(
            &mut self,
            parts: &[std::io::IoSlice<'_>],
            timeout: Duration,
        ) -> crate::Result<()> {
            self.outbound.send_vectored(parts, Some(timeout)).await
        }

        /// Like [`send`](Self::send), and marks the message [urgent](crate::Sender::send_urgent).
        /// Cancel safe.
        ///
        /// # Errors
        /// As for `send`.
        pub async fn send_urgent(&mut self, message: &[u8]) -> crate::Result<()> {
            self.outbound.send(message, Urgency::Urgent, Flush::OnSend).await
        }

        /// Like [`send_urgent`](Self::send_urgent), but never waits.
        ///
        /// # Errors
        /// As for [`try_send`](Self::try_send).
        pub fn try_send_urgent(&mut self, message: &[u8]) -> crate::Result<()> {
            self.outbound.ready_tx()?.send(message, Urgency::Urgent, Timeout::Zero)
        }

        /// Like [`send_urgent`](Self::send_urgent), but waits for at most `timeout`. Cancel safe.
        ///
        /// # Errors
        /// As for `send_urgent`, and [`TimedOut`](crate::ErrorKind::TimedOut).
        pub async fn send_urgent_timeout(
            &mut self,
            message: &[u8],
            timeout: Duration,
        ) -> crate::Result<()> {
            self.outbound.send_timeout(timeout, message, Urgency::Urgent, Flush::OnSend).await
        }

        /// Reserves `len` bytes to build a message in, with no copy. It waits for room.
        ///
        /// Cancel safe: nothing is sent until the slot is.
        ///
        /// # Errors
        /// As for [`send`](Self::send).
        #[inline]
        pub async fn reserve(&mut self, len: usize) -> crate::Result<Slot<'_>> {
            self.outbound.reserve(len, Flush::OnSend).await
        }

        /// Like [`reserve`](Self::reserve), but never waits.
        ///
        /// # Errors
        /// As for [`try_send`](Self::try_send).
        #[inline]
        pub fn try_reserve(&mut self, len: usize) -> crate::Result<Slot<'_>> {
            Slot::new(self.outbound.ready_tx()?, len, Flush::OnSend, Timeout::Zero)
        }

        /// Like [`reserve`](Self::reserve), but waits for at most `timeout`. Cancel safe.
        ///
        /// # Errors
        /// As for [`send_timeout`](Self::send_timeout).
        pub async fn reserve_timeout(
            &mut self,
            len: usize,
            timeout: Duration,
        ) -> crate::Result<Slot<'_>> {
            super::runtime::with_timeout(timeout, self.reserve(len)).await
        }

        /// Waits for room for `len` bytes, so that a buffer need not be given up before it can go: the
        /// next [`try_send_buf`](Self::try_send_buf) or other `try_` send of that length finds room,
        /// unless memory is short. After a `try_` send has lacked memory, a `len` too long for the ring
        /// also waits for that memory, if it will come back. Cancel safe.
        ///
        /// # Errors
        /// As for [`send`](Self::send).
        pub async fn writable(&mut self, len: usize) -> crate::Result<()> {
            poll_fn(|context| self.outbound.poll_writable(context, len)).await
        }

        /// [`writable`](Self::writable), for a hand-written future. Only the last waker is woken.
        pub fn poll_writable(
            &mut self,
            context: &mut Context<'_>,
            len: usize,
        ) -> Poll<crate::Result<()>> {
            self.outbound.poll_writable(context, len)
        }

        /// [`send`](Self::send), for a hand-written future. `Pending` means that nothing was sent.
        #[inline]
        pub fn poll_send(
            &mut self,
            context: &mut Context<'_>,
            message: &[u8],
        ) -> Poll<crate::Result<()>> {
            self.outbound.poll(context, |tx| tx.send(message, Urgency::Normal, Timeout::Zero))
        }

        /// Sends a buffer of this connection's [`pool`](Self::pool) with no copy. It waits for room.
        ///
        /// If it is cancelled nothing is sent, and the buffer goes back to its pool. To keep the
        /// buffer, wait with [`writable`](Self::writable).
        ///
        /// # Errors
        /// As for the blocking [`send_buf`](crate::Sender::send_buf).
        pub async fn send_buf(
            &mut self,
            buf: crate::Buf,
        ) -> crate::Result<(), crate::Returned<crate::Buf>> {
            self.outbound.send_buf(buf, None).await
        }

        /// Like [`send_buf`](Self::send_buf), but never waits.
        ///
        /// # Errors
        /// As for `send_buf`, and [`Full`](crate::ErrorKind::Full).
        pub fn try_send_buf(
            &mut self,
            buf: crate::Buf,
        ) -> crate::Result<(), crate::Returned<crate::Buf>> {
            match self.outbound.ready_tx() {
                Ok(tx) => tx.send_buf(buf, Timeout::Zero),
                Err(error) => Err(crate::Returned::new(error, buf)),
            }
        }

        /// Like [`send_buf`](Self::send_buf), but waits for at most `timeout`.
        /// Cancelling it is like cancelling `send_buf`.
        ///
        /// # Errors
        /// As for `send_buf`, and [`TimedOut`](crate::ErrorKind::TimedOut), with the buffer.
        pub async fn send_buf_timeout(
            &mut self,
            buf: crate::Buf,
            timeout: Duration,
        ) -> crate::Result<(), crate::Returned<crate::Buf>> {
            self.outbound.send_buf(buf, Some(timeout)).await
        }

        /// Sends `payload` with no copy, and a header beside it. It waits for room. Cancel safe.
        ///
        /// # Errors
        /// As for the blocking [`send_shared`](crate::Sender::send_shared).
        pub async fn send_shared(
            &mut self,
            header: &[u8],
            payload: &crate::SharedBuf,
        ) -> crate::Result<crate::Ticket> {
            self.outbound.send_shared(header, payload).await
        }

        /// Like [`send_shared`](Self::send_shared), but never waits.
        ///
        /// # Errors
        /// As for `send_shared`, and [`Full`](crate::ErrorKind::Full).
        pub fn try_send_shared(
            &mut self,
            header: &[u8],
            payload: &crate::SharedBuf,
        ) -> crate::Result<crate::Ticket> {
            self.outbound.ready_tx()?.send_shared(header, payload, Timeout::Zero)
        }

        /// Like [`send_shared`](Self::send_shared), but waits for at most `timeout`. Cancel safe.
        ///
        /// # Errors
        /// As for `send_shared`, and [`TimedOut`](crate::ErrorKind::TimedOut).
        pub async fn send_shared_timeout(
            &mut self,
            header: &[u8],
            payload: &crate::SharedBuf,
            timeout: Duration,
        ) -> crate::Result<crate::Ticket> {
            super::runtime::with_timeout(timeout, self.send_shared(header, payload)).await
        }

        /// Whether this connection has released the payload that `ticket` was given for.
        pub fn is_complete(&self, ticket: crate::Ticket) -> bool {
            self.outbound.tx.is_complete(ticket)
        }

        /// Waits until [`is_complete`](Self::is_complete). Cancel safe.
        ///
        /// # Errors
        /// As for the blocking [`wait_complete`](crate::Sender::wait_complete).
        pub async fn wait_complete(&mut self, ticket: crate::Ticket) -> crate::Result<()> {
            self.outbound.wait_complete(ticket).await
        }

        /// Like [`wait_complete`](Self::wait_complete), but waits for at most `timeout`. Cancel safe.
        ///
        /// # Errors
        /// As for `wait_complete`, and [`TimedOut`](crate::ErrorKind::TimedOut).
        pub async fn wait_complete_timeout(
            &mut self,
            ticket: crate::Ticket,
            timeout: Duration,
        ) -> crate::Result<()> {
            super::runtime::with_timeout(timeout, self.wait_complete(ticket)).await
        }

        /// Starts a batch, which rings the doorbell once for many messages.
        #[inline]
        pub fn batch(&mut self) -> super::Batch<'_> {
            super::Batch { outbound: &mut self.outbound }
        }

        /// Starts a message of unknown length, for a serializer to write.
        pub fn writer(&mut self) -> super::MessageWriter<'_> {
            super::MessageWriter::new(&mut self.outbound)
        }

        /// Closes this direction, as the blocking [`finish`](crate::Sender::finish) does. It never waits.
        ///
        /// # Errors
        /// If the connection is known to have failed, or [`Full`](crate::ErrorKind::Full) if a `Sink`
        /// has not been flushed.
        pub fn finish(&mut self) -> crate::Result<()> {
            self.outbound.ready_tx()?.finish()
        }

        /// The pool whose buffers this connection sends without a copy; see [`alloc`](super::alloc).
        pub fn pool(&self) -> &crate::Pool {
            &self.outbound.tx.end.common.pool
        }

        /// What the two ends agreed on, and the path that they use.
        pub fn info(&self) -> &crate::Info {
            &self.outbound.tx.end.info
        }
    };
}

/// The sending half of a [`Connection`](super::Connection). Dropping it [finishes](Self::finish) it.
pub struct Sender {
    pub(super) outbound: Outbound,
}

impl Sender {
    async_sending_calls!();

    /// This half's counters.
    pub fn stats(&self) -> Stats {
        self.outbound.tx.stats()
    }

    /// Finishes, and waits until the peer can read everything without us. If it is cancelled,
    /// delivery goes on in the background, within the linger time.
    ///
    /// # Errors
    /// As for the blocking [`close`](crate::Connection::close).
    pub async fn close(self) -> Result<()> {
        self.outbound.close(None).await
    }

    /// Like [`close`](Self::close), but gives up after `timeout`.
    /// Cancelling it is like cancelling `close`.
    ///
    /// # Errors
    /// As for `close`.
    pub async fn close_timeout(self, timeout: Duration) -> Result<()> {
        self.outbound.close(Some(timeout)).await
    }

    /// Ends both directions at once; see [`Connection::abort`](crate::Connection::abort).
    pub fn abort(self) {
        self.outbound.tx.end.abort();
    }

    /// Like [`abort`](Self::abort), and tells the peer why; see
    /// [`Connection::abort_with`](crate::Connection::abort_with).
    pub fn abort_with(self, reason: &[u8]) {
        self.outbound.tx.end.abort_with(reason);
    }
}

impl From<crate::Sender> for Sender {
    fn from(sender: crate::Sender) -> Self {
        Self { outbound: Outbound::new(sender.tx) }
    }
}

/// The sending half of a [`Connection`](super::Connection), borrowed by
/// [`split`](super::Connection::split). Dropping it does nothing.
pub struct SendHalf<'a> {
    pub(super) outbound: &'a mut Outbound,
}

impl SendHalf<'_> {
    async_sending_calls!();

    /// This half's counters.
    pub fn stats(&self) -> Stats {
        self.outbound.tx.stats()
    }
}

impl fmt::Debug for Sender {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Sender").field(&self.info().peer_addr).finish()
    }
}

impl fmt::Debug for SendHalf<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SendHalf").field(&self.info().peer_addr).finish()
    }
}
