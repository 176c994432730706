//! An end whose two halves share a thread and a `Poller`.

use std::sync::Barrier;
use std::time::Duration;

use ringway::{Connection, ErrorKind, Interest, Poller, Receiver, Sender, TryRecv};

use super::blocking::end_without_waiting;
use super::end::{Input, Output, RETRY, report, try_send_by};
use super::report::{Outcome, Report};

/// Messages that one half moves before the other has its turn.
const TURN: usize = 16;

/// When a half is to be called again.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Next {
    AtOnce,
    AfterPause,
    /// Only when the poller says so, which shows a lost wake-up as a hang.
    WhenReady,
    Never,
}

pub(super) fn run(
    conn: Connection,
    mut output: Output,
    mut input: Input,
    start: &Barrier,
) -> Report {
    let mut poller = Poller::new().unwrap();
    start.wait();
    let (tx, rx) = conn.into_split();
    let tx_key = poller.insert(tx, Interest::WRITABLE);
    let rx_key = poller.insert(rx, Interest::READABLE);
    let (mut sending, mut receiving) = (Next::AtOnce, Next::AtOnce);
    let (mut found, mut finished) = (Vec::new(), None);
    while !poller.is_empty() {
        let timeout = match (sending, receiving) {
            (Next::AtOnce, _) | (_, Next::AtOnce) => Some(Duration::ZERO),
            (Next::AfterPause, _) | (_, Next::AfterPause) => {
                // Not the poller's timeout: a half that lacks memory stays ready.
                std::thread::sleep(RETRY);
                Some(Duration::ZERO)
            }
            _ => None,
        };
        poller.wait(&mut found, timeout).unwrap();
        let is_due = |next, key| match next {
            Next::AtOnce | Next::AfterPause => true,
            Next::WhenReady => found.iter().any(|ready| ready.key == key),
            Next::Never => false,
        };
        if is_due(sending, tx_key) {
            sending = send(poller.get_mut(tx_key).unwrap(), &mut output);
            if sending == Next::Never {
                // A close would block this thread, which must go on reading.
                finished = end_without_waiting(poller.remove(tx_key).unwrap(), output.ending);
            }
        }
        if is_due(receiving, rx_key) {
            receiving = receive(poller.get_mut(rx_key).unwrap(), &mut input);
            if receiving == Next::Never {
                poller.remove::<Receiver>(rx_key).unwrap();
            }
        }
    }
    let closing = finished.map_or(Outcome::Skipped, |tx| Outcome::of(tx.close()));
    report(&output, &mut input, closing)
}

fn send(tx: &mut Sender, output: &mut Output) -> Next {
    for _ in 0..TURN {
        let Some(message) = output.upcoming() else {
            output.check_stays_failed(|| tx.try_send(b"late"));
            return Next::Never;
        };
        match try_send_by!(output.rng.u8(..5), tx, tx.pool(), message) {
            Ok(()) => output.traffic.advance(message.len()),
            Err(error) if error.kind() == ErrorKind::Full => return Next::WhenReady,
            Err(error) => {
                if output.failed(&error) {
                    return Next::AfterPause;
                }
            }
        }
    }
    Next::AtOnce
}

fn receive(rx: &mut Receiver, input: &mut Input) -> Next {
    for _ in 0..TURN {
        if input.is_over() {
            input.check_end_repeats(|| rx.try_recv());
            return Next::Never;
        }
        let found = match input.rng.u8(..3) {
            0 => rx.try_recv().map(|found| found.map(|message| input.keep(message))),
            1 => rx.try_recv_ref().map(|found| found.map(|message| input.traffic.check(&message))),
            _ => rx.try_drain(|message| input.traffic.check(message)).map(|found| found.map(drop)),
        };
        match found {
            Ok(TryRecv::Message(())) => {}
            Ok(TryRecv::Empty) => return Next::WhenReady,
            Ok(TryRecv::Closed) => input.outcome = Some(Outcome::Done),
            Err(error) => {
                if input.failed(&error) {
                    return Next::AfterPause;
                }
            }
        }
    }
    Next::AtOnce
}
