//! Decides where the handlers of one connection run, so that few calls need a task of their own.
//!
//! On a runtime with one thread nothing could run in parallel anyway. There the connection's task polls
//! each handler once, and spawns a task only if the handler has to wait. With several threads it does so
//! only for [`QuickMethods`], and as a [`WatchedCall`], since any call may still compute for long.

use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Instant;

use tokio::task::{AbortHandle, JoinSet};

use super::call_task::{CallService, FinishGuard, Reporter, respond};
use super::first_poll::{FirstPoll, FutureBox, poll_once};
use super::quick_methods::QuickMethods;
use super::wait::{yield_now, yield_to_runtime};
use super::watchdog::Watchdog;
use super::watched_call::{PolledCall, WatchedCall};
use crate::server::caller::Caller;
use crate::server::reply::send_reply;
use crate::server::scheduler::{Scheduler, Turn};
use crate::server::session::HandlerOutcome;
use crate::server::{Call, CallRef};
use crate::sink::MessageSink;
use crate::trace;

pub(super) type Outcome = HandlerOutcome<AbortHandle>;

pub(super) struct CallRunner<S: CallService> {
    service: S,
    pub(super) tasks: JoinSet<()>,
    pub(super) reporter: Reporter,
    /// `None` on a runtime with one thread.
    pub(super) parallel: Option<Parallel>,
    spare_box: Option<FutureBox<S::Future>>,
    scheduler: Arc<Scheduler>,
}

/// What keeps handlers parallel on a runtime with several threads.
#[derive(Clone)]
pub(super) struct Parallel {
    pub(super) quick_methods: Arc<QuickMethods>,
    pub(super) watchdog: Watchdog,
}

impl<S: CallService> CallRunner<S> {
    /// `watchdog` is `None` on a runtime with one thread.
    pub(super) fn new(
        service: S,
        reporter: Reporter,
        scheduler: Arc<Scheduler>,
        watchdog: Option<Watchdog>,
    ) -> Self {
        let parallel = watchdog
            .map(|watchdog| Parallel { quick_methods: Arc::new(QuickMethods::new()), watchdog });
        Self { service, tasks: JoinSet::new(), reporter, parallel, spare_box: None, scheduler }
    }

    /// Starts a call, and sets `outcome`. A reply that is ready at once may go to `sink`. A call that is
    /// left in `watched` has not started: its real outcome must be recorded before the next message.
    /// Without `watched`, none is left.
    #[inline]
    pub(super) fn start(
        &mut self,
        call: CallRef<'_>,
        caller: &Caller,
        sink: &mut impl MessageSink,
        outcome: &mut Option<Outcome>,
        watched: Option<&mut Option<WatchedCall<S>>>,
    ) {
        let service = self.service.clone();
        let Some(Parallel { quick_methods, watchdog }) = &self.parallel else {
            let run = || self.run_in_place(service, call, caller, sink, outcome);
            if catch_unwind(AssertUnwindSafe(run)).is_err() && outcome.is_none() {
                *outcome = Some(Outcome::Finished(caller.fail_panicked()));
            }
            return;
        };
        let server = &self.reporter.account.server;
        if let Some(watched) = watched
            // A watched call starts after its turn is over.
            && server.options.max_running.is_none()
            && quick_methods.contains(call.method())
            && server.slow_methods.is_unscored(call.method())
            && !trace::is_enabled()
            && watchdog.start()
        {
            *watched = Some(WatchedCall { caller: *caller, service, call: call.into_owned() });
            *outcome = Some(Outcome::Sent);
            return;
        }
        let is_slow = server.slow_methods.contains(call.method());
        let guard = FinishGuard::new(*caller, call.deadline(), &self.reporter);
        *outcome = Some(if is_slow || quick_methods.should_time(call.method()) {
            // With `max_running`, `guard` holds a turn for the whole call.
            let turn = (is_slow && server.options.max_running.is_none())
                .then(|| self.scheduler.extra_turn());
            self.spawn(run_timed(service, call.into_owned(), guard, quick_methods.clone(), turn))
        } else {
            self.spawn(guard.finish(respond(service, call.into_owned())))
        });
    }

    #[inline]
    fn run_in_place(
        &mut self,
        service: S,
        call: CallRef<'_>,
        caller: &Caller,
        sink: &mut impl MessageSink,
        outcome: &mut Option<Outcome>,
    ) {
        let deadline = call.deadline();
        match poll_once(service, call.into_owned(), &mut self.spare_box) {
            // The caller is told of any error, and the handler has ended.
            FirstPoll::Ready(Ok(response)) => drop(send_reply(caller, response, sink, outcome)),
            FirstPoll::Ready(Err(error)) => *outcome = Some(Outcome::Finished(caller.fail(&error))),
            FirstPoll::Waiting(call) => {
                let guard = FinishGuard::new(*caller, deadline, &self.reporter);
                *outcome = Some(self.spawn(call.finish(guard)));
            }
        }
    }

    /// Sets the outcome of a watched call that returned in time. Its reply may go to `sink`.
    #[inline]
    pub(super) fn complete(
        &mut self,
        polled: PolledCall<S>,
        caller: &Caller,
        sink: &mut impl MessageSink,
        outcome: &mut Option<Outcome>,
    ) {
        match polled {
            PolledCall::Replied(response) => drop(send_reply(caller, response, sink, outcome)),
            PolledCall::Finished(finished) => *outcome = Some(Outcome::Finished(*finished)),
            PolledCall::Waiting(call, guard) => *outcome = Some(self.spawn(call.finish(*guard))),
        }
    }

    #[inline(never)]
    fn spawn(&mut self, task: impl Future<Output = ()> + Send + 'static) -> Outcome {
        // Free the tasks that have ended.
        while self.tasks.try_join_next().is_some() {}
        Outcome::Pending(self.tasks.spawn(task))
    }

    /// Returns `Pending`, and schedules the connection's next turn.
    pub(super) fn yield_turn<T>(&self, cx: &mut Context<'_>) -> Poll<T> {
        // After `yield_now` another thread can run the connection, if a call's task keeps this one.
        if self.parallel.is_some() { yield_now(cx) } else { yield_to_runtime(cx) }
    }
}

/// The task of a call whose method is not known to be quick. It records the handler's first poll.
///
/// A slow call holds a `turn` until it starts. So the runtime's queue stays short, and the other slow calls wait
/// where the clients take turns.
async fn run_timed<S: CallService>(
    service: S,
    call: Call,
    guard: FinishGuard,
    quick_methods: Arc<QuickMethods>,
    turn: Option<Turn>,
) {
    if let Some(turn) = turn {
        // The runtime polls for I/O first, so that the connections are read between two slow calls.
        tokio::task::yield_now().await;
        drop(turn);
        // That has woken a connection, which would stay on this thread, behind the handler, unless another
        // task is woken after it.
        tokio::spawn(async {});
    }
    let method = call.method();
    let account = call.origin.account.clone();
    let mut response = pin!(respond(service, call));
    let mut start = Some(Instant::now());
    let timed = poll_fn(|cx| {
        let polled = response.as_mut().poll(cx);
        if let Some(start) = start.take() {
            let time = start.elapsed();
            quick_methods.record(method, polled.is_ready().then_some(time));
            account.server.slow_methods.record(method, time);
        }
        polled
    });
    guard.finish(timed).await;
}
