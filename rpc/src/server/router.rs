//! The handlers of a server on the reactor.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::answer::{Answer, CancelFlag, FinishedSender};
use super::call::CallRef;
use super::caller::Caller;
use super::routes::Routes;
use super::session::HandlerOutcome;
use crate::error::Result;
use crate::method::Method;
use crate::sink::MessageSink;

type Handler = dyn Fn(CallRef<'_>, Answer<'_>) -> Result<()> + Send + Sync;

/// The methods of a [`Server`](crate::Server).
///
/// A handler runs on the thread that serves its connection, and other connections wait meanwhile, so
/// slow work should be [deferred](Answer::defer). If it returns an error or panics before it has
/// answered, that call alone fails.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Router(Routes<Handler>);

impl Router {
    /// A router with no methods.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a method whose handler borrows the bytes from the connection.
    ///
    /// # Panics
    /// If the number is taken.
    #[track_caller]
    pub fn raw(
        mut self,
        method: u16,
        handler: impl Fn(CallRef<'_>, Answer<'_>) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        self.0.add(method, Arc::new(handler));
        self
    }

    /// Adds a typed method. One that needs an attachment, its deadline or a worker is added with
    /// [`raw`](Self::raw), and uses [`Method::argument`] and [`Method::response`].
    ///
    /// # Panics
    /// If the number is taken.
    #[track_caller]
    pub fn typed<A: DeserializeOwned + 'static, R: Serialize + 'static>(
        self,
        method: Method<A, R>,
        handler: impl Fn(A) -> Result<R> + Send + Sync + 'static,
    ) -> Self {
        self.raw(method.number(), move |call, answer| {
            answer.send(method.response(&handler(method.argument(call.body())?)?)?)
        })
    }

    /// Handles every other method, in place of failing with
    /// [`UnknownMethod`](crate::ErrorKind::UnknownMethod).
    pub fn fallback(
        mut self,
        handler: impl Fn(CallRef<'_>, Answer<'_>) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        self.0.fallback = Some(Arc::new(handler));
        self
    }

    /// Runs the handler of `call`. `outcome` is always set afterwards, also if the handler fails,
    /// panics or gives no answer.
    #[inline(always)]
    pub(super) fn dispatch(
        &self,
        call: CallRef<'_>,
        caller: &Caller,
        sink: &mut impl MessageSink,
        finished_tx: &FinishedSender,
        outcome: &mut Option<HandlerOutcome<CancelFlag>>,
    ) {
        let CallRef { method, deadline, .. } = call;
        let returned = catch_unwind(AssertUnwindSafe(|| {
            let handler = self.0.find(method)?;
            handler(call, Answer { caller, deadline, sink, finished_tx, outcome })
        }));
        if outcome.is_none() {
            *outcome = Some(HandlerOutcome::Finished(match returned {
                Ok(Ok(())) => caller.fail_unanswered(),
                Ok(Err(error)) => caller.fail(&error),
                Err(_) => caller.fail_panicked(),
            }));
        }
    }
}
