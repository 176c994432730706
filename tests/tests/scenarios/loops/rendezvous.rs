//! Peer to peer.

use ringway::{Connection, ErrorKind};

use super::support::{MOMENT, block_on, next, small, spawn};
use ringway_tests::{Target, assert_fails, eventually, scenario};

fn free_addresses(t: &Target) -> [String; 2] {
    [t.listen(), t.listen()].map(|listener| listener.local_addr().to_string())
}

#[scenario(fewer_cards, one_device_mode)]
fn two_equals_end_with_one_connection_in_any_order(t: &Target) {
    for round in 0..t.scale(40).max(3) {
        let [a, b] = free_addresses(t);
        let side = |local: &String, remote: &String, name: u8, late: bool| {
            let (local, remote) =
                (local.clone(), remote.replace("tcp://127.0.0.1", "tcp://localhost"));
            let config = small(t).user_data([name; ringway::MAX_REQUEST_DATA]);
            spawn(t, move || {
                std::thread::sleep(MOMENT * u32::from(late));
                Connection::rendezvous_with(local, remote, &config).unwrap()
            })
        };
        let sides = [side(&a, &b, 1, round == 1), side(&b, &a, 2, round == 2)];
        let [mut left, mut right] = sides.map(|side| side.join().unwrap());
        assert_eq!([&left.info().peer_data[..], &right.info().peer_data], [[2; 24], [1; 24]]);
        left.send(b"there").unwrap();
        right.send(b"back").unwrap();
        assert_eq!([next(&mut right), next(&mut left)], [&b"there"[..], b"back"]);
    }
}

#[scenario(fewer_cards, one_device_mode)]
fn a_rendezvous_takes_only_the_peer_that_it_names(t: &Target) {
    let ([a, b], config) = (free_addresses(t), small(t));
    let (local, remote, settings) = (a.clone(), b.clone(), config.clone());
    let waiting = spawn(t, move || Connection::rendezvous_with(local, remote, &settings).unwrap());
    eventually("it turns a plain client away", || {
        Connection::connect_with(&a, &config).unwrap_err().kind() == ErrorKind::Rejected
    });
    let hasty = config.clone().connect_timeout(3 * MOMENT);
    assert_fails(Connection::rendezvous_with(&t.address, &a, &hasty), ErrorKind::TimedOut, &[&a]);
    let mut right = block_on(ringway::tokio::Connection::rendezvous_with(&b, &a, &config)).unwrap();
    right.try_send(b"it is me").unwrap();
    assert_eq!(next(&mut waiting.join().unwrap()), b"it is me");
}

#[scenario(fewer_cards, one_device_mode)]
fn a_rendezvous_with_oneself_or_a_plain_listener_is_refused(t: &Target) {
    let [own, _] = free_addresses(t);
    let meet = |local: &str, remote: &str| Connection::rendezvous_with(local, remote, &small(t));
    assert_fails(meet(&own, &own), ErrorKind::InvalidInput, &["own address"]);
    let listener = t.listen();
    let address = listener.local_addr();
    let server = spawn(t, move || listener.accept());
    assert_fails(meet(&t.address, address.as_str()), ErrorKind::Incompatible, &["both sides"]);
    server.join().unwrap().unwrap();
}
