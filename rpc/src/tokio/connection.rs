//! One connection of the async server, from its first turn to its close.

use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;
use std::time::Duration;

use tokio::task::JoinSet;

use super::call_task::CallService;
use super::conn_driver::ConnDriver;
use super::shutdown::{ShutdownReceiver, wait_for_shutdown};
use super::takeover::supervise;
use super::wait::{WakeTimer, now};
use crate::error::Result;
use crate::server::session::NextStep;

/// The least time that a close waits for the last replies to be acknowledged, even if the grace time is
/// over. It allows for one retransmission.
const MIN_CLOSE_TIMEOUT: Duration = Duration::from_millis(500);

/// The task of one connection. It fails only if a shutdown could not finish or deliver its calls.
pub(super) async fn serve_connection(
    mut driver: Box<ConnDriver<impl CallService>>,
    shutdown_rx: ShutdownReceiver,
) -> Result<()> {
    let server = driver.runner.reporter.account.server.clone();
    let options = &server.options;
    let mut former_drivers = JoinSet::new();
    let (mut driver, last_step) = match driver.runner.parallel.clone() {
        Some(parallel) => supervise(driver, parallel, &mut former_drivers).await,
        None => {
            let turns = poll_fn(|cx| {
                driver.begin_turn(cx);
                // With one thread no call is watched.
                driver.continue_turn(cx, &mut None)
            });
            let last_step = turns.await;
            (driver, last_step)
        }
    };

    driver.run_last_calls();
    let conn_to_close = if last_step == NextStep::Close { driver.conn.take() } else { None };
    let shutdown = driver.shutdown;
    let call_tasks = driver.into_tasks();
    if last_step == NextStep::GraceExpired {
        return Err(options.grace_expired_error());
    }
    let have_calls_finished = join_calls(call_tasks, shutdown_rx.clone()).await
        && join_calls(former_drivers, shutdown_rx).await;
    if !have_calls_finished {
        return Err(options.grace_expired_error());
    }
    let (Some(conn), Some(shutdown)) = (conn_to_close, shutdown) else { return Ok(()) };
    let grace_left =
        shutdown.grace_end.map_or(Duration::MAX, |end| end.saturating_duration_since(now()));
    match conn.close_timeout(grace_left.max(MIN_CLOSE_TIMEOUT)).await {
        Err(error) if error.kind() == ringway::ErrorKind::Undelivered => Err(error.into()),
        _ => Ok(()),
    }
}

/// Waits for the tasks that outlive their connection, which run one-way calls. Returns false if the
/// grace time of a shutdown ends first.
async fn join_calls<T: 'static>(mut tasks: JoinSet<T>, shutdown_rx: ShutdownReceiver) -> bool {
    let mut grace_expiry = pin!(async {
        let shutdown = wait_for_shutdown(shutdown_rx).await;
        let mut timer = WakeTimer::default();
        poll_fn(|cx| timer.poll(cx, shutdown.grace_end)).await;
    });
    poll_fn(|cx| {
        while let Poll::Ready(task) = tasks.poll_join_next(cx) {
            if task.is_none() {
                return Poll::Ready(true);
            }
        }
        grace_expiry.as_mut().poll(cx).map(|()| false)
    })
    .await
}
