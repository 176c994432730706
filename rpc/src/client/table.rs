//! The calls that a client has open, with no I/O and no clock. Invariants: a call ends exactly once,
//! and no id is ever used twice, so a late reply finds no call.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::task::Waker;
use std::time::Instant;

use crate::error::{Error, ErrorKind, Result};
use crate::incoming::Payload;
use crate::send::QueuedMessage;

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
}

/// A call in the state [`CallState::Queued`].
pub(crate) struct QueuedCall {
    pub(crate) message: QueuedMessage,
    pub(crate) deadline: Option<Instant>,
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
    matches!(state_of(entries, id), CallState::Queued | CallState::Sent)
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

    pub(crate) fn add_queued(
        &mut self,
        message: QueuedMessage,
        deadline: Option<Instant>,
    ) -> CallId {
        self.queued += 1;
        let id = self.add(CallState::Queued, deadline);
        self.cold[id.index()].queued = Some(QueuedCall { message, deadline });
        sweep_and_push(&mut self.send_queue, &self.entries, id);
        id
    }

    pub(crate) fn add_ended(&mut self, result: CallResult) -> CallId {
        let id = self.add(CallState::Ended, None);
        self.end(id, result);
        id
    }

    #[inline]
    pub(crate) fn state(&self, id: CallId) -> CallState {
        state_of(&self.entries, id)
    }

    /// Whether the call is queued or sent.
    #[inline]
    pub(crate) fn is_pending(&self, id: CallId) -> bool {
        is_pending(&self.entries, id)
    }

    /// The call that has been queued longest.
    pub(crate) fn first_queued(&mut self) -> Option<&mut QueuedCall> {
        let id = first_in_state(&mut self.send_queue, &self.entries, CallState::Queued)?;
        self.cold[id.index()].queued.as_mut()
    }

    pub(crate) fn mark_sent(&mut self, id: CallId) {
        self.set_state(id, CallState::Sent);
        self.sent += 1;
    }

    /// Changes a call's state, and takes the call out of the count of its old state.
    #[inline(always)]
    fn set_state(&mut self, id: CallId, state: CallState) {
        let old_state = std::mem::replace(&mut self.entries[id.index()].state, state);
        match old_state {
            CallState::Sent => self.sent -= 1,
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
    pub(crate) fn end(&mut self, id: CallId, result: CallResult) {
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
        if self.state(id) == CallState::Sent || is_partly_sent {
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

    /// Fails the pending calls whose deadlines have passed.
    pub(crate) fn expire(&mut self, now: Instant) {
        while self.next_deadline().is_some_and(|deadline| deadline <= now) {
            let Reverse((_, id)) = self.deadlines.pop().expect("just seen");
            self.abandon(id, Error::deadline());
        }
    }

    /// Fails every call in `state`, which is `Queued` or `Sent`.
    pub(crate) fn fail_all(&mut self, state: CallState, error: &Error) {
        for index in 0..self.entries.len() {
            if self.entries[index].state == state {
                self.end(self.entries[index].id, Err(error.clone()));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::{HashMap, HashSet};
    use std::time::Duration;

    use super::*;
    use crate::wire::{Header, Kind};

    #[test]
    fn every_call_ends_once_and_no_id_comes_back_whatever_happens() {
        let mut random = fastrand::Rng::with_seed(2);
        let mut now = Instant::now();
        let mut table = CallTable::default();
        let mut open = HashMap::new();
        let mut used = HashSet::new();
        let mut recent = Vec::new();
        for _ in 0..200_000 {
            let recent_id = random.choice(&recent[recent.len().saturating_sub(20)..]).copied();
            match (random.u8(..16), recent_id) {
                (0..4, _) | (_, None) => {
                    let deadline = now + Duration::from_millis(random.u64(..50));
                    let message =
                        QueuedMessage::header_only(Header::new(Kind::Call, table.next_id().0));
                    let id = table.add_queued(message, Some(deadline));
                    assert!(used.insert(id));
                    open.insert(id, deadline);
                    recent.push(id);
                }
                (4..6, _) => {
                    if let Some(id) = table.first_queued().map(|call| call.message.header.id) {
                        let oldest = recent[recent.len().saturating_sub(200)..].iter();
                        let oldest =
                            oldest.copied().find(|&id| table.state(id) == CallState::Queued);
                        assert_eq!(oldest, Some(CallId(id)));
                        table.mark_sent(CallId(id));
                    }
                }
                (6..8, Some(id)) if table.state(id) == CallState::Sent => table.end(id, Ok(None)),
                (8..10, Some(id)) => {
                    let state = table.state(id);
                    let cancels_before = table.unsent_cancels.len();
                    assert_eq!(table.cancel(id), open.remove(&id).is_some());
                    assert_eq!(
                        table.unsent_cancels.len() - cancels_before,
                        usize::from(state == CallState::Sent)
                    );
                }
                (10, _) => {
                    now += Duration::from_millis(5);
                    table.expire(now);
                    assert!(
                        open.iter()
                            .all(|(&id, &at)| at > now || table.state(id) == CallState::Ended)
                    );
                }
                _ => {
                    if let Some(id) = table.first_ended() {
                        let deadline = open.remove(&id).expect("a call ended twice");
                        assert!(table.take(id).is_ok() || deadline <= now);
                    }
                }
            }
            assert_eq!(table.open, open.len());
            let longest =
                table.send_queue.len().max(table.ended_queue.len()).max(table.deadlines.len());
            assert!(longest <= 2 * table.entries.len() + SWEEP_SLACK + 1);
        }
        assert!(table.entries.len() < 200, "entries are used again");
    }

    #[test]
    fn an_entry_is_retired_before_its_generation_wraps() {
        let mut table = CallTable::default();
        table.next_id();
        table.free = vec![CallId::new(0, u32::MAX)];
        let last = table.add_sent(None);
        table.remove(last);
        assert_eq!(table.next_id(), CallId::new(1, 0));
    }
}
