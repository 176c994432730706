//! Kernels that cannot seal shared memory against a peer's writes.

use ringway::{Connection, ErrorKind, Listener};
use ringway_tests::seccomp::disable_write_seal;
use ringway_tests::traffic::{Sizes, Traffic, flood_both_ways};
use ringway_tests::{Target, assert_fails, not_run, scenario, seed};

fn assert_refuses_untrusted_peers(t: &Target) {
    let untrusted = t.config().untrusted(true);
    let words = ["Config::untrusted", "5.1"];
    assert_fails(Listener::bind_with(&t.address, &untrusted), ErrorKind::Unavailable, &words);
    let listener = t.listen();
    let connected = Connection::connect_with(listener.local_addr(), &untrusted);
    assert_fails(connected, ErrorKind::Unavailable, &words);
}

#[scenario(on(shm), because = "only shared memory is sealed")]
fn a_kernel_without_the_write_seal_serves_trusted_peers_only(t: &Target) {
    t.alone(|t| {
        if !disable_write_seal(libc::EINVAL) {
            return not_run("the kernel has no seccomp filters");
        }
        flood_both_ways(t.pair(), &Traffic::new(seed(), Sizes::Mixed), 50);
        assert_refuses_untrusted_peers(t);
    });
}

#[scenario(on(shm), because = "only shared memory is sealed")]
fn a_write_seal_that_is_not_enforced_rules_out_untrusted_peers(t: &Target) {
    t.alone(|t| {
        if !disable_write_seal(0) {
            return not_run("the kernel has no seccomp filters");
        }
        assert_refuses_untrusted_peers(t);
    });
}
