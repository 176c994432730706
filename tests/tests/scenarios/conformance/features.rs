//! Features that applications offer and require by name, through every way of connecting.

use std::sync::mpsc;
use std::thread;

use ringway::reactor::{Event, Placement, Reactor};
use ringway::{Config, Connecting, Connection, ErrorKind, Info, Listener, RdmaMode};
use ringway_tests::{HANG_TIMEOUT, Target, assert_fails, eventually, pattern, scenario};

fn assert_works(client: &mut Connection, server: &mut Connection) {
    client.send(b"there").unwrap();
    server.send(b"back").unwrap();
    assert_eq!(&server.recv_timeout(HANG_TIMEOUT).unwrap().unwrap()[..], b"there");
    assert_eq!(&client.recv_timeout(HANG_TIMEOUT).unwrap().unwrap()[..], b"back");
}

fn version(t: &Target, value: &str) -> Config {
    t.config().offer_feature("version", value)
}

fn version_in(info: &Info) -> Option<String> {
    info.peer_feature("version").map(|value| String::from_utf8_lossy(value).into())
}

/// Connects in this thread, while `serve` runs in another.
fn connect<T: Send>(
    t: &Target,
    listener: &Listener,
    config: &Config,
    serve: impl FnOnce() -> T + Send,
) -> (ringway::Result<Connection>, T) {
    thread::scope(|scope| {
        let server = scope.spawn(|| {
            t.enter();
            serve()
        });
        (Connection::connect_with(listener.local_addr(), config), server.join().unwrap())
    })
}

#[scenario]
fn each_end_learns_the_others_value_of_the_features_that_both_offer(t: &Target) {
    let client = version(t, "old").offer_feature("version", "1").offer_feature("client-only", "c");
    let server = version(t, "2").offer_feature("server-only", "s");
    let (mut a, mut b) = t.pair_of(
        &client.clone().require_feature("bare", ""),
        &server.clone().offer_feature("bare", ""),
    );
    assert_eq!(version_in(a.info()).unwrap(), "2");
    assert_eq!(version_in(b.info()).unwrap(), "1");
    for info in [a.info(), b.info()] {
        assert_eq!(info.peer_feature("bare"), Some(&[][..]));
        assert_eq!(info.peer_feature("client-only"), None);
        assert_eq!(info.peer_feature("server-only"), None);
        assert_eq!(info.peer_data, []);
    }
    assert_works(&mut a, &mut b);

    for (client, server) in [(&client, &t.config()), (&t.config(), &server)] {
        let (mut a, mut b) = t.pair_of(client, server);
        assert_eq!([version_in(a.info()), version_in(b.info())], [None, None]);
        assert_works(&mut a, &mut b);
    }
    let (a, _b) = t.pair_with(&server);
    assert_eq!(a.info().peer_feature("server-only").unwrap(), b"s");
}

#[scenario]
fn the_longest_features_arrive_beside_the_longest_user_data(t: &Target) {
    let name = "n".repeat(48);
    let value = |seed| pattern(seed, 1024 - 6 - name.len());
    let data = [1; ringway::MAX_REQUEST_DATA];
    let reply = [2; ringway::MAX_REPLY_DATA];
    let listener = t.listen_with(&t.config().offer_feature(&name, value(1)));
    let config = t.config().offer_feature(&name, value(2)).user_data(data);
    let (client, mut server) = connect(t, &listener, &config, || {
        let request = listener.request_timeout(HANG_TIMEOUT).unwrap();
        assert_eq!(request.user_data(), data);
        request.accept_with(&reply).unwrap()
    });
    let mut client = client.unwrap();
    assert_eq!(client.info().peer_feature(&name).unwrap(), value(1));
    assert_eq!(server.info().peer_feature(&name).unwrap(), value(2));
    assert_eq!([&client.info().peer_data[..], &server.info().peer_data], [&reply[..], &data]);
    assert_works(&mut client, &mut server);

    let reject = || listener.request_timeout(HANG_TIMEOUT).unwrap().reject(b"no").unwrap();
    let (rejected, ()) = connect(t, &listener, &version(t, "1"), reject);
    assert_eq!(rejected.unwrap_err().rejection().unwrap(), b"no");
}

#[scenario]
fn a_required_feature_that_the_peer_lacks_is_named(t: &Target) {
    let name = "n".repeat(48);
    let strict = t.config().require_feature(&name, "");
    for (client, server, who) in [
        (&strict, &t.config(), "the listener lacks"),
        (&version(t, "1"), &strict, "the client lacks"),
        (&t.config(), &strict, "the client lacks"),
    ] {
        let listener = t.listen_with(server);
        let accept = || listener.request_timeout(HANG_TIMEOUT).unwrap().accept();
        let (connected, accepted) = connect(t, &listener, client, accept);
        assert_fails(connected, ErrorKind::Incompatible, &[who, &name, "requires"]);
        assert_fails(accepted, ErrorKind::Incompatible, &[who, &name]);
    }

    // `accept` goes on to the next client.
    let listener = t.listen_with(&strict);
    thread::scope(|scope| {
        let server = scope.spawn(|| {
            t.enter();
            listener.accept_timeout(HANG_TIMEOUT).unwrap()
        });
        let connect = |config| Connection::connect_with(listener.local_addr(), config);
        let plain = t.config();
        assert_fails(connect(&plain), ErrorKind::Incompatible, &[&name]);
        assert_works(&mut connect(&strict).unwrap(), &mut server.join().unwrap());
    });
}

#[scenario]
fn features_that_cannot_be_sent_are_refused_at_once(t: &Target) {
    let listener = t.listen();
    let named = |name: &str| (t.config().offer_feature(name, ""), ErrorKind::InvalidInput, "name");
    let too_long = (t.config().offer_feature("a", [0; 1018]), ErrorKind::TooLarge, "1024");
    for (config, kind, word) in [named(""), named("a b"), named(&"n".repeat(49)), too_long] {
        assert_fails(Listener::bind_with(&t.address, &config), kind, &[word]);
        assert_fails(Connecting::start_with(listener.local_addr(), &config), kind, &[word]);
    }
}

#[scenario]
fn features_are_agreed_in_one_thread_that_never_blocks(t: &Target) {
    let listener = t.listen_with(&version(t, "1"));
    let mut client = Connecting::start_with(listener.local_addr(), &version(t, "2")).unwrap();
    let mut server = None;
    eventually("the client is accepted", || {
        assert!(client.try_wait().unwrap().is_none());
        server = listener.try_accept().unwrap();
        server.is_some()
    });
    assert_eq!(version_in(client.wait().unwrap().info()).unwrap(), "1");
    assert_eq!(version_in(server.unwrap().info()).unwrap(), "2");
}

#[scenario]
fn a_request_with_settings_of_its_own_keeps_the_listeners_features(t: &Target) {
    let listener = t.listen_with(&version(t, "listener"));
    // A client in write-ring mode has to connect a second time, in send/receive mode.
    let own = version(t, "request").rdma_mode(RdmaMode::SendReceive);
    let (client, server) = connect(t, &listener, &version(t, "client").user_data("hi"), || {
        loop {
            match listener.request_timeout(HANG_TIMEOUT).unwrap().config(&own).accept() {
                Err(error) if error.kind() == ErrorKind::PeerLost => {}
                accepted => break accepted.unwrap(),
            }
        }
    });
    assert_eq!(version_in(client.unwrap().info()).unwrap(), "listener");
    assert_eq!(version_in(server.info()).unwrap(), "client");
    assert_eq!(server.info().peer_data, b"hi");
}

#[scenario]
fn features_are_agreed_in_a_reactor_and_under_tokio(t: &Target) {
    let (versions_tx, versions) = mpsc::channel();
    let reactor = Reactor::start(move |conn, (): &mut (), event| {
        if let Event::Established = event {
            versions_tx.send(version_in(conn.info().unwrap())).unwrap();
        }
    });
    let reactor = reactor.unwrap();
    let in_reactor = version(t, "reactor");
    let in_tokio = version(t, "tokio");
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async {
        let address = reactor.listen_with(&t.address, &in_reactor, Placement::Spread, || ());
        let address = address.unwrap();
        let client = ringway::tokio::Connection::connect_with(&address, &in_tokio).await.unwrap();
        assert_eq!(version_in(client.info()).unwrap(), "reactor");
        assert_eq!(versions.recv_timeout(HANG_TIMEOUT).unwrap().unwrap(), "tokio");

        let strict = t.config().require_feature("streams", "");
        let connected = ringway::tokio::Connection::connect_with(&address, &strict).await;
        assert_fails(connected, ErrorKind::Incompatible, &["streams"]);

        let listener = ringway::tokio::Listener::bind_with(&t.address, &in_tokio).await.unwrap();
        reactor.connect_with(listener.local_addr(), &in_reactor, Placement::Spread, ()).unwrap();
        let server = listener.accept_timeout(HANG_TIMEOUT).await.unwrap();
        assert_eq!(version_in(server.info()).unwrap(), "reactor");
        assert_eq!(versions.recv_timeout(HANG_TIMEOUT).unwrap().unwrap(), "tokio");
    });
}

#[scenario]
fn features_are_agreed_in_a_rendezvous(t: &Target) {
    let meet = |left: Config, right: Config| {
        let [a, b] = [t.listen(), t.listen()].map(|listener| listener.local_addr());
        thread::scope(|scope| {
            let other = scope.spawn(|| {
                t.enter();
                Connection::rendezvous_with(&b, &a, &right)
            });
            [Connection::rendezvous_with(&a, &b, &left), other.join().unwrap()]
        })
    };
    // Chance decides which side accepts.
    for _ in 0..t.scale(10).max(2) {
        let [mut left, mut right] =
            meet(version(t, "left").user_data("l"), version(t, "right")).map(Result::unwrap);
        assert_eq!(version_in(left.info()).unwrap(), "right");
        assert_eq!(version_in(right.info()).unwrap(), "left");
        assert_eq!(right.info().peer_data, b"l");
        assert_works(&mut left, &mut right);

        for side in meet(t.config().require_feature("streams", ""), t.config()) {
            assert_fails(side, ErrorKind::Incompatible, &["streams"]);
        }
    }
}
