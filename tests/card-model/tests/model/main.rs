//! Tests of the model itself: the shared scenarios, then each rule and each control.

// `verb!` and `c!` nest.
#![allow(unused_unsafe)]

#[macro_use]
#[path = "../common/mod.rs"]
mod common;

mod allocations;
mod completions;
mod connections;
mod devices;
mod memory;
mod queues;

use common::*;
use ringway_card_model::{Fabric, Live, Profile, Rule, Timing};

/// The rules broken since the last call, in order.
fn broken(fabric: &Fabric) -> Vec<Rule> {
    fabric.take_violations().into_iter().map(|violation| violation.rule).collect()
}

/// A fabric on which data moves only when the test says so. Servers go on card 0.
fn manual(seed: u64) -> Fabric {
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

fn run_everywhere(name: &str, scenario: fn(std::net::IpAddr)) {
    let expected: &[Rule] = match name {
        "a_write_beyond_its_region_fails_both_ends" => &[Rule::OutOfBounds],
        "a_message_with_no_receive_fails_its_sender" => &[Rule::ReceiverNotReady],
        "objects_in_use_cannot_be_destroyed" => &[Rule::DestroyOrder; 3],
        _ => &[],
    };
    for seed in 0..60 {
        let fabric = Fabric::new(Profile::all()[seed % 3].clone(), seed as u64);
        fabric.set_timing(if seed < 6 { Timing::Immediate } else { Timing::Seeded });
        scenario(fabric.card(0).addresses(1)[seed % 2]);
        assert_eq!(broken(&fabric), expected);
        assert_eq!(fabric.live(), Live::default());
        assert_eq!(fabric.card(0).pinned_bytes() + fabric.card(1).pinned_bytes(), 0);
    }
}

macro_rules! on_the_model {
    ($($scenario:ident)*) => {$(
        #[test]
        fn $scenario() {
            run_everywhere(stringify!($scenario), scenarios::$scenario);
        }
    )*};
}

for_each_scenario!(on_the_model);

#[test]
#[should_panic(expected = "SendBeforeReady")]
fn a_violation_that_nobody_took_fails_the_test() {
    let fabric = manual(0);
    let (_listener, end) = approach(fabric.card(0).ipv4(), USUAL).unwrap();
    assert_eq!(end.probe(1, 0), libc::EINVAL);
}

#[test]
#[should_panic(expected = "objects leaked")]
fn a_leak_fails_the_test_that_looks_for_one() {
    let fabric = manual(0);
    let _id = Id::new().unwrap();
    fabric.assert_no_leaks(std::time::Duration::ZERO);
}
