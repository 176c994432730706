//! What a process's snapshot of itself holds.

use ringway::monitor::{self, ConnectionSnapshot};
use ringway::{Connecting, Connection, Interest, Pollable, Pool, Wait};
use ringway_tests::fork::in_child;
use ringway_tests::{Target, assert_pattern, eventually, pattern, scenario};

use super::support::{query, raw_answer};

fn connection_that(is_wanted: impl Fn(&ConnectionSnapshot) -> bool) -> ConnectionSnapshot {
    monitor::snapshot().connections.into_iter().find(is_wanted).expect("it is listed")
}

#[scenario(fewer_cards)]
fn a_snapshot_has_each_connection_with_its_peer_and_counters(t: &Target) {
    t.alone(|t| {
        let (mut client, mut server) = t.pair();
        client.send(b"one").unwrap();
        server.recv().unwrap();
        client.send(&vec![0; 1 << 20]).unwrap();

        let sender = connection_that(|conn| conn.stats.messages_sent > 0);
        let info = client.info();
        assert_eq!(sender.backend, info.backend.to_string());
        assert_eq!(sender.local_addr, info.local_addr.as_str());
        assert_eq!(sender.peer_addr, info.peer_addr.as_str());
        assert_eq!(sender.peer_credentials, info.peer_credentials);
        assert_eq!((sender.stats.messages_sent, sender.stats.bytes_sent), (2, 3 + (1 << 20)));
        assert!(!sender.has_failed && (t.is_tcp() || sender.stats.backlog_bytes >= 1 << 20));
        let receiver = connection_that(|conn| conn.id != sender.id);
        assert_eq!((receiver.stats.messages_received, receiver.stats.bytes_received), (1, 3));

        client.abort();
        while server.recv().is_ok() {}
        assert!(connection_that(|conn| conn.id == receiver.id).has_failed);
        drop(server);
        eventually("the server end has left the list", || {
            monitor::snapshot().connections.iter().all(|conn| conn.id != receiver.id)
        });
    });
}

#[scenario(fewer_cards, one_device_mode)]
fn a_snapshot_has_each_listener_with_its_waiting_requests(t: &Target) {
    t.alone(|t| {
        let listener = t.listen();
        let mut connecting = Connecting::start_with(listener.local_addr(), &t.config()).unwrap();
        eventually("the request waits", || {
            connecting.arm(Interest::READABLE).unwrap();
            monitor::snapshot().listeners[0].health.waiting_requests == 1
        });
        assert_eq!(monitor::snapshot().listeners[0].address, listener.local_addr().as_str());
        drop(listener);
        assert_eq!(monitor::snapshot().listeners, []);
    });
}

#[scenario(fewer_cards, one_device_mode)]
fn a_snapshot_has_each_pool_once_so_that_memory_adds_up(t: &Target) {
    t.alone(|t| {
        let pool = Pool::with_limit(64 << 20);
        let sharing = t.pair_with(&t.config().pool(&pool));
        let private = t.pair();
        let _from_shared = pool.alloc(1 << 20).unwrap();
        let from_private = private.0.pool().alloc(3 << 20).unwrap();
        let ends = [&sharing.0, &sharing.1, &private.0, &private.1];
        let rings: u64 = ends.iter().map(|end| end.stats().ring_bytes).sum();
        let pools = pool.stats().reserved_bytes + private.0.pool().stats().reserved_bytes;

        let snapshot = monitor::snapshot();
        assert_eq!(snapshot.memory_bytes(), rings + pools);
        let [shared, first, second] = &snapshot.pools[..] else { panic!("{snapshot:#?}") };
        assert!(shared.is_shared && !first.is_shared && !second.is_shared);
        assert_eq!((shared.limit_bytes, shared.stats), (64 << 20, pool.stats()));
        let mut pool_ids: Vec<_> = snapshot.connections.iter().map(|conn| conn.pool_id).collect();
        pool_ids.sort_unstable();
        assert_eq!(pool_ids, [shared.id, shared.id, first.id, second.id]);

        drop(private);
        eventually("only the private pool with a buffer is left", || {
            let snapshot = monitor::snapshot();
            snapshot.connections.len() == 2 && snapshot.pools.len() == 2
        });
        assert!(monitor::snapshot().pools[1].stats.used_bytes >= 3 << 20);
        drop(from_private);
        eventually("it has left too", || monitor::snapshot().pools.len() == 1);
    });
}

#[scenario]
fn snapshots_without_pause_lose_no_message_or_wake_up_and_counters_only_grow(t: &Target) {
    t.alone(|t| {
        let rounds = t.scale(2_000) as u64;
        let len = |round| if round % 4 == 0 { 100_000 } else { 64 };
        let (mut client, mut server) = t.pair_with(&t.config().wait(Wait::Sleep));
        std::thread::scope(|scope| {
            let echoing = scope.spawn(|| {
                t.enter();
                for _ in 0..rounds {
                    let message = server.recv().unwrap().unwrap();
                    server.send(&message).unwrap();
                }
            });
            let asking = scope.spawn(|| {
                t.enter();
                for round in 0..rounds {
                    client.send(&pattern(round, len(round))).unwrap();
                    assert_pattern(&client.recv().unwrap().unwrap(), round, len(round));
                }
            });
            let mut last = 0;
            loop {
                let has_ended = echoing.is_finished() && asking.is_finished();
                let connections = monitor::snapshot().connections;
                let received = connections.iter().map(|conn| conn.stats.messages_received).sum();
                assert!(received >= last);
                last = received;
                if has_ended {
                    break assert_eq!(received, 2 * rounds);
                }
                std::thread::yield_now();
            }
        });
    });
}

#[scenario(on(sockets), because = "no back end adds to what a snapshot holds")]
fn an_answer_holds_no_user_data_feature_secret_message_or_abort_reason(t: &Target) {
    t.alone(|t| {
        let config = t.config().user_data(b"private data").offer_feature("private", b"private");
        let config = config.secret(b"a private secret of sufficient length");
        let _still_open = t.pair_with(&config);
        let (mut client, server) = t.pair_with(&config);
        client.send(b"private message").unwrap();
        server.abort_with(b"private reason");
        client.recv().unwrap_err();
        monitor::start().unwrap();
        let answer = raw_answer(std::process::id()).escape_ascii().to_string();
        assert!(answer.contains(client.info().peer_addr.as_str()), "{answer}");
        assert!(!answer.contains("private"), "{answer}");
    });
}

#[scenario(on(tcp), because = "auto:// falls back to TCP")]
fn an_answer_says_why_auto_used_no_better_back_end(t: &Target) {
    t.alone(|t| {
        let listener = t.listen();
        let address = listener.local_addr().as_str().replace("tcp://", "auto://");
        let connecting = std::thread::spawn(|| Connection::connect(address).unwrap());
        let _server = listener.accept().unwrap();
        let client = connecting.join().unwrap();
        let reasons: Vec<_> = client.info().passed_over.iter().map(ToString::to_string).collect();
        assert!(!reasons.is_empty());

        monitor::start().unwrap();
        let connections = query(std::process::id()).unwrap().connections;
        assert!(connections.iter().any(|conn| conn.passed_over == reasons), "{connections:#?}");
    });
}

#[scenario(on(sockets), because = "the lists are the same on every back end")]
fn a_forked_child_lists_nothing_of_its_parent(t: &Target) {
    t.alone(|t| {
        let counts = || {
            let snapshot = monitor::snapshot();
            [snapshot.listeners.len(), snapshot.connections.len(), snapshot.pools.len()]
        };
        let _handles = in_child((Pool::new(), t.listen(), t.pair()), |inherited| {
            assert_eq!(counts(), [0, 0, 0]);
            let _own = (Pool::new(), t.listen(), t.pair());
            drop(inherited);
            assert_eq!(counts(), [1, 2, 3]);
        });
        assert_eq!(counts(), [1, 2, 3]);
    });
}
