//! The subscriber. It has no thread: all of its work is done inside its calls, which are in this file.
//!
//! | File | Its job |
//! |---|---|
//! | `feeds.rs`, `sources.rs` | Waiting for any of several publishers, in a blocking call or an event loop |
//! | `feed.rs`, `target.rs`, `retry.rs` | One publisher, and connecting to it again |
//! | `session.rs`, `reader.rs`, `reporter.rs` | The protocol on one connection |
//! | `lossy.rs`, `catch_up.rs` | Giving a slow application the newest samples |

mod catch_up;
mod feed;
mod feeds;
mod lossy;
mod options;
mod reader;
mod reporter;
mod retry;
mod session;
mod sources;
mod target;

use std::fmt;
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use ringway::{Connection, Error, ErrorKind, ForkGuard, Result, TryRecv};

use self::feeds::Feeds;
pub use self::options::SubscriberOptions;
pub(crate) use self::target::Target;
use crate::deadline::Deadline;
use crate::delivery::Delivery;
use crate::sample::Sample;

/// How long `try_recv` waits for a catch-up. On one host or a local network that takes well under a
/// millisecond, and a few for frames of megabytes on TCP.
const TRY_CATCH_UP: Duration = Duration::from_millis(5);

/// Receives the samples of one or more publishers. Dropping it ends its subscriptions.
pub struct Subscriber {
    feeds: Feeds,
    delivery: Delivery,
    options: SubscriberOptions,
    fork_guard: ForkGuard,
}

impl Subscriber {
    /// Subscribes to the topics that start with `prefix`, which is empty for all. Once this has returned, the
    /// subscriber gets the publisher's history, and then everything that is published afterwards.
    ///
    /// # Errors
    /// As for [`Connection::connect`]. Also [`Incompatible`](ErrorKind::Incompatible) if what listens there
    /// is not a publisher, [`Rejected`](ErrorKind::Rejected) if it declines, as a publisher does at its limit
    /// of subscribers, and [`InvalidInput`](ErrorKind::InvalidInput) for a prefix that no topic could have or
    /// that has a wildcard.
    pub fn connect(address: impl AsRef<str>, prefix: &str, delivery: Delivery) -> Result<Self> {
        Self::connect_with(address, prefix, delivery, &SubscriberOptions::default())
    }

    /// Like [`connect`](Self::connect), with a name, reconnecting or other settings.
    ///
    /// # Errors
    /// As for `connect`, and for a bad setting.
    pub fn connect_with(
        address: impl AsRef<str>,
        prefix: &str,
        delivery: Delivery,
        options: &SubscriberOptions,
    ) -> Result<Self> {
        let mut subscriber = Self::without_publisher(delivery, options)?;
        subscriber.add(address, prefix)?;
        Ok(subscriber)
    }

    /// Follows one more publisher, or one more prefix of the same, with the same delivery and settings.
    /// Returns the number that its samples have as [`Sample::subscription`]. Each subscription keeps its own
    /// order and its own newest samples, and they take turns.
    ///
    /// # Errors
    /// As for [`connect`](Self::connect). The other subscriptions go on.
    pub fn add(&mut self, address: impl AsRef<str>, prefix: &str) -> Result<usize> {
        let target = self.target(address.as_ref(), prefix)?;
        let conn = target.connect()?;
        self.add_connected(target, conn)
    }

    /// Blocks for the next sample. `None` means that every publisher has closed, and everything has been
    /// received.
    ///
    /// # Errors
    /// [`Evicted`](ErrorKind::Evicted) with the publisher's reason, [`PeerLost`](ErrorKind::PeerLost), or
    /// whatever else has ended a subscription, after the samples that came before it. Later calls go on with
    /// the other publishers, and repeat the error if there is none. With
    /// [`reconnect`](SubscriberOptions::reconnect), a lost publisher is an error only once the subscriber
    /// gives up, and an eviction ends nothing.
    ///
    /// [`ResourceLimit`](ErrorKind::ResourceLimit) consumes nothing, as for [`Connection::recv`].
    #[inline]
    pub fn recv(&mut self) -> Result<Option<Sample>> {
        Ok(self.receive(Deadline::Never)?.message())
    }

    /// Like [`recv`](Self::recv), but blocks for at most `timeout`. If that is too short to fetch the newest
    /// samples from the publisher, a lossy subscriber gets what has arrived, so to poll use
    /// [`try_recv`](Self::try_recv).
    ///
    /// # Errors
    /// As for `recv`, and [`TimedOut`](ErrorKind::TimedOut), which consumes nothing.
    pub fn recv_timeout(&mut self, timeout: Duration) -> Result<Option<Sample>> {
        match self.receive(Deadline::after(timeout))? {
            TryRecv::Empty => self.feeds.give_up_catch_ups().map(Some).ok_or_else(timed_out),
            found => Ok(found.message()),
        }
    }

    /// Like [`recv`](Self::recv), but never waits for a sample to be published.
    ///
    /// A lossy subscriber that has been away for long may find that its publisher holds newer samples than
    /// have arrived. It then waits up to 5 ms to fetch them. Once [`descriptor`](Self::descriptor) has been
    /// called it never waits: it gives `Empty`, and the descriptor becomes readable when they are here.
    ///
    /// # Errors
    /// As for `recv`.
    #[inline]
    pub fn try_recv(&mut self) -> Result<TryRecv<Sample>> {
        match self.receive(Deadline::Now) {
            Ok(TryRecv::Empty) => self.handle_empty(),
            found => found,
        }
    }

    /// A file descriptor for an event loop to watch for input, level- or edge-triggered. When it is readable,
    /// call [`try_recv`](Self::try_recv) until that gives `Empty`. It stays readable until then. Never read
    /// it.
    ///
    /// For a [`Poller`](ringway::Poller), put a duplicate in a [`WatchedFd`](ringway::WatchedFd).
    ///
    /// # Errors
    /// [`ResourceLimit`](ErrorKind::ResourceLimit) if the process is out of file descriptors, or
    /// [`Forked`](ErrorKind::Forked).
    pub fn descriptor(&mut self) -> Result<BorrowedFd<'_>> {
        self.fork_guard.check()?;
        self.feeds.sources.descriptor()
    }

    pub(crate) fn without_publisher(
        delivery: Delivery,
        options: &SubscriberOptions,
    ) -> Result<Self> {
        options.check(delivery)?;
        let feeds = Feeds::new(options.wait.unwrap_or_default())?;
        Ok(Self { feeds, delivery, options: options.clone(), fork_guard: ForkGuard::new() })
    }

    pub(crate) fn target(&self, address: &str, prefix: &str) -> Result<Target> {
        self.fork_guard.check()?;
        Target::new(address, prefix, self.delivery, &self.options)
    }

    pub(crate) fn add_connected(&mut self, target: Target, conn: Connection) -> Result<usize> {
        self.feeds.add(target, conn)
    }

    /// Whether no receive can ever give a sample again.
    #[cfg(feature = "tokio")]
    pub(crate) fn has_ended(&self) -> bool {
        self.feeds.have_ended() || self.fork_guard.check().is_err()
    }

    #[inline(always)]
    fn receive(&mut self, deadline: Deadline) -> Result<TryRecv<Sample>> {
        self.fork_guard.check()?;
        self.feeds.sources.disarm();
        self.feeds.receive(deadline)
    }

    fn handle_empty(&mut self) -> Result<TryRecv<Sample>> {
        if self.feeds.sources.has_descriptor() {
            let due_at = self.feeds.due_at(Instant::now());
            return self.feeds.sources.arm(due_at).map(|()| TryRecv::Empty);
        }
        if let Some(deadline) = self.feeds.catch_up_deadline() {
            match self.feeds.receive(Deadline::At(deadline.min(Instant::now() + TRY_CATCH_UP)))? {
                TryRecv::Empty => {}
                found => return Ok(found),
            }
        }
        Ok(self.feeds.give_up_catch_ups().map_or(TryRecv::Empty, TryRecv::Message))
    }
}

#[cold]
fn timed_out() -> Error {
    Error::new(ErrorKind::TimedOut, "no sample came in time")
}

impl fmt::Debug for Subscriber {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Subscriber")
            .field("delivery", &self.delivery)
            .field("publishers", &self.feeds.len())
            .finish()
    }
}
