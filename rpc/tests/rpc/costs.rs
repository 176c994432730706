//! What a call costs, in things that can be counted.

use ringway::Wait;
use ringway_rpc::{InPlace, Request, ServerOptions};
use ringway_tests::{Target, allocations, scenario};

use crate::service::*;

#[scenario(on(shm), because = "it tests the RPC layer alone")]
fn a_raw_call_allocates_nothing_at_either_end(t: &Target) {
    t.alone(|t| {
        // Going to sleep in epoll may allocate, and is no part of a call.
        let core = rustix::thread::sched_getcpu();
        let spinning = ringway::reactor::Reactor::builder().cores([core]).wait(Wait::Spin);
        let service =
            Service::at(t, &t.address, Flavor::Reactor, ServerOptions::default().reactor(spinning));
        let mut client = service.client(t);
        let mut round = || {
            let request = || Request::new(ECHO, [7; 32]);
            assert_eq!(client.call(request()).unwrap().len(), 32);
            let timed = Request::new(ECHO, InPlace::new(500, |to| to.fill(1)));
            let timed = timed.timeout(ringway_tests::HANG_TIMEOUT);
            assert_eq!(client.call_ref(timed, |reply| reply.len()).unwrap(), 500);
            let ids = [(); 8].map(|()| client.start(request()));
            assert!(ids.into_iter().rev().all(|id| client.wait(id).is_ok()));
            let mut batch = client.batch();
            for _ in 0..64 {
                _ = batch.start(request());
            }
            drop(batch);
            while client.drain(|_, reply| assert_eq!(reply.unwrap().len(), 32)) > 0 {}
        };
        for _ in 0..200 {
            round();
        }
        let before = allocations();
        for _ in 0..200 {
            round();
        }
        assert_eq!(allocations() - before, 0);
    });
}
