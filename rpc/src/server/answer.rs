//! Answering a call: in its turn, or later from any thread. Invariant: a call gets one answer, since
//! each way to give it consumes the means, and letting go of the means gives a failure.

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;

use ringway::ForkGuard;

use super::call::CallRef;
use super::caller::{Caller, Finished};
use super::router::Router;
use super::session::{Cancel, Fate};
use crate::error::{Error, Result};
use crate::frame::{message_len, send_in_place};
use crate::outgoing::{Body, Response};
use crate::port::{Port, Refusal};
use crate::wire::{Header, Kind};

/// Takes a finished call to the thread that serves its connection.
pub(super) type Post = Arc<dyn Fn(Finished) + Send + Sync>;

/// Set when a call is cancelled. It publishes nothing else, so it needs no ordering.
#[derive(Clone, Default)]
pub(super) struct Flag(Arc<AtomicBool>);

impl Cancel for Flag {
    fn cancel(self) {
        self.0.store(true, Relaxed);
    }
}

/// Runs a call's handler.
#[inline(always)]
pub(super) fn dispatch(
    router: &Router,
    post: &Post,
    call: CallRef<'_>,
    to: &Caller,
    out: &mut impl Port,
    fate: &mut Option<Fate<Flag>>,
) {
    let (method, deadline) = (call.method, call.deadline);
    let outcome = catch_unwind(AssertUnwindSafe(|| {
        router.0.find(method)?(call, Answer { to, deadline, out, post, fate })
    }));
    if fate.is_none() {
        *fate = Some(Fate::Finished(match outcome {
            Ok(Ok(())) => to.unanswered(),
            Ok(Err(error)) => to.fail(&error),
            Err(_) => to.panicked(),
        }));
    }
}

/// The means to answer one call. If the handler returns without using it, the caller gets the handler's
/// error, or else [`Internal`](crate::ErrorKind::Internal). Answers to one-way calls are discarded.
pub struct Answer<'a> {
    to: &'a Caller,
    deadline: Option<Instant>,
    out: &'a mut dyn Port,
    post: &'a Post,
    fate: &'a mut Option<Fate<Flag>>,
}

impl Answer<'_> {
    /// Replies, and never blocks. The body is written straight into the connection; only if that has
    /// no room, or there is an attachment, does it wait on the heap. Replies to calls that came together
    /// go together, when the last of them has been handled.
    ///
    /// # Errors
    /// [`TooLarge`](crate::ErrorKind::TooLarge) for the body, which the caller gets too.
    /// [`Transport`](crate::ErrorKind::Transport) if a working connection refused the reply once it was
    /// written; the caller then gets [`Internal`](crate::ErrorKind::Internal).
    #[inline(always)]
    pub fn send<B: Body>(self, response: impl Into<Response<B>>) -> Result<()> {
        let response = response.into();
        if response.attachment.is_none()
            && !self.to.one_way
            && let Ok(slot) = self.out.try_reserve(message_len(&response.body))
        {
            let header = Header::bare(Kind::Reply, self.to.id);
            if let Err(error) = send_in_place(slot, header, response.body) {
                return fail_unsent(self.to, self.fate, error);
            }
            *self.fate = Some(Fate::Sent);
            return Ok(());
        }
        let (finished, result) = self.to.reply(response);
        *self.fate = Some(Fate::Finished(finished));
        result
    }

    /// Leaves the call to be answered later, from any thread.
    #[must_use = "dropping a responder fails its call"]
    pub fn defer(self) -> Responder {
        let cancelled = Flag::default();
        *self.fate = Some(Fate::Pending(cancelled.clone()));
        Responder {
            to: *self.to,
            deadline: self.deadline,
            cancelled,
            post: Some(self.post.clone()),
            process: ForkGuard::new(),
        }
    }

    /// Ends the caller's connection at once, which fails every call that it has pending.
    pub fn abort_connection(self) {
        *self.fate = Some(Fate::Abort);
    }
}

/// Fails a call whose reply was built in the connection, which then refused it.
#[cold]
fn fail_unsent(to: &Caller, fate: &mut Option<Fate<Flag>>, cause: ringway::Error) -> Result<()> {
    let error = Error::from(cause.clone());
    *fate = Some(Fate::Finished(to.fail(&error)));
    match Refusal::from(cause) {
        // As with any reply to a client that has left.
        Refusal::Ended(_) => Ok(()),
        _ => Err(error),
    }
}

impl fmt::Debug for Answer<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Answer").field(&self.to.id).finish()
    }
}

/// The means to answer one call later, from any thread; from [`Answer::defer`]. No method blocks.
/// Dropping it, as a panic does, fails the call with [`Internal`](crate::ErrorKind::Internal).
///
/// ```
/// use ringway_rpc::{Client, Request, Router, Server};
///
/// let router = Router::new().raw(1, |call, answer| {
///     let (call, responder) = (call.into_owned(), answer.defer());
///     std::thread::spawn(move || responder.send(call.body().to_ascii_uppercase()));
///     Ok(())
/// });
/// let server = Server::bind("shm://", router)?;
/// let reply = Client::connect(server.local_addr())?.call(Request::new(1, "slow"))?;
/// assert_eq!(&reply[..], b"SLOW");
/// # Ok::<(), ringway_rpc::Error>(())
/// ```
pub struct Responder {
    to: Caller,
    deadline: Option<Instant>,
    cancelled: Flag,
    /// `None` once the call is answered.
    post: Option<Post>,
    process: ForkGuard,
}

impl Responder {
    /// Whether the answer is no longer wanted: the client has cancelled or is gone, or the deadline has
    /// passed. For a one-way call only the deadline counts. In a forked child it is always true.
    pub fn is_cancelled(&self) -> bool {
        self.process.check().is_err()
            || self.cancelled.0.load(Relaxed)
            || self.deadline.is_some_and(|at| at <= Instant::now())
    }

    /// Replies. The body is copied twice, and an attachment not at all. The reply to a cancelled call
    /// is discarded.
    ///
    /// # Errors
    /// [`TooLarge`](crate::ErrorKind::TooLarge) for the body, which the caller gets too.
    /// [`Transport`](crate::ErrorKind::Transport) in a forked child, which cannot answer for its parent.
    pub fn send<B: Body>(mut self, response: impl Into<Response<B>>) -> Result<()> {
        self.process.check()?;
        let (finished, result) = self.to.reply(response.into());
        self.finish(|_| finished);
        result
    }

    /// Fails the call with `error`.
    pub fn fail(mut self, error: Error) {
        self.finish(|to| to.fail(&error));
    }

    fn finish(&mut self, finished: impl FnOnce(Caller) -> Finished) {
        if let Some(post) = self.post.take()
            && self.process.check().is_ok()
        {
            post(finished(self.to));
        }
    }
}

impl Drop for Responder {
    fn drop(&mut self) {
        // A worker that drops a call for being late must not have it reported as its own fault.
        let late = self.post.is_some() && self.is_cancelled();
        self.finish(|to| if late { to.fail(&Error::deadline()) } else { to.unanswered() });
    }
}

impl fmt::Debug for Responder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Responder").field(&self.to.id).finish()
    }
}
