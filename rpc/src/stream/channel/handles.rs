//! What the application's senders and receivers do to a [`Channel`].

use std::sync::Arc;
use std::task::{Context, Poll};

use ringway::Message;

use super::{Channel, Role, State, wake};
use crate::error::{Error, ErrorKind, Result};
use crate::metadata::Metadata;
use crate::send::QueuedMessage;
use crate::stream::Chunk;
use crate::stream::multiplexer::Notice;
use crate::stream::outbound::Outbound;
use crate::wire::{Header, Kind};

pub(in crate::stream) struct TakenChunk {
    pub(in crate::stream) chunk: Chunk<Message>,
    /// Taking it has given the multiplexer credit to send.
    pub(in crate::stream) is_credit_due: bool,
}

impl Channel {
    /// Has `push` queue items, once there is credit.
    #[inline(always)]
    pub(in crate::stream) fn poll_push<T>(
        self: &Arc<Self>,
        cx: &Context<'_>,
        push: impl FnOnce(&mut Outbound) -> Result<T>,
    ) -> Poll<Result<T>> {
        let mut state = self.lock()?;
        if !state.can_send()? {
            state.sender_waker = Some(cx.waker().clone());
            return Poll::Pending;
        }
        let pushed = push(&mut state.outbound);
        self.schedule(&mut state);
        Poll::Ready(pushed)
    }

    /// Takes all the credit, for a sender that writes its items to the connection itself.
    pub(crate) fn take_credit(&self) -> Result<usize> {
        let mut state = self.lock()?;
        state.can_send()?;
        Ok(state.outbound.take_credit())
    }

    /// Puts back what is left of [`take_credit`](Self::take_credit).
    pub(crate) fn put_back_credit(&self, credit: usize) {
        if let Ok(mut state) = self.lock() {
            state.outbound.put_back_credit(credit);
        }
    }

    /// Fails if the call has ended.
    pub(crate) fn check_open(&self) -> Result<()> {
        self.lock()?.call_end.clone().map_or(Ok(()), Err)
    }

    /// Records how the sender has ended. Only the first time counts.
    pub(crate) fn end_sender(self: &Arc<Self>, end: Result<()>) {
        let Ok(mut state) = self.lock() else { return };
        if state.sender_end.is_some() {
            return;
        }
        if self.role == Role::Client && state.call_end.is_none() {
            let header = Header { code: end.is_err().into(), ..Header::new(Kind::End, self.id) };
            state.last_message = Some(QueuedMessage::header_only(header));
            self.schedule(&mut state);
        }
        state.sender_end = Some(end);
        wake(&mut state.call_waker);
    }

    /// Records that a server's sender was dropped, unless it has ended otherwise.
    pub(in crate::stream) fn drop_servers_sender(&self) {
        let Ok(mut state) = self.lock() else { return };
        if state.sender_end.is_none() {
            state.sender_end = Some(Ok(()));
            state.waits_for_receiver = true;
            wake(&mut state.call_waker);
        }
    }

    /// Waits until a server's sender has been finished or failed, both handles are gone, or the call has ended.
    pub(crate) fn poll_sender_end(&self, cx: &Context<'_>) -> Poll<Result<()>> {
        let mut state = self.lock()?;
        let is_receiving = state.waits_for_receiver && !state.is_receiver_gone;
        let Some(end) =
            state.sender_end.clone().filter(|_| !is_receiving).or(state.call_end.clone().map(Err))
        else {
            state.call_waker = Some(cx.waker().clone());
            return Poll::Pending;
        };
        Poll::Ready(end)
    }

    /// The next items, or `None` at the orderly end.
    pub(in crate::stream) fn poll_chunk(
        self: &Arc<Self>,
        cx: &Context<'_>,
    ) -> Poll<Result<Option<TakenChunk>>> {
        let mut state = self.lock()?;
        if let Some(chunk) = state.inbound.take_chunk() {
            let is_credit_due = state.inbound.is_credit_due() && state.input_end.is_none();
            if is_credit_due {
                self.schedule(&mut state);
            }
            return Poll::Ready(Ok(Some(TakenChunk { chunk, is_credit_due })));
        }
        let Some(end) = &state.input_end else {
            state.receiver_waker = Some(cx.waker().clone());
            return Poll::Pending;
        };
        Poll::Ready(end.clone().map(|()| None))
    }

    pub(in crate::stream) fn reply_metadata(&self) -> Metadata {
        self.lock().map(|state| state.reply_metadata.clone()).unwrap_or_default()
    }

    pub(in crate::stream) fn drop_receiver(self: &Arc<Self>) {
        let Ok(mut state) = self.lock() else { return };
        state.is_receiver_gone = true;
        match self.role {
            _ if state.call_end.is_some() => state.inbound.discard(),
            Role::Client => self.tell_multiplexer(Notice::Cancelled(self.id)),
            Role::Server => self.discard_input(&mut state),
        }
        wake(&mut state.call_waker);
    }
}

impl State {
    #[inline]
    fn can_send(&self) -> Result<bool> {
        match (&self.call_end, &self.sender_end) {
            (None, None) => Ok(self.outbound.has_credit()),
            (Some(error), _) => Err(error.clone()),
            (None, Some(_)) => Err(Error::new(ErrorKind::InvalidInput, "the stream was finished")),
        }
    }
}
