//! Ending a blocked call from another thread.

use std::fmt;
use std::sync::{Arc, Weak};

use crate::conn::{End, Scope};
use crate::sys::linux::process::ForkGeneration;

/// What an [`Interrupter`] acts on. It must not keep that open, and no call may block.
pub(crate) trait Interruptible: Send + Sync {
    fn interrupt(&self);
    /// An empty `reason` is none.
    fn abort_with(&self, reason: &[u8]);
}

/// Lets any thread end a call that is blocked on a connection, or abort the connection. A listener has one too;
/// see [`Listener::interrupter`](crate::Listener::interrupter).
///
/// It does not keep the connection open. Once that has closed, and in a forked child, its calls do nothing. They
/// never wait for the peer, but they take locks, so a signal handler must not make them.
///
/// ```
/// use ringway::{Connection, ErrorKind};
///
/// let (mut a, mut b) = Connection::pair("shm://")?;
/// let interrupter = a.interrupter();
/// std::thread::spawn(move || interrupter.interrupt());
/// assert_eq!(a.recv().unwrap_err().kind(), ErrorKind::Interrupted);
///
/// b.send(b"still working")?;
/// assert_eq!(&a.recv()?.unwrap()[..], b"still working");
/// # Ok::<(), ringway::Error>(())
/// ```
#[derive(Clone)]
pub struct Interrupter {
    target: Arc<dyn Interruptible>,
    fork_generation: ForkGeneration,
}

impl Interrupter {
    /// `fork_generation` is that of the process which `target` belongs to.
    pub(crate) fn new(
        fork_generation: ForkGeneration,
        target: impl Interruptible + 'static,
    ) -> Self {
        Self { target: Arc::new(target), fork_generation }
    }

    pub(super) fn of_connection(end: &Arc<End>, scope: Scope) -> Self {
        end.enable_interrupts(scope);
        Self::new(end.common.fork_generation, ConnectionTarget { end: Arc::downgrade(end), scope })
    }

    /// Makes one call fail with [`Interrupted`](crate::ErrorKind::Interrupted): the one that is waiting now, or
    /// else the next that has to wait. That call sends and consumes nothing, and the connection goes on working.
    ///
    /// - The interrupt is *pending* until a call takes it. Further interrupts in that time add nothing.
    /// - A call that need not wait leaves it pending, and so do `try_` calls, timeouts of zero, event loops
    ///   and [`Pool::alloc`](crate::Pool::alloc). To stop a loop that may never wait, set a flag as well.
    /// - The interrupter of a half is for that half's calls alone.
    /// - The interrupter of a whole connection is for one call of either half. After
    ///   [`into_split`](crate::Connection::into_split) it interrupts each half, as both of theirs would.
    /// - `close` is a call of the sending half. When it is interrupted, delivery goes on as after a drop.
    pub fn interrupt(&self) {
        if self.fork_generation.is_current() {
            self.target.interrupt();
        }
    }

    /// Ends both directions as [`Connection::abort`](crate::Connection::abort) does. Blocked calls and later
    /// sends fail with [`Aborted`](crate::ErrorKind::Aborted), and so do receives after the messages that had
    /// arrived. It also cuts off the delivery that follows a `close` or a drop.
    pub fn abort(&self) {
        self.abort_with(&[]);
    }

    /// Like [`abort`](Self::abort), and tells the peer why; see
    /// [`Connection::abort_with`](crate::Connection::abort_with).
    pub fn abort_with(&self, reason: &[u8]) {
        if self.fork_generation.is_current() {
            self.target.abort_with(reason);
        }
    }
}

impl fmt::Debug for Interrupter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Interrupter").finish_non_exhaustive()
    }
}

struct ConnectionTarget {
    end: Weak<End>,
    scope: Scope,
}

impl Interruptible for ConnectionTarget {
    fn interrupt(&self) {
        if let Some(end) = self.end.upgrade() {
            end.interrupt(self.scope);
        }
    }

    fn abort_with(&self, reason: &[u8]) {
        if let Some(end) = self.end.upgrade() {
            end.abort_with(reason);
        }
    }
}
