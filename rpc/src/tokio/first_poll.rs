//! Polls a handler once with no task, and keeps what a task needs to go on with it.

use std::pin::Pin;
use std::task::{Context, Poll, Waker};

use super::call_task::{CallService, FinishGuard, respond, to_rpc_error};
use crate::error::Result;
use crate::server::Call;

/// A place to pin a handler's future in. It is used again unless the handler has to wait.
pub(super) type FutureBox<F> = Pin<Box<Option<F>>>;

pub(super) enum FirstPoll<S: CallService> {
    Ready(Result<S::Response>),
    Waiting(WaitingCall<S>),
}

/// A call that has to wait, with its clone of the service. Nothing wakes it before it is polled again.
pub(super) enum WaitingCall<S: CallService> {
    ForService(S, Box<Call>),
    ForResponse(S, FutureBox<S::Future>),
}

/// Does the first poll of [`respond`]. It takes `spare_box`, and leaves one there if it can.
#[inline(always)]
pub(super) fn poll_once<S: CallService>(
    mut service: S,
    call: Call,
    spare_box: &mut Option<FutureBox<S::Future>>,
) -> FirstPoll<S> {
    let cx = &mut Context::from_waker(Waker::noop());
    match service.poll_ready(cx) {
        Poll::Ready(Ok(())) => {}
        Poll::Ready(Err(error)) => return FirstPoll::Ready(Err(to_rpc_error(error))),
        Poll::Pending => return FirstPoll::Waiting(WaitingCall::ForService(service, call.into())),
    }
    let mut future = spare_box.take().unwrap_or_else(|| Box::pin(None));
    future.set(Some(service.call(call)));
    let Poll::Ready(response) = future.as_mut().as_pin_mut().expect("just set").poll(cx) else {
        return FirstPoll::Waiting(WaitingCall::ForResponse(service, future));
    };
    future.set(None);
    *spare_box = Some(future);
    FirstPoll::Ready(response.map_err(to_rpc_error))
}

impl<S: CallService> WaitingCall<S> {
    /// Runs the rest of the call, and reports its answer.
    pub(super) async fn finish(self, guard: FinishGuard) {
        let response = async move {
            match self {
                // Boxed, so that this rare case does not make every task larger.
                Self::ForService(service, call) => Box::pin(respond(service, *call)).await,
                Self::ForResponse(_service, mut future) => {
                    let future = future.as_mut().as_pin_mut().expect("set by `poll_once`");
                    future.await.map_err(to_rpc_error)
                }
            }
        };
        guard.finish(response).await;
    }
}
