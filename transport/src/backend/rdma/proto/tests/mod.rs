//! Two ends of the protocol, joined by a strict model of a reliable connection, in virtual time.
//!
//! A seed picks the parameters, the messages, and the order of every step. `device` asserts that no
//! send finds the peer without a receive and that no queue overruns. `end` asserts that every message
//! arrives once, whole and in order. `simulation` asserts that the ends never deadlock.

mod deferred;
mod device;
mod end;
mod invalid_peer;
mod plan;
mod retry;
mod simulation;

use plan::Plan;

/// Runs `count` simulations, each with a plan that `adjust` may narrow. `RINGWAY_TEST_SEED` picks other
/// plans, and `RINGWAY_TEST_FULL` runs a hundred times as many.
fn simulate(count: u64, adjust: impl Fn(&mut Plan)) {
    let first_seed = match std::env::var("RINGWAY_TEST_SEED") {
        Ok(seed) => seed.parse::<u64>().expect("RINGWAY_TEST_SEED is a number") << 32,
        Err(_) => 0,
    };
    let count = if std::env::var_os("RINGWAY_TEST_FULL").is_some() { 100 * count } else { count };
    for seed in first_seed..first_seed + count {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut plan = Plan::random(&mut rng);
        adjust(&mut plan);
        let run = std::panic::AssertUnwindSafe(|| simulation::run(&plan, rng));
        assert!(std::panic::catch_unwind(run).is_ok(), "seed {seed} failed with {plan:#?}");
    }
}

#[test]
fn any_sizes_in_any_interleaving_arrive_with_no_rnr_overrun_or_deadlock() {
    simulate(1500, |_| {});
}

#[test]
fn the_smallest_rings_and_queues_never_run_out() {
    simulate(1500, |plan| {
        plan.params.ring_size = 4 << 10;
        plan.params.buffer_size = 512;
        plan.params.receives = 8 + plan.params.receives % 5;
    });
}

#[test]
fn a_flood_of_descriptors_stays_within_the_reserve_of_receives() {
    simulate(500, |plan| {
        for end in &mut plan.ends {
            end.large_percent = 100;
            end.max_large_len = 1 << 10;
        }
    });
}

#[test]
fn a_one_way_stream_needs_no_call_by_the_idle_halves() {
    simulate(500, |plan| {
        plan.ends[0].messages = 600;
        plan.ends[0].receives_after_sending = true;
        plan.ends[1].messages = 0;
        plan.ends[1].receives_after_sending = false;
    });
}
