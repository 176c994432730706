//! The sending calls, as a macro that `Connection` uses too, and the two types of sending half.

use std::fmt;
use std::time::Duration;

use ringway_ring::Half;

use super::interrupter::Interrupter;
use crate::conn::{Flush, Scope, Tx, Urgency};
use crate::error::Result;
use crate::stats::Stats;
use crate::timeout::Timeout;

/// The calls that every type with a `tx` field has. The caller imports `Duration`, `Flush`, `Timeout` and
/// `Urgency`.
macro_rules! sending_calls {
    () => {
        /// Sends a message of any length up to the maximum, with one copy. It blocks while the peer
        /// has no room. After `Ok` the message arrives with no further call; after an error nothing
        /// of it does.
        ///
        /// # Errors
        /// [`Closed`](crate::ErrorKind::Closed) or [`PeerLost`](crate::ErrorKind::PeerLost) if the
        /// peer is gone. After [`TooLarge`](crate::ErrorKind::TooLarge),
        /// [`PoolExhausted`](crate::ErrorKind::PoolExhausted) and
        /// [`LockedMemory`](crate::ErrorKind::LockedMemory) the connection goes on working.
        #[inline]
        pub fn send(&mut self, message: &[u8]) -> crate::Result<()> {
            self.tx.send(message, Urgency::Normal, Timeout::Never)
        }

        /// Like [`send`](Self::send), but never blocks.
        ///
        /// # Errors
        /// As for `send`, and [`Full`](crate::ErrorKind::Full).
        #[inline]
        pub fn try_send(&mut self, message: &[u8]) -> crate::Result<()> {
            self.tx.send(message, Urgency::Normal, Timeout::Zero)
        }

        /// Like [`send`](Self::send), but blocks for at most `timeout`.
        ///
        /// # Errors
        /// As for `send`, and [`TimedOut`](crate::ErrorKind::TimedOut).
        pub fn send_timeout(&mut self, message: &[u8], timeout: Duration) -> crate::Result<()> {
            self.tx.send(message, Urgency::Normal, Timeout::After(timeout))
        }

        /// Like [`send`](Self::send), for one message that is made of `parts`, such as a header and a
        /// body. Each byte is copied once.
        ///
        /// ```
        /// use std::io::IoSlice;
        ///
        /// let (mut a, mut b) = ringway::Connection::pair("shm://")?;
        /// a.send_vectored(&[IoSlice::new(b"key="), IoSlice::new(b"value")])?;
        /// let mut buffer = [0; 64];
        /// let len = b.recv_into(&mut buffer)?.unwrap();
        /// assert_eq!(&buffer[..len], b"key=value");
        /// # Ok::<(), ringway::Error>(())
        /// ```
        ///
        /// # Errors
        /// As for `send`.
        #[inline]
        pub fn send_vectored(&mut self, parts: &[std::io::IoSlice<'_>]) -> crate::Result<()> {
            self.tx.send_vectored(parts, Timeout::Never)
        }

        /// Like [`send_vectored`](Self::send_vectored), but never blocks.
        ///
        /// # Errors
        /// As for [`try_send`](Self::try_send).
        #[inline]
        pub fn try_send_vectored(&mut self, parts: &[std::io::IoSlice<'_>]) -> crate::Result<()> {
            self.tx.send_vectored(parts, Timeout::Zero)
        }

        /// Like [`send_vectored`](Self::send_vectored), but blocks for at most `timeout`.
        ///
        /// # Errors
        /// As for [`send_timeout`](Self::send_timeout).
        pub fn send_vectored_timeout(
            &mut self,
            parts: &[std::io::IoSlice<'_>],
            timeout: Duration,
        ) -> crate::Result<()> {
            self.tx.send_vectored(parts, Timeout::After(timeout))
        }

        /// Like [`send`](Self::send), and also wakes a receiver that waits for urgent messages alone.
        /// The message overtakes nothing.
        ///
        /// # Errors
        /// As for `send`.
        pub fn send_urgent(&mut self, message: &[u8]) -> crate::Result<()> {
            self.tx.send(message, Urgency::Urgent, Timeout::Never)
        }

        /// Like [`send_urgent`](Self::send_urgent), but never blocks.
        ///
        /// # Errors
        /// As for [`try_send`](Self::try_send).
        pub fn try_send_urgent(&mut self, message: &[u8]) -> crate::Result<()> {
            self.tx.send(message, Urgency::Urgent, Timeout::Zero)
        }

        /// Like [`send_urgent`](Self::send_urgent), but blocks for at most `timeout`.
        ///
        /// # Errors
        /// As for [`send_timeout`](Self::send_timeout).
        pub fn send_urgent_timeout(
            &mut self,
            message: &[u8],
            timeout: Duration,
        ) -> crate::Result<()> {
            self.tx.send(message, Urgency::Urgent, Timeout::After(timeout))
        }

        /// Reserves `len` bytes to build a message in, with no copy: in the ring if it fits there, else
        /// in a pool buffer. It blocks while there is no room.
        ///
        /// # Errors
        /// As for [`send`](Self::send).
        #[inline(always)]
        pub fn reserve(&mut self, len: usize) -> crate::Result<crate::Slot<'_>> {
            crate::Slot::new(&mut self.tx, len, Flush::OnSend, Timeout::Never)
        }

        /// Like [`reserve`](Self::reserve), but never blocks.
        ///
        /// # Errors
        /// As for [`try_send`](Self::try_send).
        #[inline(always)]
        pub fn try_reserve(&mut self, len: usize) -> crate::Result<crate::Slot<'_>> {
            crate::Slot::new(&mut self.tx, len, Flush::OnSend, Timeout::Zero)
        }

        /// Like [`reserve`](Self::reserve), but blocks for at most `timeout`.
        ///
        /// # Errors
        /// As for [`send_timeout`](Self::send_timeout).
        pub fn reserve_timeout(
            &mut self,
            len: usize,
            timeout: Duration,
        ) -> crate::Result<crate::Slot<'_>> {
            crate::Slot::new(&mut self.tx, len, Flush::OnSend, Timeout::After(timeout))
        }

        /// Sends a buffer of this connection's [`pool`](Self::pool) with no copy. The buffer goes back to
        /// the pool when the peer releases it. This blocks while too much is in flight.
        ///
        /// # Errors
        /// As for [`send`](Self::send), and [`ForeignBuffer`](crate::ErrorKind::ForeignBuffer). The
        /// buffer comes back in the error.
        pub fn send_buf(
            &mut self,
            buf: crate::Buf,
        ) -> crate::Result<(), crate::Returned<crate::Buf>> {
            self.tx.send_buf(buf, Timeout::Never)
        }

        /// Like [`send_buf`](Self::send_buf), but never blocks.
        ///
        /// # Errors
        /// As for `send_buf`, and [`Full`](crate::ErrorKind::Full).
        pub fn try_send_buf(
            &mut self,
            buf: crate::Buf,
        ) -> crate::Result<(), crate::Returned<crate::Buf>> {
            self.tx.send_buf(buf, Timeout::Zero)
        }

        /// Like [`send_buf`](Self::send_buf), but blocks for at most `timeout`.
        ///
        /// # Errors
        /// As for `send_buf`, and [`TimedOut`](crate::ErrorKind::TimedOut).
        pub fn send_buf_timeout(
            &mut self,
            buf: crate::Buf,
            timeout: Duration,
        ) -> crate::Result<(), crate::Returned<crate::Buf>> {
            self.tx.send_buf(buf, Timeout::After(timeout))
        }

        /// Sends `payload` with no copy, and beside it a copy of `header`, which may have
        /// [`MAX_HEADER`](crate::MAX_HEADER) bytes. The same payload can go to every connection that
        /// shares its pool. This blocks while too much is in flight.
        ///
        /// # Errors
        /// As for [`send_buf`](Self::send_buf).
        pub fn send_shared(
            &mut self,
            header: &[u8],
            payload: &crate::SharedBuf,
        ) -> crate::Result<crate::Ticket> {
            self.tx.send_shared(header, payload, Timeout::Never)
        }

        /// Like [`send_shared`](Self::send_shared), but never blocks.
        ///
        /// # Errors
        /// As for [`try_send_buf`](Self::try_send_buf).
        pub fn try_send_shared(
            &mut self,
            header: &[u8],
            payload: &crate::SharedBuf,
        ) -> crate::Result<crate::Ticket> {
            self.tx.send_shared(header, payload, Timeout::Zero)
        }

        /// Like [`send_shared`](Self::send_shared), but blocks for at most `timeout`.
        ///
        /// # Errors
        /// As for [`send_buf_timeout`](Self::send_buf_timeout).
        pub fn send_shared_timeout(
            &mut self,
            header: &[u8],
            payload: &crate::SharedBuf,
            timeout: Duration,
        ) -> crate::Result<crate::Ticket> {
            self.tx.send_shared(header, payload, Timeout::After(timeout))
        }

        /// Whether this connection has released the payload that `ticket` was given for. It never
        /// blocks; [`Interest::COMPLETED`](crate::Interest::COMPLETED) tells when to ask again.
        pub fn is_complete(&self, ticket: crate::Ticket) -> bool {
            self.tx.is_complete(ticket)
        }

        /// Blocks until [`is_complete`](Self::is_complete). That is no proof of delivery, since the end
        /// of a connection releases payloads too.
        ///
        /// # Errors
        /// If the connection ends while the peer still holds the payload, which is released later.
        pub fn wait_complete(&mut self, ticket: crate::Ticket) -> crate::Result<()> {
            self.tx.wait_complete(ticket, Timeout::Never)
        }

        /// Like [`wait_complete`](Self::wait_complete), but blocks for at most `timeout`.
        ///
        /// # Errors
        /// As for `wait_complete`, and [`TimedOut`](crate::ErrorKind::TimedOut).
        pub fn wait_complete_timeout(
            &mut self,
            ticket: crate::Ticket,
            timeout: Duration,
        ) -> crate::Result<()> {
            self.tx.wait_complete(ticket, Timeout::After(timeout))
        }

        /// Transmits at once the messages that wait to [share a write](crate::Config::coalesce_sends). It
        /// never blocks. They arrive without it too, so call it only to save the last of a burst about
        /// 100 µs, or before `_exit`, `exec`, `abort(3)` or a signal that stops or kills the process,
        /// which would strand them.
        ///
        /// # Errors
        /// If the connection fails while they are transmitted.
        pub fn flush(&mut self) -> crate::Result<()> {
            self.tx.flush_all()
        }

        /// Starts a batch, which rings the doorbell once for many messages.
        #[inline]
        pub fn batch(&mut self) -> crate::Batch<'_> {
            crate::Batch::new(&mut self.tx)
        }

        /// Starts a message of unknown length, for a serializer to write.
        pub fn writer(&mut self) -> crate::MessageWriter<'_> {
            crate::MessageWriter::new(&mut self.tx)
        }

        /// Closes this direction: the peer reads all that was sent, and then `None`. It never blocks;
        /// the background thread goes on delivering. Dropping the sending half does the same.
        ///
        /// # Errors
        /// If the connection is known to have failed.
        pub fn finish(&mut self) -> crate::Result<()> {
            self.tx.finish()
        }
    };
}

/// The calls that every handle has. `$half` is one of its halves.
macro_rules! common_calls {
    ($half:ident) => {
        /// The pool whose buffers this connection sends from and receives into with no copy.
        pub fn pool(&self) -> &crate::Pool {
            &self.$half.end.common.pool
        }

        /// What the two ends agreed on, and the path that they use.
        pub fn info(&self) -> &crate::Info {
            &self.$half.end.info
        }
    };
}

/// The sending half of a [`Connection`](crate::Connection), from
/// [`into_split`](crate::Connection::into_split). Dropping it [finishes](Self::finish) it, or during a
/// panic [aborts](Self::abort) it.
pub struct Sender {
    pub(crate) tx: Tx,
}

impl Sender {
    sending_calls!();
    common_calls!(tx);

    /// A handle with which another thread can interrupt this half's calls, or abort the connection.
    pub fn interrupter(&self) -> Interrupter {
        Interrupter::of_connection(&self.tx.end, Scope::Half(Half::Send))
    }

    /// This half's counters.
    pub fn stats(&self) -> Stats {
        self.tx.stats()
    }

    /// Finishes, and blocks until the peer can read everything without us. The receiving half goes
    /// on working.
    ///
    /// # Errors
    /// As for [`Connection::close`](crate::Connection::close).
    pub fn close(mut self) -> Result<()> {
        self.tx.close(None)
    }

    /// Like [`close`](Self::close), but gives up after `timeout` even if the peer is making progress.
    ///
    /// # Errors
    /// As for `close`.
    pub fn close_timeout(mut self, timeout: Duration) -> Result<()> {
        self.tx.close(Some(timeout))
    }

    /// Ends both directions at once; see [`Connection::abort`](crate::Connection::abort).
    pub fn abort(self) {
        self.tx.end.abort();
    }

    /// Like [`abort`](Self::abort), and tells the peer why; see
    /// [`Connection::abort_with`](crate::Connection::abort_with).
    pub fn abort_with(self, reason: &[u8]) {
        self.tx.end.abort_with(reason);
    }
}

/// The sending half of a [`Connection`](crate::Connection), borrowed by
/// [`split`](crate::Connection::split). Dropping it does nothing.
pub struct SendHalf<'a> {
    pub(super) tx: &'a mut Tx,
}

impl SendHalf<'_> {
    sending_calls!();
    common_calls!(tx);

    /// A handle with which another thread can interrupt this half's calls, or abort the connection.
    pub fn interrupter(&self) -> Interrupter {
        Interrupter::of_connection(&self.tx.end, Scope::Half(Half::Send))
    }

    /// This half's counters.
    pub fn stats(&self) -> Stats {
        self.tx.stats()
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
