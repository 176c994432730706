//! A call that has a task of its own.
//! Invariant: every such call reports to the session exactly once, however it ends.

use std::future::poll_fn;
use std::time::Instant;

use tokio::sync::mpsc;
use tokio::task::AbortHandle;
use tower_service::Service;

use crate::error::{Error, Result};
use crate::outgoing::{Body, Response};
use crate::server::Call;
use crate::server::caller::{Caller, FinishedCall};
use crate::server::session::Cancel;

pub(super) type BoxError = Box<dyn std::error::Error + Send + Sync>;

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

/// Reports the end of a call when it is dropped. A call that ends with no `answer` has panicked or was
/// aborted. Both are reported as a panic, since the session discards a cancelled call's answer.
pub(super) struct FinishGuard {
    caller: Caller,
    deadline: Option<Instant>,
    answer: Option<FinishedCall>,
    finished_tx: mpsc::UnboundedSender<FinishedCall>,
}

impl FinishGuard {
    pub(super) fn new(
        caller: Caller,
        deadline: Option<Instant>,
        finished_tx: &mpsc::UnboundedSender<FinishedCall>,
    ) -> Self {
        Self { caller, deadline, answer: None, finished_tx: finished_tx.clone() }
    }

    /// Waits for `response` until the call's deadline, and reports the answer.
    pub(super) async fn finish<B: Body>(
        mut self,
        response: impl Future<Output = Result<Response<B>>>,
    ) {
        let outcome = match self.deadline {
            Some(at) => {
                tokio::time::timeout(at.saturating_duration_since(Instant::now()), response)
                    .await
                    .unwrap_or_else(|_| Err(Error::deadline()))
            }
            None => response.await,
        };
        self.answer = Some(self.caller.answer(outcome));
    }
}

impl Drop for FinishGuard {
    fn drop(&mut self) {
        let answer = self.answer.take().unwrap_or_else(|| self.caller.fail_panicked());
        // If the connection has ended, nobody wants the answer.
        let _ = self.finished_tx.send(answer);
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

/// Unboxes an [`Error`] that middleware has boxed. Any other error becomes an application's, with code 0.
pub(super) fn to_rpc_error(error: impl Into<BoxError>) -> Error {
    error.into().downcast().map_or_else(|other| Error::application(0, other), |ours| *ours)
}
