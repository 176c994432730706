//! An end whose two halves share a thread and a `Poller`.

use std::sync::Barrier;
use std::time::Duration;

use ringway::{Connection, ErrorKind, Interest, Poller, Receiver, Sender, TryRecv};

use super::blocking::end_without_waiting;
use super::end::{BACKOFF, Receiving, Sending, report, try_send_by};
use super::report::{Outcome, Report};

/// Messages that one half moves before the other has its turn.
const TURN: usize = 16;

/// When a half is to be called again.
#[derive(Clone, Copy, PartialEq, Eq)]
enum NextCall {
    AtOnce,
    AfterPause,
    /// Only when the poller says so, which shows a lost wake-up as a hang.
    WhenReady,
    Never,
}

pub(super) fn run(
    conn: Connection,
    mut output: Sending,
    mut input: Receiving,
    start: &Barrier,
) -> Report {
    let mut poller = Poller::new().unwrap();
    start.wait();
    let (tx, rx) = conn.into_split();
    let tx_key = poller.insert(tx, Interest::WRITABLE);
    let rx_key = poller.insert(rx, Interest::READABLE);
    let mut sending = NextCall::AtOnce;
    let mut receiving = NextCall::AtOnce;
    let mut found = Vec::new();
    let mut finished = None;
    while !poller.is_empty() {
        let timeout = match (sending, receiving) {
            (NextCall::AtOnce, _) | (_, NextCall::AtOnce) => Some(Duration::ZERO),
            (NextCall::AfterPause, _) | (_, NextCall::AfterPause) => {
                // A sleep, and not a timeout of the poller, because a half that lacks memory stays
                // ready.
                std::thread::sleep(BACKOFF);
                Some(Duration::ZERO)
            }
            _ => None,
        };
        poller.wait(&mut found, timeout).unwrap();
        let is_due = |next, key| match next {
            NextCall::AtOnce | NextCall::AfterPause => true,
            NextCall::WhenReady => found.iter().any(|ready| ready.key == key),
            NextCall::Never => false,
        };
        if is_due(sending, tx_key) {
            sending = send(poller.get_mut(tx_key).unwrap(), &mut output);
            if sending == NextCall::Never {
                // A close would block this thread, which must go on reading.
                finished = end_without_waiting(poller.remove(tx_key).unwrap(), output.ending);
            }
        }
        if is_due(receiving, rx_key) {
            receiving = receive(poller.get_mut(rx_key).unwrap(), &mut input);
            if receiving == NextCall::Never {
                poller.remove::<Receiver>(rx_key).unwrap();
            }
        }
    }
    let closing = finished.map_or(Outcome::Skipped, |tx| Outcome::of(tx.close()));
    report(&output, &mut input, closing)
}

fn send(tx: &mut Sender, output: &mut Sending) -> NextCall {
    for _ in 0..TURN {
        let Some(message) = output.upcoming() else {
            output.check_stays_failed(|| tx.try_send(b"late"));
            return NextCall::Never;
        };
        match try_send_by!(output.rng.u8(..5), tx, tx.pool(), message) {
            Ok(()) => output.traffic.advance(message.len()),
            Err(error) if error.kind() == ErrorKind::Full => return NextCall::WhenReady,
            Err(error) => {
                let is_shortage = output.record_failure(&error);
                if is_shortage {
                    return NextCall::AfterPause;
                }
            }
        }
    }
    NextCall::AtOnce
}

fn receive(rx: &mut Receiver, input: &mut Receiving) -> NextCall {
    for _ in 0..TURN {
        if input.is_over() {
            input.check_end_repeats(|| rx.try_recv());
            return NextCall::Never;
        }
        let found = match input.rng.u8(..3) {
            0 => rx.try_recv().map(|found| found.map(|message| input.keep(message))),
            1 => rx.try_recv_ref().map(|found| found.map(|message| input.traffic.check(&message))),
            _ => rx.try_drain(|message| input.traffic.check(message)).map(|found| found.map(drop)),
        };
        match found {
            Ok(TryRecv::Message(())) => {}
            Ok(TryRecv::Empty) => return NextCall::WhenReady,
            Ok(TryRecv::Closed) => input.outcome = Some(Outcome::Done),
            Err(error) => {
                let is_shortage = input.record_failure(&error);
                if is_shortage {
                    return NextCall::AfterPause;
                }
            }
        }
    }
    NextCall::AtOnce
}
