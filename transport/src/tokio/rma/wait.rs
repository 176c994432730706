//! How a task waits on an endpoint.

use crate::error::{ErrorKind, Result};
use crate::rma::shared::Shared;

/// Repeats `attempt` after each change of the endpoint, until it returns a value or an error. It spends the
/// task's cooperative budget.
pub(super) async fn until<T>(
    shared: &Shared,
    mut attempt: impl FnMut() -> Result<Option<T>>,
) -> Result<T> {
    tokio::task::coop::consume_budget().await;
    // In a forked child a lock of `tasks` may be held for ever.
    shared.fork_generation.check()?;
    loop {
        // It is made first, so that it sees a change that comes after the attempt.
        let changed = shared.tasks.notified();
        if let Some(value) = attempt()? {
            return Ok(value);
        }
        changed.await;
    }
}

/// `None` in place of the error `Full`.
pub(super) fn unless_full<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::Full => Ok(None),
        result => result.map(Some),
    }
}
