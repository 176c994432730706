//! One connection's calls that have been read and wait for a turn, in order. The server reads ahead of slow calls
//! in this way, so that it knows how long each has waited, and sees cancellations.
//!
//! Invariant: the connection is not read while the queue [is full](WaitQueue::is_full).

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;
use std::time::{Duration, Instant};

use super::call::Call;
use super::caller::Caller;
use super::scheduler::{Scheduler, Turn, Waiter};
use super::state::ServerState;
use crate::wire::Header;

/// The most bytes that are read ahead, apart from the last call: eight default rings.
const MAX_BYTES: usize = 1 << 20;

/// The most one-way calls that are read ahead. If their client leaves, they must all run at once, and hold up
/// the other connections for half of what a reactor's turn of them would.
const MAX_ONE_WAY_CALLS: usize = 16;

pub(super) struct WaitingCall {
    pub(super) call: Call,
    pub(super) caller: Caller,
    pub(super) header: Header,
    /// On the session's clock.
    pub(super) arrival: Instant,
}

impl WaitingCall {
    /// The time limit of a call that may be refused. A one-way call never is, since nobody would learn of it.
    pub(super) fn limit(&self) -> Option<Duration> {
        self.header.timeout().filter(|_| !self.caller.is_one_way())
    }
}

pub(super) struct WaitQueue {
    calls: VecDeque<WaitingCall>,
    bytes: usize,
    one_way_calls: usize,
    pub(super) scheduler: Arc<Scheduler>,
    waiter: Arc<Waiter>,
    /// It is in the scheduler's line, or has been granted a turn.
    is_in_line: bool,
    server: Arc<ServerState>,
}

impl WaitQueue {
    /// `waker` is woken when the queue is granted a turn.
    pub(super) fn new(server: Arc<ServerState>, scheduler: &Arc<Scheduler>, waker: Waker) -> Self {
        Self {
            calls: VecDeque::new(),
            bytes: 0,
            one_way_calls: 0,
            scheduler: server.running.as_ref().unwrap_or(scheduler).clone(),
            waiter: Waiter::new(waker),
            is_in_line: false,
            server,
        }
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.calls.len()
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.calls.is_empty()
    }

    /// Whether it has no call, and no place in line.
    #[inline]
    pub(super) fn is_idle(&self) -> bool {
        self.is_empty() && !self.is_in_line
    }

    #[inline]
    pub(super) fn is_full(&self) -> bool {
        self.bytes >= MAX_BYTES
            || self.one_way_calls >= MAX_ONE_WAY_CALLS
            // The end of the connection must stay unread, since it would start them regardless.
            || (self.one_way_calls > 0 && !self.server.load.has_room_for_waiting_one_way())
    }

    pub(super) fn front(&self) -> Option<&WaitingCall> {
        self.calls.front()
    }

    /// Queues `call`, or returns false if it cannot be in time.
    pub(super) fn try_push(&mut self, call: WaitingCall) -> bool {
        if !self.scheduler.add_call(self.len(), call.limit(), call.arrival) {
            return false;
        }
        self.server.counters.waiting_calls.fetch_add(1, Relaxed);
        self.bytes += call.caller.len;
        if call.caller.is_one_way() {
            self.one_way_calls += 1;
            self.server.load.add_waiting_one_way(call.caller.len);
        }
        self.calls.push_back(call);
        true
    }

    pub(super) fn pop_front(&mut self) -> Option<WaitingCall> {
        self.remove_at(0)
    }

    /// Removes the call `id`, unless it is a one-way call.
    pub(super) fn remove(&mut self, id: u64) -> Option<WaitingCall> {
        let is_it = |call: &WaitingCall| call.caller.id == id && !call.caller.is_one_way();
        self.remove_at(self.calls.iter().position(is_it)?)
    }

    fn remove_at(&mut self, index: usize) -> Option<WaitingCall> {
        let call = self.calls.remove(index)?;
        self.scheduler.remove_call();
        self.server.counters.waiting_calls.fetch_sub(1, Relaxed);
        self.bytes -= call.caller.len;
        if call.caller.is_one_way() {
            self.one_way_calls -= 1;
            self.server.load.remove_waiting_one_way(call.caller.len);
        }
        Some(call)
    }

    /// Removes the calls whose answers a client would have waited for.
    pub(super) fn keep_only_one_way(&mut self) {
        for index in (0..self.len()).rev() {
            if !self.calls[index].caller.is_one_way() {
                self.remove_at(index);
            }
        }
    }

    /// Joins the scheduler's line or leaves it, if that is a change.
    #[inline]
    pub(super) fn set_in_line(&mut self, is_in_line: bool) {
        match (std::mem::replace(&mut self.is_in_line, is_in_line), is_in_line) {
            (false, true) => self.scheduler.join_line(&self.waiter),
            (true, false) => self.scheduler.leave_line(&self.waiter),
            _ => {}
        }
    }

    #[inline]
    pub(super) fn has_turn(&self) -> bool {
        self.is_in_line && self.waiter.is_granted()
    }

    pub(super) fn take_turn(&mut self) -> Option<Turn> {
        let turn = self.scheduler.take_turn(&self.waiter)?;
        self.is_in_line = false;
        Some(turn)
    }
}

impl Drop for WaitQueue {
    fn drop(&mut self) {
        while self.pop_front().is_some() {}
        self.set_in_line(false);
    }
}
