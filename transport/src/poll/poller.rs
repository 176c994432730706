//! The public poller: a `PollSet` whose sources may be of different types.

use std::any::Any;
use std::fmt;
use std::time::Duration;

use super::key::{Key, Ready};
use super::poll_set::PollSet;
use super::pollable::Pollable;
use super::waker::Waker;
use crate::backend::Parking;
use crate::config::{Config, Wait};
use crate::conn::{Interest, Source};
use crate::error::{Error, Result};
use crate::sys::linux::process::ForkGeneration;
use crate::timeout::Timeout;

/// A source that can be downcast to its own type again.
trait AnyPollable: Pollable + Any {}

impl<T: Pollable> AnyPollable for T {}

impl Source for Box<dyn AnyPollable> {
    #[inline]
    fn ready(&mut self, interest: Interest) -> Interest {
        (**self).ready(interest)
    }

    fn park(&mut self, interest: Interest, parking: &mut Parking<'_>) -> Interest {
        (**self).park(interest, parking)
    }

    fn unpark(&mut self) {
        (**self).unpark();
    }

    #[inline]
    fn is_cheap(&self) -> bool {
        (**self).is_cheap()
    }
}

/// Waits on many connections, halves, listeners and connects, of any mix of back ends. Your own
/// file descriptors go in as [`WatchedFd`](crate::WatchedFd)s.
///
/// It owns its sources and arms them itself, so no use of them can lose a wake-up. It is
/// level-triggered: a source is reported once in every wait for as long as it is ready. Take a bounded
/// number of messages from each, and a flooding peer cannot starve the others.
///
/// Sources that were active lately are watched by spinning, as far as [`Wait`] allows. The others
/// cost nothing until they have an event.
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
    poll_set: PollSet<Box<dyn AnyPollable>>,
    fork_generation: ForkGeneration,
}

impl Poller {
    /// An empty poller that waits adaptively. It takes two file descriptors, and none for a source.
    ///
    /// # Errors
    /// [`ResourceLimit`](crate::ErrorKind::ResourceLimit) if the process is out of file descriptors.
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
        let (source, _) = self.poll_set.get_mut(key)?;
        (&mut **source as &mut dyn Any).downcast_mut()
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
        let Some((_, current)) = self.poll_set.get_mut(key) else {
            return Err(Error::invalid("the key names no source of this poller; it was removed"));
        };
        *current = interest;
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
        let is_woken = self.poll_set.wait(found, timeout);
        // The caller may do anything now, so its receives must poll for themselves.
        self.poll_set.group().set_owner_polling(false);
        Ok(is_woken)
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

impl Config {
    /// RDMA: uses the completion queue of `poller` in place of one for each connection, as on a reactor's
    /// core. One poll then serves all those connections, and they take no file descriptor. Other back ends
    /// ignore it.
    ///
    /// It is meant for connections that go into that poller. They also work outside it, but wake for each
    /// other's messages there.
    ///
    /// ```
    /// use ringway::{Config, Interest, Listener, Poller};
    ///
    /// let mut poller = Poller::new()?;
    /// let config = Config::default().share_completion_queue(&poller);
    /// # let address = "shm://";
    /// let listener = Listener::bind_with(address, &config)?;
    /// poller.insert(listener, Interest::READABLE);
    /// # Ok::<(), ringway::Error>(())
    /// ```
    pub fn share_completion_queue(self, poller: &Poller) -> Self {
        Self { completion_group: Some(poller.poll_set.group().clone()), ..self }
    }
}

impl fmt::Debug for Poller {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Poller").field("len", &self.len()).finish()
    }
}
