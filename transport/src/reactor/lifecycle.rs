//! One connection's life on its core, from `Request` to `Closed`. Every event is emitted from here.
//!
//! Invariant: a callback that closes, aborts or pauses only records that in the `ConnState`. It is
//! carried out after the callback returns, so nothing that the loop is using can go away under it.

use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use super::conn_entry::{ConnEntry, ConnStage};
use super::conn_state::{Ending, SharedSend};
use super::dispatcher::{Dispatcher, Handler};
use super::event::{Admission, Event};
use super::inbox::shutting_down;
use crate::api::{Connection, MessageRef};
use crate::backend::Properties;
use crate::conn::{Interest, Received, TryRecv};
use crate::error::{Error, ErrorKind, Result};
use crate::sys::linux::poll::remaining;
use crate::timeout::Timeout;

/// The most messages of one connection in one turn: enough that the flush at the turn's end costs little,
/// and few enough that the other connections wait only microseconds. Shared rings get fewer, since their
/// flush is cheap, and the peer would otherwise be idle until a whole turn's replies come at once.
fn messages_per_turn(backend: &Properties) -> usize {
    if backend.has_shared_rings { 32 } else { 128 }
}

/// How long a close may take after a shutdown's grace period: the time of one retransmission.
const FINAL_CLOSE_TIMEOUT: Duration = Duration::from_millis(500);

/// What the core must do with a connection after `ConnEntry::advance`.
pub(super) enum TurnOutcome {
    /// Watch it for `interest`, and advance it again at `deadline` at the latest.
    Wait {
        interest: Interest,
        deadline: Option<Instant>,
    },
    MoveTo {
        core_index: usize,
    },
    /// Remove it. The handler has had this result in its `Closed` event.
    Closed(Result<()>),
}

impl<S> ConnEntry<S> {
    /// The hot path: gives the handler the messages that have arrived, and flushes its replies. Returns
    /// whether `advance` must be called too.
    #[inline]
    pub(super) fn receive(
        &mut self,
        dispatcher: &mut Dispatcher<S, impl Handler<S>>,
        ready: Interest,
    ) -> bool {
        let Self { stage, conn_state, user_state, is_ping_pong, .. } = self;
        let ConnStage::Open(connection) = stage else { return true };
        let Connection { tx, rx } = &mut **connection;
        let backend = rx.end.properties();
        let limit = if ready.contains(Interest::READABLE) { messages_per_turn(backend) } else { 0 };
        for count in 0..limit {
            if !conn_state.is_reading() {
                break;
            }
            let received = match rx.take_fast() {
                Some(range) => Received::Ring(range),
                // Flush the replies now, and do not first ask the back end for more. With a completion
                // queue do ask: each of the peer's posts shows only when that queue is polled.
                None if count > 0 && !backend.has_completions => break,
                None => match rx.take(Timeout::Zero) {
                    Ok(TryRecv::Message(received)) => {
                        conn_state.receive_shortage_since = None;
                        received
                    }
                    Ok(TryRecv::Empty) => break,
                    Ok(TryRecv::Closed) => {
                        conn_state.has_peer_finished = true;
                        conn_state.is_dirty = true;
                        dispatcher.call(Some(tx), conn_state, user_state, || Event::Finished);
                        break;
                    }
                    Err(error) => {
                        conn_state.record_receive_error(error);
                        break;
                    }
                },
            };
            let event = || Event::Message(MessageRef::new(rx, received));
            dispatcher.call(Some(tx), conn_state, user_state, event);
            let is_first = count == 0;
            let was_ping_pong = std::mem::replace(is_ping_pong, is_first);
            if was_ping_pong && is_first && backend.has_shared_rings {
                // A second message is unlikely, and polling for one is a cache miss. The reply should
                // not wait for that.
                let _ = tx.flush();
            }
        }
        // An error stays with the connection, and a later receive reports it after the last messages.
        let _ = tx.flush();
        // While memory is awaited, a send in this turn may have replaced the wait that wakes the mailbox.
        // `advance` registers the mailbox again.
        conn_state.is_dirty || conn_state.is_awaiting_memory || ready != Interest::READABLE
    }

    fn emit(&mut self, dispatcher: &mut Dispatcher<S, impl Handler<S>>, event: Event<'_>) {
        let tx = match &mut self.stage {
            ConnStage::Open(connection) => Some(&mut connection.tx),
            _ => None,
        };
        dispatcher.call(tx, &mut self.conn_state, &mut self.user_state, || event);
    }

    /// Acts on the calls that handles have made. Their messages are sent by `advance`.
    pub(super) fn read_mailbox(&mut self, dispatcher: &mut Dispatcher<S, impl Handler<S>>) {
        if !matches!(self.stage, ConnStage::Open(_) | ConnStage::Closing(_)) {
            // Only an abort takes effect before `Established`.
            let calls = self.conn_state.handle.mailbox().peek_calls();
            if let Some(reason) = calls.abort {
                self.conn_state.abort(reason);
            }
            return;
        }
        let calls = self.conn_state.handle.mailbox().take_calls();
        self.conn_state.backlog.must_check_mailbox = true;
        if let Some(reason) = calls.abort {
            self.conn_state.abort(reason);
        }
        if calls.notify && self.conn_state.ending.is_none() {
            self.emit(dispatcher, Event::Notified);
        }
        if calls.close {
            self.conn_state.close();
        }
    }

    /// Ends the receive back-off and fires the handler's timer, if they are due.
    pub(super) fn fire_timers(
        &mut self,
        dispatcher: &mut Dispatcher<S, impl Handler<S>>,
        now: Instant,
    ) {
        self.conn_state.receive_retry_at.take_if(|when| *when <= now);
        let fired = self.conn_state.timer.take_if(|when| *when <= now);
        if fired.is_some() && self.conn_state.ending.is_none() {
            self.emit(dispatcher, Event::Timer);
        }
    }

    /// Closes within `FINAL_CLOSE_TIMEOUT`, because a shutdown's grace period is over.
    pub(super) fn force_close(&mut self) {
        match &self.stage {
            ConnStage::Open(_) => {
                self.conn_state.close();
                self.conn_state.shutdown_deadline = Some(Instant::now() + FINAL_CLOSE_TIMEOUT);
            }
            ConnStage::Closing(connection) => {
                let _ = connection.tx.end.begin_close(Some(FINAL_CLOSE_TIMEOUT));
            }
            _ => self.conn_state.fail(shutting_down()),
        }
    }

    /// Does everything that can be done now, apart from receiving.
    #[inline(never)]
    pub(super) fn advance(
        &mut self,
        dispatcher: &mut Dispatcher<S, impl Handler<S>>,
        ready: Interest,
    ) -> TurnOutcome {
        if let Some(outcome) = self.establish(dispatcher) {
            return outcome;
        }
        if matches!(self.stage, ConnStage::Open(_)) {
            self.advance_open(dispatcher, ready);
        }
        self.conn_state.is_dirty = false;
        let waker = || Waker::from(self.conn_state.handle.mailbox().clone());
        let close_result = match &mut self.stage {
            ConnStage::Open(connection) => {
                self.conn_state.is_awaiting_memory = connection.tx.poll_memory(waker).is_pending();
                let end = &connection.tx.end;
                return TurnOutcome::Wait {
                    interest: self.conn_state.interest(end.common.fault().is_some()),
                    deadline: self.conn_state.next_deadline(end.linger),
                };
            }
            ConnStage::Closing(connection) => {
                if self.conn_state.has_failed() {
                    connection.tx.end.abort_with(&self.conn_state.abort_reason.0);
                }
                let Poll::Ready(result) = connection.tx.end.poll_close(&waker()) else {
                    return TurnOutcome::Wait { interest: Interest::NONE, deadline: None };
                };
                result
            }
            _ => Ok(()),
        };
        self.emit_completions(dispatcher);
        self.stage = ConnStage::Closed;
        let result = match &self.conn_state.ending {
            Some(Ending::Failed(error)) => Err(error.clone()),
            _ => close_result,
        };
        let result = self.conn_state.backlog.report_losses(result);
        if result.as_ref().is_err_and(|error| error.kind() == ErrorKind::DeviceRemoved) {
            self.emit(dispatcher, Event::DeviceRemoved);
        }
        self.emit(dispatcher, Event::Closed(result.clone()));
        TurnOutcome::Closed(result)
    }

    /// Goes through the stages before `Open`. Returns an outcome if the connection has to wait or to
    /// move first. A failure leaves it in `Closed`.
    fn establish(
        &mut self,
        dispatcher: &mut Dispatcher<S, impl Handler<S>>,
    ) -> Option<TurnOutcome> {
        use ConnStage::{Adopted, Closed, Closing, Connecting, Decided, Open, Requested};
        while !matches!(self.stage, Open(_) | Closing(_) | Closed) {
            let connection = match std::mem::replace(&mut self.stage, Closed) {
                Adopted(connection) => Ok(*connection),
                _ if self.conn_state.has_failed() => break,
                Requested(_) | Decided(_) if dispatcher.is_stopping => Err(shutting_down()),
                Requested(mut admission) => {
                    self.emit(dispatcher, Event::Request(&mut admission));
                    // Closing the connection in the callback rejects the client.
                    if self.conn_state.ending.is_some() && admission.answer.is_ok() {
                        admission.answer = Err(Default::default());
                    }
                    self.stage = Decided(admission);
                    continue;
                }
                Decided(mut admission) => {
                    match admission.core.take().map(|core| dispatcher.control.index_of(core)) {
                        Some(Ok(core_index)) if core_index != dispatcher.core_index => {
                            self.stage = Decided(admission);
                            return Some(TurnOutcome::MoveTo { core_index });
                        }
                        Some(Err(error)) => Err(error),
                        _ => accept_or_reject(*admission, dispatcher),
                    }
                }
                Connecting(mut connecting) => match connecting.try_wait().transpose() {
                    Some(connection) => connection,
                    None => {
                        self.stage = Connecting(connecting);
                        let interest = Interest::READABLE;
                        return Some(TurnOutcome::Wait { interest, deadline: None });
                    }
                },
                Open(_) | Closing(_) | Closed => unreachable!("set up already"),
            };
            match connection {
                Ok(mut connection) => {
                    connection.reset_readiness();
                    self.conn_state.handle.mailbox().set_established(&connection.tx);
                    self.conn_state.end = Some(connection.tx.end.clone());
                    self.stage = Open(Box::new(connection));
                    self.emit(dispatcher, Event::Established);
                    self.read_mailbox(dispatcher);
                }
                Err(error) => self.conn_state.fail(error),
            }
        }
        None
    }

    /// Emits an open connection's events, sends its backlog, and begins to close it if that is due.
    fn advance_open(&mut self, dispatcher: &mut Dispatcher<S, impl Handler<S>>, ready: Interest) {
        if dispatcher.is_stopping
            && self.conn_state.ending.is_none()
            && !self.has_had_stopping_event
        {
            self.has_had_stopping_event = true;
            self.emit(dispatcher, Event::Stopping);
        }
        if ready.contains(Interest::COMPLETED) {
            self.emit_completions(dispatcher);
        }
        self.send_backlog();
        // `Writable` comes before the backlog is refilled, so that handles cannot starve the handler.
        let is_writable = ready.contains(Interest::WRITABLE) && self.conn_state.backlog.is_empty();
        if is_writable && self.conn_state.needs_writable_event {
            self.conn_state.needs_writable_event = false;
            if self.conn_state.ending.is_none() {
                self.emit(dispatcher, Event::Writable);
            }
        }
        let ConnStage::Open(connection) = &self.stage else { return };
        let has_fault = connection.tx.end.common.fault().is_some();
        if self.conn_state.has_peer_finished
            && self.conn_state.ending.is_none()
            && (has_fault || !self.conn_state.is_kept_open)
        {
            self.conn_state.close();
        }
        self.conn_state.backlog.refill(self.conn_state.handle.mailbox());
        self.send_backlog();
        if self.conn_state.ending.is_some() {
            self.begin_close();
        }
    }

    fn send_backlog(&mut self) {
        let Self { stage: ConnStage::Open(connection), conn_state, .. } = self else { return };
        let sent = conn_state.backlog.send(&mut connection.tx, conn_state.handle.mailbox());
        if let Err(error) = sent {
            conn_state.fail(error);
        }
        // An error stays with the connection, as in `receive`.
        let _ = connection.tx.flush();
    }

    /// Stops receiving. Moves on to `Closing` once the backlog has been sent, or has been given up.
    fn begin_close(&mut self) {
        let Self { stage: ConnStage::Open(connection), conn_state, .. } = self else { return };
        let Connection { tx, rx } = &mut **connection;
        let has_unsent = conn_state.backlog.has_unsent();
        let deadline = conn_state.close_deadline(tx.end.linger);
        if has_unsent && deadline.is_some_and(|deadline| deadline <= Instant::now()) {
            let text = match conn_state.shutdown_deadline {
                Some(_) => "the peer made no room within the reactor's grace period".into(),
                None => format!("the peer made no room for {:?} (Config::linger)", tx.end.linger),
            };
            conn_state
                .fail(Error::new(ErrorKind::Undelivered, text).with_subject(&tx.end.common.peer));
        }
        if conn_state.has_failed() {
            tx.end.abort_with(&conn_state.abort_reason.0);
        }
        // Before the backlog is sent: a peer that is blocked in a send of its own would never make room.
        rx.stop();
        if conn_state.has_failed() || !has_unsent {
            // `poll_close` reports an error of either call again.
            let _ = tx.finish();
            let _ = tx.end.begin_close(remaining(conn_state.shutdown_deadline));
            self.stage = match std::mem::replace(&mut self.stage, ConnStage::Closed) {
                ConnStage::Open(connection) => ConnStage::Closing(connection),
                other => other,
            };
        }
    }

    /// Emits `SendCompleted` for each in-flight payload that the peer has released.
    fn emit_completions(&mut self, dispatcher: &mut Dispatcher<S, impl Handler<S>>) {
        // Payloads that these callbacks send are not checked, or the turn might never end.
        let count = self.conn_state.in_flight.len();
        let mut index = 0;
        for _ in 0..count {
            let (ConnStage::Open(connection) | ConnStage::Closing(connection)) = &self.stage else {
                return;
            };
            if connection.is_complete(self.conn_state.in_flight[index].ticket) {
                let SharedSend { ticket, payload } = self.conn_state.in_flight.remove(index);
                self.emit(dispatcher, Event::SendCompleted { ticket, payload });
            } else {
                index += 1;
            }
        }
    }
}

/// Sends the answer that the handler has chosen. A rejection is returned as an error, for `Closed`.
fn accept_or_reject<S, H>(
    mut admission: Admission,
    dispatcher: &Dispatcher<S, H>,
) -> Result<Connection> {
    dispatcher.control.place_completions(&mut admission.request.config, dispatcher.core_index);
    match admission.answer {
        Ok(reply) => admission.request.accept_with(&reply),
        Err(reason) => {
            admission.request.reject(&reason)?;
            Err(Error::rejected(&reason))
        }
    }
}
