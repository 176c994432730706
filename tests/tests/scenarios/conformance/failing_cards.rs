//! Verbs that fail and cards that vanish, on the model, which also checks for leaks and broken rules.

use std::time::Duration;

use ringway::{Config, Connection, ErrorKind, Result};
use ringway_tests::*;

use super::support::*;

/// Connects, exchanges messages and closes. Whatever arrives must be right, and a failure must be
/// returned as an error.
fn connect_exchange_close(t: &Target, config: &Config) -> Result<()> {
    let (mut a, mut b) = Connection::pair_with(&t.address, config)?;
    for len in [10, LARGE] {
        a.send(&pattern(1, len))?;
        assert_pattern(&b.recv()?.expect("no orderly end"), 1, len);
    }
    a.close()?;
    assert!(b.recv()?.is_none());
    b.close()
}

#[scenario(on(model), because = "only the model can break a card")]
fn failing_each_verb_at_each_call_leaks_nothing(t: &Target) {
    t.alone(|t| {
        let fabric = t.fabric();
        // Some failures leave the other end without an answer.
        let config = t.config().connect_timeout(Duration::from_secs(1));
        connect_exchange_close(t, &t.config()).unwrap();
        fabric.assert_no_leaks(HANG_TIMEOUT);
        let descriptors = open_descriptors();
        let mut failures = 0;
        // These verbs are not failed: an object whose destroy verb fails leaks, whatever the caller
        // does.
        let frees = |verb: &str| {
            ["destroy", "dealloc", "dereg", "close", "ack"].iter().any(|part| verb.contains(part))
        };
        for (verb, calls) in fabric.calls().into_iter().filter(|(verb, _)| !frees(verb)) {
            // Only the polling verbs are called more than 16 times.
            for nth in 1..=calls.min(16) {
                fabric.fail(verb, nth, libc::ENOMEM);
                let outcome = connect_exchange_close(t, &config);
                fabric.cancel_failures();
                failures += usize::from(outcome.is_err());
                let case = format!("call {nth} of {verb} has failed, giving {outcome:?}");
                eventually(&format!("all is freed after {case}"), || {
                    fabric.live() == Default::default()
                });
                assert_eq!(fabric.take_violations(), [], "{case}");
            }
        }
        assert!(failures > 20, "only {failures} failures showed");
        connect_exchange_close(t, &t.config()).unwrap();
        eventually("every descriptor is closed", || open_descriptors() <= descriptors);
    });
}

/// Streams both ways until the connection fails, and checks how both halves learn of that.
fn stream_until_removal(mut conn: Connection) {
    let lost = |error: ringway::Error| {
        assert!(
            matches!(error.kind(), ErrorKind::DeviceRemoved | ErrorKind::PeerLost),
            "{error:?}"
        );
    };
    let (mut tx, mut rx) = conn.split();
    let send = || lost((0..).find_map(|n| tx.send(&pattern(n, mixed_len(n))).err()).unwrap());
    let receive =
        |n| rx.recv().map(|message| assert_pattern(&message.unwrap(), n, mixed_len(n))).err();
    run_both(send, || lost((0..).find_map(receive).unwrap()));
}

#[scenario(on(model), because = "only the model can break a card")]
fn a_card_removed_at_any_point_wakes_everyone_and_works_again(t: &Target) {
    let fabric = t.fabric();
    let mut rng = fastrand::Rng::with_seed(seed());
    let config = t.config().source(fabric.card(1).ipv4()).connect_timeout(Duration::from_secs(1));
    let rounds = if is_full_run() { 1000 } else { 24 };
    for round in 0..rounds {
        let card = fabric.card(round % 2);
        let remove = || {
            // The delays range from inside the handshake to well into the stream.
            std::thread::sleep(Duration::from_micros(rng.u64(..8000) >> rng.u32(..6)));
            card.remove();
        };
        run_both(remove, || {
            if let Ok((a, b)) = Connection::pair_with(&t.address, &config) {
                run_both(|| stream_until_removal(a), || stream_until_removal(b));
            }
        });
        fabric.assert_no_leaks(HANG_TIMEOUT);
        assert_eq!(fabric.take_violations(), [], "in round {round}");
        card.add_again();
    }
    connect_exchange_close(t, &t.config()).unwrap();
}
