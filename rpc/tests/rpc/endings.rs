//! Servers that shut down, and clients that leave.

use std::sync::Barrier;
use std::thread;
use std::time::Duration;

use ringway_rpc::{Backoff, Client, ErrorKind, Request, ServerOptions};
use ringway_tests::{HANG_TIMEOUT, Target, assert_pattern, eventually, is_full_run, scenario};

use crate::calls::numbered;
use crate::service::*;

#[scenario(fewer_cards)]
fn shutdown_finishes_the_calls_in_flight(t: &Target) {
    for flavor in FLAVORS {
        let config = t.config().ring_size(4096);
        let long_timeout = ServerOptions::default().config(&config).grace(HANG_TIMEOUT);
        let service = Service::at(t, &t.address, flavor, long_timeout);
        let mut client = service.client(t);
        let mut idle = service.client(t);
        let slow = client.start(numbered(HOLD, 1));
        // More replies than the connection holds, so that some are still queued at the server when
        // it is told to stop. The calls go in one batch: sent singly, they could use up the server's
        // twelve receives, and a shutdown refuses the calls that are still queued in the client.
        let mut batch = client.batch();
        let large: Vec<_> = (0..30).map(|_| batch.start(numbered(SIZED, 900))).collect();
        drop(batch);
        let held = service.state.take_held(1);
        let address = service.address.clone();
        let stopping = thread::spawn(|| {
            service.shutdown().unwrap();
        });
        eventually("it takes no more clients", || {
            Client::connect_with(&address, &options(t)).is_err()
        });
        for id in large {
            assert_pattern(&client.wait(id).unwrap(), 1, 900);
        }
        eventually("it takes no more calls", || {
            let refusal = client.call(numbered(ECHO, 0)).err();
            let Some(error) = refusal else { return false };
            assert_eq!(error.kind(), ErrorKind::ShuttingDown);
            true
        });
        assert!(!stopping.is_finished() && !held[0].is_cancelled());
        for held_call in held {
            held_call.release();
        }
        assert_eq!(number(&client.wait(slow).unwrap()), 1);
        stopping.join().unwrap();
        assert_rpc_fails(idle.call(numbered(ECHO, 0)), ErrorKind::ShuttingDown);
    }
}

#[scenario(fewer_cards)]
fn shutdown_gives_up_after_the_grace_time(t: &Target) {
    for flavor in FLAVORS {
        let short_timeout =
            ServerOptions::default().config(&t.config()).grace(Duration::from_millis(50));
        let service = Service::at(t, &t.address, flavor, short_timeout);
        let mut client = service.client(t);
        let id = client.start(numbered(HOLD, 1));
        let held = service.state.take_held(1);
        assert_rpc_fails(service.shutdown(), ErrorKind::DeadlineExceeded);
        // The handler did run, so the error must not be `ShuttingDown`.
        assert_rpc_fails(client.wait(id), ErrorKind::Transport);
        assert!(held[0].is_cancelled());
    }
}

#[scenario(fewer_cards, one_device_mode)]
fn shutdown_waits_for_the_one_way_calls_of_a_client_that_has_left(t: &Target) {
    for flavor in FLAVORS {
        for (grace, finishes) in [(HANG_TIMEOUT, true), (Duration::from_millis(20), false)] {
            let service = Service::at(t, &t.address, flavor, server_options(t).grace(grace));
            let mut client = service.client(t);
            client.notify(numbered(HOLD, 1)).unwrap();
            let held = service.state.take_held(1).remove(0);
            client.close().unwrap();
            eventually("the connection has ended", || service.monitor.stats().connections == 0);
            let address = service.address.clone();
            let stopping = thread::spawn(|| service.shutdown());
            if finishes {
                eventually("it is shutting down", || {
                    Client::connect_with(&address, &options(t)).is_err()
                });
                assert!(!stopping.is_finished() && !held.is_cancelled());
                held.release();
                stopping.join().unwrap().unwrap();
            } else {
                assert_rpc_fails(stopping.join().unwrap(), ErrorKind::DeadlineExceeded);
            }
        }
    }
}

#[scenario(fewer_cards)]
fn a_client_that_leaves_cancels_its_calls(t: &Target) {
    for flavor in FLAVORS {
        let service = Service::start(t, flavor);
        let mut client = service.client(t);
        client.notify(numbered(HOLD, 0)).unwrap();
        client.start(numbered(HOLD, 1));
        let held = service.state.take_held(2);
        drop(client);
        eventually("the call is cancelled", || held[1].is_cancelled());
        assert!(!held[0].is_cancelled(), "nobody was waiting for the one-way call");
    }
}

#[scenario(fewer_cards)]
fn reconnecting_gives_up_after_its_attempts_or_at_the_deadline(t: &Target) {
    let service = Service::start(t, Flavor::Reactor);
    let address = service.address.clone();
    let connect = |backoff| Client::connect_with(&address, &options(t).reconnect(backoff)).unwrap();
    let mut brief = connect(Backoff::default().attempts(3));
    let mut unlimited_retries = connect(Backoff::default().attempts(u32::MAX));
    for client in [&mut brief, &mut unlimited_retries] {
        assert_rpc_fails(client.call(Request::new(HANG_UP, b"")), ErrorKind::Transport);
        assert_eq!(number(&client.call(numbered(ECHO, 1)).unwrap()), 1);
        assert_rpc_fails(client.call(Request::new(HANG_UP, b"")), ErrorKind::Transport);
    }
    service.shutdown().unwrap();
    let error = assert_rpc_fails(brief.call(numbered(ECHO, 1)), ErrorKind::Transport);
    assert_eq!(error.transport().unwrap().kind(), ringway::ErrorKind::Refused);
    let timed = numbered(ECHO, 1).timeout(Duration::from_millis(100));
    let error = assert_rpc_fails(unlimited_retries.call(timed), ErrorKind::DeadlineExceeded);
    assert!(error.message().contains("with no connection: "), "{error}");
}

#[scenario(fewer_cards)]
fn clients_that_leave_together_do_not_harm_the_server(t: &Target) {
    let rounds = if is_full_run() { 200 } else { t.scale(40).max(3) };
    for flavor in FLAVORS {
        let service = Service::start(t, flavor);
        let together = Barrier::new(4);
        let address = &service.address;
        let state = &service.state;
        let leave = |who: usize| {
            t.enter();
            for round in 0..rounds {
                let client = Client::connect_with(address, &options(t)).map(|mut client| {
                    for n in 0..16 {
                        let hangs_up = n == (round + who) % 32;
                        client.start(numbered(
                            if hangs_up { HANG_UP } else { [ECHO, HOLD][n % 2] },
                            0,
                        ));
                    }
                    client
                });
                if together.wait().is_leader() {
                    // These replies race with the ends of their connections.
                    let held = std::mem::take(&mut *state.held.lock().unwrap());
                    for held_call in held {
                        held_call.release();
                    }
                }
                drop(client.unwrap());
            }
        };
        thread::scope(|scope| {
            for who in 0..4 {
                drop(scope.spawn(move || leave(who)));
            }
        });
        assert_eq!(number(&service.client(t).call(numbered(ECHO, 7)).unwrap()), 7);
        eventually("no call is left pending", || {
            state.held.lock().unwrap().iter().all(HeldCall::is_cancelled)
        });
    }
}
