//! An end in a reactor's callbacks. It has no halves, so it ends both directions at once.

use std::sync::{Arc, Barrier, mpsc};
use std::time::{Duration, Instant};

use ringway::reactor::{Context, Event, Placement, Reactor};
use ringway::{Connection, ErrorKind, Result};

use super::end::{BACKOFF, Receiving, Sending, report, try_send_by};
use super::plan::{EndPlan, Ending, Style};
use super::report::{Outcome, Report};

/// Messages that one callback sends.
const TURN: usize = 16;
/// Small, so that the queue's limit is reached too.
const QUEUE_LIMIT: usize = 8;

struct ReactorEnd {
    output: Sending,
    input: Receiving,
    /// How many messages to wait for before closing.
    awaited: u64,
    /// `Context::send` stops reading while its queue waits, so only one of the two ends may use it.
    may_queue: bool,
    /// A send was refused, and `Writable` or the timer is to come.
    is_waiting: bool,
    start: Arc<Barrier>,
    reports: mpsc::Sender<Report>,
}

pub(super) fn run(
    conn: Connection,
    output: Sending,
    mut input: Receiving,
    peer: &EndPlan,
    start: Arc<Barrier>,
) -> Report {
    let (reports, report) = mpsc::channel();
    // A reactor's connection cannot drop only its receiver, so it reads until it closes.
    let awaited = input.quota.min(peer.sends);
    input.quota = u64::MAX;
    let may_queue = peer.style != Style::Reactor;
    let state = ReactorEnd { output, input, awaited, may_queue, is_waiting: false, start, reports };
    let builder = Reactor::builder().cores([rustix::thread::sched_getcpu()]);
    let reactor = builder.queue_limit(QUEUE_LIMIT).start(handle).unwrap();
    reactor.adopt(conn, Placement::Spread, state).map_err(ringway::Error::from).unwrap();
    let report = report.recv().unwrap();
    reactor.shutdown(Duration::ZERO).unwrap();
    report
}

fn handle(conn: &mut Context<'_, ReactorEnd>, state: &mut ReactorEnd, event: Event<'_>) {
    match event {
        Event::Established => {
            state.start.wait();
            conn.keep_open();
        }
        Event::Message(message) if state.input.rng.bool() => state.input.keep(message.into_owned()),
        Event::Message(message) => state.input.traffic.check(&message),
        Event::Finished => state.input.outcome = Some(Outcome::Done),
        Event::Writable | Event::Timer => state.is_waiting = false,
        Event::Closed(result) => return state.conclude(result),
        _ => return,
    }
    if !state.is_waiting {
        state.send(conn);
    }
    match state.output.outcome {
        // Reading goes on up to the loss, which `Closed` then reports.
        Some(Outcome::PeerLost) | None => {}
        Some(_) if state.output.ending == Ending::Abort => conn.abort(),
        Some(_) if state.input.traffic.done >= state.awaited => conn.close(),
        Some(_) => {}
    }
}

impl ReactorEnd {
    fn send(&mut self, conn: &mut Context<'_, Self>) {
        let output = &mut self.output;
        let mut pause = Duration::ZERO;
        for _ in 0..TURN {
            let Some(message) = output.upcoming() else { return };
            let sent = match output.rng.u8(..8) {
                5.. if self.may_queue => conn.send(message),
                path => try_send_by!(path % 5, conn, conn.pool().unwrap(), message),
            };
            match sent {
                Ok(()) => output.traffic.advance(message.len()),
                Err(error) if error.kind() == ErrorKind::Full => {
                    self.is_waiting = true;
                    return;
                }
                Err(error) => {
                    let is_shortage = output.record_failure(&error);
                    if is_shortage {
                        pause = BACKOFF;
                        break;
                    }
                }
            }
        }
        self.is_waiting = true;
        conn.set_timer(Some(Instant::now() + pause));
    }

    fn conclude(&mut self, result: Result<()>) {
        let closing = Outcome::of(result);
        // The reactor closes by itself once the peer neither sends nor receives.
        let (sending, receiving) = match closing {
            Outcome::Done | Outcome::Undelivered => (Outcome::Closed, Outcome::Skipped),
            failure => (failure, failure),
        };
        if self.output.upcoming().is_some() {
            self.output.outcome = Some(sending);
        }
        let has_all = self.input.traffic.done >= self.awaited;
        assert!(
            has_all || self.input.outcome.is_some() || receiving != Outcome::Skipped,
            "it closed early"
        );
        self.input.outcome.get_or_insert(if has_all { Outcome::Skipped } else { receiving });
        self.reports.send(report(&self.output, &mut self.input, closing)).unwrap();
    }
}
