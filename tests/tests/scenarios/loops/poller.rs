//! The poller.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use ringway::{
    Connecting, Connection, ErrorKind, Interest, Key, Listener, Poller, Receiver, Sender, TryRecv,
    Wait,
};
use ringway_tests::{HANG_TIMEOUT, Target, assert_fails, assert_pattern, pattern, scenario};

use super::support::{SHORT_WAIT, recv_vec, small_ring, spawn, try_send_until_full};

fn wait_for(poller: &mut Poller, time: Duration) -> Vec<(Key, Interest)> {
    let mut found = Vec::new();
    poller.wait(&mut found, Some(time)).unwrap();
    let keys: HashSet<_> = found.iter().map(|found| found.key).collect();
    assert_eq!(keys.len(), found.len(), "a source was reported twice");
    found.iter().map(|found| (found.key, found.ready)).collect()
}

fn wait(poller: &mut Poller) -> Vec<(Key, Interest)> {
    let start = Instant::now();
    let found = wait_for(poller, HANG_TIMEOUT);
    assert!(start.elapsed() < HANG_TIMEOUT, "a wake-up was lost");
    found
}

fn take(poller: &mut Poller, key: Key) -> Option<Vec<u8>> {
    let conn = poller.get_mut::<Connection>(key).unwrap();
    conn.try_recv().unwrap().message().map(|message| message.to_vec())
}

#[scenario(fewer_cards, one_device_mode)]
fn a_poller_connects_accepts_and_receives_on_mixed_back_ends(t: &Target) {
    let mut poller = Poller::new().unwrap();
    for address in [&t.address, "shm://", "tcp://127.0.0.1:0"] {
        let needs_no_tls = t.is_tls() && address != t.address;
        let config = if needs_no_tls { ringway::Config::default() } else { t.config() };
        let listener = Listener::bind_with(address, &config).unwrap();
        let connecting = Connecting::start_with(listener.local_addr(), &config).unwrap();
        poller.insert(listener, Interest::READABLE);
        poller.insert(connecting, Interest::READABLE);
    }
    let mut received = 0;
    while received < 6 {
        for (key, _) in wait(&mut poller) {
            let made = if let Some(listener) = poller.get::<Listener>(key) {
                listener.try_accept().unwrap()
            } else if let Some(connecting) = poller.remove::<Connecting>(key) {
                Some(connecting.wait().unwrap())
            } else {
                assert_eq!(take(&mut poller, key).unwrap(), b"hello");
                received += 1;
                None
            };
            if let Some(mut conn) = made {
                conn.send(b"hello").unwrap();
                poller.insert(conn, Interest::READABLE);
            }
        }
    }
    assert_eq!(poller.len(), 9);
}

#[scenario(fewer_cards, one_device_mode)]
fn a_poller_is_level_triggered_and_obeys_interests(t: &Target) {
    let (mut a, b) = t.pair();
    let mut poller = Poller::new().unwrap();
    let key = poller.insert(b, Interest::READABLE);
    let start = Instant::now();
    assert_eq!(wait_for(&mut poller, SHORT_WAIT), []);
    assert!(start.elapsed() >= SHORT_WAIT);
    a.send(b"one").unwrap();
    while wait_for(&mut poller, Duration::ZERO).is_empty() {
        assert!(start.elapsed() < HANG_TIMEOUT);
    }
    assert_eq!(wait(&mut poller), [(key, Interest::READABLE)]);
    poller.set_interest(key, Interest::NONE).unwrap();
    assert_eq!(wait_for(&mut poller, SHORT_WAIT), []);
    let both = Interest::READABLE | Interest::WRITABLE;
    poller.set_interest(key, both).unwrap();
    assert_eq!(wait(&mut poller), [(key, both)]);

    assert!(poller.remove::<Listener>(key).is_none());
    let b = poller.remove::<Connection>(key).unwrap();
    let again = poller.insert(b, Interest::READABLE);
    assert!(poller.get::<Connection>(key).is_none(), "an old key names the new source");
    assert_fails(poller.set_interest(key, both), ErrorKind::InvalidInput, &["removed"]);
    assert_eq!(take(&mut poller, again).unwrap(), b"one");
}

#[scenario(fewer_cards, one_device_mode)]
fn a_blocking_call_on_a_polled_source_loses_no_wake_up(t: &Target) {
    let (mut a, b) = t.pair();
    let mut poller = Poller::with_wait(Wait::Sleep).unwrap();
    let key = poller.insert(b, Interest::READABLE);
    assert_eq!(wait_for(&mut poller, SHORT_WAIT), []);
    poller.get_mut::<Connection>(key).unwrap().recv_timeout(SHORT_WAIT).unwrap_err();
    let sender = spawn(t, move || {
        std::thread::sleep(SHORT_WAIT);
        a.send(b"late").map(|()| a)
    });
    assert_eq!(wait(&mut poller), [(key, Interest::READABLE)]);
    sender.join().unwrap().unwrap();
}

#[scenario(fewer_cards, one_device_mode)]
fn both_halves_of_a_connection_share_a_poller(t: &Target) {
    let (a, mut b) = t.pair_with(&small_ring(t));
    let mut poller = Poller::with_wait(Wait::Sleep).unwrap();
    let (mut tx, rx) = a.into_split();
    let sent = try_send_until_full(|message| tx.try_send(message));
    let tx = poller.insert(tx, Interest::WRITABLE);
    let rx = poller.insert(rx, Interest::READABLE);
    wait_for(&mut poller, SHORT_WAIT);
    for number in 0..sent {
        assert_pattern(&recv_vec(&mut b), number, 400);
    }
    assert_eq!(wait(&mut poller), [(tx, Interest::WRITABLE)]);
    drop(poller.remove::<Sender>(tx).unwrap());
    assert_eq!(wait_for(&mut poller, SHORT_WAIT), []);
    b.send(b"still heard").unwrap();
    assert_eq!(wait(&mut poller), [(rx, Interest::READABLE)]);
    assert!(poller.get_mut::<Receiver>(rx).unwrap().try_recv().unwrap().message().is_some());
}

#[scenario(on(shm), because = "it makes no connection")]
fn a_waker_is_never_lost(_: &Target) {
    for strategy in [Wait::Sleep, Wait::Adaptive] {
        let mut poller = Poller::with_wait(strategy).unwrap();
        let waker = poller.waker();
        let turn = Arc::new(AtomicU64::new(0));
        let seen = turn.clone();
        let other = std::thread::spawn(move || {
            for round in 0..500 {
                while seen.load(Relaxed) < round {
                    std::thread::yield_now();
                }
                waker.wake();
            }
        });
        for round in 1..=500 {
            let start = Instant::now();
            assert!(poller.wait(&mut Vec::new(), Some(HANG_TIMEOUT)).unwrap());
            assert!(start.elapsed() < HANG_TIMEOUT);
            turn.store(round, Relaxed);
        }
        other.join().unwrap();
        assert!(!poller.wait(&mut Vec::new(), Some(SHORT_WAIT)).unwrap());
    }
}

#[scenario(fewer_cards, one_device_mode)]
fn a_source_that_is_always_ready_starves_no_sleeping_one(t: &Target) {
    let (mut quiet, b) = t.pair();
    let mut poller = Poller::new().unwrap();
    let key = poller.insert(b, Interest::READABLE);
    assert_eq!(wait_for(&mut poller, SHORT_WAIT), []);
    let (mut flooder, flooded) = Connection::pair("shm://").unwrap();
    flooder.send(b"never taken").unwrap();
    poller.insert(flooded, Interest::READABLE);
    quiet.send(b"me too").unwrap();
    let start = Instant::now();
    while wait(&mut poller).iter().all(|(found, _)| *found != key) {
        assert!(start.elapsed() < HANG_TIMEOUT, "it was starved");
    }
}

#[scenario(fewer_cards, one_device_mode)]
fn a_burst_to_a_sleeping_poller_arrives_with_no_further_traffic(t: &Target) {
    const BURST: u64 = 64;
    let config = t.config().ring_size(32 << 10);
    let mut poller = Poller::new().unwrap();
    let (mut senders, receivers): (Vec<_>, Vec<_>) = (0..16).map(|_| t.pair_with(&config)).unzip();
    for conn in receivers {
        _ = poller.insert(conn, Interest::READABLE);
    }
    assert_eq!(wait_for(&mut poller, SHORT_WAIT), []);
    let sending = spawn(t, move || {
        for number in 0..BURST {
            for conn in &mut senders {
                conn.send(&pattern(number, 20)).unwrap();
            }
        }
        senders
    });
    let mut got = [0; 16];
    while got != [BURST; 16] {
        for (key, _) in wait(&mut poller) {
            assert_pattern(&take(&mut poller, key).unwrap(), got[key.index()], 20);
            got[key.index()] += 1;
        }
    }
    sending.join().unwrap();
}

#[scenario(fewer_cards, one_device_mode)]
fn urgent_interest_wakes_for_an_urgent_message_a_full_ring_or_the_end(t: &Target) {
    for cause in ["urgent", "full", "finish", "abort"] {
        let (mut a, b) = t.pair_with(&small_ring(t));
        let mut poller = Poller::new().unwrap();
        let key = poller.insert(b, Interest::URGENT);
        a.send(b"plain").unwrap();
        assert_eq!(wait_for(&mut poller, SHORT_WAIT), []);
        match cause {
            "urgent" => a.send_urgent(b"now").unwrap(),
            "full" => _ = try_send_until_full(|message| a.try_send(message)),
            "finish" => a.finish().unwrap(),
            _ => a.abort(),
        }
        assert_eq!(wait(&mut poller), [(key, Interest::URGENT)], "{cause}");
    }
}

#[scenario(fewer_cards, one_device_mode)]
fn a_poller_tells_when_a_buffer_is_back(t: &Target) {
    let (mut a, mut b) = t.pair();
    let mut poller = Poller::new().unwrap();
    let payload = a.pool().alloc(100_000).unwrap().freeze();
    let ticket = a.send_shared(b"", &payload).unwrap();
    let key = poller.insert(a, Interest::COMPLETED);
    let reader = spawn(t, move || (recv_vec(&mut b).len(), b));
    assert_eq!(wait(&mut poller), [(key, Interest::COMPLETED)]);
    assert!(poller.get::<Connection>(key).unwrap().is_complete(ticket));
    let (len, mut b) = reader.join().unwrap();
    assert_eq!((len, wait_for(&mut poller, SHORT_WAIT)), (100_000, vec![]));
    assert!(matches!(b.try_recv().unwrap(), TryRecv::Empty));
}
