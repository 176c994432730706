//! One turn of the publisher's thread for a subscriber that is behind: sending from its queue, and evicting it.

use std::time::{Duration, Instant};

use ringway::{Backend, Connection, Error, ErrorKind, Interest};

use super::flow::Backlog;
use super::options::PublisherOptions;
use super::subscription::Subscription;
use crate::deadline::earlier;
use crate::record::evicted_record;

/// The most samples in one turn, which holds the lock. It is about a lossy subscriber's window of small
/// samples.
const SAMPLES_PER_TURN: usize = 1024;

/// How soon a send is tried again that lacked memory which other connections hold, or a file descriptor.
const SHORTAGE_RETRY: Duration = Duration::from_millis(10);

/// What the thread does with the connection after a turn.
pub(super) enum Next {
    /// The queue is empty.
    CaughtUp,
    /// Take another turn when the connection has one of these events, or at this time.
    Wait(Interest, Option<Instant>),
    /// End the subscription, for this error.
    End(Error),
}

pub(super) fn take_turn(
    subscription: &mut Subscription,
    conn: &mut Connection,
    options: &PublisherOptions,
) -> Next {
    if let Err(error) = subscription.flow.read_reports(conn) {
        return Next::End(error);
    }
    if subscription.eviction.is_some() {
        return tell_eviction(subscription, conn);
    }
    let next = send_queued(subscription, conn);
    // The subscriber is waiting for these. The next call meets any error again.
    let _ = conn.flush();
    let (interest, retry_at) = match next {
        Next::Wait(interest, retry_at) => (interest, retry_at),
        Next::End(error) if is_unsendable(&error) => {
            subscription.evict(format!("a sample cannot be sent to it: {error}"));
            return tell_eviction(subscription, conn);
        }
        next => return next,
    };
    subscription.flow.announce_backlog(conn);
    subscription.shrink_allowance();
    let limit = options.evict_after;
    let evict_at = limit.and_then(|limit| subscription.behind_since?.checked_add(limit));
    if let (Some(limit), Some(evict_at)) = (limit, evict_at)
        && evict_at <= Instant::now()
    {
        subscription.evict(format!("it kept samples waiting for {limit:?}"));
        return tell_eviction(subscription, conn);
    }
    Next::Wait(interest, earlier(retry_at, evict_at))
}

fn send_queued(subscription: &mut Subscription, conn: &mut Connection) -> Next {
    let Subscription { queue, flow, .. } = subscription;
    let mut sent = 0;
    while let Some((stored, missed)) = queue.front() {
        if !flow.is_window_open() {
            return Next::Wait(Interest::READABLE, None);
        }
        if sent == SAMPLES_PER_TURN {
            return wait_for_room();
        }
        let backlog = Backlog { missed, has_more: queue.len() > 1 };
        let sample = stored.as_outgoing();
        let mut outcome = flow.send(conn, sample, backlog, None);
        if outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::LockedMemory) {
            flow.has_lacked_locked_memory = true;
            // A send with a timeout tells a shortage that may pass, as `TimedOut`, from one that cannot. The
            // transport also gives up on a shortage once in each linger time, so one more failure is needed
            // to be sure.
            outcome = flow.send(conn, sample, backlog, Some(Duration::ZERO));
            outcome = outcome.or_else(|_| flow.send(conn, sample, backlog, Some(Duration::ZERO)));
        }
        if let Err(error) = outcome {
            return match error.kind() {
                ErrorKind::Full => wait_for_room(),
                ErrorKind::TimedOut | ErrorKind::PoolExhausted | ErrorKind::ResourceLimit => {
                    Next::Wait(Interest::READABLE, Some(Instant::now() + SHORTAGE_RETRY))
                }
                _ => Next::End(error),
            };
        }
        queue.pop();
        sent += 1;
    }
    subscription.handle_caught_up();
    Next::CaughtUp
}

fn wait_for_room() -> Next {
    Next::Wait(Interest::READABLE | Interest::WRITABLE, None)
}

/// Whether the connection works, but will never take this sample.
fn is_unsendable(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::TooLarge | ErrorKind::LockedMemory)
}

/// On TCP the reason of an abort is lost behind messages that the subscriber is not reading. So there it goes
/// in a record, and the connection stays until the subscriber has left. Elsewhere an abort frees the
/// subscriber's buffers at once.
fn tell_eviction(subscription: &mut Subscription, conn: &mut Connection) -> Next {
    let reason = subscription.eviction.as_deref().unwrap_or_default();
    if conn.info().backend == Backend::Tcp {
        match conn.try_send(&evicted_record(reason)).and_then(|()| conn.finish()) {
            Err(error) if error.kind() == ErrorKind::Full => return wait_for_room(),
            Ok(()) => return Next::Wait(Interest::READABLE, None),
            // An earlier turn has sent the record and finished.
            Err(error) if error.kind() == ErrorKind::Closed => {
                return Next::Wait(Interest::READABLE, None);
            }
            Err(_) => {}
        }
    }
    Next::End(Error::new(ErrorKind::Evicted, reason))
}
