//! Decides where the handlers of one connection run, so that few calls need a task of their own.
//!
//! On a runtime with one thread nothing could run in parallel anyway. There the connection's task polls
//! each handler once, and spawns a task only if the handler has to wait. With several threads no handler
//! runs in the connection's task, since any call may compute for long. They go through a [`CallQueue`].

use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::task::{Context, Poll, Waker};
use std::time::Instant;

use tokio::runtime::{Handle, RuntimeFlavor};
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;

use super::call_queue::{CallQueue, QueuedCall};
use super::call_task::{CallService, CancelHandle, FinishGuard, respond, to_rpc_error};
use super::wait::{yield_now, yield_to_runtime};
use crate::error::Result;
use crate::server::caller::{Caller, FinishedCall};
use crate::server::reply::send_reply;
use crate::server::session::HandlerOutcome;
use crate::server::{Call, CallRef};
use crate::sink::MessageSink;

type Outcome = HandlerOutcome<CancelHandle>;

pub(super) struct CallRunner<S: CallService> {
    service: S,
    tasks: JoinSet<()>,
    finished_tx: mpsc::UnboundedSender<FinishedCall>,
    /// `None` on a runtime with one thread.
    queue: Option<CallQueue<S>>,
    /// An empty place to pin a handler's future in. It is used again unless the handler has to wait.
    spare_box: Option<Pin<Box<Option<S::Future>>>>,
    has_started_call_in_turn: bool,
}

impl<S: CallService> CallRunner<S> {
    pub(super) fn new(service: S, finished_tx: mpsc::UnboundedSender<FinishedCall>) -> Self {
        let has_one_thread = Handle::current().runtime_flavor() == RuntimeFlavor::CurrentThread;
        Self {
            service,
            tasks: JoinSet::new(),
            finished_tx,
            queue: (!has_one_thread).then(CallQueue::new),
            spare_box: None,
            has_started_call_in_turn: false,
        }
    }

    /// Is ready when the calls of the last turn have been started, so that the next turn may begin.
    pub(super) fn poll_begin_turn(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        self.has_started_call_in_turn = false;
        let Some(queue) = &mut self.queue else { return Poll::Ready(()) };
        if queue.check_started(&mut self.tasks) { Poll::Ready(()) } else { yield_now(cx) }
    }

    /// Starts a call, and sets `outcome`. A reply that is ready at once may go to `sink`.
    #[inline]
    pub(super) fn start(
        &mut self,
        call: CallRef<'_>,
        caller: &Caller,
        sink: &mut impl MessageSink,
        outcome: &mut Option<Outcome>,
    ) {
        let service = self.service.clone();
        let is_first = !std::mem::replace(&mut self.has_started_call_in_turn, true);
        if self.queue.is_some() {
            *outcome = Some(self.queue_or_spawn(service, call.into_owned(), caller, is_first));
            return;
        }
        let run = AssertUnwindSafe(|| self.run_in_place(service, call, caller, sink, outcome));
        if catch_unwind(run).is_err() && outcome.is_none() {
            *outcome = Some(Outcome::Finished(caller.fail_panicked()));
        }
    }

    /// The first call of a turn gets its own task, since it is often the only one.
    fn queue_or_spawn(
        &mut self,
        service: S,
        call: Call,
        caller: &Caller,
        is_first: bool,
    ) -> Outcome {
        let deadline = call.deadline();
        if let Some(queue) = &mut self.queue
            && queue.admit()
            && !is_first
        {
            let guard = FinishGuard::new(*caller, deadline, self.finished_tx.clone());
            let (cancel_tx, cancel_rx) = oneshot::channel();
            queue.push(QueuedCall { service, call, guard, cancel_rx });
            return Outcome::Pending(CancelHandle::Signal(cancel_tx));
        }
        self.spawn(respond(service, call), caller, deadline)
    }

    #[inline]
    fn run_in_place(
        &mut self,
        mut service: S,
        call: CallRef<'_>,
        caller: &Caller,
        sink: &mut impl MessageSink,
        outcome: &mut Option<Outcome>,
    ) {
        let deadline = call.deadline();
        // Whatever is pending is polled again by its task, with that task's waker.
        let cx = &mut Context::from_waker(Waker::noop());
        let response = match service.poll_ready(cx) {
            Poll::Ready(Ok(())) => {
                let mut place = self.spare_box.take().unwrap_or_else(|| Box::pin(None));
                place.set(Some(service.call(call.into_owned())));
                let future = place.as_mut().as_pin_mut().expect("just set");
                let Poll::Ready(response) = future.poll(cx) else {
                    let rest = async move {
                        // The service lives as long as its call, as in `respond`.
                        let _service = service;
                        place.as_mut().as_pin_mut().expect("set above").await.map_err(to_rpc_error)
                    };
                    *outcome = Some(self.spawn(rest, caller, deadline));
                    return;
                };
                place.set(None);
                self.spare_box = Some(place);
                response
            }
            Poll::Ready(Err(error)) => Err(error),
            Poll::Pending => {
                *outcome = Some(self.spawn(respond(service, call.into_owned()), caller, deadline));
                return;
            }
        };
        match response {
            // The caller is told of any error, and the handler has ended.
            Ok(response) => drop(send_reply(caller, response, sink, outcome)),
            Err(error) => *outcome = Some(Outcome::Finished(caller.fail(&to_rpc_error(error)))),
        }
    }

    #[inline(never)]
    fn spawn(
        &mut self,
        response: impl Future<Output = Result<S::Response>> + Send + 'static,
        caller: &Caller,
        deadline: Option<Instant>,
    ) -> Outcome {
        // Free the tasks that have ended.
        while self.tasks.try_join_next().is_some() {}
        let guard = FinishGuard::new(*caller, deadline, self.finished_tx.clone());
        Outcome::Pending(CancelHandle::Task(self.tasks.spawn(guard.finish(response))))
    }

    /// Returns `Pending`, and schedules the next turn.
    pub(super) fn yield_turn<T>(&self, cx: &mut Context<'_>) -> Poll<T> {
        // After `yield_now` another thread can take the task over, if a handler keeps this one.
        if self.queue.is_some() { yield_now(cx) } else { yield_to_runtime(cx) }
    }

    /// Spawns the task for the calls that the turn has queued. Call it however the turn has ended.
    pub(super) fn end_turn(&mut self, cx: &mut Context<'_>) {
        if let Some(queue) = &mut self.queue
            && queue.spawn_shared(&mut self.tasks)
        {
            // `poll_begin_turn` must look after them, even if the connection has nothing to do.
            cx.waker().wake_by_ref();
        }
    }

    /// Waits until every call has been started, and returns the tasks of those that may not have ended.
    pub(super) async fn into_tasks(mut self) -> JoinSet<()> {
        poll_fn(|cx| self.poll_begin_turn(cx)).await;
        self.tasks
    }
}
