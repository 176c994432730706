//! Listening, connecting, and what the two ends agree on.

use std::time::Duration;

use ringway::{
    Backend, Config, Connecting, Connection, ErrorKind, Listener, MAX_REPLY_DATA, MAX_REQUEST_DATA,
    MAX_USER_DATA, Request, Result,
};
use ringway_tests::*;

use super::support::*;

/// Connects to `listener`, while another thread passes the incoming request to `answer`.
fn connect_and_answer(
    listener: &Listener,
    config: &Config,
    answer: impl FnOnce(Request) + Send,
) -> Result<Connection> {
    run_both(
        || answer(listener.request_timeout(HANG_TIMEOUT).unwrap()),
        || Connection::connect_with(listener.local_addr(), config),
    )
}

/// Connects and accepts, and checks the result.
pub(super) fn assert_serves(t: &Target, listener: &Listener, address: &str) {
    let mut server = None;
    let accept = || server = Some(listener.accept_timeout(HANG_TIMEOUT).unwrap());
    let mut client = run_both(accept, || Connection::connect_with(address, &t.config()).unwrap());
    assert_works(&mut client, &mut server.unwrap());
}

/// User data whose second half is zeros. RDMA pads private data with zeros, and the two must not be
/// confused.
fn data(len: usize) -> Vec<u8> {
    (0..len).map(|index| if index < len / 2 { (index % 255) as u8 + 1 } else { 0 }).collect()
}

#[scenario]
fn user_data_arrives_exactly_in_requests_replies_and_rejections(t: &Target) {
    let listener = t.listen();
    for (asked, answered) in [
        (0, 0),
        (1, 1),
        (MAX_REQUEST_DATA, MAX_REPLY_DATA),
        (MAX_REQUEST_DATA + 1, MAX_REPLY_DATA + 1),
    ] {
        let config = t.config().user_data(data(asked));
        let client = connect_and_answer(&listener, &config, |request| {
            assert_eq!(request.user_data(), data(asked));
            let peer = request.peer_addr().clone();
            let server = request.accept_with(&data(answered)).unwrap();
            assert_eq!((&server.info().peer_data, &server.info().peer_addr), (&data(asked), &peer));
        });
        assert_eq!(client.unwrap().info().peer_data, data(answered));
        let rejected = connect_and_answer(&listener, &config, |request| {
            request.reject(&data(answered)).unwrap()
        });
        let error = assert_fails(rejected, ErrorKind::Rejected, &[listener.local_addr().as_str()]);
        assert_eq!(error.rejection(), Some(&data(answered)[..]));
    }
}

#[scenario]
fn user_data_over_its_limit_is_refused(t: &Target) {
    let listener = t.listen();
    let config = t.config().user_data(data(MAX_USER_DATA + 1));
    let connected = Connection::connect_with(listener.local_addr(), &config);
    assert_fails(connected, ErrorKind::TooLarge, &["4097", "4096"]);
    let long = data(MAX_USER_DATA + 1);
    let words = ["4097", "4096"];
    let answers: [&(dyn Fn(Request) + Sync); 3] = [
        &|request| drop(assert_fails(request.accept_with(&long), ErrorKind::TooLarge, &words)),
        &|request| drop(assert_fails(request.reject(&long), ErrorKind::TooLarge, &words)),
        &drop,
    ];
    for answer in answers {
        assert_fails(connect_and_answer(&listener, &t.config(), answer), ErrorKind::Refused, &[]);
    }
    assert_serves(t, &listener, listener.local_addr().as_str());
}

#[scenario(also_ipv6)]
fn the_ends_agree_on_the_smaller_sizes(t: &Target) {
    let small = t.config().ring_size(8 * KIB).max_in_flight(64 * KIB).receive_buffer_size(512);
    let large = t.config().ring_size(MIB).receive_buffer_size(16 * KIB);
    for (client, server, ring) in
        [(&small, &large, 8 * KIB), (&large, &small, 8 * KIB), (&large, &large, MIB)]
    {
        let (mut a, mut b) = t.pair_of(client, server);
        for info in [a.info(), b.info()] {
            assert_eq!(
                (info.ring_size, info.max_in_flight),
                (ring, if ring == MIB { 16 * MIB } else { 64 * KIB })
            );
            assert_eq!(info.backend.to_string(), if t.is_tls() { "tcp" } else { t.scheme() });
            assert_eq!(info.rdma.as_ref().map(|rdma| rdma.mode), t.mode());
        }
        assert_eq!(a.info().peer_addr, b.info().local_addr);
        assert_eq!(a.info().local_addr, b.info().peer_addr);
        stream(&mut a, &mut b, t.scale(5000), mixed_len);
        stream(&mut b, &mut a, t.scale(5000), mixed_len);
    }
}

#[scenario]
fn a_request_can_be_given_settings_of_its_own(t: &Target) {
    let listener = t.listen();
    let pool = ringway::Pool::new();
    let client = connect_and_answer(&listener, &t.config(), |request| {
        let server = request.config(&t.config().pool(&pool).ring_size(8 * KIB)).accept().unwrap();
        assert_eq!(*server.pool(), pool);
    });
    assert_eq!(client.unwrap().info().ring_size, 8 * KIB);
}

#[scenario]
fn accepting_and_connecting_need_not_block(t: &Target) {
    let listener = t.listen();
    assert!(listener.try_accept().unwrap().is_none() && listener.try_request().unwrap().is_none());
    assert_fails(listener.accept_timeout(SHORT_WAIT), ErrorKind::TimedOut, &[]);
    assert_fails(listener.request_timeout(SHORT_WAIT), ErrorKind::TimedOut, &[]);
    let mut connecting = Connecting::start_with(listener.local_addr(), &t.config()).unwrap();
    let mut client = None;
    let mut server = None;
    eventually("both ends are there", || {
        if client.is_none() {
            client = connecting.try_wait().unwrap();
        }
        if server.is_none() {
            server = listener.try_accept().unwrap();
        }
        client.is_some() && server.is_some()
    });
    assert_fails(connecting.try_wait(), ErrorKind::InvalidInput, &[]);
    assert_works(&mut client.unwrap(), &mut server.unwrap());
}

#[scenario]
fn clients_that_come_at_once_each_get_their_own_connection(t: &Target) {
    let listener = t.listen();
    std::thread::scope(|scope| {
        for n in 0..8 {
            let address = listener.local_addr();
            let config = t.config().user_data([n]);
            scope.spawn(move || {
                expect(&mut Connection::connect_with(address, &config).unwrap(), n.into(), 100);
            });
            scope.spawn(|| {
                let mut conn = listener.accept().unwrap();
                conn.send(&pattern(conn.info().peer_data[0].into(), 100)).unwrap();
            });
        }
    });
}

#[scenario]
fn a_client_that_gave_up_does_not_harm_the_listener(t: &Target) {
    let listener = t.listen();
    let config = t.config().connect_timeout(10 * SHORT_WAIT);
    let connected = Connection::connect_with(listener.local_addr(), &config);
    assert_fails(connected, ErrorKind::TimedOut, &["connect_timeout"]);
    // The abandoned request may still be queued. Accepting it then gives a connection whose peer is
    // lost.
    let serve = || loop {
        let mut conn = listener.accept().unwrap();
        match conn.recv() {
            Ok(message) => return assert_pattern(&message.unwrap(), 1, 10),
            Err(error) => assert_eq!(error.kind(), ErrorKind::PeerLost, "{error}"),
        }
    };
    run_both(serve, || {
        let mut conn = Connection::connect_with(listener.local_addr(), &t.config()).unwrap();
        conn.send(&pattern(1, 10)).unwrap();
    });
}

#[scenario(also_ipv6)]
fn a_dropped_listener_frees_its_address_and_leaves_its_connections(t: &Target) {
    // Alone, so that no other test takes the port in between.
    t.alone(|t| {
        let listener = t.listen();
        let address = listener.local_addr();
        assert_fails(
            Listener::bind_with(&address, &t.config()),
            ErrorKind::InUse,
            &[address.as_str()],
        );
        let mut server = None;
        let accept = |request: Request| server = Some(request.accept().unwrap());
        let mut client = connect_and_answer(&listener, &t.config(), accept).unwrap();
        let mut waiting = Connecting::start_with(&address, &t.config()).unwrap();
        for _ in 0..10 {
            assert!(waiting.try_wait().unwrap().is_none());
            std::thread::sleep(SHORT_WAIT / 4);
        }
        drop(listener);
        assert_fails(waiting.wait(), ErrorKind::Refused, &[]);
        assert_works(&mut client, server.as_mut().unwrap());
        let again = Listener::bind_with(&address, &t.config()).unwrap();
        assert_serves(t, &again, address.as_str());
    });
}

#[scenario]
fn failures_and_closed_connections_leave_nothing_behind(t: &Target) {
    fn mappings() -> usize {
        std::fs::read_to_string("/proc/self/maps").unwrap().matches("/memfd:").count()
    }
    fn round(t: &Target) {
        let listener = t.listen();
        let (mut a, mut b) = t.pair();
        // No other test can take a client's local port, and nobody listens there.
        let mut vacant = a.info().local_addr.to_string();
        vacant += if t.is_shm() { "-vacant" } else { "" };
        let connected = Connection::connect_with(&vacant, &t.config());
        assert_fails(connected, ErrorKind::Refused, &[&vacant, "nobody listens"]);
        Listener::bind(listener.local_addr()).unwrap_err();
        connect_and_answer(&listener, &t.config(), |request| request.reject(b"no").unwrap())
            .unwrap_err();
        drop(Connecting::start_with(listener.local_addr(), &t.config()).unwrap());
        assert_works(&mut a, &mut b);
        a.send(&pattern(0, LARGE)).unwrap();
        t.pair().0.abort();
    }
    t.alone(|t| {
        // The first round starts the background thread, and opens the device.
        round(t);
        std::thread::sleep(10 * SHORT_WAIT);
        let before = open_descriptors();
        for _ in 0..t.scale(50).max(3) {
            round(t);
        }
        eventually("every descriptor is closed", || open_descriptors() <= before);
        eventually("nothing is mapped or locked", || mappings() + status_bytes("VmPin") == 0);
    });
}

#[scenario]
fn a_bad_setting_is_named(t: &Target) {
    let listener = t.listen();
    for (config, name) in [
        (t.config().ring_size(0), "ring_size"),
        (t.config().ring_size(2 * KIB), "ring_size"),
        (t.config().ring_size(100_000), "131072"),
        (t.config().ring_size(usize::MAX), "ring_size"),
        (t.config().receive_buffer_size(256), "receive_buffer_size"),
        (t.config().max_in_flight(5000), "max_in_flight"),
        (t.config().max_message_size(1 << 32), "max_message_size"),
        (t.config().backlog(0), "backlog"),
        (t.config().liveness(Duration::ZERO), "liveness"),
        (t.config().connect_timeout(Duration::ZERO), "connect_timeout"),
    ] {
        assert_fails(Listener::bind_with(&t.address, &config), ErrorKind::InvalidInput, &[name]);
        let connected = Connection::connect_with(listener.local_addr(), &config);
        assert_fails(connected, ErrorKind::InvalidInput, &[name]);
    }
    let (mut a, mut b) = t.pair_with(&t.config().connect_timeout(Duration::MAX));
    assert_works(&mut a, &mut b);
}

#[scenario]
fn a_malformed_address_is_named(t: &Target) {
    let scheme = t.address.split_once(':').unwrap().0;
    let long = "x".repeat(200);
    let rests = match t.listen().local_addr().backend() {
        Backend::Shm => vec!["a b", "a/b", "a\0b", &long],
        _ => vec!["", "localhost", "localhost:", "localhost:65536", "::1:7", "[::1", "1.2.3:7"],
    };
    let malformed = rests.iter().map(|rest| format!("{scheme}://{rest}"));
    for address in malformed.chain(["".into(), scheme.into(), format!("{scheme}s://a")]) {
        let words = [&format!("{address:?}")[..]];
        assert_fails(Listener::bind(&address), ErrorKind::InvalidInput, &words);
        let error = assert_fails(Connection::connect(&address), ErrorKind::InvalidInput, &words);
        assert_eq!(std::io::Error::from(error).kind(), std::io::ErrorKind::InvalidInput);
    }
    if !t.is_shm() {
        assert_fails(Connection::connect(&t.address), ErrorKind::InvalidInput, &["port 0"]);
    }
}
