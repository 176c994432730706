//! Tests of the model itself: each rule and each control. What the model must share with a real
//! device is in `tests/tests/scenarios/card_model.rs`.

// `verb!` and `c!` nest.
#![allow(unused_unsafe)]

mod allocations;
mod completions;
mod connections;
mod devices;
mod memory;
mod queues;

use ringway_card_model::raw_verbs::*;
use ringway_card_model::{Fabric, Live, Profile, Rule, Timing};

/// The rules broken since the last call, in order.
fn broken_rules(fabric: &Fabric) -> Vec<Rule> {
    fabric.take_violations().into_iter().map(|violation| violation.rule).collect()
}

/// A fabric on which data moves only when the test says so. Servers go on card 0.
fn manual_fabric(seed: u64) -> Fabric {
    let fabric = Fabric::new(Profile::connectx_roce(), seed);
    fabric.set_timing(Timing::Manual);
    fabric
}

fn connected(fabric: &Fabric) -> (End, End) {
    pair(fabric.card(0).ipv4(), USUAL, USUAL)
}

/// Fetches and acknowledges the next asynchronous event, if there is one.
fn async_event(context: *mut ibv_context) -> Result<ibv_async_event, i32> {
    set_nonblocking(c!((*context).async_fd));
    let mut event = ibv_async_event::default();
    outcome(verb!(ibv_get_async_event(context, &mut event)))?;
    verb!(ibv_ack_async_event(&mut event));
    Ok(event)
}

#[test]
#[should_panic(expected = "SendBeforeReady")]
fn a_violation_that_nobody_took_fails_the_test() {
    let fabric = manual_fabric(0);
    let (_listener, end) = listener_and_client(fabric.card(0).ipv4(), USUAL).unwrap();
    assert_eq!(end.probe(1, 0), libc::EINVAL);
}

#[test]
#[should_panic(expected = "objects leaked")]
fn a_leak_fails_the_test_that_checks_for_one() {
    let fabric = manual_fabric(0);
    let _id = Id::new().unwrap();
    fabric.assert_no_leaks(std::time::Duration::ZERO);
}
