//! Reads a client's messages, and runs, queues or refuses each call.
//!
//! Invariant: a connection's calls start in the order in which they were read.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use ringway::MessageRef;

use super::{Cancel, Dispatch, HandlerOutcome, ServerSession};
use crate::error::{Error, ErrorKind};
use crate::incoming::{PayloadRef, Reassembler, payload_len};
use crate::server::call::CallRef;
use crate::server::caller::Caller;
use crate::server::slow_methods::CALLS_PER_SAMPLE;
use crate::server::wait_queue::WaitingCall;
use crate::stream::Role;
use crate::time_slice::TIME_SLICE;
use crate::trace;
use crate::wire::{Header, Kind, Malformed};

const CANNOT_BE_IN_TIME: &str = "too many calls are ahead of this one for its deadline";
const OVER_LIMIT: &str = "it holds as many calls or bytes as its limits allow";
const TOO_MANY_STREAMS: &str =
    "its streams are as many, or hold as many bytes, as its limits allow";

/// A call that [`ServerSession::handle_usual_call`] can take.
pub(crate) struct UsualCall {
    header: Header,
    len: usize,
}

impl<C: Cancel> ServerSession<C> {
    /// Recognizes a call without streams or early parts that can run at once, with nothing else to do.
    #[inline(always)]
    pub(crate) fn usual_call(&self, message: &MessageRef<'_>) -> Option<UsualCall> {
        let len = payload_len(message);
        let header = Reassembler::parse_header(message).ok()?;
        let is_usual = matches!(header.kind, Kind::Call | Kind::OneWay)
            && self.fast_calls > 0
            && self.server().slow_methods.is_unscored(header.code)
            && (self.pending == 0 || self.account().has_room(header.kind))
            // `is_empty` saves hashing the id.
            && (self.awaited.is_empty() || !self.awaited.contains_key(&header.id))
            && !trace::is_enabled();
        is_usual.then_some(UsualCall { header, len })
    }

    /// The fast path of [`handle_message`](Self::handle_message).
    #[inline(always)]
    pub(crate) fn handle_usual_call(
        &mut self,
        UsualCall { header, len }: UsualCall,
        message: MessageRef<'_>,
        dispatch: impl FnOnce(CallRef<'_>, &Caller, &mut Option<HandlerOutcome<C>>),
    ) -> bool {
        self.call_count.add_call();
        self.fast_calls -= 1;
        let caller = self.caller_of(header, len);
        let call = CallRef {
            method: header.code,
            deadline: deadline_of(header),
            payload: PayloadRef::of_one(message),
            origin: &self.origin,
            channel: None,
        };
        let mut outcome = None;
        dispatch(call, &caller, &mut outcome);
        if matches!(outcome, Some(HandlerOutcome::Sent)) && self.shutdown.is_none() {
            // It owns nothing, and its drop would be a call.
            std::mem::forget(outcome);
            return true;
        }
        self.record_outcome(caller, outcome.expect("the handler gives one"));
        self.end_message()
    }

    /// Handles any message from the client. A new call that can start goes to `dispatch`, which must set the
    /// outcome. Returns whether the driver may read the next message without calling [`advance`](Self::advance).
    #[inline(never)]
    pub(crate) fn handle_message(
        &mut self,
        message: MessageRef<'_>,
        mut dispatch: impl FnMut(CallRef<'_>, &Caller, &mut Option<HandlerOutcome<C>>),
    ) -> bool {
        if let Err(malformed) = self.handle_by_kind(message, &mut dispatch) {
            self.abort_for(malformed);
        }
        self.end_message()
    }

    /// Returns whether the driver may read on.
    #[inline]
    fn end_message(&mut self) -> bool {
        if let Some(shutdown) = &mut self.shutdown {
            shutdown.quiet_end = None;
            return false;
        }
        self.outbox.is_empty()
            && self.waiting.is_empty()
            && self.has_room_to_read()
            && !self.must_abort
    }

    fn needs_no_wait(&self, header: Header) -> bool {
        self.waiting.is_empty()
            && !self.server().slow_methods.contains(header.code)
            && self.account().has_room(header.kind)
    }

    fn is_open(&self, id: u64) -> bool {
        self.awaited.contains_key(&id)
            || self.streams.contains_key(&id)
            || self.cancelled_streams.contains(&id)
    }

    #[inline(always)]
    fn caller_of(&self, header: Header, len: usize) -> Caller {
        Caller { id: header.id, kind: header.kind, len, max_message: self.limits.max_message }
    }

    #[cold]
    fn abort_for(&mut self, Malformed(what): Malformed) {
        tracing::warn!(peer = %self.origin.info.peer_addr, "ending a connection whose client sent {what}");
        self.must_abort = true;
    }

    #[inline(always)]
    fn handle_by_kind(
        &mut self,
        message: MessageRef<'_>,
        dispatch: &mut impl Dispatch<C>,
    ) -> Result<(), Malformed> {
        let header = Reassembler::parse_header(&message)?;
        self.limits.check_kind(header.kind)?;
        match header.kind {
            Kind::Items | Kind::ItemAttachment | Kind::Credit | Kind::End => {
                if self.recent_stream.as_ref().is_none_or(|recent| recent.id != header.id) {
                    self.recent_stream =
                        self.streams.get(&header.id).map(|(channel, _)| channel.clone());
                }
                let len = payload_len(&message);
                if len > self.server().options.stream_window {
                    self.charge_large_message(header.id, len);
                }
                // The call may have ended while the message was on its way.
                self.recent_stream
                    .as_ref()
                    .map_or(Ok(()), |channel| channel.handle_message(header, message))
            }
            Kind::Call | Kind::OneWay | Kind::Open if !self.is_open(header.id) => {
                self.handle_call(header, message, dispatch);
                let is_calm = self.waiting.is_empty()
                    && !self.has_dropped_calls
                    && self.server().running.is_none()
                    && self.account().has_room(Kind::OneWay);
                self.fast_calls = if is_calm { CALLS_PER_SAMPLE - 1 } else { 0 };
                Ok(())
            }
            Kind::Attachment | Kind::Metadata => {
                self.fast_calls = 0;
                self.reassembler.store(header, message)
            }
            Kind::Cancel => {
                // This drops the call's early parts, if those came and its body did not.
                drop(self.reassembler.assemble(header, message));
                self.cancel(header.id, || {
                    Error::new(ErrorKind::Cancelled, "the caller has cancelled")
                });
                Ok(())
            }
            _ => Err(Malformed("a server's message, or the id of a pending call")),
        }
    }

    #[inline(never)]
    fn handle_call(
        &mut self,
        header: Header,
        message: MessageRef<'_>,
        dispatch: &mut impl Dispatch<C>,
    ) {
        self.call_count.add_call();
        let caller = self.caller_of(header, self.reassembler.early_len() + payload_len(&message));
        let payload = self.reassembler.assemble(header, message);
        if self.has_dropped_calls && !caller.is_one_way() {
            return;
        }
        if let Err(error) = payload.check_metadata() {
            return self.fail_unstarted(header, caller, &error);
        }
        let mut channel = None;
        if caller.is_stream() {
            if !self.can_reply {
                return;
            }
            let Some(charge) = self.account().charge_stream(caller.len) else {
                return self.refuse(header, caller, TOO_MANY_STREAMS);
            };
            self.multiplexer.read_notices();
            let opened = self.multiplexer.new_channel(header.id, Role::Server);
            opened.start(self.limits);
            self.streams.insert(header.id, (opened.clone(), charge));
            channel = Some(opened);
        }
        let origin = self.origin.clone();
        let deadline = deadline_of(header);
        let call = CallRef {
            method: header.code,
            deadline,
            payload,
            origin: &origin,
            channel: channel.as_ref(),
        };
        if self.needs_no_wait(header) {
            match &origin.account.server.running {
                None => return self.start(call, header, caller, dispatch),
                Some(scheduler) => {
                    if let Some(_turn) = scheduler.try_turn() {
                        return self.start(call, header, caller, dispatch);
                    }
                }
            }
        }
        self.enqueue(WaitingCall {
            call: call.into_owned(),
            caller,
            header,
            arrival: self.clock.now(),
        });
    }

    /// A window does not bound its last message, so the server's limit does. Over that the stream `id` fails.
    #[cold]
    fn charge_large_message(&mut self, id: u64, len: usize) {
        if self.streams.get_mut(&id).is_some_and(|(_, charge)| !charge.try_add_message(len)) {
            self.fail_stream(
                id,
                Error::unavailable("the server's streams hold as many bytes as its limit allows"),
            );
        }
    }

    fn enqueue(&mut self, call: WaitingCall) {
        let WaitingCall { header, caller, .. } = call;
        let has_room = self.account().has_room(header.kind);
        if !has_room && call.limit().is_some() {
            self.refuse(header, caller, OVER_LIMIT);
        } else if !self.waiting.try_push(call) {
            self.refuse(header, caller, CANNOT_BE_IN_TIME);
        }
    }

    fn start(
        &mut self,
        call: CallRef<'_>,
        header: Header,
        caller: Caller,
        dispatch: &mut impl Dispatch<C>,
    ) {
        let _span = trace::is_enabled().then(|| trace::server_span(header, &self.origin).entered());
        let mut outcome = None;
        let start = self.runs_handlers.then(Instant::now);
        dispatch(call, &caller, &mut outcome);
        if let Some(start) = start {
            self.server().slow_methods.record(header.code, start.elapsed());
        }
        self.record_outcome(caller, outcome.expect("the handler gives one"));
    }

    #[cold]
    fn refuse(&mut self, header: Header, caller: Caller, why: &str) {
        self.server().counters.overloaded_calls.fetch_add(1, Relaxed);
        let error = Error::overloaded(format_args!(
            "the server is overloaded: {why}; the call did not run"
        ));
        self.fail_unstarted(header, caller, &error);
    }

    fn fail_unstarted(&mut self, header: Header, caller: Caller, error: &Error) {
        let _span = trace::is_enabled().then(|| trace::server_span(header, &self.origin).entered());
        self.queue_answer(caller.fail(error));
    }

    /// Refuses the first waiting calls while they cannot be in time, and finds out whether the next may start.
    /// Returns when that one will have waited too long.
    pub(super) fn check_waiting_calls(&mut self) -> Option<Instant> {
        self.is_over_limit = false;
        loop {
            let call @ &WaitingCall { header, caller, arrival, .. } = self.waiting.front()?;
            let has_room = self.account().has_room(header.kind);
            let Some(limit) = call.limit() else {
                self.is_over_limit = !has_room;
                return None;
            };
            if has_room
                && let Some(end) = self.waiting.scheduler.wait_end(arrival, limit, self.clock.now())
            {
                return Some(end);
            }
            self.waiting.pop_front();
            self.refuse(header, caller, if has_room { CANNOT_BE_IN_TIME } else { OVER_LIMIT });
        }
    }

    /// Whether [`run_waiting_calls`](Self::run_waiting_calls) would run any.
    #[inline]
    pub(crate) fn has_turn(&self) -> bool {
        self.waiting.has_turn()
    }

    /// If the session has been granted a turn, starts waiting calls for a time slice. Call
    /// [`advance`](Self::advance) afterwards.
    pub(crate) fn run_waiting_calls(
        &mut self,
        mut dispatch: impl FnMut(CallRef<'_>, &Caller, &mut Option<HandlerOutcome<C>>),
    ) {
        if !self.has_turn() {
            return;
        }
        let Some(turn) = self.waiting.take_turn() else { return };
        let slice_end = Instant::now() + TIME_SLICE;
        loop {
            self.check_waiting_calls();
            if self.is_over_limit || self.must_abort {
                return;
            }
            let Some(call) = self.waiting.pop_front() else { return };
            self.waiting.scheduler.record_start(!self.waiting.is_empty(), self.clock.now());
            self.start_waiting(call, &mut dispatch);
            if !self.outbox.is_empty() || !turn.is_valid() || slice_end <= Instant::now() {
                return;
            }
        }
    }

    /// Starts the one-way calls that still wait when the client has left.
    pub(crate) fn run_last_calls(
        &mut self,
        mut dispatch: impl FnMut(CallRef<'_>, &Caller, &mut Option<HandlerOutcome<C>>),
    ) {
        self.stop_replying(None);
        while !self.must_abort
            && let Some(call) = self.waiting.pop_front()
        {
            self.start_waiting(call, &mut dispatch);
        }
    }

    fn start_waiting(&mut self, waiting: WaitingCall, dispatch: &mut impl Dispatch<C>) {
        let WaitingCall { call, caller, header, .. } = waiting;
        if self.awaited.contains_key(&header.id) {
            return self.abort_for(Malformed("the id of a pending call"));
        }
        call.lend(|call| self.start(call, header, caller, dispatch));
    }
}

#[inline(always)]
fn deadline_of(header: Header) -> Option<Instant> {
    header.timeout().map(|timeout| Instant::now() + timeout)
}
