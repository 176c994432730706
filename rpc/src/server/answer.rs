//! Answering a call: from its handler, or later from any thread. Invariant: a call gets exactly one
//! answer, since every method that answers consumes the [`Answer`] or the [`Responder`], and dropping
//! either one unused fails the call.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll, Waker};
use std::time::Instant;

use ringway::ForkGuard;
use tracing::Span;

use super::async_handler::BoxedResponse;
use super::caller::{Caller, FinishedCall};
use super::load::{Account, Charge};
use super::local_tasks::LocalTasks;
use super::reply::send_reply;
use super::session::{Cancel, HandlerOutcome};
use crate::error::{Error, Result};
use crate::outgoing::{Body, Response};
use crate::sink::MessageSink;
use crate::trace;

/// Passes a finished call to the reactor thread that serves its connection, and notifies that thread.
pub(super) type FinishedSender = Arc<dyn Fn(FinishedCall) + Send + Sync>;

/// Set by the session when a deferred call is cancelled, and read by its [`Responder`]. The flag
/// publishes no other data, so both use `Relaxed`.
#[derive(Clone)]
pub(super) struct CancelFlag {
    is_set: Arc<AtomicBool>,
    /// Of the call's task, if it has one.
    waker: Option<Waker>,
}

impl Cancel for CancelFlag {
    fn cancel(self) {
        self.is_set.store(true, Relaxed);
        if let Some(waker) = self.waker {
            waker.wake();
        }
    }
}

/// What one connection has for the calls that go on after their handlers return.
pub(super) struct Deferred {
    /// Each [`Responder`] gets a clone.
    pub(super) finished_tx: FinishedSender,
    pub(super) account: Arc<Account>,
    pub(super) tasks: LocalTasks,
}

/// The handle that answers one call. If the handler returns without using it, the caller gets the handler's
/// error, or else [`Internal`](crate::ErrorKind::Internal). Answers to one-way calls are discarded.
pub struct Answer<'a> {
    pub(super) caller: &'a Caller,
    pub(super) deadline: Option<Instant>,
    pub(super) sink: &'a mut dyn MessageSink,
    pub(super) deferred: &'a mut Deferred,
    /// Set by the method that consumes this.
    pub(super) outcome: &'a mut Option<HandlerOutcome<CancelFlag>>,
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
        send_reply(self.caller, response.into(), self.sink, self.outcome)
    }

    /// Leaves the call to be answered later, from any thread.
    #[must_use = "dropping a responder fails its call"]
    pub fn defer(self) -> Responder {
        let Deferred { finished_tx, account, .. } = self.deferred;
        let responder = Responder::new(self.caller, self.deadline, finished_tx, account);
        *self.outcome = Some(responder.outcome(None));
        responder
    }

    /// Answers with what `future` gives. If that has to wait, it goes on as a task on this thread.
    pub(super) fn send_async(self, mut future: BoxedResponse) -> Result<()> {
        if let Poll::Ready(response) = future.as_mut().poll(&mut Context::from_waker(Waker::noop()))
        {
            return self.send(response?);
        }
        let Deferred { finished_tx, account, tasks } = self.deferred;
        tasks.spawn(future, |waker| {
            let responder = Responder::new(self.caller, self.deadline, finished_tx, account);
            *self.outcome = Some(responder.outcome(Some(waker)));
            responder
        });
        Ok(())
    }

    /// Ends the caller's connection at once, which fails every call that it has pending.
    pub fn abort_connection(self) {
        *self.outcome = Some(HandlerOutcome::Abort);
    }
}

impl fmt::Debug for Answer<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Answer").field(&self.caller.id).finish()
    }
}

/// The handle that answers one call later, from any thread; from [`Answer::defer`]. No method blocks.
/// Dropping it, as a panic does, fails the call with [`Internal`](crate::ErrorKind::Internal).
///
/// ```
/// use ringway_rpc::{Client, Request, Router, Server};
///
/// let router = Router::new().raw(1, |call, answer| {
///     let call = call.into_owned();
///     let responder = answer.defer();
///     std::thread::spawn(move || responder.send(call.body().to_ascii_uppercase()));
///     Ok(())
/// });
/// let server = Server::bind("shm://", router)?;
/// let reply = Client::connect(server.local_addr())?.call(Request::new(1, "slow"))?;
/// assert_eq!(&reply[..], b"SLOW");
/// # Ok::<(), ringway_rpc::Error>(())
/// ```
pub struct Responder {
    caller: Caller,
    pub(super) deadline: Option<Instant>,
    /// The flag of its [`CancelFlag`].
    is_cancelled: Arc<AtomicBool>,
    /// `None` once the call is answered.
    unanswered: Option<(FinishedSender, Option<Charge>)>,
    pub(super) span: Span,
    fork_guard: ForkGuard,
}

impl Responder {
    fn new(
        caller: &Caller,
        deadline: Option<Instant>,
        finished_tx: &FinishedSender,
        account: &Arc<Account>,
    ) -> Self {
        Self {
            caller: *caller,
            deadline,
            is_cancelled: Arc::default(),
            unanswered: Some((finished_tx.clone(), account.charge(caller))),
            span: trace::current_span(),
            fork_guard: ForkGuard::new(),
        }
    }

    fn outcome(&self, waker: Option<Waker>) -> HandlerOutcome<CancelFlag> {
        HandlerOutcome::Pending(CancelFlag { is_set: self.is_cancelled.clone(), waker })
    }

    /// Whether the answer is no longer wanted: the client has cancelled or is gone, or the deadline has
    /// passed. For a one-way call only the deadline counts. In a forked child it is always true.
    pub fn is_cancelled(&self) -> bool {
        self.fork_guard.check().is_err()
            || self.is_cancelled.load(Relaxed)
            || self.deadline.is_some_and(|at| at <= Instant::now())
    }

    /// Replies. The body is copied twice, and an attachment not at all. The reply to a cancelled call
    /// is discarded.
    ///
    /// # Errors
    /// [`TooLarge`](crate::ErrorKind::TooLarge) for the body, which the caller gets too.
    /// [`Transport`](crate::ErrorKind::Transport) in a forked child, which cannot answer for its parent.
    pub fn send<B: Body>(mut self, response: impl Into<Response<B>>) -> Result<()> {
        self.fork_guard.check()?;
        let (finished, result) = self.span.in_scope(|| self.caller.reply(response.into()));
        self.finish_with(|_| finished);
        result
    }

    /// Fails the call with `error`.
    pub fn fail(mut self, error: Error) {
        self.finish_with(|caller| caller.fail(&error));
    }

    pub(super) fn fail_panicked(mut self) {
        self.finish_with(Caller::fail_panicked);
    }

    fn finish_with(&mut self, finish: impl FnOnce(Caller) -> FinishedCall) {
        let Some((finished_tx, charge)) = self.unanswered.take() else { return };
        if self.fork_guard.check().is_err() {
            // Releasing it may take a lock that another thread of the parent held.
            return std::mem::forget(charge);
        }
        // First, so that the room is there for the client's next call.
        drop(charge);
        finished_tx(self.span.in_scope(|| finish(self.caller)));
    }
}

impl Drop for Responder {
    fn drop(&mut self) {
        // A worker that drops a call because it is cancelled or late has done nothing wrong, so the
        // caller gets `DeadlineExceeded` and not `Internal`.
        if self.unanswered.is_some() && self.is_cancelled() {
            self.finish_with(|caller| caller.fail(&Error::deadline()));
        } else {
            self.finish_with(Caller::fail_unanswered);
        }
    }
}

impl fmt::Debug for Responder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Responder").field(&self.caller.id).finish()
    }
}
