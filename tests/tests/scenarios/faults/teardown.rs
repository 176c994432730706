//! Abandoning a handshake half-way, and dropping handles in any order.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::thread;
use std::time::Duration;

use fastrand::Rng;
use ringway::{Connecting, Connection, ErrorKind, Wait};
use ringway_tests::footprint::Footprint;
use ringway_tests::{
    HANG_TIMEOUT, Target, assert_fails, assert_pattern, eventually, is_full_run, pattern, scenario,
    seed,
};

/// Runs `rounds`, and fails if they leave more behind than a first connection does.
fn assert_no_leak(t: &Target, rounds: impl FnOnce()) {
    drop(t.pair());
    let before = Footprint::settled();
    rounds();
    before.assert_regained();
}

#[scenario(fewer_cards)]
fn connections_with_unfetched_events_are_freed_even_by_a_panic(t: &Target) {
    fn leave_unfetched_events(t: &Target) -> Vec<(Connection, Connection)> {
        let mut pairs = Vec::from_iter((0..4).map(|_| t.pair_with(&t.config().wait(Wait::Sleep))));
        for (wakes, (tx, rx)) in (1..).zip(&mut pairs) {
            thread::scope(|scope| {
                scope.spawn(|| {
                    for _ in 0..wakes {
                        drop(rx.recv().unwrap().unwrap());
                    }
                });
                for _ in 0..wakes {
                    thread::sleep(Duration::from_millis(2));
                    tx.send(b"wake up").unwrap();
                }
            });
            // Causes one more completion event, which nobody fetches.
            assert_fails(rx.recv_timeout(Duration::from_millis(1)), ErrorKind::TimedOut, &[]);
            tx.send(b"unread").unwrap();
        }
        pairs
    }
    t.alone(|t| {
        assert_no_leak(t, || {
            drop(leave_unfetched_events(t));
            let pairs = leave_unfetched_events(t);
            let panicking = AssertUnwindSafe(move || {
                let _pairs = pairs;
                resume_unwind(Box::new(()))
            });
            catch_unwind::<_, ()>(panicking).unwrap_err();
        });
    });
}

#[scenario(fewer_cards)]
fn refused_connects_fail_by_kind_and_leak_nothing(t: &Target) {
    t.alone(|t| {
        assert_no_leak(t, || {
            let rounds = if is_full_run() { 500 } else { t.scale(250) };
            let listener = t.listen();
            let address = listener.local_addr();
            let connect = || Connection::connect_with(&address, &t.config());
            thread::scope(|scope| {
                scope.spawn(|| {
                    t.enter();
                    for _ in 0..rounds {
                        listener.request().unwrap().reject(b"not today").unwrap();
                        drop(listener.request().unwrap());
                    }
                });
                for _ in 0..rounds {
                    assert_fails(connect(), ErrorKind::Rejected, &["not today"]);
                    assert_fails(connect(), ErrorKind::Refused, &["dropped"]);
                }
            });
            // On TCP a socket that is bound and not listening keeps other tests off the port.
            let reserved = t.is_tcp().then(|| {
                use rustix::net::{self, AddressFamily, SocketType};
                let socket = net::socket(AddressFamily::INET, SocketType::STREAM, None).unwrap();
                net::bind(&socket, &std::net::SocketAddr::new(t.ip(), 0)).unwrap();
                let bound = std::net::SocketAddr::try_from(net::getsockname(&socket).unwrap());
                (format!("{}://{}", t.scheme(), bound.unwrap()), socket)
            });
            drop(listener);
            let vacant = reserved.as_ref().map_or(address.as_str(), |(address, _)| address);
            for _ in 0..rounds {
                let connected = Connection::connect_with(vacant, &t.config());
                assert_fails(connected, ErrorKind::Refused, &["nobody listens", vacant]);
            }
        });
    });
}

#[scenario(fewer_cards)]
fn a_handshake_given_up_at_any_step_leaks_nothing(t: &Target) {
    fn give_up(t: &Target, step: usize, client_quits: bool) {
        let listener = t.listen();
        let mut client = Connecting::start_with(listener.local_addr(), &t.config()).unwrap();
        let mut request = None;
        for _ in 0..step.min(2) {
            thread::sleep(Duration::from_millis(1));
            assert!(client.try_wait().unwrap().is_none());
        }
        if step >= 3 {
            eventually("the request comes", || {
                assert!(client.try_wait().unwrap().is_none());
                request = listener.try_request().unwrap();
                request.is_some()
            });
        }
        let accepted =
            if step >= 4 { Some(request.take().unwrap().accept().unwrap()) } else { None };
        if client_quits {
            drop(client);
            if let Some(mut accepted) = accepted {
                assert_fails(accepted.recv_timeout(HANG_TIMEOUT), ErrorKind::PeerLost, &[]);
            }
        } else {
            drop((listener, request));
            if let Some(accepted) = accepted {
                accepted.abort();
            }
            let error = client.wait().and_then(|mut conn| conn.recv()).unwrap_err();
            assert!(matches!(error.kind(), ErrorKind::Refused | ErrorKind::PeerLost), "{error:?}");
        }
    }
    t.alone(|t| {
        assert_no_leak(t, || {
            for step in 0..5 {
                for client_quits in [true, false] {
                    give_up(t, step, client_quits);
                }
            }
        });
    });
}

#[scenario(fewer_cards)]
fn handles_can_be_dropped_in_any_order(t: &Target) {
    const LARGE: usize = 100_000;
    fn drop_all(t: &Target, mut order: usize) {
        let (mut a, mut b) = t.pair();
        a.send(&pattern(1, LARGE)).unwrap();
        let held = b.recv().unwrap().unwrap();
        // This message stays in flight, in a buffer that must not be that of `held`.
        a.send(&pattern(2, LARGE)).unwrap();
        let buf = a.pool().alloc(LARGE).unwrap();
        let (a_tx, a_rx) = a.into_split();
        let (b_tx, b_rx) = b.into_split();
        let mut handles: Vec<Box<dyn Any>> =
            vec![Box::new(a_tx), Box::new(a_rx), Box::new(b_tx), Box::new(b_rx), Box::new(buf)];
        handles.push(Box::new(held));
        for left in (1..=handles.len()).rev() {
            drop(handles.remove(order % left));
            order /= left;
            thread::sleep(Duration::from_micros(200));
            if let Some(held) = handles.last().and_then(|it| it.downcast_ref::<ringway::Message>())
            {
                assert_pattern(held, 1, LARGE);
            }
        }
    }
    t.alone(|t| {
        let mut orders = Vec::from_iter(0..720);
        Rng::with_seed(seed()).shuffle(&mut orders);
        orders.truncate(if is_full_run() { 720 } else { t.scale(360) });
        assert_no_leak(t, || {
            for order in orders {
                drop_all(t, order);
            }
        });
    });
}
