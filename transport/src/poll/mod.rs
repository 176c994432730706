//! Many connections and listeners in the caller's thread.

mod poll_set;
mod pollable;
mod waker;
mod watchlist;

use std::any::Any;
use std::fmt;
use std::time::Duration;

pub(crate) use poll_set::PollSet;
pub use pollable::Pollable;
pub use waker::Waker;

use crate::config::Wait;
use crate::conn::{EventSource, Interest};
use crate::error::{Error, Result};
use crate::sys::linux::poll::WaitSet;
use crate::sys::linux::process::ForkGeneration;
use crate::timeout::Timeout;

/// Names one source of a [`Poller`]. Once that is removed, the key names nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key {
    index: u32,
    generation: u32,
}

impl Key {
    /// A small number that no other present source has, to index a table with. It is used again
    /// after the source is removed.
    #[inline]
    pub fn index(self) -> usize {
        self.index as usize
    }
}

/// A source that [`Poller::wait`] found ready.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Ready {
    /// Which source.
    pub key: Key,
    /// The part of its interest that is ready. It is never empty.
    pub ready: Interest,
}

trait Member: Pollable + Any {}

impl<T: Pollable> Member for T {}

impl EventSource for Box<dyn Member> {
    #[inline]
    fn ready(&mut self, interest: Interest) -> Interest {
        (**self).ready(interest)
    }

    fn park(&mut self, interest: Interest, waits: &mut WaitSet) -> Interest {
        (**self).park(interest, waits)
    }

    fn unpark(&mut self) {
        (**self).unpark();
    }

    #[inline]
    fn is_cheap(&self) -> bool {
        (**self).is_cheap()
    }
}

/// Waits on many connections, halves, listeners and connects, of any mix of back ends.
///
/// It owns its sources and arms them itself, so no use of them can lose a wake-up. It is
/// level-triggered: a source is reported once in every wait for as long as it is ready. Take a bounded
/// number of messages from each, and a flooding peer cannot starve the others.
///
/// Sources that were active lately are watched by spinning, as far as [`Wait`] allows. The others
/// cost nothing until they stir.
///
/// ```
/// use ringway::{Connection, Interest, Poller};
///
/// let (mut client, server) = Connection::pair("shm://")?;
/// let mut poller = Poller::new()?;
/// let key = poller.insert(server, Interest::READABLE);
/// client.send(b"hello")?;
///
/// let mut found = Vec::new();
/// poller.wait(&mut found, None)?;
/// assert_eq!(found[0].key, key);
/// let server = poller.get_mut::<Connection>(key).unwrap();
/// assert_eq!(&server.try_recv()?.message().unwrap()[..], b"hello");
/// # Ok::<(), ringway::Error>(())
/// ```
pub struct Poller {
    poll_set: PollSet<Box<dyn Member>>,
    fork_generation: ForkGeneration,
}

impl Poller {
    /// An empty poller that waits adaptively. It takes two descriptors, and none for a source.
    ///
    /// # Errors
    /// [`ResourceLimit`](crate::ErrorKind::ResourceLimit) if the process is out of descriptors.
    pub fn new() -> Result<Self> {
        Self::with_wait(Wait::default())
    }

    /// Like [`new`](Self::new), with a way to wait. The sources' own settings play no part.
    ///
    /// # Errors
    /// As for `new`.
    pub fn with_wait(wait: Wait) -> Result<Self> {
        Ok(Self { poll_set: PollSet::new(wait)?, fork_generation: ForkGeneration::current() })
    }

    /// Takes `source` in, and watches it for `interest`.
    pub fn insert(&mut self, source: impl Pollable, interest: Interest) -> Key {
        self.poll_set.insert(Box::new(source), interest)
    }

    /// The source, or `None` if it was removed or is not a `T`.
    pub fn get<T: Pollable>(&self, key: Key) -> Option<&T> {
        (&**self.poll_set.get(key)? as &dyn Any).downcast_ref()
    }

    /// Like [`get`](Self::get), to send, receive or accept with. Any call may be made on it.
    #[inline]
    pub fn get_mut<T: Pollable>(&mut self, key: Key) -> Option<&mut T> {
        (&mut **self.poll_set.touch(key)?.0 as &mut dyn Any).downcast_mut()
    }

    /// Gives the source back. If it is not a `T` it stays, and this gives `None`.
    pub fn remove<T: Pollable>(&mut self, key: Key) -> Option<T> {
        self.get::<T>(key)?;
        (self.poll_set.remove(key)? as Box<dyn Any>).downcast().ok().map(|source| *source)
    }

    /// Replaces what a source is watched for. [`Interest::NONE`] keeps it without watching it.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if it was removed, or
    /// [`Forked`](crate::ErrorKind::Forked).
    pub fn set_interest(&mut self, key: Key, interest: Interest) -> Result<()> {
        self.fork_generation.check()?;
        let gone = || Error::invalid("the key names no source of this poller; it was removed");
        *self.poll_set.touch(key).ok_or_else(gone)?.1 = interest;
        Ok(())
    }

    /// Blocks until a source is ready, the [waker](Self::waker) is called or `timeout` has passed;
    /// `None` is for ever. It replaces the contents of `found` with the ready sources, and returns
    /// whether the waker was called.
    ///
    /// While some sources are busy, one that has been idle may be reported a few waits later.
    ///
    /// # Errors
    /// [`Forked`](crate::ErrorKind::Forked). A source's own failure counts as ready.
    #[inline]
    pub fn wait(&mut self, found: &mut Vec<Ready>, timeout: Option<Duration>) -> Result<bool> {
        self.fork_generation.check()?;
        let timeout = match timeout {
            None => Timeout::Never,
            Some(Duration::ZERO) => Timeout::Zero,
            Some(timeout) => Timeout::After(timeout),
        };
        Ok(self.poll_set.wait(found, timeout))
    }

    /// A handle with which other threads end a wait.
    pub fn waker(&self) -> Waker {
        self.poll_set.waker().clone()
    }

    /// The keys of all sources.
    pub fn keys(&self) -> impl Iterator<Item = Key> {
        self.poll_set.keys()
    }

    /// How many sources it has.
    pub fn len(&self) -> usize {
        self.poll_set.len()
    }

    /// Whether it has no source.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }
}

impl fmt::Debug for Poller {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Poller").field("len", &self.len()).finish()
    }
}
