//! Sends the reply of a handler that has run on its connection's own thread or task.

use super::caller::Caller;
use super::session::HandlerOutcome;
use crate::error::{Error, Result};
use crate::outgoing::{Body, Response};
use crate::send::{message_len, send_in_place};
use crate::sink::{MessageSink, SendError};
use crate::wire::{Header, Kind};

/// Builds the reply in the connection, or else on the heap, and sets `outcome`, which must be `None`.
/// Its errors are those of [`Answer::send`](super::Answer::send).
#[inline(always)]
pub(crate) fn send_reply<C>(
    caller: &Caller,
    response: Response<impl Body>,
    sink: &mut (impl MessageSink + ?Sized),
    outcome: &mut Option<HandlerOutcome<C>>,
) -> Result<()> {
    if response.attachment.is_none()
        && response.metadata.is_empty()
        && caller.kind == Kind::Call
        && let Ok(slot) = sink.try_reserve(message_len(&response.body))
    {
        let header = Header::new(Kind::Reply, caller.id);
        if let Err(error) = send_in_place(slot, header, response.body) {
            return fail_unsent(caller, outcome, error);
        }
        // Unlike an assignment, this calls no drop code for the old value.
        outcome.get_or_insert(HandlerOutcome::Sent);
        return Ok(());
    }
    let (finished, result) = caller.reply(response);
    *outcome = Some(HandlerOutcome::Finished(finished));
    result
}

/// Fails a call whose reply was built in the connection, and whose send then failed with `cause`.
#[cold]
fn fail_unsent<C>(
    caller: &Caller,
    outcome: &mut Option<HandlerOutcome<C>>,
    cause: ringway::Error,
) -> Result<()> {
    let error = Error::from(cause.clone());
    *outcome = Some(HandlerOutcome::Finished(caller.fail(&error)));
    match SendError::from(cause) {
        // A reply to a client that has left is never the handler's error.
        SendError::Disconnected(_) => Ok(()),
        _ => Err(error),
    }
}
