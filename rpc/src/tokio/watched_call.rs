//! Polls a handler while its connection is left with the watchdog.
//!
//! Invariant: all of the application's code that a first poll needs runs here, the writing of a reply's
//! body included, so none of it can hold the connection up.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Instant;

use super::call_task::{CallService, FinishGuard, Reporter};
use super::first_poll::{FirstPoll, FutureBox, WaitingCall, poll_once};
use super::quick_methods::QuickMethods;
use crate::error::Result;
use crate::outgoing::{Body, Response};
use crate::server::Call;
use crate::server::caller::{Caller, FinishedCall};

/// A call that has been read, and whose handler is yet to be polled.
pub(super) struct WatchedCall<S> {
    pub(super) caller: Caller,
    pub(super) service: S,
    pub(super) call: Call,
}

/// A [`WatchedCall`] after its first poll. The rarer cases are boxed to keep the usual one small.
pub(super) enum PolledCall<S: CallService> {
    /// The reply's body is a vector, as a router's is, so it can be copied into the connection.
    Replied(Response),
    Finished(Box<FinishedCall>),
    Waiting(WaitingCall<S>, Box<FinishGuard>),
}

/// What one task needs to poll watched calls. It stays with the task if that loses the connection.
pub(super) struct CallPoller<S: CallService> {
    quick_methods: Arc<QuickMethods>,
    reporter: Reporter,
    spare_box: Option<FutureBox<S::Future>>,
}

impl<S: CallService> CallPoller<S> {
    pub(super) fn new(quick_methods: Arc<QuickMethods>, reporter: Reporter) -> Self {
        Self { quick_methods, reporter, spare_box: None }
    }

    /// Polls the handler once, and records the time from `last_time` on, which it then moves to now.
    /// That spares a call one of two readings of the clock.
    #[inline(always)]
    pub(super) fn poll(
        &mut self,
        watched: WatchedCall<S>,
        last_time: &mut Instant,
    ) -> PolledCall<S> {
        let WatchedCall { caller, service, call } = watched;
        let method = call.method();
        let deadline = call.deadline();
        let run = || match poll_once(service, call, &mut self.spare_box) {
            FirstPoll::Ready(response) => take_response(caller, response),
            FirstPoll::Waiting(call) => {
                let guard = FinishGuard::new(caller, deadline, &self.reporter);
                PolledCall::Waiting(call, guard.into())
            }
        };
        let polled = catch_unwind(AssertUnwindSafe(run))
            .unwrap_or_else(|_| PolledCall::Finished(caller.fail_panicked().into()));
        let start = std::mem::replace(last_time, Instant::now());
        let has_answered = !matches!(polled, PolledCall::Waiting(..));
        self.quick_methods.record(method, has_answered.then(|| *last_time - start));
        polled
    }

    /// Runs the rest of a call during which the task has lost the connection, and reports its answer.
    pub(super) async fn finish(self, polled: PolledCall<S>, caller: Caller) {
        let finished = match polled {
            PolledCall::Replied(response) => caller.answer(Ok(response)),
            PolledCall::Finished(finished) => *finished,
            PolledCall::Waiting(call, guard) => return call.finish(*guard).await,
        };
        self.reporter.report(finished);
    }
}

/// Keeps a response whose body is a vector. Any other body is written to the heap now.
#[inline]
fn take_response<S: CallService>(
    caller: Caller,
    mut response: Result<Response<impl Body + 'static>>,
) -> PolledCall<S> {
    if let Ok(Response { body, attachment, metadata }) = &mut response
        && let Some(body) = (body as &mut dyn Any).downcast_mut::<Vec<u8>>()
    {
        return PolledCall::Replied(Response {
            body: std::mem::take(body),
            attachment: attachment.take(),
            metadata: std::mem::take(metadata),
        });
    }
    PolledCall::Finished(caller.answer(response).into())
}
