//! Rendezvous: two peers that both listen and both connect end up with one connection.

use ringway::{Connection, ErrorKind};
use ringway_tests::{Target, assert_fails, eventually, scenario};

use super::support::{SHORT_WAIT, block_on, recv_vec, small_ring, spawn};

fn free_addresses(t: &Target) -> [String; 2] {
    [t.listen(), t.listen()].map(|listener| listener.local_addr().to_string())
}

#[scenario(fewer_cards, one_device_mode)]
fn a_rendezvous_gives_one_connection_whichever_side_starts(t: &Target) {
    for round in 0..t.scale(40).max(3) {
        let [a, b] = free_addresses(t);
        let side = |local: &String, remote: &String, name: u8, late: bool| {
            let local = local.clone();
            let remote = remote.replace("tcp://127.0.0.1", "tcp://localhost");
            let config = small_ring(t).user_data([name; ringway::MAX_REQUEST_DATA]);
            spawn(t, move || {
                std::thread::sleep(SHORT_WAIT * u32::from(late));
                Connection::rendezvous_with(local, remote, &config).unwrap()
            })
        };
        let sides = [side(&a, &b, 1, round == 1), side(&b, &a, 2, round == 2)];
        let [mut left, mut right] = sides.map(|side| side.join().unwrap());
        assert_eq!([&left.info().peer_data[..], &right.info().peer_data], [[2; 24], [1; 24]]);
        left.send(b"there").unwrap();
        right.send(b"back").unwrap();
        assert_eq!([recv_vec(&mut right), recv_vec(&mut left)], [&b"there"[..], b"back"]);
    }
}

#[scenario(fewer_cards, one_device_mode)]
fn a_rendezvous_takes_only_the_peer_that_it_names(t: &Target) {
    let [a, b] = free_addresses(t);
    let config = small_ring(t);
    let local = a.clone();
    let remote = b.clone();
    let settings = config.clone();
    let waiting = spawn(t, move || Connection::rendezvous_with(local, remote, &settings).unwrap());
    eventually("it turns a plain client away", || {
        Connection::connect_with(&a, &config).unwrap_err().kind() == ErrorKind::Rejected
    });
    let short_timeout = config.clone().connect_timeout(3 * SHORT_WAIT);
    assert_fails(
        Connection::rendezvous_with(&t.address, &a, &short_timeout),
        ErrorKind::TimedOut,
        &[&a],
    );
    let mut right = block_on(ringway::tokio::Connection::rendezvous_with(&b, &a, &config)).unwrap();
    right.try_send(b"it is me").unwrap();
    assert_eq!(recv_vec(&mut waiting.join().unwrap()), b"it is me");
}

#[scenario(fewer_cards, one_device_mode)]
fn a_rendezvous_with_oneself_or_a_plain_listener_is_refused(t: &Target) {
    let [own, _] = free_addresses(t);
    let meet =
        |local: &str, remote: &str| Connection::rendezvous_with(local, remote, &small_ring(t));
    assert_fails(meet(&own, &own), ErrorKind::InvalidInput, &["own address"]);
    let listener = t.listen();
    let address = listener.local_addr();
    let server = spawn(t, move || listener.accept());
    assert_fails(meet(&t.address, address.as_str()), ErrorKind::Incompatible, &["both sides"]);
    server.join().unwrap().unwrap();
}
