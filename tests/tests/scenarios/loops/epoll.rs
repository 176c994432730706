//! A user's own epoll loop.

use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::time::Duration;

use ringway::{Connecting, ErrorKind, Interest, Pollable, TryRecv, Wait};
use ringway_tests::{HANG_TIMEOUT, Target, assert_pattern, eventually, pattern, scenario};
use rustix::event::epoll::{self, EventData, EventFlags};

use super::support::{SHORT_WAIT, recv_vec, small_ring, spawn, try_send_until_full};

struct Epoll {
    fd: OwnedFd,
    flags: EventFlags,
}

impl Epoll {
    /// A level-triggered and an edge-triggered epoll instance.
    fn both() -> [Self; 2] {
        let new = |flags| Self { fd: epoll::create(epoll::CreateFlags::CLOEXEC).unwrap(), flags };
        [EventFlags::IN, EventFlags::IN | EventFlags::ET].map(new)
    }

    fn add(&self, source: &mut impl Pollable, token: usize) {
        let token = EventData::new_u64(token as u64);
        epoll::add(&self.fd, source.descriptor().unwrap(), token, self.flags).unwrap();
    }

    fn wait_for(&self, time: Duration) -> Vec<usize> {
        let mut events = [MaybeUninit::uninit(); 32];
        let time = time.try_into().unwrap();
        let (events, _) = epoll::wait(&self.fd, &mut events, Some(&time)).unwrap();
        events.iter().map(|event| event.data.u64() as usize).collect()
    }

    fn wait(&self) -> Vec<usize> {
        let tokens = self.wait_for(HANG_TIMEOUT);
        assert!(!tokens.is_empty(), "a wake-up was lost");
        tokens
    }

    /// Waits for at least one wake-up, and for more until `source` is ready for `interest`.
    fn wait_until_ready(&self, source: &mut impl Pollable, interest: Interest) {
        self.wait();
        while source.arm(interest).unwrap().is_empty() {
            self.wait();
        }
    }
}

#[scenario(fewer_cards, one_device_mode)]
fn an_epoll_loop_connects_and_accepts_without_blocking(t: &Target) {
    for events in Epoll::both() {
        let mut listener = t.listen();
        let mut connecting = Connecting::start_with(listener.local_addr(), &t.config()).unwrap();
        events.add(&mut listener, 0);
        events.add(&mut connecting, 1);
        let mut server = None;
        let mut client = None;
        while server.is_none() || client.is_none() {
            for token in events.wait() {
                match token {
                    0 if server.is_none() => server = listener.try_accept().unwrap(),
                    1 if client.is_none() => client = connecting.try_wait().unwrap(),
                    _ => {}
                }
            }
        }
        client.unwrap().send(b"made").unwrap();
        assert_eq!(recv_vec(&mut server.unwrap()), b"made");
    }
}

/// This loop never calls `arm`: it relies on calls that fail with `Full` or find nothing, as it
/// could with sockets.
#[scenario(fewer_cards, one_device_mode)]
fn one_epoll_loop_drives_large_replies_with_try_calls_alone(t: &Target) {
    const REPLY: usize = 100 << 10;
    let count = t.scale(100).max(4) as u64;
    let config = small_ring(t).max_in_flight(128 << 10);
    for events in Epoll::both() {
        let (mut clients, mut servers): (Vec<_>, Vec<_>) =
            (0..8).map(|_| t.pair_with(&config)).unzip();
        for (end, at) in servers.iter_mut().chain(&mut clients).zip(0..) {
            events.add(end, at);
        }
        // For each connection: the client's requests sent and replies received, and the server's
        // requests received and replies sent.
        let mut requests_sent = [0; 8];
        let mut replies_received = [0; 8];
        let mut requests_received = [0; 8];
        let mut replies_sent = [0; 8];
        let is_sent = |sent: ringway::Result<()>| {
            sent.inspect_err(|error| assert_eq!(error.kind(), ErrorKind::Full, "{error}")).is_ok()
        };
        while replies_received != [count; 8] {
            for token in events.wait() {
                let at = token % 8;
                if token < 8 {
                    while let TryRecv::Message(_) = servers[at].try_recv().unwrap() {
                        requests_received[at] += 1;
                    }
                    while replies_sent[at] < requests_received[at]
                        && is_sent(servers[at].try_send(&pattern(replies_sent[at], REPLY)))
                    {
                        replies_sent[at] += 1;
                    }
                } else {
                    while requests_sent[at] < count && is_sent(clients[at].try_send(b"more")) {
                        requests_sent[at] += 1;
                    }
                    while let TryRecv::Message(reply) = clients[at].try_recv_ref().unwrap() {
                        assert_pattern(&reply, replies_received[at], REPLY);
                        replies_received[at] += 1;
                    }
                }
            }
        }
    }
}

#[scenario(fewer_cards, one_device_mode)]
fn a_loop_that_takes_one_message_per_wake_up_gets_them_all(t: &Target) {
    for events in Epoll::both() {
        let (mut a, mut b) = t.pair();
        events.add(&mut b, 0);
        for number in 0..20 {
            a.send(&pattern(number, 50)).unwrap();
        }
        let mut received = 0;
        while received < 20 {
            events.wait();
            if let TryRecv::Message(message) = b.try_recv().unwrap() {
                assert_pattern(&message, received, 50);
                received += 1;
            }
            b.arm(Interest::READABLE).unwrap();
        }
        while !events.wait_for(SHORT_WAIT).is_empty() {
            assert_eq!(b.arm(Interest::READABLE).unwrap(), Interest::NONE);
        }
        a.abort();
        while b.arm(Interest::READABLE).unwrap().is_empty() {
            events.wait();
        }
        assert_eq!(b.try_recv().unwrap_err().kind(), ErrorKind::PeerLost);
    }
}

#[scenario(fewer_cards, one_device_mode)]
fn a_readiness_fd_fires_when_room_comes_back(t: &Target) {
    for events in Epoll::both() {
        let (a, mut b) = t.pair_with(&small_ring(t));
        let (mut tx, _rx) = a.into_split();
        events.add(&mut tx, 0);
        let sent = try_send_until_full(|message| tx.try_send(message));
        let reader = spawn(t, move || {
            for number in 0..=sent {
                assert_pattern(&recv_vec(&mut b), number, 400);
            }
        });
        while tx.try_send(&pattern(sent, 400)).is_err() {
            events.wait();
        }
        reader.join().unwrap();
    }
}

#[scenario(fewer_cards, one_device_mode)]
fn a_readiness_fd_armed_for_urgent_messages_ignores_the_others(t: &Target) {
    for events in Epoll::both() {
        let (mut a, mut b) = t.pair();
        events.add(&mut b, 0);
        assert_eq!(b.arm(Interest::URGENT).unwrap(), Interest::NONE);
        a.send(b"plain").unwrap();
        while !events.wait_for(SHORT_WAIT).is_empty() {
            assert!(!t.is_shm(), "a plain message woke it");
            assert_eq!(b.arm(Interest::URGENT).unwrap(), Interest::NONE);
        }
        a.send_urgent(b"urgent").unwrap();
        events.wait_until_ready(&mut b, Interest::URGENT);
        assert_eq!([recv_vec(&mut b), recv_vec(&mut b)], [&b"plain"[..], b"urgent"]);
    }
}

#[scenario(fewer_cards, one_device_mode)]
fn a_loop_that_accepts_one_client_per_wake_up_gets_them_all(t: &Target) {
    let [_, events] = Epoll::both();
    let mut listener = t.listen();
    events.add(&mut listener, 0);
    let address = listener.local_addr();
    let config = t.config();
    let mut clients = [(); 2].map(|()| Connecting::start_with(&address, &config).unwrap());
    // Both requests arrive before the loop first waits, so epoll reports a single edge.
    for _ in 0..20 {
        assert!(clients.iter_mut().all(|client| client.try_wait().unwrap().is_none()));
        std::thread::sleep(SHORT_WAIT / 10);
    }
    let mut accepted = Vec::new();
    while accepted.len() < 2 {
        assert!(clients.iter_mut().all(|client| client.arm(Interest::READABLE).is_ok()));
        events.wait();
        accepted.extend(listener.try_accept().unwrap());
        listener.arm(Interest::READABLE).unwrap();
    }
}

#[scenario(fewer_cards, one_device_mode)]
fn a_refused_send_does_not_clear_completed_readiness(t: &Target) {
    let (mut a, mut b) = t.pair_with(&small_ring(t));
    let payload = a.pool().alloc(2048).unwrap().freeze();
    assert!(a.arm(Interest::COMPLETED).unwrap().is_empty());
    let ticket = a.send_shared(&[], &payload).unwrap();
    recv_vec(&mut b);
    ringway_tests::eventually("the buffer is back", || a.is_complete(ticket));
    try_send_until_full(|bytes| a.try_send(bytes));
    assert_eq!(a.arm(Interest::COMPLETED).unwrap(), Interest::COMPLETED);
}

/// On TCP the background thread refills the socket, so the loop never sees that socket become
/// writable.
#[scenario(fewer_cards, one_device_mode)]
fn a_readiness_fd_fires_for_a_send_that_completes_in_the_background(t: &Target) {
    const LEN: usize = 1 << 20;
    for events in Epoll::both() {
        let (mut a, mut b) = t.pair_with(&t.config().max_in_flight(64 << 20));
        events.add(&mut a, 0);
        let payload = a.pool().alloc(LEN).unwrap().freeze();
        let tickets: Vec<_> =
            (0..48).map_while(|_| a.try_send_shared(&[], &payload).ok()).collect();
        while !events.wait_for(SHORT_WAIT).is_empty() {
            a.arm(Interest::COMPLETED).unwrap();
        }
        let first_out = tickets.iter().position(|&ticket| !a.is_complete(ticket)).unwrap();
        for _ in 0..=first_out {
            assert_eq!(recv_vec(&mut b).len(), LEN);
        }
        std::thread::sleep(SHORT_WAIT);
        events.wait_until_ready(&mut a, Interest::COMPLETED);
        a.abort();
    }
}

#[scenario(fewer_cards, one_device_mode)]
fn a_blocked_sender_wakes_for_a_buffer_that_another_thread_took_back(t: &Target) {
    const LEN: usize = 128 << 10;
    let (mut a, mut b) = t.pair_with(&t.config().wait(Wait::Sleep));
    let pool = a.pool().clone();
    let send = |_| a.try_send_shared(&[], &pool.alloc(LEN).unwrap().freeze()).ok();
    let tickets: Vec<_> = (0..256).map_while(send).collect();
    std::thread::sleep(SHORT_WAIT);
    let first_out = tickets.iter().position(|&ticket| !a.is_complete(ticket)).unwrap();
    let out = ((tickets.len() - first_out) * LEN) as u64;
    let sender = spawn(t, move || (a.wait_complete(tickets[first_out]), a));
    // A TCP socket takes more bytes well before it reports being writable.
    while pool.stats().used_bytes == out {
        std::thread::sleep(SHORT_WAIT / 8);
        assert_eq!(recv_vec(&mut b).len(), LEN);
    }
    eventually("the sender wakes", || sender.is_finished());
    let (waited, a) = sender.join().unwrap();
    waited.unwrap();
    a.abort();
}
