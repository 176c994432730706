//! [`Pollable`], for an event loop of the user's own, and the `Source` impls of the public handles.

use std::os::fd::{AsFd, BorrowedFd};

use crate::api::{Connecting, Connection, Listener, Receiver, Sender};
use crate::backend::Parking;
use crate::conn::{Armable, Interest, Source};
use crate::error::Result;
use crate::sys::linux::poll::READABLE;

/// What an event loop such as epoll or mio can watch. Only Ringway's own types implement it.
///
/// Register the [file descriptor](Self::descriptor) for *input*, whatever you wait for, level- or
/// edge-triggered. On each wake-up, use the `try_` calls for as long as you like, then
/// [`arm`](Self::arm). A wake-up carries no data, and may be for nothing.
///
/// It is hard to lose a wake-up. The descriptor starts readable; `arm` makes it readable if something is
/// ready already; and a `try_` call that finds nothing, or no room, arms by itself as on a socket.
///
/// ```
/// use ringway::{Connection, Interest, Pollable};
/// use rustix::event::{PollFd, PollFlags, poll};
///
/// let (mut a, mut b) = Connection::pair("shm://")?;
/// assert!(b.arm(Interest::READABLE)?.is_empty());
/// a.send(b"wake up")?;
/// poll(&mut [PollFd::new(&b.descriptor()?, PollFlags::IN)], None).unwrap();
/// assert_eq!(&b.try_recv()?.message().unwrap()[..], b"wake up");
/// # Ok::<(), ringway::Error>(())
/// ```
#[expect(private_bounds, reason = "it seals the trait")]
pub trait Pollable: Source + Send + 'static {
    /// The file descriptor to watch for input. It is made on first use, and stays the same. Never read it.
    ///
    /// # Errors
    /// [`ResourceLimit`](crate::ErrorKind::ResourceLimit) if the process is out of file descriptors, or
    /// [`Forked`](crate::ErrorKind::Forked).
    fn descriptor(&mut self) -> Result<BorrowedFd<'_>>;

    /// Has the descriptor become readable when something of `interest` is ready, in place of any
    /// earlier interest. It never blocks, and returns what is ready now.
    ///
    /// # Errors
    /// As for [`descriptor`](Self::descriptor). A connection's own failure counts as ready.
    fn arm(&mut self, interest: Interest) -> Result<Interest>;
}

macro_rules! pollable_half {
    ($($handle:ty: $half:ident),*) => {$(
        impl Source for $handle {
            #[inline]
            fn ready(&mut self, interest: Interest) -> Interest {
                self.$half.ready(interest)
            }

            fn park(&mut self, interest: Interest, parking: &mut Parking<'_>) -> Interest {
                self.$half.park(interest, parking)
            }

            fn unpark(&mut self) {
                self.$half.unpark();
            }

            fn is_cheap(&self) -> bool {
                self.$half.is_cheap()
            }
        }

        impl Pollable for $handle {
            fn descriptor(&mut self) -> Result<BorrowedFd<'_>> {
                self.$half.end.common.fork_generation.check()?;
                Ok(self.$half.readiness_fd()?.as_fd())
            }

            fn arm(&mut self, interest: Interest) -> Result<Interest> {
                self.$half.end.common.fork_generation.check()?;
                self.$half.arm(interest)
            }
        }
    )*};
}

pollable_half!(Sender: tx, Receiver: rx);

impl Source for Connection {
    #[inline]
    fn ready(&mut self, interest: Interest) -> Interest {
        self.rx.ready(interest) | self.tx.ready(interest)
    }

    fn park(&mut self, interest: Interest, parking: &mut Parking<'_>) -> Interest {
        self.rx.park(interest, parking) | self.tx.park(interest, parking)
    }

    fn unpark(&mut self) {
        self.rx.unpark();
        self.tx.unpark();
    }

    fn is_cheap(&self) -> bool {
        self.rx.is_cheap()
    }
}

impl Pollable for Connection {
    fn descriptor(&mut self) -> Result<BorrowedFd<'_>> {
        self.rx.end.common.fork_generation.check()?;
        let readiness_fd = self.rx.readiness_fd()?;
        // The two halves share one.
        self.tx.arm_state().readiness_fd.get_or_insert_with(|| readiness_fd.clone());
        Ok(readiness_fd.as_fd())
    }

    fn arm(&mut self, interest: Interest) -> Result<Interest> {
        self.descriptor()?;
        Ok(self.rx.arm(interest)? | self.tx.arm(interest)?)
    }
}

impl Source for Listener {
    fn ready(&mut self, interest: Interest) -> Interest {
        interest.select_if(Interest::READABLE, || self.bound.is_ready())
    }

    fn park(&mut self, interest: Interest, parking: &mut Parking<'_>) -> Interest {
        if interest.contains(Interest::READABLE) {
            self.bound.add_waits(&mut parking.fds);
        }
        self.ready(interest)
    }

    fn unpark(&mut self) {}

    /// The acceptor raises the listener's eventfd whether or not it is parked, so spinning saves nothing.
    fn is_cheap(&self) -> bool {
        false
    }
}

impl Pollable for Listener {
    fn descriptor(&mut self) -> Result<BorrowedFd<'_>> {
        self.bound.fork_generation.check()?;
        Ok(Listener::as_fd(self))
    }

    fn arm(&mut self, interest: Interest) -> Result<Interest> {
        self.bound.fork_generation.check()?;
        Ok(interest.select_if(Interest::READABLE, || self.bound.raise_if_ready()))
    }
}

/// A finished connect is ready for any interest, since users of sockets wait for a connect by writability.
impl Source for Connecting {
    fn ready(&mut self, interest: Interest) -> Interest {
        self.advance();
        if self.is_finished() { interest } else { Interest::NONE }
    }

    fn park(&mut self, interest: Interest, parking: &mut Parking<'_>) -> Interest {
        match self.readiness_fd() {
            Ok(_) if interest.is_empty() => {}
            Ok(readiness_fd) => parking.fds.add(readiness_fd.clone(), READABLE),
            Err(error) => self.fail(error),
        }
        self.ready(interest)
    }

    fn unpark(&mut self) {}

    fn is_cheap(&self) -> bool {
        false
    }
}

impl Pollable for Connecting {
    fn descriptor(&mut self) -> Result<BorrowedFd<'_>> {
        Ok(self.readiness_fd()?.as_fd())
    }

    fn arm(&mut self, interest: Interest) -> Result<Interest> {
        self.readiness_fd()?;
        Ok(self.ready(interest))
    }
}
