//! The calls that a client has open, with no I/O and no clock. Invariants: a call ends exactly once,
//! and no id is ever used twice, so a late reply finds no call.

#[cfg(test)]
mod tests;

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap, VecDeque};
use std::sync::Arc;
use std::task::Waker;
use std::time::Instant;

use tracing::Span;

use crate::error::{Error, ErrorKind, Result};
use crate::incoming::Payload;
use crate::send::QueuedMessage;
use crate::stream::Channel;
use crate::trace;
use crate::wire::Kind;

/// Names one call of one client. The client never gives the same id to another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct CallId(pub(crate) u64);

impl CallId {
    /// An index into the table, and the number of calls that have used that index before.
    #[inline]
    fn new(index: u32, generation: u32) -> Self {
        Self(u64::from(generation) << 32 | u64::from(index))
    }

    #[inline]
    fn index(self) -> usize {
        self.0 as u32 as usize
    }

    /// The id of the next call with the same index, or `None` if the generation would wrap.
    #[inline]
    fn next_generation(self) -> Option<Self> {
        self.0.checked_add(1 << 32).map(Self)
    }
}

/// How a call ended. A one-way call that was sent has no payload.
pub(crate) type CallResult = Result<Option<Payload>>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CallState {
    /// No such call is open.
    Free,
    /// The call is yet to be sent. It is *pending*.
    Queued,
    /// The call waits for its reply. It is *pending*, and takes a place in the window.
    Sent,
    /// The call has been sent, and has streams. It is *pending*, and takes no place in the window.
    Streaming,
    /// The call's result is stored, and has not been taken yet.
    Ended,
}

/// The part of a call that the fast path uses.
struct HotEntry {
    id: CallId,
    state: CallState,
}

/// The part of a call that the fast path does not use: a call that is sent at once, and whose reply is
/// delivered as it arrives, never touches this. It is kept apart so that the hot entries fit in the cache.
#[derive(Default)]
struct ColdEntry {
    queued: Option<QueuedCall>,
    result: Option<CallResult>,
    waker: Option<Waker>,
    /// Of a call with streams. It gets the call's result, so such a call is never `Ended`.
    channel: Option<Arc<Channel>>,
}

/// A call in the state [`CallState::Queued`].
pub(crate) struct QueuedCall {
    pub(crate) message: QueuedMessage,
    pub(crate) deadline: Option<Instant>,
    /// When it was queued, if it may be refused for having waited too long.
    pub(crate) queued_at: Option<Instant>,
}

/// The two queues and the deadline heap keep stale ids, of calls that have changed state, which makes
/// cancelling cheap. Each is swept once it is longer than twice the table plus this number, so a sweep
/// removes at least half of it, and a tiny table is not swept all the time.
const SWEEP_SLACK: usize = 16;

#[derive(Default)]
pub(crate) struct CallTable {
    entries: Vec<HotEntry>,
    /// Indexed as `entries` is.
    cold: Vec<ColdEntry>,
    /// The next id of each free entry.
    free: Vec<CallId>,
    /// Queued calls, in the order in which they were started.
    send_queue: VecDeque<CallId>,
    /// Ended calls, in the order in which they ended.
    ended_queue: VecDeque<CallId>,
    deadlines: BinaryHeap<Reverse<(Instant, CallId)>>,
    /// The number of calls in the state `Sent`.
    pub(crate) sent: usize,
    /// The number of calls in the state `Queued`.
    pub(crate) queued: usize,
    /// The number of calls in any state but `Free`.
    pub(crate) open: usize,
    /// The number of calls in the state `Streaming`.
    pub(crate) streaming: usize,
    /// The number of open calls that have streams.
    pub(crate) channels: usize,
    /// The spans of pending calls. It is empty unless tracing is on.
    spans: HashMap<CallId, Span>,
    /// The number of wakers that have been woken since the async driver last reset this.
    pub(crate) wakes: usize,
    /// Calls that were given up after the server had seen them, and whose `Cancel` is yet to be sent.
    pub(crate) unsent_cancels: VecDeque<CallId>,
}

#[inline]
fn state_of(entries: &[HotEntry], id: CallId) -> CallState {
    entries
        .get(id.index())
        .filter(|entry| entry.id == id)
        .map_or(CallState::Free, |entry| entry.state)
}

#[inline]
fn is_pending(entries: &[HotEntry], id: CallId) -> bool {
    matches!(state_of(entries, id), CallState::Queued | CallState::Sent | CallState::Streaming)
}

/// Appends `id` to `queue`. If the queue has grown long, ids in another state are swept out first.
fn sweep_and_push(queue: &mut VecDeque<CallId>, entries: &[HotEntry], id: CallId) {
    if queue.len() > 2 * entries.len() + SWEEP_SLACK {
        queue.retain(|&other| state_of(entries, other) == state_of(entries, id));
    }
    queue.push_back(id);
}

/// The first id in `queue` that is still in `state`. The stale ids before it are removed.
#[inline]
fn first_in_state(
    queue: &mut VecDeque<CallId>,
    entries: &[HotEntry],
    state: CallState,
) -> Option<CallId> {
    while state_of(entries, *queue.front()?) != state {
        queue.pop_front();
    }
    queue.front().copied()
}

impl CallTable {
    /// The id that the next call will have.
    #[inline(always)]
    pub(crate) fn next_id(&mut self) -> CallId {
        self.free.last().copied().unwrap_or_else(|| self.grow())
    }

    #[cold]
    fn grow(&mut self) -> CallId {
        let id = CallId::new(self.entries.len().try_into().expect("under 2^32 open calls"), 0);
        self.entries.push(HotEntry { id, state: CallState::Free });
        self.cold.push(ColdEntry::default());
        self.free.push(id);
        id
    }

    #[inline(always)]
    fn add(&mut self, state: CallState, deadline: Option<Instant>) -> CallId {
        let id = self.next_id();
        self.free.pop();
        self.entries[id.index()] = HotEntry { id, state };
        self.open += 1;
        if let Some(deadline) = deadline {
            self.add_deadline(deadline, id);
        }
        id
    }

    fn add_deadline(&mut self, deadline: Instant, id: CallId) {
        if self.deadlines.len() > 2 * self.entries.len() + SWEEP_SLACK {
            self.deadlines.retain(|Reverse((_, id))| is_pending(&self.entries, *id));
        }
        self.deadlines.push(Reverse((deadline, id)));
    }

    #[inline(always)]
    pub(crate) fn add_sent(&mut self, deadline: Option<Instant>) -> CallId {
        self.sent += 1;
        self.add(CallState::Sent, deadline)
    }

    pub(crate) fn add_queued(&mut self, call: QueuedCall) -> CallId {
        self.queued += 1;
        let id = self.add(CallState::Queued, call.deadline);
        self.cold[id.index()].queued = Some(call);
        sweep_and_push(&mut self.send_queue, &self.entries, id);
        id
    }

    pub(crate) fn add_ended(&mut self, result: CallResult) -> CallId {
        let id = self.add(CallState::Ended, None);
        self.end(id, result);
        id
    }

    /// Gives the next call a span, which lasts until that call ends.
    #[cold]
    pub(crate) fn set_next_span(&mut self, span: Span) {
        let id = self.next_id();
        self.spans.insert(id, span);
    }

    /// Gives the next call streams.
    pub(crate) fn set_next_channel(&mut self, channel: Arc<Channel>) {
        let id = self.next_id();
        self.cold[id.index()].channel = Some(channel);
        self.channels += 1;
    }

    /// The streams of an open call.
    #[inline]
    pub(crate) fn channel(&self, id: CallId) -> Option<&Arc<Channel>> {
        self.cold.get(id.index())?.channel.as_ref().filter(|channel| channel.id == id.0)
    }

    fn take_channel(&mut self, id: CallId) -> Option<Arc<Channel>> {
        self.cold[id.index()].channel.take().inspect(|_| self.channels -= 1)
    }

    #[cold]
    fn end_span(&mut self, id: CallId, error: Option<&Error>) {
        if let (Some(span), Some(error)) = (self.spans.remove(&id), error) {
            trace::record_error(&span, error);
        }
    }

    #[inline]
    pub(crate) fn state(&self, id: CallId) -> CallState {
        state_of(&self.entries, id)
    }

    /// Whether the call is queued, sent or streaming.
    #[inline]
    pub(crate) fn is_pending(&self, id: CallId) -> bool {
        is_pending(&self.entries, id)
    }

    /// The number of pending calls.
    pub(crate) fn pending(&self) -> usize {
        self.queued + self.sent + self.streaming
    }

    /// The call that has been queued longest.
    pub(crate) fn first_queued(&mut self) -> Option<&mut QueuedCall> {
        let id = first_in_state(&mut self.send_queue, &self.entries, CallState::Queued)?;
        self.cold[id.index()].queued.as_mut()
    }

    pub(crate) fn mark_sent(&mut self, id: CallId) {
        if self.channel(id).is_some() {
            self.set_state(id, CallState::Streaming);
            self.streaming += 1;
        } else {
            self.set_state(id, CallState::Sent);
            self.sent += 1;
        }
    }

    /// Changes a call's state, and takes the call out of the count of its old state.
    #[inline(always)]
    fn set_state(&mut self, id: CallId, state: CallState) {
        let old_state = std::mem::replace(&mut self.entries[id.index()].state, state);
        match old_state {
            CallState::Sent => self.sent -= 1,
            CallState::Streaming => self.streaming -= 1,
            CallState::Queued => self.dequeue(id),
            CallState::Free | CallState::Ended => {}
        }
    }

    #[inline(never)]
    fn dequeue(&mut self, id: CallId) {
        self.queued -= 1;
        self.cold[id.index()].queued = None;
    }

    /// Ends a pending call, and stores its result until [`take`](Self::take).
    pub(crate) fn end(&mut self, id: CallId, mut result: CallResult) {
        // The server starts a call only when it has the whole of it. A one-way call stays queued if its flush
        // fails, so that one may have arrived.
        let queued = self.cold[id.index()].queued.as_ref();
        if queued.is_some_and(|call| call.message.header.kind != Kind::OneWay) {
            result = result.map_err(|error| error.unsent());
        }
        if !self.spans.is_empty() {
            self.end_span(id, result.as_ref().err());
        }
        if let Some(channel) = self.take_channel(id) {
            channel.end(
                result.map(|reply| reply.map(|reply| reply.metadata().clone()).unwrap_or_default()),
            );
            return self.remove(id);
        }
        self.set_state(id, CallState::Ended);
        let cold = &mut self.cold[id.index()];
        cold.result = Some(result);
        if let Some(waker) = cold.waker.take() {
            waker.wake();
            self.wakes += 1;
        }
        sweep_and_push(&mut self.ended_queue, &self.entries, id);
    }

    /// Frees the entry of an open call. The caller clears any result or waker in its [`ColdEntry`].
    #[inline(always)]
    pub(crate) fn remove(&mut self, id: CallId) {
        self.set_state(id, CallState::Free);
        self.open -= 1;
        if !self.spans.is_empty() {
            self.end_span(id, None);
        }
        // An entry that has run out of generations is never used again.
        if let Some(next_id) = id.next_generation() {
            self.free.push(next_id);
        }
    }

    /// The call that ended first, of those whose result has not been taken.
    #[inline]
    pub(crate) fn first_ended(&mut self) -> Option<CallId> {
        first_in_state(&mut self.ended_queue, &self.entries, CallState::Ended)
    }

    /// Removes an ended call, and returns its result. The call must not be pending.
    pub(crate) fn take(&mut self, id: CallId) -> CallResult {
        if self.state(id) != CallState::Ended {
            let text = "no such call is open: it was cancelled, or its outcome was taken before";
            return Err(Error::new(ErrorKind::InvalidInput, text));
        }
        self.remove(id);
        self.cold[id.index()].result.take().expect("kept since the call ended")
    }

    /// Has `waker` woken when a pending call ends.
    #[cfg(feature = "tokio")]
    pub(crate) fn register_waker(&mut self, id: CallId, waker: &Waker) {
        self.cold[id.index()].waker = Some(waker.clone());
    }

    /// Removes a call in any state. Returns whether it was open.
    pub(crate) fn cancel(&mut self, id: CallId) -> bool {
        if self.state(id) == CallState::Free {
            return false;
        }
        self.queue_cancel_if_sent(id);
        self.remove(id);
        if let Some(channel) = self.take_channel(id) {
            channel.end(Err(Error::from_outgoing_call(
                ErrorKind::Cancelled,
                "the call was cancelled",
            )));
        }
        self.cold[id.index()] = ColdEntry::default();
        true
    }

    /// Fails a pending call without waiting for the server, which is sent a `Cancel` if it needs one.
    pub(crate) fn abandon(&mut self, id: CallId, error: Error) {
        self.queue_cancel_if_sent(id);
        self.end(id, Err(error));
    }

    fn queue_cancel_if_sent(&mut self, id: CallId) {
        let queued = self.cold[id.index()].queued.as_ref();
        let is_partly_sent = queued.is_some_and(|call| call.message.is_partly_sent);
        if matches!(self.state(id), CallState::Sent | CallState::Streaming) || is_partly_sent {
            self.unsent_cancels.push_back(id);
        }
    }

    /// The earliest deadline of a pending call.
    #[inline]
    pub(crate) fn next_deadline(&mut self) -> Option<Instant> {
        while let Some(&Reverse((deadline, id))) = self.deadlines.peek() {
            if self.is_pending(id) {
                return Some(deadline);
            }
            self.deadlines.pop();
        }
        None
    }

    /// Fails the pending calls whose deadlines have passed. `no_connection` is why the client has none, if so.
    pub(crate) fn expire(&mut self, now: Instant, no_connection: Option<&Error>) {
        while self.next_deadline().is_some_and(|deadline| deadline <= now) {
            let Reverse((_, id)) = self.deadlines.pop().expect("just seen");
            let error = no_connection.map_or_else(Error::deadline, |cause| {
                let text = format!("{} with no connection: {cause}", Error::deadline());
                cause.reworded(ErrorKind::DeadlineExceeded, text)
            });
            self.abandon(id, error);
        }
    }

    /// Fails every call in `state`, which is a pending one.
    pub(crate) fn fail_all(&mut self, state: CallState, error: &Error) {
        for index in 0..self.entries.len() {
            if self.entries[index].state == state {
                self.end(self.entries[index].id, Err(error.clone()));
            }
        }
    }
}
