//! The state that a call's two streams share between the application's handles and the session.
//!
//! Invariant: whoever gives the multiplexer something to send also schedules the channel, under the same lock.

mod handles;

use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::task::Waker;

use ringway::{ForkGuard, Message, MessageRef};

pub(super) use self::handles::TakenChunk;
use super::inbound::Inbound;
use super::multiplexer::{Inbox, Notice, Output};
use super::outbound::Outbound;
use crate::error::{Error, ErrorKind, Result};
use crate::incoming::{attachment_only, body_only};
use crate::metadata::Metadata;
use crate::send::{Limits, QueuedMessage};
use crate::wire::{Header, Kind, Malformed};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Role {
    Client,
    Server,
}

pub(crate) struct Channel {
    pub(crate) id: u64,
    pub(in crate::stream) role: Role,
    state: Mutex<State>,
    pub(in crate::stream) inbox: Weak<Inbox>,
    fork_guard: ForkGuard,
}

struct State {
    outbound: Outbound,
    inbound: Inbound<Message>,
    /// The call has been sent or received.
    is_started: bool,
    /// The multiplexer has this channel, or will find it in its [`Inbox`].
    is_scheduled: bool,
    /// How our sender has ended.
    sender_end: Option<Result<()>>,
    /// A server's sender was only dropped, so its call lasts for as long as the receiver does.
    waits_for_receiver: bool,
    is_receiver_gone: bool,
    /// What the receiver gets after the last item.
    input_end: Option<Result<()>>,
    /// Set once the call has ended. It is what the sender gets.
    call_end: Option<Error>,
    /// What follows the queued items: a client's `End`, or a server's answer.
    last_message: Option<QueuedMessage>,
    reply_metadata: Metadata,
    sender_waker: Option<Waker>,
    receiver_waker: Option<Waker>,
    /// Of a server's call that waits for `sender_end`.
    call_waker: Option<Waker>,
}

#[inline]
fn wake(waker: &mut Option<Waker>) {
    if let Some(waker) = waker.take() {
        waker.wake();
    }
}

fn call_has_ended() -> Error {
    Error::new(ErrorKind::Cancelled, "the call has ended, and takes no more items")
}

impl Channel {
    pub(in crate::stream) fn new(
        id: u64,
        role: Role,
        window: usize,
        inbox: Weak<Inbox>,
    ) -> Arc<Self> {
        let state = Mutex::new(State {
            outbound: Outbound::new(Limits::UNKNOWN),
            inbound: Inbound::new(window),
            is_started: false,
            is_scheduled: false,
            sender_end: None,
            waits_for_receiver: false,
            is_receiver_gone: false,
            input_end: None,
            call_end: None,
            last_message: None,
            reply_metadata: Metadata::default(),
            sender_waker: None,
            receiver_waker: None,
            call_waker: None,
        });
        Arc::new(Self { id, role, state, inbox, fork_guard: ForkGuard::new() })
    }

    /// A client's channel whose call could not be made.
    #[cfg(feature = "tokio")]
    pub(crate) fn failed(error: Error) -> Arc<Self> {
        let channel = Self::new(0, Role::Client, 1, Weak::new());
        channel.end(Err(error));
        channel
    }

    /// Fails only in a forked child, which may have inherited the lock while it was held. None of the
    /// application's code runs under the lock, apart from its wakers.
    #[inline(always)]
    fn lock(&self) -> Result<MutexGuard<'_, State>> {
        self.fork_guard.check()?;
        Ok(crate::lock(&self.state))
    }

    #[inline(always)]
    fn schedule(self: &Arc<Self>, state: &mut State) {
        if !state.is_scheduled {
            state.is_scheduled = true;
            self.tell_multiplexer(Notice::Ready(self.clone()));
        }
    }

    #[inline(never)]
    fn tell_multiplexer(&self, notice: Notice) {
        if let Some(inbox) = self.inbox.upgrade() {
            inbox.push(notice);
        }
    }
}

/// The calls of the session.
impl Channel {
    /// Lets items flow, since the call has been sent or received.
    pub(crate) fn start(self: &Arc<Self>, limits: Limits) {
        let Ok(mut state) = self.lock() else { return };
        state.outbound = Outbound::new(limits);
        state.is_started = true;
        wake(&mut state.sender_waker);
        if state.last_message.is_some() {
            self.schedule(&mut state);
        }
    }

    /// Handles a message of the kind `Items`, `ItemAttachment`, `Credit` or `End`.
    #[inline(always)]
    pub(crate) fn handle_message(
        self: &Arc<Self>,
        header: Header,
        message: MessageRef<'_>,
    ) -> Result<(), Malformed> {
        let Ok(mut state) = self.lock() else { return Ok(()) };
        let state = &mut *state;
        match header.kind {
            Kind::Credit => {
                wake(&mut state.sender_waker);
                return state.outbound.handle_credit(header.detail);
            }
            _ if state.call_end.is_some() => return Ok(()),
            _ if state.input_end.is_some() => {
                return Err(Malformed("more after the end of its stream"));
            }
            Kind::ItemAttachment => {
                return state.inbound.handle_attachment(attachment_only(message)?);
            }
            Kind::Items => state.inbound.handle_items(body_only(&message)?)?,
            _ if state.inbound.awaits_item() => {
                return Err(Malformed("an attachment with no item"));
            }
            _ if header.code == 0 => state.input_end = Some(Ok(())),
            _ => {
                let text = "the caller dropped its StreamSender without calling `finish`";
                state.input_end = Some(Err(Error::new(ErrorKind::Cancelled, text)));
            }
        }
        wake(&mut state.receiver_waker);
        if state.is_receiver_gone {
            self.discard_input(state);
        }
        Ok(())
    }

    /// Returns the credit for items that nobody will take, so that their sender does not wait for ever.
    fn discard_input(self: &Arc<Self>, state: &mut State) {
        state.inbound.discard();
        if state.inbound.is_credit_due() {
            self.schedule(state);
        }
    }

    /// Ends the call, and sends nothing more. A client's receiver still gets the items that have come, and
    /// then `outcome`, which has the reply's metadata.
    pub(crate) fn end(&self, outcome: Result<Metadata>) {
        let Ok(mut state) = self.lock() else { return };
        state.outbound.discard();
        state.last_message = None;
        // It then counts as scheduled for good, so that it never reaches the multiplexer again.
        if std::mem::replace(&mut state.is_scheduled, true) {
            self.tell_multiplexer(Notice::Ended(self.id));
        }
        let outcome = outcome.map(|metadata| state.reply_metadata = metadata);
        self.close_handles(&mut state, outcome);
    }

    /// Ends a server's call, whose `answer` goes after the items that are queued.
    pub(crate) fn finish(self: &Arc<Self>, answer: QueuedMessage) {
        let Ok(mut state) = self.lock() else { return };
        state.last_message = Some(answer);
        self.close_handles(&mut state, Err(call_has_ended()));
        self.schedule(&mut state);
    }

    fn close_handles(&self, state: &mut State, outcome: Result<()>) {
        if state.call_end.is_some() {
            return;
        }
        state.call_end = Some(outcome.clone().err().unwrap_or_else(call_has_ended));
        if self.role == Role::Server {
            // This frees its items, and an attachment that waits for its item.
            state.inbound = Inbound::new(1);
        }
        state.input_end = Some(outcome);
        wake(&mut state.sender_waker);
        wake(&mut state.receiver_waker);
        wake(&mut state.call_waker);
    }

    /// Whether a server's handler has been given the streams, and is done with its sender.
    pub(crate) fn has_sender_ended(&self) -> bool {
        self.lock().is_ok_and(|state| state.sender_end.is_some())
    }

    /// What the multiplexer does next for this channel. After `None` it is no longer scheduled.
    pub(in crate::stream) fn take_output(&self) -> Option<Output> {
        let mut state = self.lock().ok()?;
        let is_open = state.call_end.is_none();
        if state.is_started {
            if is_open && let Some(credit) = state.inbound.take_credit() {
                let header = Header { detail: credit, ..Header::new(Kind::Credit, self.id) };
                return Some(Output::Message(QueuedMessage::header_only(header)));
            }
            if let Some(message) = state.outbound.take_message(self.id) {
                return Some(Output::Message(message));
            }
            match state.last_message.take() {
                Some(end) if self.role == Role::Client => return Some(Output::Message(end)),
                Some(answer) => return Some(Output::Answer(answer)),
                None => {}
            }
        }
        state.is_scheduled = false;
        None
    }
}

impl std::fmt::Debug for Channel {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.id.fmt(f)
    }
}
