//! The queue from a connection's `Handle`s, on any thread, to the core that serves the connection.
//!
//! Invariant: a message is accepted only while the mailbox is open, and the core empties the mailbox
//! after it closes it. So each message is either sent, or counted in the connection's `Closed` event.

use std::cell::Cell;
use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError};
use std::task::Wake;
use std::time::Duration;

use crate::backend::{Info, cut_abort_reason};
use crate::conn::{Tx, check_len};
use crate::error::{Error, ErrorKind, Result};
use crate::poll::{Key, Waker};
use crate::pool::{Pool, QueuedBuf};
use crate::sys::linux::poll::remaining;
use crate::sys::linux::process::ForkGeneration;
use crate::sys::lock;
use crate::timeout::Timeout;

thread_local! {
    /// Whether this is a reactor's thread, which must never wait for room in a mailbox.
    pub(super) static IS_REACTOR_THREAD: Cell<bool> = const { Cell::new(false) };
}

/// A message that waits for room in its connection.
pub(super) enum QueuedMessage {
    Bytes(Vec<u8>),
    Shared { header: Vec<u8>, payload: QueuedBuf },
}

/// Which of `Handle::notify`, `close` and `abort` have been called since the core last checked.
#[derive(Clone, Default)]
pub(super) struct HandleCalls {
    pub(super) notify: bool,
    pub(super) close: bool,
    /// The reason of the first abort.
    pub(super) abort: Option<AbortReason>,
}

/// As much of an abort's reason as can be sent. An empty one is none.
#[derive(Clone, Default)]
pub(super) struct AbortReason(pub(super) Box<[u8]>);

impl AbortReason {
    pub(super) fn new(reason: &[u8]) -> Self {
        Self(cut_abort_reason(reason).into())
    }
}

/// The connections of one core whose mailboxes the core has to read.
pub(super) struct RunQueue {
    pub(super) keys: Mutex<Vec<Key>>,
    pub(super) waker: Waker,
}

impl RunQueue {
    fn push(&self, key: Key) {
        lock(&self.keys).push(key);
        self.waker.wake();
    }
}

/// Where a connection is served.
struct CoreAssignment {
    run_queue: Arc<RunQueue>,
    key: Key,
}

#[derive(Default)]
struct MailboxState {
    queue: VecDeque<QueuedMessage>,
    /// Messages that are accepted and not yet sent, whether in `queue` or in the `SendBacklog`.
    unsent: usize,
    /// Threads that wait for `Mailbox::has_room`.
    waiters: usize,
    calls: HandleCalls,
    /// Why no more messages are accepted.
    close_reason: Option<Error>,
    /// `None` until a core has taken the connection.
    assignment: Option<CoreAssignment>,
    /// The connection is in its core's run queue.
    is_scheduled: bool,
}

impl MailboxState {
    /// Has the core read this mailbox soon.
    fn schedule(&mut self) {
        if let Some(assignment) = &self.assignment
            && !self.is_scheduled
        {
            assignment.run_queue.push(assignment.key);
            self.is_scheduled = true;
        }
    }
}

/// What a handle can know of its connection once that is established.
struct EstablishedConn {
    info: Info,
    pool: Pool,
}

pub(super) struct Mailbox {
    pub(super) id: u64,
    /// `Builder::queue_limit`.
    pub(super) queue_limit: usize,
    established: OnceLock<EstablishedConn>,
    state: Mutex<MailboxState>,
    has_room: Condvar,
    /// Checked before a handle locks `state`. A forked child has no core to read the mailbox, and may
    /// have inherited the mutex locked.
    fork_generation: ForkGeneration,
}

impl Mailbox {
    pub(super) fn new(id: u64, queue_limit: usize) -> Arc<Self> {
        Arc::new(Self {
            id,
            queue_limit,
            established: OnceLock::new(),
            state: Mutex::default(),
            has_room: Condvar::new(),
            fork_generation: ForkGeneration::current(),
        })
    }

    /// Records which core serves the connection from now on, and schedules the connection there.
    pub(super) fn assign(&self, run_queue: Arc<RunQueue>, key: Key) {
        let mut state = lock(&self.state);
        state.assignment = Some(CoreAssignment { run_queue, key });
        state.is_scheduled = false;
        state.schedule();
    }

    pub(super) fn set_established(&self, tx: &Tx) {
        self.established.get_or_init(|| EstablishedConn {
            info: tx.end.info.clone(),
            pool: tx.end.common.pool.clone(),
        });
    }

    #[inline]
    pub(super) fn info(&self) -> Option<&Info> {
        Some(&self.established.get()?.info)
    }

    #[inline]
    pub(super) fn pool(&self) -> Option<&Pool> {
        Some(&self.established.get()?.pool)
    }

    /// Like `take_calls`, but leaves the calls recorded, for a connection that is not established yet.
    pub(super) fn peek_calls(&self) -> HandleCalls {
        let mut state = lock(&self.state);
        state.is_scheduled = false;
        state.calls.clone()
    }

    /// The core calls this when it has taken the connection from its run queue.
    pub(super) fn take_calls(&self) -> HandleCalls {
        let mut state = lock(&self.state);
        state.is_scheduled = false;
        std::mem::take(&mut state.calls)
    }

    /// Moves the queued messages to the end of `queue`, and returns how many. They count against
    /// `queue_limit` until `mark_sent`.
    pub(super) fn take_messages(&self, queue: &mut VecDeque<QueuedMessage>) -> usize {
        let mut state = lock(&self.state);
        let count = state.queue.len();
        queue.append(&mut state.queue);
        count
    }

    pub(super) fn mark_sent(&self, count: usize) {
        let mut state = lock(&self.state);
        state.unsent -= count;
        if state.waiters > 0 {
            self.has_room.notify_all();
        }
    }

    /// Accepts no more messages. The first reason stays.
    pub(super) fn close(&self, reason: impl FnOnce() -> Error) {
        if self.fork_generation.is_current() {
            lock(&self.state).close_reason.get_or_insert_with(reason);
            self.has_room.notify_all();
        }
    }

    pub(super) fn is_closed(&self) -> bool {
        !self.fork_generation.is_current() || lock(&self.state).close_reason.is_some()
    }

    /// Records a call of a handle, and schedules the connection.
    pub(super) fn record_call(&self, record: impl FnOnce(&mut HandleCalls)) {
        if self.fork_generation.is_current() {
            let mut state = lock(&self.state);
            record(&mut state.calls);
            state.schedule();
        }
    }

    /// Waits until there is room for one message.
    pub(super) fn reserve(&self, timeout: Timeout) -> Result<MailboxPermit<'_>> {
        self.fork_generation.check()?;
        let mut timeout = if IS_REACTOR_THREAD.get() { Timeout::Zero } else { timeout };
        let mut state = lock(&self.state);
        loop {
            if let Some(reason) = &state.close_reason {
                return Err(reason.clone());
            }
            if state.unsent < self.queue_limit {
                return Ok(MailboxPermit(state));
            }
            if timeout.has_expired() {
                return Err(if timeout == Timeout::Zero { Error::FULL } else { Error::TIMED_OUT });
            }
            state.waiters += 1;
            let left = remaining(timeout.deadline()).unwrap_or(Duration::MAX);
            (state, _) =
                self.has_room.wait_timeout(state, left).unwrap_or_else(PoisonError::into_inner);
            state.waiters -= 1;
        }
    }

    /// Refuses a message over the connection's maximum, if that is known yet.
    pub(super) fn check_len(&self, len: usize) -> Result<()> {
        let Some(info) = self.info() else { return Ok(()) };
        check_len(len, info.max_message_size, &info.peer_addr)
    }

    /// Like `check_len`, and also refuses a message that could never be copied into the connection's
    /// ring or pool.
    pub(super) fn check_copy(&self, len: usize) -> Result<()> {
        self.check_len(len)?;
        let Some(EstablishedConn { info, pool }) = self.established.get() else { return Ok(()) };
        if len > info.max_ring_message_size && !pool.could_hold(len) {
            pool.fork_generation().check()?;
            return Err(pool.exhausted_error(len).with_subject(&info.peer_addr));
        }
        Ok(())
    }
}

/// Room for one message. It holds the mailbox's lock.
pub(super) struct MailboxPermit<'a>(MutexGuard<'a, MailboxState>);

impl MailboxPermit<'_> {
    pub(super) fn push(mut self, message: QueuedMessage) {
        self.0.queue.push_back(message);
        self.0.unsent += 1;
        self.0.schedule();
    }
}

/// As a task waker, a mailbox schedules its connection. The pool uses that when memory comes back, and
/// the background thread when a close has finished.
impl Wake for Mailbox {
    fn wake(self: Arc<Self>) {
        self.record_call(|_| {});
    }
}

pub(super) fn closed_locally() -> Error {
    Error::new(ErrorKind::Closed, "this end has closed the connection")
}
