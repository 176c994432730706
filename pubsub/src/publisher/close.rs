//! Closing a publisher: waiting until its thread has passed every backlog to the transport.

use std::time::{Duration, Instant};

use ringway::{Error, ErrorKind, Result};

use super::shared::Shared;
use super::table::{Phase, Table};
use super::wakers::thread_waker;
use crate::deadline::time_until;

/// How long a close waits for lossless subscribers that make no progress: the default of `Config::linger`.
const LOSSLESS_LINGER: Duration = Duration::from_secs(10);

/// How long a close waits for lossy subscribers in all. Most need no wait, since their backlog fits in the
/// connection.
pub(super) const LOSSY_LINGER: Duration = Duration::from_secs(1);

/// `phase` is `Closing` or `Aborting`.
pub(super) fn close(shared: &Shared, phase: Phase) -> Result<()> {
    shared.fork_guard.check()?;
    let mut table = shared.lock();
    if table.phase != Phase::Open {
        return Ok(());
    }
    table.begin_close(if std::thread::panicking() { Phase::Aborting } else { phase });
    let start = Instant::now();
    let mut last_progress = (progress(&table), start);
    loop {
        if progress(&table) != last_progress.0 {
            last_progress = (progress(&table), Instant::now());
        }
        let lossless = table.subscriptions.iter().find(|each| each.has_lossless_backlog());
        let has_backlog = table.subscriptions.iter().any(|each| !each.queue.is_empty());
        let timeout = match lossless {
            _ if table.is_listening => Duration::MAX,
            Some(_) => time_until(last_progress.1 + LOSSLESS_LINGER),
            None if has_backlog => time_until(start + LOSSY_LINGER),
            None => Duration::ZERO,
        };
        if timeout.is_zero() {
            let Some(subscriber) = lossless.map(|each| each.status()) else { return Ok(()) };
            let text = format!(
                "{subscriber} is {} samples behind, and has received none for {LOSSLESS_LINGER:?}",
                subscriber.lag
            );
            return Err(Error::new(ErrorKind::Undelivered, text));
        }
        table.waiter = Some(thread_waker());
        drop(table);
        std::thread::park_timeout(timeout);
        table = shared.lock();
    }
}

/// Numbers of which one changes whenever a lossless subscriber with a backlog takes a sample.
fn progress(table: &Table) -> (usize, u64) {
    let behind = table.subscriptions.iter().filter(|each| each.has_lossless_backlog());
    behind.fold((0, 0), |(queued, received), each| {
        // A subscriber cannot keep the close waiting by reporting more than it was sent.
        (queued + each.queue.len(), received + each.flow.report.received.min(each.matched))
    })
}
