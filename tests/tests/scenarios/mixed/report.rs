//! How each end's sending, receiving and closing ended, and what the contract in docs/guide.md
//! allows.

use ringway::{Error, ErrorKind, Result};

use super::plan::{Ending, Plan, Style};

/// How sending, receiving or closing ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Outcome {
    /// All was sent, a receive gave `None`, or the close succeeded.
    Done,
    /// The plan had this end stop receiving, or not close.
    Skipped,
    Closed,
    PeerLost,
    Aborted,
    Undelivered,
}

impl Outcome {
    const ALL: [Self; 6] =
        [Self::Done, Self::Skipped, Self::Closed, Self::PeerLost, Self::Aborted, Self::Undelivered];

    /// Panics for an error that no plan allows, such as a shortage that has ended the connection.
    #[track_caller]
    pub(super) fn of_error(error: &Error) -> Self {
        match error.kind() {
            ErrorKind::Closed => Self::Closed,
            ErrorKind::PeerLost => Self::PeerLost,
            ErrorKind::Aborted => Self::Aborted,
            ErrorKind::Undelivered => Self::Undelivered,
            _ => panic!("the connection has ended with {error:?}"),
        }
    }

    #[track_caller]
    pub(super) fn of(result: Result<()>) -> Self {
        match result {
            Ok(()) => Self::Done,
            Err(error) => Self::of_error(&error),
        }
    }
}

#[derive(Clone, Debug)]
pub(super) struct Report {
    pub(super) sent: u64,
    pub(super) received: u64,
    pub(super) shortages: u64,
    pub(super) sending: Outcome,
    pub(super) receiving: Outcome,
    pub(super) closing: Outcome,
}

impl Report {
    /// One line, which starts with the connection's number.
    pub(super) fn encode(&self, connection: usize) -> String {
        let Self { sent, received, shortages, sending, receiving, closing } = self;
        format!("{connection} {sent} {received} {shortages} {sending:?} {receiving:?} {closing:?}")
    }

    pub(super) fn decode(line: &str) -> (usize, Self) {
        let words: Vec<_> = line.split(' ').collect();
        let outcome = |word| *Outcome::ALL.iter().find(|it| format!("{it:?}") == word).unwrap();
        let report = Self {
            sent: words[1].parse().unwrap(),
            received: words[2].parse().unwrap(),
            shortages: words[3].parse().unwrap(),
            sending: outcome(words[4]),
            receiving: outcome(words[5]),
            closing: outcome(words[6]),
        };
        (words[0].parse().unwrap(), report)
    }
}

/// Panics unless one connection's reports agree with its plan and with each other. An end that was
/// killed before it was done has no report.
pub(super) fn check_reports(plan: &Plan, connection: usize, reports: &[Option<Report>; 2]) {
    for side in 0..2 {
        if let Err(breach) = check_end(plan, connection, reports, side) {
            panic!(
                "RINGWAY_TEST_SEED={}, connection {connection}, side {side}: {breach}\n\
                 victim: {:?}\nreports: {reports:?}\nplan: {:?}",
                plan.seed, plan.victim, plan.connections[connection],
            );
        }
    }
}

fn check_end(
    plan: &Plan,
    connection: usize,
    reports: &[Option<Report>; 2],
    side: usize,
) -> Result<(), &'static str> {
    let require = |holds: bool, breach| if holds { Ok(()) } else { Err(breach) };
    let Some(report) = &reports[side] else { return Ok(()) };
    let own = &plan.connections[connection][side];
    let peer = &plan.connections[connection][1 - side];
    let peer_report = reports[1 - side].as_ref();

    let aborts = own.ending == Ending::Abort;
    let loses_peer = peer.ending == Ending::Abort || plan.victim == Some(1 - side);
    let peer_leaves = peer.leaves_after.is_some();
    let has_cause = |outcome| match outcome {
        Outcome::Done | Outcome::Skipped => true,
        Outcome::PeerLost => loses_peer,
        Outcome::Aborted => aborts,
        Outcome::Closed | Outcome::Undelivered => false,
    };
    let refused = report.sending == Outcome::Closed && peer_leaves;
    require(has_cause(report.sending) || refused, "a send failed with no cause")?;
    require(has_cause(report.receiving), "a receive failed with no cause")?;
    // A reactor counts what was in its queue when the peer left.
    let unsent = report.closing == Outcome::Undelivered && own.style == Style::Reactor;
    require(has_cause(report.closing) || (unsent && peer_leaves), "a close failed with no cause")?;

    let peer_sent = peer_report.map_or(peer.sends, |report| report.sent);
    require(report.received <= peer_sent, "a send that failed has delivered its message")?;
    match report.receiving {
        Outcome::Done => {
            require(peer.ending != Ending::Abort, "an abort passed for an orderly end")?;
            require(report.received == peer.sends, "the end came before the last message")
        }
        Outcome::PeerLost if !aborts => {
            let delivered = peer_report.is_some_and(|report| report.closing == Outcome::Done);
            require(!delivered, "the peer's close succeeded, and its messages were lost")
        }
        _ => Ok(()),
    }
}
