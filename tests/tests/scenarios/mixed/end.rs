//! The progress of one end's two directions, whatever style drives them.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use fastrand::Rng;
use ringway::{Error, ErrorKind, Message, Result};
use ringway_tests::traffic::{Traffic, is_shortage};

use super::plan::{EndPlan, Ending};
use super::report::{Outcome, Report};

/// The back-off before a call that failed for a shortage is made again.
pub(super) const BACKOFF: Duration = Duration::from_millis(1);

static LAST_SHORTAGE: Mutex<Option<(Instant, Error)>> = Mutex::new(None);

fn note_shortage(count: &mut u64, error: &Error) {
    *count += 1;
    *LAST_SHORTAGE.lock().unwrap() = Some((Instant::now(), error.clone()));
}

/// Describes the latest shortage. In the report of a hang, that tells a shortage that never ends
/// from a lost wake-up.
pub(super) fn last_shortage() -> String {
    match &*LAST_SHORTAGE.lock().unwrap() {
        Some((when, error)) => format!("{:?} ago a call failed with {error:?}", when.elapsed()),
        None => "no call has met a shortage".into(),
    }
}

/// The sending direction.
pub(super) struct Sending {
    pub(super) traffic: Traffic,
    pub(super) total: u64,
    pub(super) ending: Ending,
    pub(super) rng: Rng,
    pub(super) outcome: Option<Outcome>,
    shortages: u64,
}

impl Sending {
    pub(super) fn new(own: &EndPlan) -> Self {
        Self {
            traffic: own.traffic(),
            total: own.sends,
            ending: own.ending,
            rng: Rng::with_seed(own.seed),
            outcome: None,
            shortages: 0,
        }
    }

    /// The message to send now, unless sending is over.
    pub(super) fn upcoming(&mut self) -> Option<&'static [u8]> {
        if self.traffic.done == self.total {
            self.outcome.get_or_insert(Outcome::Done);
        }
        self.outcome.is_none().then(|| self.traffic.upcoming())
    }

    /// Records a failed send. Returns true for a shortage, after which sending goes on.
    #[track_caller]
    pub(super) fn record_failure(&mut self, error: &Error) -> bool {
        if is_shortage(error) {
            note_shortage(&mut self.shortages, error);
        } else {
            self.outcome = Some(Outcome::of_error(error));
        }
        self.outcome.is_none()
    }

    /// Checks that a sender which has failed for good refuses the next message too.
    pub(super) fn check_stays_failed(&self, try_send: impl FnOnce() -> Result<()>) {
        if self.outcome != Some(Outcome::Done) {
            Outcome::of_error(&try_send().expect_err("a send succeeded after the end"));
        }
    }
}

/// The receiving direction.
pub(super) struct Receiving {
    pub(super) traffic: Traffic,
    /// The count of messages at which this end stops receiving.
    pub(super) quota: u64,
    pub(super) rng: Rng,
    pub(super) outcome: Option<Outcome>,
    /// An owned message from earlier, and the bytes that it must still hold.
    kept: Option<(Message, &'static [u8])>,
    shortages: u64,
}

impl Receiving {
    pub(super) fn new(own: &EndPlan, peer: &EndPlan) -> Self {
        Self {
            traffic: peer.traffic(),
            quota: own.leaves_after.unwrap_or(u64::MAX),
            rng: Rng::with_seed(!own.seed),
            outcome: None,
            kept: None,
            shortages: 0,
        }
    }

    pub(super) fn is_over(&mut self) -> bool {
        if self.traffic.done >= self.quota {
            self.outcome.get_or_insert(Outcome::Skipped);
        }
        self.outcome.is_some()
    }

    /// Checks `message`, and holds it until the next call.
    pub(super) fn keep(&mut self, message: Message) {
        self.check_owned_message();
        let wanted = self.traffic.upcoming();
        self.traffic.check(&message);
        self.kept = Some((message, wanted));
    }

    fn check_owned_message(&mut self) {
        if let Some((message, wanted)) = self.kept.take() {
            assert!(
                *message == *wanted,
                "a message of {} bytes changed while it was kept",
                wanted.len()
            );
        }
    }

    /// Records a failed receive. Returns true for a shortage, after which receiving goes on.
    #[track_caller]
    pub(super) fn record_failure(&mut self, error: &Error) -> bool {
        // A receive needs neither room in the pool nor locked memory.
        if error.kind() == ErrorKind::ResourceLimit {
            note_shortage(&mut self.shortages, error);
        } else {
            self.outcome = Some(Outcome::of_error(error));
        }
        self.outcome.is_none()
    }

    /// Checks that a receiver which has come to an end gives the same answer again.
    pub(super) fn check_end_repeats(
        &self,
        try_recv: impl FnOnce() -> Result<ringway::TryRecv<Message>>,
    ) {
        if self.outcome == Some(Outcome::Skipped) {
            return;
        }
        let again = try_recv().map(|found| {
            assert!(matches!(found, ringway::TryRecv::Closed), "{found:?} came after the end");
        });
        assert_eq!(Some(Outcome::of(again)), self.outcome, "the end was not repeated");
    }
}

pub(super) fn report(output: &Sending, input: &mut Receiving, closing: Outcome) -> Report {
    input.check_owned_message();
    Report {
        sent: output.traffic.done,
        received: input.traffic.done,
        shortages: output.shortages + input.shortages,
        sending: output.outcome.expect("sending is over"),
        receiving: input.outcome.expect("receiving is over"),
        closing,
    }
}

/// Sends `$message` without blocking, by the path that the number `$path`, below 5, picks. A
/// `Sender` and a reactor's `Context` have these calls, but no trait for them.
macro_rules! try_send_by {
    ($path:expr, $tx:expr, $pool:expr, $message:expr) => {{
        let filled = |pool: &ringway::Pool| {
            let mut buf = pool.try_alloc($message.len())?;
            buf.copy_from_slice($message);
            Ok::<_, ringway::Error>(buf)
        };
        match $path {
            0 => $tx.try_send($message),
            1 => $tx.try_send_urgent($message),
            2 => $tx.try_reserve($message.len()).and_then(|mut slot| {
                slot.copy_from_slice($message);
                slot.send()
            }),
            3 => filled($pool).and_then(|buf| Ok($tx.try_send_buf(buf)?)),
            _ => filled($pool).and_then(|buf| $tx.try_send_shared(&[], &buf.freeze()).map(drop)),
        }
    }};
}
pub(super) use try_send_by;
