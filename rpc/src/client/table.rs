//! The calls that a client has open, with no I/O and no clock. Invariants: a call ends exactly once,
//! and no id is ever used twice, so a late reply finds no call.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::task::Waker;
use std::time::Instant;

use crate::error::{Error, ErrorKind, Result};
use crate::frame::Frame;
use crate::incoming::Payload;

/// Names one call of one client. The client never gives the same id to another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct CallId(pub(crate) u64);

impl CallId {
    /// A place in the table, and how often that place has been used.
    #[inline]
    fn new(index: u32, generation: u32) -> Self {
        Self(u64::from(generation) << 32 | u64::from(index))
    }

    #[inline]
    fn index(self) -> usize {
        self.0 as u32 as usize
    }
}

/// How a call ended. A one-way call that was sent has no payload.
pub(crate) type Outcome = Result<Option<Payload>>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stage {
    Free,
    Waiting,
    Sent,
    /// Its outcome has not been taken yet.
    Ended,
}

struct Entry {
    id: CallId,
    stage: Stage,
}

/// What a call has unless it is sent at once and its reply is taken as it comes. It is kept apart from
/// the entries, which then fit in the cache.
#[derive(Default)]
struct Baggage {
    waiting: Option<(Frame, Option<Instant>)>,
    outcome: Option<Outcome>,
    waker: Option<Waker>,
}

/// The queues keep ids of calls that have moved on, which makes cancelling cheap. They are swept when
/// they have this many more than twice the table's size, so that sweeping is cheap too.
const SLACK: usize = 16;

#[derive(Default)]
pub(crate) struct Table {
    entries: Vec<Entry>,
    /// One for each entry.
    baggage: Vec<Baggage>,
    free: Vec<CallId>,
    line: VecDeque<CallId>,
    ended: VecDeque<CallId>,
    deadlines: BinaryHeap<Reverse<(Instant, CallId)>>,
    pub(crate) sent: usize,
    pub(crate) waiting: usize,
    /// Calls in any stage.
    pub(crate) open: usize,
    /// Calls that were given up after the server had seen them. It is yet to be told.
    pub(crate) cancelled: VecDeque<CallId>,
}

#[inline]
fn stage_of(entries: &[Entry], id: CallId) -> Stage {
    entries.get(id.index()).filter(|entry| entry.id == id).map_or(Stage::Free, |entry| entry.stage)
}

fn is_pending(entries: &[Entry], id: CallId) -> bool {
    matches!(stage_of(entries, id), Stage::Waiting | Stage::Sent)
}

fn enqueue(queue: &mut VecDeque<CallId>, entries: &[Entry], id: CallId) {
    if queue.len() > 2 * entries.len() + SLACK {
        queue.retain(|&other| stage_of(entries, other) == stage_of(entries, id));
    }
    queue.push_back(id);
}

#[inline]
fn first(queue: &mut VecDeque<CallId>, entries: &[Entry], stage: Stage) -> Option<CallId> {
    while stage_of(entries, *queue.front()?) != stage {
        queue.pop_front();
    }
    queue.front().copied()
}

impl Table {
    /// The id that the next call will have.
    #[inline(always)]
    pub(crate) fn next_id(&mut self) -> CallId {
        self.free.last().copied().unwrap_or_else(|| self.grow())
    }

    #[cold]
    fn grow(&mut self) -> CallId {
        let id = CallId::new(self.entries.len().try_into().expect("under 2^32 open calls"), 0);
        self.entries.push(Entry { id, stage: Stage::Free });
        self.baggage.push(Baggage::default());
        self.free.push(id);
        id
    }

    #[inline(always)]
    fn add(&mut self, stage: Stage, deadline: Option<Instant>) -> CallId {
        let id = self.next_id();
        self.free.pop();
        let entry = &mut self.entries[id.index()];
        (entry.id, entry.stage) = (id, stage);
        self.open += 1;
        if let Some(deadline) = deadline {
            self.add_deadline(deadline, id);
        }
        id
    }

    fn add_deadline(&mut self, deadline: Instant, id: CallId) {
        if self.deadlines.len() > 2 * self.entries.len() + SLACK {
            self.deadlines.retain(|Reverse((_, id))| is_pending(&self.entries, *id));
        }
        self.deadlines.push(Reverse((deadline, id)));
    }

    #[inline(always)]
    pub(crate) fn add_sent(&mut self, deadline: Option<Instant>) -> CallId {
        self.sent += 1;
        self.add(Stage::Sent, deadline)
    }

    pub(crate) fn add_waiting(&mut self, frame: Frame, deadline: Option<Instant>) -> CallId {
        self.waiting += 1;
        let id = self.add(Stage::Waiting, deadline);
        self.baggage[id.index()].waiting = Some((frame, deadline));
        enqueue(&mut self.line, &self.entries, id);
        id
    }

    pub(crate) fn add_ended(&mut self, outcome: Outcome) -> CallId {
        let id = self.add(Stage::Ended, None);
        self.end(id, outcome);
        id
    }

    #[inline]
    pub(crate) fn stage(&self, id: CallId) -> Stage {
        stage_of(&self.entries, id)
    }

    /// The message and the deadline of the call that has waited longest.
    pub(crate) fn first_waiting(&mut self) -> Option<&mut (Frame, Option<Instant>)> {
        let id = first(&mut self.line, &self.entries, Stage::Waiting)?;
        self.baggage[id.index()].waiting.as_mut()
    }

    pub(crate) fn mark_sent(&mut self, id: CallId) {
        self.leave(id, Stage::Sent);
        self.sent += 1;
    }

    #[inline(always)]
    fn leave(&mut self, id: CallId, next: Stage) {
        match std::mem::replace(&mut self.entries[id.index()].stage, next) {
            Stage::Sent => self.sent -= 1,
            Stage::Waiting => self.stop_waiting(id),
            Stage::Free | Stage::Ended => {}
        }
    }

    #[inline(never)]
    fn stop_waiting(&mut self, id: CallId) {
        (self.waiting, self.baggage[id.index()].waiting) = (self.waiting - 1, None);
    }

    /// Keeps the outcome of a pending call until it is taken.
    pub(crate) fn end(&mut self, id: CallId, outcome: Outcome) {
        self.leave(id, Stage::Ended);
        let baggage = &mut self.baggage[id.index()];
        baggage.outcome = Some(outcome);
        baggage.waker.take().into_iter().for_each(Waker::wake);
        enqueue(&mut self.ended, &self.entries, id);
    }

    /// Forgets an open call that has neither an outcome nor a waker here.
    #[inline(always)]
    pub(crate) fn remove(&mut self, id: CallId) {
        self.leave(id, Stage::Free);
        self.open -= 1;
        // A place whose generations are spent is never used again.
        self.free.extend(id.0.checked_add(1 << 32).map(CallId));
    }

    /// The call that ended first, of those whose outcome is here.
    #[inline]
    pub(crate) fn first_ended(&mut self) -> Option<CallId> {
        first(&mut self.ended, &self.entries, Stage::Ended)
    }

    /// The outcome of a call that is not pending.
    pub(crate) fn take(&mut self, id: CallId) -> Outcome {
        if self.stage(id) != Stage::Ended {
            let text = "no such call is open: it was cancelled, or its outcome was taken before";
            return Err(Error::new(ErrorKind::InvalidInput, text));
        }
        self.remove(id);
        self.baggage[id.index()].outcome.take().expect("kept since the call ended")
    }

    /// Has `waker` woken when a pending call ends.
    #[cfg(feature = "tokio")]
    pub(crate) fn watch(&mut self, id: CallId, waker: &Waker) {
        self.baggage[id.index()].waker = Some(waker.clone());
    }

    /// Forgets a call in any stage. Returns whether it was open.
    pub(crate) fn cancel(&mut self, id: CallId) -> bool {
        if self.stage(id) == Stage::Free {
            return false;
        }
        self.note_cancelled(id);
        self.remove(id);
        self.baggage[id.index()] = Baggage::default();
        true
    }

    /// Ends a pending call from this side.
    pub(crate) fn give_up(&mut self, id: CallId, error: Error) {
        self.note_cancelled(id);
        self.end(id, Err(error));
    }

    fn note_cancelled(&mut self, id: CallId) {
        if self.stage(id) == Stage::Sent
            || self.baggage[id.index()].waiting.as_ref().is_some_and(|(frame, _)| frame.begun)
        {
            self.cancelled.push_back(id);
        }
    }

    /// The earliest deadline of a pending call.
    #[inline]
    pub(crate) fn next_deadline(&mut self) -> Option<Instant> {
        while !is_pending(&self.entries, self.deadlines.peek()?.0.1) {
            self.deadlines.pop();
        }
        self.deadlines.peek().map(|Reverse((deadline, _))| *deadline)
    }

    pub(crate) fn expire(&mut self, now: Instant) {
        while self.next_deadline().is_some_and(|deadline| deadline <= now) {
            let Reverse((_, id)) = self.deadlines.pop().expect("just seen");
            self.give_up(id, Error::deadline());
        }
    }

    /// Ends every call of one pending stage.
    pub(crate) fn fail_all(&mut self, stage: Stage, error: &Error) {
        for index in 0..self.entries.len() {
            if self.entries[index].stage == stage {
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
        let (mut random, mut now) = (fastrand::Rng::with_seed(2), Instant::now());
        let (mut table, mut open, mut used) = (Table::default(), HashMap::new(), HashSet::new());
        let mut recent = Vec::new();
        for _ in 0..200_000 {
            let some = random.choice(&recent[recent.len().saturating_sub(20)..]).copied();
            match (random.u8(..16), some) {
                (0..4, _) | (_, None) => {
                    let deadline = now + Duration::from_millis(random.u64(..50));
                    let frame = Frame::bare(Header::bare(Kind::Call, table.next_id().0));
                    let id = table.add_waiting(frame, Some(deadline));
                    assert!(used.insert(id));
                    open.insert(id, deadline);
                    recent.push(id);
                }
                (4..6, _) => {
                    if let Some(id) = table.first_waiting().map(|(frame, _)| frame.header.id) {
                        let oldest = recent[recent.len().saturating_sub(200)..].iter();
                        let oldest = oldest.copied().find(|&id| table.stage(id) == Stage::Waiting);
                        assert_eq!(oldest, Some(CallId(id)));
                        table.mark_sent(CallId(id));
                    }
                }
                (6..8, Some(id)) if table.stage(id) == Stage::Sent => table.end(id, Ok(None)),
                (8..10, Some(id)) => {
                    let (stage, told) = (table.stage(id), table.cancelled.len());
                    assert_eq!(table.cancel(id), open.remove(&id).is_some());
                    assert_eq!(table.cancelled.len() - told, usize::from(stage == Stage::Sent));
                }
                (10, _) => {
                    now += Duration::from_millis(5);
                    table.expire(now);
                    assert!(
                        open.iter().all(|(&id, &at)| at > now || table.stage(id) == Stage::Ended)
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
            let longest = table.line.len().max(table.ended.len()).max(table.deadlines.len());
            assert!(longest <= 2 * table.entries.len() + SLACK + 1);
        }
        assert!(table.entries.len() < 200, "places are used again");
    }

    #[test]
    fn a_place_is_retired_before_its_generation_wraps() {
        let mut table = Table::default();
        table.next_id();
        table.free = vec![CallId::new(0, u32::MAX)];
        let last = table.add_sent(None);
        table.remove(last);
        assert_eq!(table.next_id(), CallId::new(1, 0));
    }
}
