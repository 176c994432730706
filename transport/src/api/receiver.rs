//! The receiving calls, as a macro that `Connection` uses too, and the two types of receiving half.

use std::fmt;
use std::time::Duration;

use ringway_ring::Half;

use super::interrupter::Interrupter;
use crate::conn::{Rx, Scope};
use crate::stats::Stats;
use crate::timeout::Timeout;

/// The calls that every type with an `rx` field has. The caller imports `Duration` and `Timeout`.
macro_rules! receiving_calls {
    () => {
        /// Blocks for the next message, and returns it as an owned message. `None` means that the peer
        /// has finished and everything has been received.
        ///
        /// A ring message is copied: up to 128 bytes with no allocation, and a longer one into the memory
        /// of a message that this thread has dropped, if there is any. A large message is handed over
        /// as it is, unless the application owns so many already that the sender would starve.
        ///
        /// # Errors
        /// [`PeerLost`](crate::ErrorKind::PeerLost), or whatever else has ended the connection, after the
        /// messages that came before it. The error then repeats.
        ///
        /// [`ResourceLimit`](crate::ErrorKind::ResourceLimit) if the process has no memory, file
        /// descriptor or mapping for the next message. That consumes nothing and leaves the connection working: a
        /// later call gets the message once there is room. Until then the connection stays readable,
        /// so pause before trying again.
        #[inline]
        pub fn recv(&mut self) -> crate::Result<Option<crate::Message>> {
            crate::Message::wait_for(&mut self.rx, Timeout::Never)
        }

        /// Like [`recv`](Self::recv), but never blocks.
        ///
        /// # Errors
        /// As for `recv`.
        #[inline]
        pub fn try_recv(&mut self) -> crate::Result<crate::TryRecv<crate::Message>> {
            crate::Message::take(&mut self.rx, Timeout::Zero)
        }

        /// Like [`recv`](Self::recv), but blocks for at most `timeout`.
        ///
        /// # Errors
        /// As for `recv`, and [`TimedOut`](crate::ErrorKind::TimedOut), which consumes nothing.
        pub fn recv_timeout(&mut self, timeout: Duration) -> crate::Result<Option<crate::Message>> {
            crate::Message::wait_for(&mut self.rx, Timeout::After(timeout))
        }

        /// Blocks for the next message, and borrows it where it landed, with no copy. This trusts the
        /// peer not to change it; see [`Config::untrusted`](crate::Config::untrusted).
        ///
        /// # Errors
        /// As for [`recv`](Self::recv).
        #[inline(always)]
        pub fn recv_ref(&mut self) -> crate::Result<Option<crate::MessageRef<'_>>> {
            crate::MessageRef::take(&mut self.rx, Timeout::Never)?.or_timed_out()
        }

        /// Like [`recv_ref`](Self::recv_ref), but never blocks.
        ///
        /// # Errors
        /// As for [`recv`](Self::recv).
        #[inline(always)]
        pub fn try_recv_ref(&mut self) -> crate::Result<crate::TryRecv<crate::MessageRef<'_>>> {
            crate::MessageRef::take(&mut self.rx, Timeout::Zero)
        }

        /// Like [`recv_ref`](Self::recv_ref), but blocks for at most `timeout`.
        ///
        /// # Errors
        /// As for [`recv_timeout`](Self::recv_timeout).
        #[inline]
        pub fn recv_ref_timeout(
            &mut self,
            timeout: Duration,
        ) -> crate::Result<Option<crate::MessageRef<'_>>> {
            crate::MessageRef::take(&mut self.rx, Timeout::After(timeout))?.or_timed_out()
        }

        /// Blocks for the next message, copies it to the start of `buffer`, and returns its length. It
        /// does not give the message's [`header`](crate::Message::header).
        ///
        /// # Errors
        /// As for [`recv`](Self::recv), and [`TooLarge`](crate::ErrorKind::TooLarge) if `buffer` is too
        /// short. That consumes nothing, and [`peek`](Self::peek) tells the length.
        #[inline]
        pub fn recv_into(&mut self, buffer: &mut [u8]) -> crate::Result<Option<usize>> {
            self.rx.take_into(buffer, Timeout::Never)?.or_timed_out()
        }

        /// Like [`recv_into`](Self::recv_into), but never blocks.
        ///
        /// # Errors
        /// As for `recv_into`.
        #[inline]
        pub fn try_recv_into(&mut self, buffer: &mut [u8]) -> crate::Result<crate::TryRecv<usize>> {
            self.rx.take_into(buffer, Timeout::Zero)
        }

        /// Like [`recv_into`](Self::recv_into), but blocks for at most `timeout`.
        ///
        /// # Errors
        /// As for `recv_into`, and [`TimedOut`](crate::ErrorKind::TimedOut), which consumes nothing.
        pub fn recv_into_timeout(
            &mut self,
            buffer: &mut [u8],
            timeout: Duration,
        ) -> crate::Result<Option<usize>> {
            self.rx.take_into(buffer, Timeout::After(timeout))?.or_timed_out()
        }

        /// Blocks for a message, then calls `each` with the payload of every one that has arrived, up to
        /// about a ring's worth, with no copy. It returns how many, or `None` as [`recv`](Self::recv)
        /// does. This is the fastest way to receive many. `each` does not get a message's
        /// [`header`](crate::Message::header).
        ///
        /// # Errors
        /// As for `recv`. A call that has handed over a message leaves any error to the next call.
        #[inline]
        pub fn drain(&mut self, each: impl FnMut(&[u8])) -> crate::Result<Option<usize>> {
            self.rx.drain(Timeout::Never, each)?.or_timed_out()
        }

        /// Like [`drain`](Self::drain), but never blocks.
        ///
        /// # Errors
        /// As for `drain`.
        #[inline]
        pub fn try_drain(
            &mut self,
            each: impl FnMut(&[u8]),
        ) -> crate::Result<crate::TryRecv<usize>> {
            self.rx.drain(Timeout::Zero, each)
        }

        /// Like [`drain`](Self::drain), but blocks for at most `timeout`.
        ///
        /// # Errors
        /// As for [`recv_timeout`](Self::recv_timeout).
        pub fn drain_timeout(
            &mut self,
            timeout: Duration,
            each: impl FnMut(&[u8]),
        ) -> crate::Result<Option<usize>> {
            self.rx.drain(Timeout::After(timeout), each)?.or_timed_out()
        }

        /// Blocks for the next message's header and length. It consumes nothing, and does not yet
        /// fetch a large payload, so [`land_in`](Self::land_in) can choose where that goes.
        ///
        /// # Errors
        /// As for [`recv`](Self::recv).
        pub fn peek(&mut self) -> crate::Result<Option<crate::Preview<'_>>> {
            crate::Preview::take(&mut self.rx, Timeout::Never)?.or_timed_out()
        }

        /// Like [`peek`](Self::peek), but never blocks.
        ///
        /// # Errors
        /// As for [`recv`](Self::recv).
        pub fn try_peek(&mut self) -> crate::Result<crate::TryRecv<crate::Preview<'_>>> {
            crate::Preview::take(&mut self.rx, Timeout::Zero)
        }

        /// Like [`peek`](Self::peek), but blocks for at most `timeout`.
        ///
        /// # Errors
        /// As for [`recv_timeout`](Self::recv_timeout).
        pub fn peek_timeout(
            &mut self,
            timeout: Duration,
        ) -> crate::Result<Option<crate::Preview<'_>>> {
            crate::Preview::take(&mut self.rx, Timeout::After(timeout))?.or_timed_out()
        }

        /// Makes the message that [`peek`](Self::peek) showed land in `buf`. It never blocks: the next
        /// receive gives the message, and [`Message::into_buf`](crate::Message::into_buf) the buffer.
        /// A large message lands there directly on RDMA and TCP; all else costs one counted copy.
        /// If the connection fails first, [`take_landing`](Self::take_landing) gives the buffer back.
        ///
        /// # Errors
        /// [`TooLarge`](crate::ErrorKind::TooLarge) if the message is over the buffer's capacity,
        /// [`ForeignBuffer`](crate::ErrorKind::ForeignBuffer), or
        /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if no message waits or it has been given
        /// a buffer already, by this call or by [`land_ahead`](Self::land_ahead). The buffer comes back
        /// in the error, and the message stays.
        pub fn land_in(
            &mut self,
            buf: crate::Buf,
        ) -> crate::Result<(), crate::Returned<crate::Buf>> {
            self.rx.land_in(buf)
        }

        /// Queues `buf` for a later message to land in, like a posted receive. It never blocks, and no
        /// message need wait. Each buffer takes the next message, in order and whatever its size, after
        /// the one that [`land_in`](Self::land_in) has given a buffer. The copies are as for `land_in`.
        /// [`recv`](Self::recv) and [`Message::into_buf`](crate::Message::into_buf) give the buffer
        /// back, with the message's length. A receive that gives no owned message drops the buffer.
        ///
        /// On RDMA a receive starts the reads of up to 16 consecutive large messages into their
        /// buffers, even after a [`peek`](Self::peek). A payload that an earlier receive has begun to
        /// fetch into a pool buffer costs one counted copy.
        ///
        /// If a message is over its buffer's capacity, a receive gives
        /// [`TooLarge`](crate::ErrorKind::TooLarge) and consumes nothing. Then
        /// [`take_landing`](Self::take_landing) gives that buffer back, and the message goes to the
        /// next one.
        ///
        /// # Errors
        /// [`ForeignBuffer`](crate::ErrorKind::ForeignBuffer), [`Forked`](crate::ErrorKind::Forked), or
        /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if 1,024 buffers wait already. The buffer
        /// comes back in the error. The connection's own end is left to the next receive.
        pub fn land_ahead(
            &mut self,
            buf: crate::Buf,
        ) -> crate::Result<(), crate::Returned<crate::Buf>> {
            self.rx.land_ahead(buf)
        }

        /// Takes back the oldest buffer of [`land_in`](Self::land_in) or
        /// [`land_ahead`](Self::land_ahead) in which no payload has begun to land. After a receive has
        /// reported the end of the connection, it gives every buffer that is left, one for each call and
        /// oldest first. It never blocks, and no device can touch a buffer that it returns. A buffer
        /// that was matched with a message has that message's length, and may hold parts of it.
        ///
        /// `None` if there is no such buffer, or while payloads are landing in all that are left. Then
        /// receive until their messages or an error come.
        pub fn take_landing(&mut self) -> Option<crate::Buf> {
            self.rx.take_landing()
        }

        /// Whether the last receive found a large message whose payload is still on its way, or had no
        /// memory for it. So a connection that gave nothing is not idle, and closing it would discard a
        /// message.
        pub fn is_arriving(&self) -> bool {
            self.rx.end.is_arriving()
        }

        /// Sleeps through ordinary messages, until an urgent one is among those that wait, the sender
        /// has no room left, or the connection ends. It consumes nothing. On TCP a large message wakes
        /// it too, since the messages behind that one cannot be read yet.
        ///
        /// # Errors
        /// [`Forked`](crate::ErrorKind::Forked). The connection's own end is left to the next receive.
        pub fn wait_urgent(&mut self) -> crate::Result<()> {
            self.rx.wait_urgent(Timeout::Never)
        }

        /// Like [`wait_urgent`](Self::wait_urgent), but blocks for at most `timeout`, which may be
        /// zero.
        ///
        /// # Errors
        /// As for `wait_urgent`, and [`TimedOut`](crate::ErrorKind::TimedOut).
        pub fn wait_urgent_timeout(&mut self, timeout: Duration) -> crate::Result<()> {
            self.rx.wait_urgent(Timeout::After(timeout))
        }
    };
}

/// The receiving half of a [`Connection`](crate::Connection), from
/// [`into_split`](crate::Connection::into_split). Dropping it discards what is unread, and the peer's
/// sends soon fail with [`Closed`](crate::ErrorKind::Closed).
pub struct Receiver {
    pub(crate) rx: Rx,
}

impl Receiver {
    receiving_calls!();
    common_calls!(rx);

    /// A handle with which another thread can interrupt this half's calls, or abort the connection.
    pub fn interrupter(&self) -> Interrupter {
        Interrupter::of_connection(&self.rx.end, Scope::Half(Half::Receive))
    }

    /// This half's counters.
    pub fn stats(&self) -> Stats {
        self.rx.add_stats(Stats::default())
    }

    /// Ends both directions at once; see [`Connection::abort`](crate::Connection::abort).
    pub fn abort(self) {
        self.rx.end.abort();
    }

    /// Like [`abort`](Self::abort), and tells the peer why; see
    /// [`Connection::abort_with`](crate::Connection::abort_with).
    pub fn abort_with(self, reason: &[u8]) {
        self.rx.end.abort_with(reason);
    }
}

/// The receiving half of a [`Connection`](crate::Connection), borrowed by
/// [`split`](crate::Connection::split). Dropping it does nothing.
pub struct ReceiveHalf<'a> {
    pub(super) rx: &'a mut Rx,
}

impl ReceiveHalf<'_> {
    receiving_calls!();
    common_calls!(rx);

    /// A handle with which another thread can interrupt this half's calls, or abort the connection.
    pub fn interrupter(&self) -> Interrupter {
        Interrupter::of_connection(&self.rx.end, Scope::Half(Half::Receive))
    }

    /// This half's counters.
    pub fn stats(&self) -> Stats {
        self.rx.add_stats(Stats::default())
    }
}

impl fmt::Debug for Receiver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Receiver").field(&self.info().peer_addr).finish()
    }
}

impl fmt::Debug for ReceiveHalf<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ReceiveHalf").field(&self.info().peer_addr).finish()
    }
}
