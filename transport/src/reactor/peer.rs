//! One connection's life on its core, from request to `Closed`. Every callback is made from here.
//!
//! Invariant: a callback only notes its wishes in the `ConnState`. They are carried out after it returns,
//! so nothing that the loop is using can go away under it.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use super::conn_state::{ConnState, Ending};
use super::{Admission, Context, Control, Event, Handle, Handler};
use crate::api::{Connecting, Connection, MessageRef};
use crate::backend::Properties;
use crate::conn::{EventSource, Interest, Received, TryRecv, Tx};
use crate::error::{Error, ErrorKind, Result};
use crate::sys::linux::poll::remaining;
use crate::timeout::Timeout;

/// The most messages of one connection in one turn: enough that the doorbell costs little, and few
/// enough that the others wait for microseconds. Shared memory's doorbell is cheap, and its peer would
/// otherwise stand idle until a whole window's replies come at once.
fn messages_per_turn(backend: &Properties) -> usize {
    if backend.has_shared_rings { 32 } else { 128 }
}

/// How long what is left may take after the grace period: a retransmission's time.
const LAST_WORD: Duration = Duration::from_millis(500);

pub(super) enum Stage {
    /// The handler has not seen the request yet.
    Asking(Box<Admission>),
    Admitted(Box<Admission>),
    Dialling(Box<Connecting>),
    /// The handler has not seen the connection yet.
    Made(Box<Connection>),
    Open(Box<Connection>),
    /// The background thread is seeing it out.
    Closing(Box<Connection>),
    Over,
}

/// What the core must do with a peer after its turn.
pub(super) enum Outcome {
    /// Watch it for this, and look again at that time at the latest.
    Stays(Interest, Option<Instant>),
    /// Hand it to the core with this index.
    Moves(usize),
    Ends(Result<()>),
}

/// The handler, and the core that it runs on.
pub(super) struct Host<S, H> {
    pub(super) handler: H,
    pub(super) control: Control<S>,
    pub(super) index: usize,
    pub(super) core: usize,
    pub(super) stopping: bool,
}

pub(super) struct Peer<S> {
    pub(super) stage: Stage,
    pub(super) conn_state: ConnState,
    state: S,
    /// Its entry among the core's alarms.
    pub(super) alarm: Option<Instant>,
    told_of_stop: bool,
    /// Its last turn had one message alone.
    converses: bool,
}

impl<S, H: Handler<S>> Host<S, H> {
    /// The event is made where the handler reads it: copying it there would take longer than the rest.
    #[inline(always)]
    fn call<'e>(
        &mut self,
        tx: Option<&mut Tx>,
        conn_state: &mut ConnState,
        state: &mut S,
        event: impl FnOnce() -> Event<'e>,
    ) {
        let mut context = Context { tx, conn_state, control: &self.control, core: self.core };
        let call = AssertUnwindSafe(|| (self.handler)(&mut context, state, event()));
        if let Err(panic) = catch_unwind(call) {
            conn_state.fail(panicked(&*panic));
        }
    }
}

#[cold]
fn panicked(panic: &(dyn Any + Send)) -> Error {
    let text = panic.downcast_ref::<&str>().copied();
    let text = text.or(panic.downcast_ref::<String>().map(String::as_str)).unwrap_or("no message");
    Error::new(ErrorKind::Aborted, format_args!("the handler panicked: {text}"))
}

impl<S> Peer<S> {
    pub(super) fn new(stage: Stage, handle: Handle, state: S) -> Self {
        Self {
            stage,
            conn_state: ConnState::new(handle),
            state,
            alarm: None,
            told_of_stop: false,
            converses: false,
        }
    }

    /// Undoes `new` for a connection that was made elsewhere.
    pub(super) fn into_made(self) -> (Connection, S) {
        let Stage::Made(connection) = self.stage else { unreachable!("no core has seen it") };
        (*connection, self.state)
    }

    /// Shows the handler what has come. Returns whether `advance` has anything to do.
    #[inline]
    pub(super) fn serve(&mut self, host: &mut Host<S, impl Handler<S>>, ready: Interest) -> bool {
        let Self { stage: Stage::Open(connection), conn_state, state, converses, .. } = self else {
            return true;
        };
        let Connection { tx, rx } = &mut **connection;
        let backend = rx.end.properties();
        let most = if ready.contains(Interest::READABLE) { messages_per_turn(backend) } else { 0 };
        for turn in 0..most {
            if !conn_state.reads() {
                break;
            }
            let taken = match rx.take_direct() {
                Some(place) => Received::Ring(place),
                // The replies should not wait for a second look, except where each post needs one.
                None if turn > 0 && !backend.has_completions => break,
                None => match rx.take(Timeout::Zero) {
                    Ok(TryRecv::Message(taken)) => {
                        conn_state.receive_short_since = None;
                        taken
                    }
                    Ok(TryRecv::Empty) => break,
                    Ok(TryRecv::Closed) => {
                        conn_state.change().peer_finished = true;
                        host.call(Some(tx), conn_state, state, || Event::Finished);
                        break;
                    }
                    Err(error) => {
                        conn_state.receive_failed(error);
                        break;
                    }
                },
            };
            host.call(Some(tx), conn_state, state, || Event::Message(MessageRef::new(rx, taken)));
            if std::mem::replace(converses, turn == 0) && turn == 0 && backend.has_shared_rings {
                // Looking for a second message is a cache miss, which a lone reply should not wait for.
                let _ = tx.flush();
            }
        }
        // A failure stays with the connection, and the receiving half reports it in its turn.
        let _ = tx.flush();
        // A send in this turn may have replaced the wait for memory that the mailbox was to hear of.
        conn_state.changed || conn_state.awaits_memory || ready != Interest::READABLE
    }

    fn tell(&mut self, host: &mut Host<S, impl Handler<S>>, event: Event<'_>) {
        let tx = match &mut self.stage {
            Stage::Open(connection) => Some(&mut connection.tx),
            _ => None,
        };
        host.call(tx, &mut self.conn_state, &mut self.state, || event);
    }

    /// Takes note of what handles have asked for.
    pub(super) fn read_mail(&mut self, host: &mut Host<S, impl Handler<S>>) {
        if !matches!(self.stage, Stage::Open(_) | Stage::Closing(_)) {
            // A notification waits for `Established`; an abort need not.
            if self.conn_state.handle.0.is_aborted() {
                self.conn_state.abort();
            }
            return;
        }
        let wishes = self.conn_state.handle.0.take_wishes();
        self.conn_state.backlog.has_mail = true;
        if wishes.abort {
            self.conn_state.abort();
        }
        if wishes.notify && self.conn_state.ending.is_none() {
            self.tell(host, Event::Notified);
        }
        if wishes.close {
            self.conn_state.close();
        }
    }

    pub(super) fn ring_timer(&mut self, host: &mut Host<S, impl Handler<S>>, now: Instant) {
        self.conn_state.receive_retry.take_if(|when| *when <= now);
        if self.conn_state.timer.take_if(|when| *when <= now).is_some()
            && self.conn_state.ending.is_none()
        {
            self.tell(host, Event::Timer);
        }
    }

    /// The grace period is over.
    pub(super) fn evict(&mut self) {
        match &self.stage {
            Stage::Open(_) => {
                self.conn_state.close();
                self.conn_state.last_word = Some(Instant::now() + LAST_WORD);
            }
            Stage::Closing(connection) => _ = connection.tx.end.begin_close(Some(LAST_WORD)),
            _ => self.conn_state.fail(super::stopped()),
        }
    }

    /// Does all that can be done now, apart from receiving.
    #[inline(never)]
    pub(super) fn advance(
        &mut self,
        host: &mut Host<S, impl Handler<S>>,
        ready: Interest,
    ) -> Outcome {
        if let Some(fate) = self.set_up(host) {
            return fate;
        }
        self.work(host, ready);
        self.conn_state.changed = false;
        let outcome = match &mut self.stage {
            Stage::Open(connection) => {
                let waker = || Waker::from(self.conn_state.handle.0.clone());
                self.conn_state.awaits_memory = connection.tx.poll_memory(waker).is_pending();
                let end = &connection.tx.end;
                let interest = self.conn_state.interest(end.common.fault().is_some());
                return Outcome::Stays(interest, self.conn_state.alarm(end.linger));
            }
            Stage::Closing(connection) => {
                if self.conn_state.has_failed() {
                    connection.tx.end.abort();
                }
                match connection.tx.end.poll_close(&Waker::from(self.conn_state.handle.0.clone())) {
                    Poll::Ready(outcome) => outcome,
                    Poll::Pending => return Outcome::Stays(Interest::NONE, None),
                }
            }
            _ => Ok(()),
        };
        self.report_completions(host);
        self.stage = Stage::Over;
        let outcome = match &self.conn_state.ending {
            Some(Ending::Failed(error)) => Err(error.clone()),
            _ => outcome,
        };
        let outcome = self.conn_state.backlog.account(outcome);
        if outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::DeviceRemoved) {
            self.tell(host, Event::DeviceRemoved);
        }
        self.tell(host, Event::Closed(outcome.clone()));
        Outcome::Ends(outcome)
    }

    /// Goes through the stages before `Open`. Gives a fate if one of them has to wait.
    fn set_up(&mut self, host: &mut Host<S, impl Handler<S>>) -> Option<Outcome> {
        while !matches!(self.stage, Stage::Open(_) | Stage::Closing(_) | Stage::Over) {
            let made = match std::mem::replace(&mut self.stage, Stage::Over) {
                Stage::Made(connection) => Ok(*connection),
                _ if self.conn_state.has_failed() => break,
                Stage::Asking(_) | Stage::Admitted(_) if host.stopping => Err(super::stopped()),
                Stage::Asking(mut admission) => {
                    self.tell(host, Event::Request(&mut admission));
                    if self.conn_state.ending.is_some() && admission.answer.is_ok() {
                        admission.answer = Err(Default::default());
                    }
                    self.stage = Stage::Admitted(admission);
                    continue;
                }
                Stage::Admitted(mut admission) => {
                    match admission.core.take().map(|core| host.control.index_of(core)) {
                        Some(Ok(index)) if index != host.index => {
                            self.stage = Stage::Admitted(admission);
                            return Some(Outcome::Moves(index));
                        }
                        Some(Err(error)) => Err(error),
                        _ => answer(*admission, host),
                    }
                }
                Stage::Dialling(mut connecting) => match connecting.try_wait().transpose() {
                    Some(made) => made,
                    None => {
                        self.stage = Stage::Dialling(connecting);
                        return Some(Outcome::Stays(Interest::READABLE, None));
                    }
                },
                Stage::Open(_) | Stage::Closing(_) | Stage::Over => unreachable!("set up already"),
            };
            match made {
                Ok(mut connection) => {
                    connection.reset_readiness();
                    self.conn_state.handle.0.establish(&connection.tx);
                    self.stage = Stage::Open(Box::new(connection));
                    self.tell(host, Event::Established);
                    self.read_mail(host);
                }
                Err(error) => self.conn_state.fail(error),
            }
        }
        None
    }

    /// Sends what waits on an open connection, and begins to close it if that is due.
    fn work(&mut self, host: &mut Host<S, impl Handler<S>>, ready: Interest) {
        if !matches!(self.stage, Stage::Open(_)) {
            return;
        }
        if host.stopping && self.conn_state.ending.is_none() && !self.told_of_stop {
            self.told_of_stop = true;
            self.tell(host, Event::Stopping);
        }
        if ready.contains(Interest::COMPLETED) {
            self.report_completions(host);
        }
        self.send_backlog();
        // Ahead of new mail, so that handles cannot starve the handler.
        let turn = ready.contains(Interest::WRITABLE) && self.conn_state.backlog.is_empty();
        if turn && std::mem::take(&mut self.conn_state.refused) && self.conn_state.ending.is_none()
        {
            self.tell(host, Event::Writable);
        }
        let Stage::Open(connection) = &self.stage else { return };
        let broken = connection.tx.end.common.fault().is_some();
        if self.conn_state.peer_finished
            && self.conn_state.ending.is_none()
            && (broken || !self.conn_state.kept_open)
        {
            self.conn_state.close();
        }
        self.conn_state.backlog.collect(&self.conn_state.handle.0);
        self.send_backlog();
        if self.conn_state.ending.is_some() {
            self.wind_down();
        }
    }

    fn send_backlog(&mut self) {
        let Self { stage: Stage::Open(connection), conn_state, .. } = self else { return };
        if let Err(error) = conn_state.backlog.send(&mut connection.tx, &conn_state.handle.0) {
            conn_state.fail(error);
        }
        // As in `serve`.
        let _ = connection.tx.flush();
    }

    fn wind_down(&mut self) {
        let Self { stage: Stage::Open(connection), conn_state, .. } = self else { return };
        let Connection { tx, rx } = &mut **connection;
        let (waits, now) =
            (!conn_state.backlog.is_empty() || conn_state.backlog.has_mail, Instant::now());
        if waits && conn_state.patience_ends(tx.end.linger).is_some_and(|end| end <= now) {
            let text = match conn_state.last_word {
                Some(_) => "the peer made no room within the reactor's grace period".into(),
                None => format!("the peer made no room for {:?} (Config::linger)", tx.end.linger),
            };
            conn_state.fail(Error::new(ErrorKind::Undelivered, text).about(&tx.end.common.peer));
        }
        if conn_state.has_failed() {
            tx.end.abort();
        }
        // At once, or a peer that is blocked sending would never make room.
        rx.stop();
        if conn_state.has_failed() || !waits {
            // The outcome repeats any failure.
            let _ = (tx.finish(), tx.end.begin_close(remaining(conn_state.last_word)));
            if let Stage::Open(connection) = std::mem::replace(&mut self.stage, Stage::Over) {
                self.stage = Stage::Closing(connection);
            }
        }
    }

    fn report_completions(&mut self, host: &mut Host<S, impl Handler<S>>) {
        // Not those that these callbacks send, or the turn might never end.
        let mut place = 0;
        for _ in 0..self.conn_state.in_flight.len() {
            let (Stage::Open(connection) | Stage::Closing(connection)) = &self.stage else {
                return;
            };
            if connection.is_complete(self.conn_state.in_flight[place].0) {
                let (ticket, payload) = self.conn_state.in_flight.remove(place);
                self.tell(host, Event::SendCompleted { ticket, payload });
            } else {
                place += 1;
            }
        }
    }

    /// The source that the core waits on, in the stages that have one.
    pub(super) fn source(&mut self) -> Option<&mut dyn EventSource> {
        match &mut self.stage {
            Stage::Open(connection) => Some(&mut **connection),
            Stage::Dialling(connecting) => Some(&mut **connecting),
            _ => None,
        }
    }
}

fn answer<S, H>(mut admission: Admission, host: &Host<S, H>) -> Result<Connection> {
    host.control.choose_vector(&mut admission.request.config, host.index);
    match admission.answer {
        Ok(reply) => admission.request.accept_with(&reply),
        Err(reason) => admission.request.reject(&reason).and(Err(Error::rejected(&reason))),
    }
}
