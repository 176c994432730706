//! An end with a thread for each direction, in blocking calls.

use std::sync::Barrier;
use std::thread;

use ringway::{Connection, Receiver, Sender};

use super::end::{BACKOFF, Receiving, Sending, report};
use super::plan::Ending;
use super::report::{Outcome, Report};

pub(super) fn run(
    conn: Connection,
    mut output: Sending,
    mut input: Receiving,
    start: &Barrier,
) -> Report {
    let (mut tx, rx) = conn.into_split();
    let name = thread::current().name().unwrap_or_default().to_owned();
    let (finished, closing) = thread::scope(|scope| {
        let sender = thread::Builder::new().name(name).spawn_scoped(scope, || {
            start.wait();
            send(&mut tx, &mut output);
            match output.ending {
                Ending::Close => (None, Outcome::of(tx.close())),
                ending => (end_without_waiting(tx, ending), Outcome::Skipped),
            }
        });
        receive(rx, &mut input);
        sender.unwrap().join().unwrap()
    });
    let closing = finished.map_or(closing, |tx| Outcome::of(tx.close()));
    report(&output, &mut input, closing)
}

/// Ends sending as planned, but without blocking. Returns the sender if it is still to be closed.
pub(super) fn end_without_waiting(mut tx: Sender, ending: Ending) -> Option<Sender> {
    match ending {
        Ending::Finish | Ending::Close => {
            // If this fails, the later close reports the same failure.
            Outcome::of(tx.finish());
            return Some(tx);
        }
        Ending::Drop => drop(tx),
        Ending::Abort => tx.abort(),
    }
    None
}

fn send(tx: &mut Sender, output: &mut Sending) {
    while output.upcoming().is_some() {
        let Err(error) = output.traffic.send_until(tx, output.total) else { continue };
        let is_shortage = output.record_failure(&error);
        if is_shortage {
            thread::sleep(BACKOFF);
        }
    }
    output.check_stays_failed(|| tx.try_send(b"late"));
}

fn receive(mut rx: Receiver, input: &mut Receiving) {
    while !input.is_over() {
        match input.traffic.receive_until(&mut rx, input.quota) {
            Ok(true) => {}
            Ok(false) => input.outcome = Some(Outcome::Done),
            Err(error) => {
                let is_shortage = input.record_failure(&error);
                if is_shortage {
                    thread::sleep(BACKOFF);
                }
            }
        }
    }
    input.check_end_repeats(|| rx.try_recv());
}
