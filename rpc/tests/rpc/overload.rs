//! More calls than a server can take. How many are answered in time is for the benchmark to show.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use ringway::reactor::Reactor;
use ringway_rpc::{Client, ErrorKind, Request, Response, ServerOptions};
use ringway_tests::{HANG_TIMEOUT, Target, eventually, scenario};

use crate::calls::numbered;
use crate::raw::{self, message, with_detail};
use crate::service::*;

/// Records its number, and keeps its thread for a millisecond, and for as long as the test has it stopped.
const SLOW: u16 = 30;

#[derive(Default)]
struct Slow {
    started: Mutex<Vec<u64>>,
    is_stopped: AtomicBool,
}

impl Slow {
    fn run(&self, body: &[u8]) -> Response<[u8; 0]> {
        self.started.lock().unwrap().push(number(body));
        thread::sleep(Duration::from_millis(1));
        eventually("the test lets it go on", || !self.is_stopped.load(SeqCst));
        Response::new([])
    }

    fn started(&self) -> Vec<u64> {
        self.started.lock().unwrap().clone()
    }
}

/// Several threads have no order among them, and may each go over a limit by one call.
fn on_one_core(options: ServerOptions) -> ServerOptions {
    options.reactor(Reactor::builder().cores([rustix::thread::sched_getcpu()]))
}

/// A server on one core, which has learnt that `SLOW` is slow.
fn serve_slow(t: &Target, flavor: Flavor, options: ServerOptions) -> (Service, Arc<Slow>) {
    let slow = Arc::<Slow>::default();
    let [first, second] = [slow.clone(), slow.clone()];
    let service = Service::extended(t, flavor, on_one_core(options), |(on_reactor, on_tokio)| {
        (
            on_reactor.raw(SLOW, move |call, answer| answer.send(first.run(call.body()))),
            on_tokio.raw(SLOW, move |call| std::future::ready(Ok(second.run(call.body())))),
        )
    });
    let mut client = service.client(t);
    for _ in 0..2 {
        client.call(numbered(SLOW, 0)).unwrap();
    }
    slow.started.lock().unwrap().clear();
    (service, slow)
}

#[scenario(fewer_cards, one_device_mode)]
fn calls_that_cannot_be_in_time_are_refused_and_do_not_run(t: &Target) {
    const CALLS: u64 = 100;
    for flavor in ALL_FLAVORS {
        let (service, slow) = serve_slow(t, flavor, server_options(t));
        // It neither expires nor cancels its calls, as a client would.
        let mut conn = raw::connect(t, &service.address);
        let mut batch = conn.batch();
        for id in 0..CALLS {
            let call = message(1, raw::CALL, SLOW, id, &id.to_le_bytes());
            batch.send(&with_detail(call, 10_000)).unwrap();
        }
        drop(batch);
        let answers = Vec::from_iter((0..CALLS).map(|_| raw::next_header(&mut conn)));
        let is_refusal =
            |&&(kind, code, _): &&_| (kind, code) == (raw::FAILURE, raw::STATUS_OVERLOADED);
        let refused = Vec::from_iter(answers.iter().filter(is_refusal).map(|(.., id)| id));
        assert!(
            !refused.is_empty() && service.monitor.stats().overloaded_calls == refused.len() as u64
        );
        assert!(slow.started().iter().all(|id| !refused.contains(&id)));
        // Once the load is gone, nothing of it is left.
        assert_eq!(service.monitor.stats().waiting_calls, 0);
        service.client(t).call(numbered(SLOW, 0).timeout(HANG_TIMEOUT)).unwrap();
    }
}

#[scenario(on(shm, tcp), because = "a call must have arrived when its send returns")]
fn a_greedy_client_does_not_hold_up_another_and_its_cancelled_calls_never_run(t: &Target) {
    const POLITE: u64 = 1000;
    for flavor in ALL_FLAVORS {
        let (service, slow) = serve_slow(t, flavor, server_options(t));
        let [mut greedy, mut polite] = [(); 2].map(|()| service.client(t));
        slow.is_stopped.store(true, SeqCst);
        let mut batch = greedy.batch();
        let ids = Vec::from_iter((0..100).map(|number| batch.start(numbered(SLOW, number))));
        drop(batch);
        eventually("the first has started", || !slow.started().is_empty());
        assert!(greedy.cancel(ids[60]));
        let id = polite.start(numbered(SLOW, POLITE));
        slow.is_stopped.store(false, SeqCst);
        polite.wait(id).unwrap();
        while greedy.drain(|_, reply| assert!(reply.is_ok())) > 0 {}

        let mut started = slow.started();
        let position = started.iter().position(|&number| number == POLITE).unwrap();
        started.remove(position);
        if flavor == Flavor::TokioThreads {
            // One thread may be preempted with the call in its hands, while the other goes on.
            started.sort();
        } else {
            assert!(position <= 3, "{flavor:?} ran {position} calls first");
        }
        assert_eq!(started, Vec::from_iter((0..100).filter(|&number| number != 60)));
    }
}

#[scenario(fewer_cards, one_device_mode)]
fn slow_one_way_calls_all_run_after_their_client_has_left(t: &Target) {
    for flavor in FLAVORS {
        for options in [server_options(t), server_options(t).max_running(1)] {
            let (service, slow) = serve_slow(t, flavor, options);
            let mut client = service.client(t);
            for number in 0..40 {
                client.notify(numbered(SLOW, number).timeout(HANG_TIMEOUT)).unwrap();
            }
            client.close().unwrap();
            service.shutdown().unwrap();
            assert_eq!(slow.started(), Vec::from_iter(0..40));
        }
    }
}

#[scenario(on(shm, tcp), because = "it tests the RPC layer alone")]
fn max_running_makes_calls_wait_in_turn_and_refuses_those_that_wait_too_long(t: &Target) {
    for flavor in ALL_FLAVORS {
        let service = Service::at(t, &t.address, flavor, server_options(t).max_running(1));
        let [mut greedy, mut polite] = [(); 2].map(|()| service.client(t));
        for number in 0..4 {
            greedy.start(numbered(HOLD, number));
        }
        eventually("the others wait", || service.monitor.stats().waiting_calls == 3);
        let mut conn = raw::connect(t, &service.address);
        conn.send(&with_detail(message(1, raw::CALL, HOLD, 5, b""), 20_000)).unwrap();
        assert_eq!(raw::next_header(&mut conn), (raw::FAILURE, raw::STATUS_OVERLOADED, 5));
        polite.start(numbered(HOLD, 9));
        eventually("it waits too", || service.monitor.stats().waiting_calls == 4);

        let order = [(); 5].map(|()| {
            let held = service.state.take_held(1).remove(0);
            let number = number(&held.body);
            held.release();
            number
        });
        assert_eq!(Vec::from_iter(order.into_iter().filter(|&number| number != 9)), [0, 1, 2, 3]);
        assert!(order[..4].contains(&9), "{order:?}");
    }
}

#[scenario(fewer_cards, one_device_mode)]
fn the_whole_server_is_limited_in_calls_and_in_bytes_and_loses_no_one_way_call(t: &Target) {
    let request = |len: usize| Request::new(HOLD, vec![0; len]);
    for flavor in FLAVORS {
        // Either limit leaves room for four one-way calls.
        for options in
            [server_options(t).max_total_calls(8), server_options(t).max_total_bytes(800)]
        {
            let service = Service::at(t, &t.address, flavor, on_one_core(options));
            for client in 1..=3 {
                let mut leaving = service.client(t);
                (0..3).for_each(|_| leaving.notify(request(100)).unwrap());
                leaving.close().unwrap();
                let expected = (4.min(3 * client), client - 1);
                eventually("it takes no more", || {
                    (service.monitor.stats().pending_calls, service.monitor.stats().waiting_calls)
                        == expected
                });
            }
            assert_eq!(service.monitor.stats().pending_bytes, 400);
            let mut held = service.state.take_held(4);

            // Another client still has half of the rest.
            let mut client = service.client(t);
            let _ids = [(); 2].map(|()| client.start(request(100)));
            let refused = client.call(request(100).timeout(HANG_TIMEOUT));
            assert!(!assert_rpc_fails(refused, ErrorKind::Overloaded).may_have_run());
            held.extend(service.state.take_held(2));

            for count in [4, 1] {
                held.drain(..).for_each(HeldCall::release);
                held = service.state.take_held(count);
            }
        }
    }
}

#[scenario(on(shm), because = "it tests the RPC layer alone")]
fn no_client_is_admitted_while_many_connections_wait_for_the_limit(t: &Target) {
    for flavor in FLAVORS {
        let service =
            Service::at(t, &t.address, flavor, on_one_core(server_options(t).max_total_calls(1)));
        let mut sent = 0;
        let refusal = loop {
            match Client::connect_with(&service.address, &options(t)) {
                Ok(mut client) => client.notify(numbered(HOLD, 0)).unwrap(),
                Err(error) => break error,
            }
            sent += 1;
            let monitor = &service.monitor;
            eventually("it is read", || {
                monitor.stats().pending_calls + monitor.stats().waiting_calls == sent
            });
            assert!(sent < 100);
        };
        assert!(refusal.kind() == ErrorKind::Overloaded && sent > 64, "{refusal} after {sent}");
        for _ in 0..sent {
            service.state.take_held(1).remove(0).release();
        }
        eventually("clients are admitted again", || {
            Client::connect_with(&service.address, &options(t)).is_ok()
        });
    }
}

#[scenario(on(shm), because = "only there can the calls of a lost client still be read")]
fn the_calls_of_a_lost_client_that_run_have_no_gap(t: &Target) {
    for flavor in [Flavor::Reactor, Flavor::Tokio] {
        // Some calls wait in the server when it learns of the loss, and the rest are unread.
        let (service, slow) = serve_slow(t, flavor, server_options(t).max_pending(4));
        slow.is_stopped.store(true, SeqCst);
        let mut conn = raw::connect(t, &service.address);
        let mut batch = conn.batch();
        for id in 0..20 {
            batch.send(&message(1, raw::CALL, SLOW, id, &id.to_le_bytes())).unwrap();
        }
        drop(batch);
        eventually("the first has started", || !slow.started().is_empty());
        conn.abort();
        slow.is_stopped.store(false, SeqCst);
        eventually("the connection has ended", || service.monitor.stats().connections == 0);
        let started = slow.started();
        assert_eq!(started, Vec::from_iter(0..started.len() as u64));
    }
}

#[scenario(on(shm), because = "it tests the RPC layer alone")]
fn a_client_refuses_calls_that_have_waited_too_long_for_its_window(t: &Target) {
    let service = Service::start(t, Flavor::Reactor);
    runtime().block_on(async {
        let client =
            ringway_rpc::tokio::Client::connect_with(&service.address, &options(t).window(1))
                .await
                .unwrap();
        let _hold = hold_clock();
        let first = client.call(numbered(HOLD, 1));
        let [doomed, late, in_time] = [1000, 2000, 4000]
            .map(|seconds| client.call(numbered(ECHO, 1).timeout(Duration::from_secs(seconds))));
        tokio::time::advance(Duration::from_secs(950)).await;
        service.state.take_held(1).remove(0).release();
        first.await.unwrap();
        assert_rpc_fails(doomed.await, ErrorKind::Overloaded);
        assert_rpc_fails(late.await, ErrorKind::Overloaded);
        in_time.await.unwrap();
        assert_eq!(service.monitor.stats().calls, 2);
    });
}
