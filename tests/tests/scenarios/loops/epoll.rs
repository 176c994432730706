//! A user's own epoll loop.

use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::time::Duration;

use ringway::{Connecting, ErrorKind, Interest, Pollable, TryRecv, Wait};
use rustix::event::epoll::{self, EventData, EventFlags};

use super::support::{MOMENT, fill_up, next, small, spawn};
use ringway_tests::{HANG_TIMEOUT, Target, assert_pattern, eventually, pattern, scenario};

struct Loop(OwnedFd, EventFlags);

impl Loop {
    /// A level-triggered and an edge-triggered one.
    fn both() -> [Self; 2] {
        let new = |flags| Self(epoll::create(epoll::CreateFlags::CLOEXEC).unwrap(), flags);
        [EventFlags::IN, EventFlags::IN | EventFlags::ET].map(new)
    }

    fn add(&self, source: &mut impl Pollable, token: usize) {
        let token = EventData::new_u64(token as u64);
        epoll::add(&self.0, source.descriptor().unwrap(), token, self.1).unwrap();
    }

    fn wait_for(&self, time: Duration) -> Vec<usize> {
        let (mut events, time) = ([MaybeUninit::uninit(); 32], time.try_into().unwrap());
        let (events, _) = epoll::wait(&self.0, &mut events, Some(&time)).unwrap();
        events.iter().map(|event| event.data.u64() as usize).collect()
    }

    fn wait(&self) -> Vec<usize> {
        let tokens = self.wait_for(HANG_TIMEOUT);
        assert!(!tokens.is_empty(), "a wake-up was lost");
        tokens
    }
}

#[scenario(fewer_cards, one_device_mode)]
fn an_epoll_loop_connects_and_accepts_without_blocking(t: &Target) {
    for events in Loop::both() {
        let mut listener = t.listen();
        let mut connecting = Connecting::start_with(listener.local_addr(), &t.config()).unwrap();
        events.add(&mut listener, 0);
        events.add(&mut connecting, 1);
        let (mut server, mut client) = (None, None);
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
        assert_eq!(next(&mut server.unwrap()), b"made");
    }
}

/// This loop never arms: it relies on refused calls, as it could with sockets.
#[scenario(fewer_cards, one_device_mode)]
fn one_epoll_loop_drives_big_replies_with_try_calls_alone(t: &Target) {
    const REPLY: usize = 100 << 10;
    let (count, config) = (t.scale(100).max(4) as u64, small(t).max_in_flight(128 << 10));
    for events in Loop::both() {
        let (mut clients, mut servers): (Vec<_>, Vec<_>) =
            (0..8).map(|_| t.pair_with(&config)).unzip();
        servers.iter_mut().chain(&mut clients).zip(0..).for_each(|(end, at)| events.add(end, at));
        // Each client's requests and replies, and each server's.
        let (mut asked, mut got, mut seen, mut answered) = ([0; 8], [0; 8], [0; 8], [0; 8]);
        let goes = |sent: ringway::Result<()>| {
            sent.inspect_err(|error| assert_eq!(error.kind(), ErrorKind::Full, "{error}")).is_ok()
        };
        while got != [count; 8] {
            for token in events.wait() {
                let at = token % 8;
                if token < 8 {
                    while let TryRecv::Message(_) = servers[at].try_recv().unwrap() {
                        seen[at] += 1;
                    }
                    while answered[at] < seen[at]
                        && goes(servers[at].try_send(&pattern(answered[at], REPLY)))
                    {
                        answered[at] += 1;
                    }
                } else {
                    while asked[at] < count && goes(clients[at].try_send(b"more")) {
                        asked[at] += 1;
                    }
                    while let TryRecv::Message(reply) = clients[at].try_recv_ref().unwrap() {
                        assert_pattern(&reply, got[at], REPLY);
                        got[at] += 1;
                    }
                }
            }
        }
    }
}

#[scenario(fewer_cards, one_device_mode)]
fn a_loop_that_takes_one_message_per_wake_up_gets_them_all(t: &Target) {
    for events in Loop::both() {
        let (mut a, mut b) = t.pair();
        events.add(&mut b, 0);
        (0..20).for_each(|number| a.send(&pattern(number, 50)).unwrap());
        let mut got = 0;
        while got < 20 {
            events.wait();
            if let TryRecv::Message(message) = b.try_recv().unwrap() {
                assert_pattern(&message, got, 50);
                got += 1;
            }
            b.arm(Interest::READABLE).unwrap();
        }
        while !events.wait_for(MOMENT).is_empty() {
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
fn a_descriptor_fires_when_room_comes_back(t: &Target) {
    for events in Loop::both() {
        let (a, mut b) = t.pair_with(&small(t));
        let (mut tx, _rx) = a.into_split();
        events.add(&mut tx, 0);
        let sent = fill_up(|message| tx.try_send(message));
        let reader = spawn(t, move || {
            (0..=sent).for_each(|number| assert_pattern(&next(&mut b), number, 400));
        });
        while tx.try_send(&pattern(sent, 400)).is_err() {
            events.wait();
        }
        reader.join().unwrap();
    }
}

#[scenario(fewer_cards, one_device_mode)]
fn a_descriptor_armed_for_urgent_messages_lets_the_others_wait(t: &Target) {
    for events in Loop::both() {
        let (mut a, mut b) = t.pair();
        events.add(&mut b, 0);
        assert_eq!(b.arm(Interest::URGENT).unwrap(), Interest::NONE);
        a.send(b"plain").unwrap();
        while !events.wait_for(MOMENT).is_empty() {
            assert!(!t.is_shm(), "a plain message woke it");
            assert_eq!(b.arm(Interest::URGENT).unwrap(), Interest::NONE);
        }
        a.send_urgent(b"urgent").unwrap();
        while events.wait().is_empty() || b.arm(Interest::URGENT).unwrap().is_empty() {}
        assert_eq!([next(&mut b), next(&mut b)], [&b"plain"[..], b"urgent"]);
    }
}

#[scenario(fewer_cards, one_device_mode)]
fn a_loop_that_accepts_one_client_per_wake_up_gets_them_all(t: &Target) {
    let [_, events] = Loop::both();
    let mut listener = t.listen();
    events.add(&mut listener, 0);
    let (address, config) = (listener.local_addr(), t.config());
    let mut clients = [(); 2].map(|()| Connecting::start_with(&address, &config).unwrap());
    // Both requests are in before the loop's first look, so they make one edge.
    for _ in 0..20 {
        assert!(clients.iter_mut().all(|client| client.try_wait().unwrap().is_none()));
        std::thread::sleep(MOMENT / 10);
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
fn a_refused_send_does_not_swallow_the_news_of_a_returned_buffer(t: &Target) {
    let (mut a, mut b) = t.pair_with(&small(t));
    let payload = a.pool().alloc(2048).unwrap().freeze();
    assert!(a.arm(Interest::COMPLETED).unwrap().is_empty());
    let ticket = a.send_shared(&[], &payload).unwrap();
    next(&mut b);
    ringway_tests::eventually("the buffer is back", || a.is_complete(ticket));
    fill_up(|bytes| a.try_send(bytes));
    assert_eq!(a.arm(Interest::COMPLETED).unwrap(), Interest::COMPLETED);
}

/// On TCP the background thread refills the socket, which is then no longer writable.
#[scenario(fewer_cards, one_device_mode)]
fn a_descriptor_fires_for_a_buffer_that_comes_back_behind_the_loops_back(t: &Target) {
    const LEN: usize = 1 << 20;
    for events in Loop::both() {
        let (mut a, mut b) = t.pair_with(&t.config().max_in_flight(64 << 20));
        events.add(&mut a, 0);
        let payload = a.pool().alloc(LEN).unwrap().freeze();
        let tickets: Vec<_> =
            (0..48).map_while(|_| a.try_send_shared(&[], &payload).ok()).collect();
        while !events.wait_for(MOMENT).is_empty() {
            a.arm(Interest::COMPLETED).unwrap();
        }
        let first_out = tickets.iter().position(|&ticket| !a.is_complete(ticket)).unwrap();
        (0..=first_out).for_each(|_| assert_eq!(next(&mut b).len(), LEN));
        std::thread::sleep(MOMENT);
        while events.wait().is_empty() || a.arm(Interest::COMPLETED).unwrap().is_empty() {}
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
    std::thread::sleep(MOMENT);
    let first_out = tickets.iter().position(|&ticket| !a.is_complete(ticket)).unwrap();
    let out = ((tickets.len() - first_out) * LEN) as u64;
    let sender = spawn(t, move || (a.wait_complete(tickets[first_out]), a));
    // A TCP socket takes more bytes well before it reports being writable.
    while pool.stats().used_bytes == out {
        std::thread::sleep(MOMENT / 8);
        assert_eq!(next(&mut b).len(), LEN);
    }
    eventually("the sender wakes", || sender.is_finished());
    let (waited, a) = sender.join().unwrap();
    waited.unwrap();
    a.abort();
}
