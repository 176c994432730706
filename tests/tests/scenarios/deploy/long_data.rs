//! User data that does not fit in a handshake message.

use std::thread;

use ringway::reactor::{Event, Placement, Reactor};
use ringway::{Connecting, Connection, ErrorKind, MAX_USER_DATA};
use ringway_tests::{HANG_TIMEOUT, Target, assert_fails, eventually, pattern, scenario};

use super::support::{SECRET, assert_carries_messages, connect_and_answer};

#[scenario(one_device_mode)]
fn the_longest_user_data_crosses_beside_a_secret_and_features(t: &Target) {
    let config = t.config().secret(SECRET).offer_feature("v", [7; 100]);
    let listener = t.listen_with(&config);
    let [asked, answered] = [1, 2].map(|seed| pattern(seed, MAX_USER_DATA));
    let (client, server) =
        connect_and_answer(t, &listener, &config.clone().user_data(&asked), |request| {
            assert_eq!(request.user_data(), asked);
            request.accept_with(&answered).unwrap()
        });
    let client = client.unwrap();
    assert_eq!((&server.info().peer_data, &client.info().peer_data), (&asked, &answered));
    assert_carries_messages((client, server));

    // With its tag, the second of these no longer fits in the answer itself.
    for len in [100, 101] {
        let (rejected, ()) = connect_and_answer(t, &listener, &config, |request| {
            request.reject(&answered[..len]).unwrap()
        });
        assert_eq!(
            assert_fails(rejected, ErrorKind::Rejected, &[]).rejection(),
            Some(&answered[..len])
        );
    }
}

#[scenario(fewer_cards, one_device_mode)]
fn a_reactor_sees_who_asks_and_gives_a_long_reply(t: &Target) {
    let reactor = Reactor::start(|_, (): &mut (), event| {
        if let Event::Request(admission) = event {
            let who =
                [admission.peer_credentials().is_some(), !admission.peer_certificates().is_empty()];
            admission.accept_with(&who.map(u8::from).repeat(100)).unwrap();
        }
    });
    let reactor = reactor.unwrap();
    let address = reactor.listen_with(&t.address, &t.config(), Placement::Spread, || ()).unwrap();
    let client = Connection::connect_with(address, &t.config()).unwrap();
    assert_eq!(client.info().peer_data, [t.is_shm(), t.is_tls()].map(u8::from).repeat(100));
}

#[scenario(one_device_mode)]
fn a_long_answer_outlives_its_listener(t: &Target) {
    let answer = pattern(1, 1000);
    for accepts in [true, false] {
        let listener = t.listen();
        let address = listener.local_addr();
        let (client, server) = thread::scope(|scope| {
            let server = scope.spawn(|| {
                t.enter();
                let listener = listener;
                let request = listener.request_timeout(HANG_TIMEOUT).unwrap();
                if accepts {
                    return Some(request.accept_with(&answer).unwrap());
                }
                request.reject(&answer).unwrap();
                None
            });
            (Connection::connect_with(&address, &t.config()), server.join().unwrap())
        });
        match server {
            Some(server) => {
                assert_eq!(client.as_ref().unwrap().info().peer_data, answer);
                assert_carries_messages((client.unwrap(), server));
            }
            None => assert_eq!(client.unwrap_err().rejection(), Some(&answer[..])),
        }
    }
}

#[scenario(
    on(rdma),
    fewer_cards,
    one_device_mode,
    because = "only RDMA keeps answers to be fetched"
)]
fn long_answers_that_were_fetched_leave_room_for_new_clients(t: &Target) {
    const BACKLOG: usize = 8;
    const AT_ONCE: usize = 3;
    let config = t.config().secret(SECRET).ring_size(16 << 10);
    let listener = t.listen_with(&config.clone().backlog(BACKLOG).connect_timeout(HANG_TIMEOUT));
    let mut servers = Vec::new();
    for at_once in [1; BACKLOG].into_iter().chain([AT_ONCE]) {
        let start = |_| Connecting::start_with(listener.local_addr(), &config).unwrap();
        let mut clients = Vec::from_iter((0..at_once).map(start));
        eventually("every client has connected", || {
            if let Some(request) = listener.try_request().unwrap() {
                servers.push(request.accept_with(&[7; 200]).unwrap());
            }
            clients.retain_mut(|client| client.try_wait().unwrap().is_none());
            clients.is_empty()
        });
    }
    assert_eq!(servers.len(), BACKLOG + AT_ONCE);
}

#[scenario(fewer_cards, one_device_mode)]
fn a_rendezvous_carries_long_user_data_and_a_secret(t: &Target) {
    let addresses = [t.listen(), t.listen()].map(|listener| listener.local_addr());
    let meet = |ours: usize| {
        t.enter();
        let config =
            t.config().secret(SECRET).user_data([ours as u8; 200]).connect_timeout(HANG_TIMEOUT);
        Connection::rendezvous_with(&addresses[ours], &addresses[1 - ours], &config).unwrap()
    };
    let (first, second) = thread::scope(|scope| {
        let second = scope.spawn(|| meet(1));
        (meet(0), second.join().unwrap())
    });
    assert_eq!(
        (&first.info().peer_data[..], &second.info().peer_data[..]),
        (&[1; 200][..], &[0; 200][..])
    );
}
