//! A call that has a task of its own.
//! Invariant: every such call reports to the session exactly once, however it ends.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Wake, Waker};
use std::time::Instant;

use tokio::sync::mpsc;
use tokio::task::AbortHandle;
use tower_service::Service;
use tracing::{Instrument, Span};

use crate::error::{BoxError, Error, Result};
use crate::outgoing::{Body, Response};
use crate::server::Call;
use crate::server::caller::{Caller, FinishedCall};
use crate::server::load::{Account, Charge};
use crate::server::session::Cancel;
use crate::trace;

/// The bounds that [`Server::serve`](super::Server::serve) puts on a service, under one name.
pub(super) trait CallService:
    Service<Call, Response = Response<Self::Body>, Error: Into<BoxError>, Future: Send>
    + Clone
    + Send
    + 'static
{
    type Body: Body + 'static;
}

impl<S, B> CallService for S
where
    S: Service<Call, Response = Response<B>, Error: Into<BoxError>, Future: Send>,
    S: Clone + Send + 'static,
    B: Body + 'static,
{
    type Body = B;
}

impl Cancel for AbortHandle {
    fn cancel(self) {
        self.abort();
    }
}

/// What reaches a connection's driver from other tasks. Any event wakes it, whichever task it is in by then.
pub(super) enum ConnEvent {
    Finished(FinishedCall),
    /// The session's waker was woken.
    Wake,
}

/// Tells one connection of the ends of its calls.
#[derive(Clone)]
pub(super) struct Reporter {
    pub(super) events: mpsc::UnboundedSender<ConnEvent>,
    pub(super) account: Arc<Account>,
}

impl Reporter {
    pub(super) fn report(&self, finished: FinishedCall) {
        // If the connection has ended, nobody wants the answer.
        let _ = self.events.send(ConnEvent::Finished(finished));
    }
}

/// A waker that sends [`ConnEvent::Wake`].
pub(super) fn waker_for(events: mpsc::UnboundedSender<ConnEvent>) -> Waker {
    struct SendWake(mpsc::UnboundedSender<ConnEvent>);

    impl Wake for SendWake {
        fn wake(self: Arc<Self>) {
            // This fails only if the connection has ended.
            let _ = self.0.send(ConnEvent::Wake);
        }
    }

    Arc::new(SendWake(events)).into()
}

/// Reports the end of a call when it is dropped. A call that ends with no `answer` has panicked or was
/// aborted. Both are reported as a panic, since the session discards a cancelled call's answer.
pub(super) struct FinishGuard {
    caller: Caller,
    deadline: Option<Instant>,
    answer: Option<FinishedCall>,
    events: mpsc::UnboundedSender<ConnEvent>,
    /// `None` once the call has ended, or if it has streams.
    charge: Option<Charge>,
    span: Span,
}

impl FinishGuard {
    pub(super) fn new(caller: Caller, deadline: Option<Instant>, reporter: &Reporter) -> Self {
        let charge = reporter.account.charge(&caller);
        let events = reporter.events.clone();
        Self { caller, deadline, answer: None, events, charge, span: trace::current_span() }
    }

    /// Waits for `response` until the call's deadline, and reports the answer.
    pub(super) async fn finish<B: Body>(
        mut self,
        response: impl Future<Output = Result<Response<B>>>,
    ) {
        let response = response.instrument(self.span.clone());
        let outcome = match self.deadline {
            Some(at) => {
                tokio::time::timeout(at.saturating_duration_since(Instant::now()), response)
                    .await
                    .unwrap_or_else(|_| Err(Error::deadline()))
            }
            None => response.await,
        };
        self.answer = Some(self.span.in_scope(|| self.caller.answer(outcome)));
    }
}

impl Drop for FinishGuard {
    fn drop(&mut self) {
        let answer = self.answer.take().unwrap_or_else(|| {
            // Only a panic is worth recording in the span.
            let _span = std::thread::panicking().then(|| self.span.enter());
            self.caller.fail_panicked()
        });
        // First, so that the room is there for the client's next call.
        self.charge = None;
        // If the connection has ended, nobody wants the answer.
        let _ = self.events.send(ConnEvent::Finished(answer));
    }
}

/// Waits until `service` is ready, and calls it.
#[allow(clippy::manual_async_fn, reason = "an `async fn` would hold two copies of `call`")]
pub(super) fn respond<S: CallService>(
    mut service: S,
    call: Call,
) -> impl Future<Output = Result<S::Response>> {
    async move {
        poll_fn(|cx| service.poll_ready(cx)).await.map_err(to_rpc_error)?;
        service.call(call).await.map_err(to_rpc_error)
    }
}

pub(super) fn to_rpc_error(error: impl Into<BoxError>) -> Error {
    Error::from_boxed(error.into(), Error::new)
}
