//! Drives a connection on a runtime with several threads, where no handler may hold up the others.
//!
//! The driving task leaves the [`ConnDriver`] with the watchdog while it polls a handler. If that takes
//! too long, a new task takes the connection over, and the old one becomes the task of that call.
//!
//! Invariant: a call whose task lost the connection is recorded as pending before the next turn.

use std::future::poll_fn;
use std::panic::resume_unwind;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Instant;

use tokio::task::JoinSet;

use super::call_runner::Parallel;
use super::call_task::CallService;
use super::conn_driver::ConnDriver;
use super::quick_methods::QuickMethods;
use super::watchdog::Deposit;
use super::watched_call::{CallPoller, PolledCall};
use crate::server::caller::Caller;
use crate::server::session::NextStep;

/// A connection that is to end, and how.
pub(super) type Ended<S> = (Box<ConnDriver<S>>, NextStep);

/// A connection, and the call that its task is polling.
type Deposited<S> = (Box<ConnDriver<S>>, Caller);

/// Drives the connection until it is to end. The tasks that have lost it stay in `tasks`.
pub(super) async fn supervise<S: CallService>(
    mut driver: Box<ConnDriver<S>>,
    parallel: Parallel,
    tasks: &mut JoinSet<Option<Ended<S>>>,
) -> Ended<S> {
    loop {
        let (deposit, mut overdue_rx) = parallel.watchdog.new_deposit();
        let task = tasks.spawn(drive(driver, deposit, parallel.quick_methods.clone()));
        let event = poll_fn(|cx| {
            while let Poll::Ready(Some(joined)) = tasks.poll_join_next(cx) {
                match joined {
                    Ok(Some(ended)) => return Poll::Ready(Event::Ended(ended)),
                    Err(error) if error.id() == task.id() && error.is_panic() => {
                        // If the task has lost the connection, the panic is its handler's.
                        return match overdue_rx.try_recv() {
                            Ok(deposited) => Poll::Ready(Event::Overdue(deposited)),
                            Err(_) => resume_unwind(error.into_panic()),
                        };
                    }
                    Ok(None) | Err(_) => {}
                }
            }
            if overdue_rx.is_terminated() {
                return Poll::Pending;
            }
            // The sender is dropped with the task, whose end wakes this one.
            let overdue = ready!(Pin::new(&mut overdue_rx).poll(cx));
            overdue.map_or(Poll::Pending, |deposited| Poll::Ready(Event::Overdue(deposited)))
        });
        match event.await {
            Event::Ended(ended) => return ended,
            Event::Overdue((overdue, caller)) => {
                driver = overdue;
                driver.record_pending(caller, task);
            }
        }
    }
}

enum Event<S: CallService> {
    Ended(Ended<S>),
    Overdue(Deposited<S>),
}

/// The task that drives the connection. If it loses the connection, it finishes its call and returns `None`.
async fn drive<S: CallService>(
    driver: Box<ConnDriver<S>>,
    deposit: Deposit<Deposited<S>>,
    quick_methods: Arc<QuickMethods>,
) -> Option<Ended<S>> {
    let mut poller = CallPoller::new(quick_methods, driver.runner.reporter.clone());
    let mut held = Some(driver);
    match poll_fn(|cx| turn_with_calls(cx, &mut held, &deposit, &mut poller)).await {
        Ok(last_step) => held.map(|driver| (driver, last_step)),
        Err((polled, caller)) => {
            poller.finish(polled, caller).await;
            None
        }
    }
}

/// Takes a turn, and polls its watched calls. It fails with the call during which the connection was lost.
fn turn_with_calls<S: CallService>(
    cx: &mut Context<'_>,
    held: &mut Option<Box<ConnDriver<S>>>,
    deposit: &Deposit<Deposited<S>>,
    poller: &mut CallPoller<S>,
) -> Poll<Result<NextStep, (PolledCall<S>, Caller)>> {
    let mut driver = held.take().expect("put back unless the connection is lost");
    driver.begin_turn(cx);
    let mut last_time = None;
    loop {
        let mut watched = None;
        let step = driver.continue_turn(cx, &mut watched);
        let Some(call) = watched else {
            *held = Some(driver);
            return step.map(Ok);
        };
        let caller = call.caller;
        deposit.put((driver, caller));
        let polled = poller.poll(call, last_time.get_or_insert_with(Instant::now));
        let Some((returned, _)) = deposit.take() else { return Poll::Ready(Err((polled, caller))) };
        driver = returned;
        driver.complete_call(polled, caller);
    }
}
