//! `auto://` on one host. Each scenario names its own address, so it needs only one target.

use std::thread;
use std::time::Duration;

use ringway::reactor::{Event, Reactor};
use ringway::{
    Address, Backend, Config, Connecting, Connection, ErrorKind, Interest, Listener, Poller,
};
use ringway_tests::certificates::Certificates;
use ringway_tests::limits::SoftLimit;
use ringway_tests::{HANG_TIMEOUT, Target, assert_fails, eventually, open_descriptors, scenario};

use super::support::{AUTO, Log, SECRET, assert_carries_messages, connect_and_answer, pair_at};

fn with_scheme(scheme: &str, listener: &Listener) -> String {
    format!("{scheme}://127.0.0.1:{}", listener.local_addr().port().unwrap())
}

#[scenario(on(tcp), because = "it names its own address")]
fn a_client_on_this_host_gets_shared_memory_and_a_plain_one_gets_tcp(t: &Target) {
    for config in [Config::default(), Config::default().secret(SECRET).user_data([7; 1000])] {
        let listener = Listener::bind_with("AUTO://localhost:0", &config).unwrap();
        let address: Address = listener.local_addr();
        assert!(address.as_str().starts_with("auto://") && address.backend() == Backend::Tcp);
        let plain = address.as_str().replace("auto", "tcp");
        for (address, backend) in [(address.as_str(), Backend::Shm), (&plain, Backend::Tcp)] {
            let (client, server) = pair_at(t, &listener, address, &config);
            for info in [client.info(), server.info()] {
                assert_eq!((info.backend, &info.passed_over[..]), (backend, &[][..]));
                assert_eq!(info.peer_credentials.is_some(), backend == Backend::Shm);
            }
            assert_carries_messages((client, server));
        }
        assert!(listener.try_request().unwrap().is_none());
    }
}

#[scenario(on(tcp), because = "it names its own address")]
fn a_plain_listener_is_reached_over_tcp_with_reasons_that_are_logged_once(t: &Target) {
    t.alone(|t| {
        let log = Log::start();
        let listener = t.listen();
        for _ in 0..3 {
            let (client, server) =
                pair_at(t, &listener, &with_scheme("auto", &listener), &t.config());
            let reasons = &client.info().passed_over;
            assert_eq!(
                (client.info().backend, reasons),
                (Backend::Tcp, &server.info().passed_over)
            );
            assert_eq!(
                reasons.iter().map(|one| one.backend).collect::<Vec<_>>(),
                [Backend::Shm, Backend::Rdma]
            );
            assert!(reasons.iter().all(|one| one.reason.contains("not at an auto:// address")));
        }
        assert_eq!(log.text().matches("connected over TCP").count(), 1);
    });
}

#[scenario(on(tcp), because = "it names its own address")]
fn a_floor_holds_at_either_end(t: &Target) {
    let never_tcp = Config::default().min_backend(Backend::Rdma);
    let plain = t.listen();
    let connected = Connection::connect_with(with_scheme("auto", &plain), &never_tcp);
    assert_fails(connected, ErrorKind::Unavailable, &["min_backend", "not shm: ", "not rdma: "]);
    assert_fails(
        Connection::connect_with(plain.local_addr(), &never_tcp),
        ErrorKind::InvalidInput,
        &["min_backend"],
    );
    assert_fails(
        Listener::bind_with(&t.address, &never_tcp),
        ErrorKind::InvalidInput,
        &["min_backend"],
    );
    assert!(plain.try_request().unwrap().is_none());

    let listener = Listener::bind_with(AUTO, &never_tcp).unwrap();
    assert_fails(
        Connection::connect(with_scheme("tcp", &listener)),
        ErrorKind::Incompatible,
        &["min_backend"],
    );
    ringway::ping(listener.local_addr()).unwrap();
    assert!(listener.try_request().unwrap().is_none());
    let (client, _server) =
        pair_at(t, &listener, listener.local_addr().as_str(), &Config::default());
    assert_eq!(client.info().backend, Backend::Shm);
}

#[scenario(on(tcp), because = "it names its own address")]
fn the_applications_no_is_final_and_a_secret_is_needed_on_every_path(t: &Target) {
    let listener = Listener::bind(AUTO).unwrap();
    let (rejected, ()) =
        connect_and_answer(t, &listener, &t.config(), |request| request.reject(b"no").unwrap());
    assert_eq!(
        assert_fails(rejected, ErrorKind::Rejected, &["auto://"]).rejection(),
        Some(&b"no"[..])
    );
    assert_fails(
        connect_and_answer(t, &listener, &t.config(), drop).0,
        ErrorKind::Refused,
        &["dropped"],
    );
    assert!(listener.try_request().unwrap().is_none());

    let listener = Listener::bind_with(AUTO, &t.config().secret(SECRET)).unwrap();
    for scheme in ["auto", "tcp"] {
        assert_fails(
            Connection::connect(with_scheme(scheme, &listener)),
            ErrorKind::PermissionDenied,
            &[],
        );
    }
    assert!(listener.try_request().unwrap().is_none());
}

#[scenario(on(tcp), because = "it names its own address")]
fn a_client_that_fails_after_it_was_accepted_does_not_come_again(t: &Target) {
    let listener = Listener::bind(AUTO).unwrap();
    let peer = t.peer().arg(listener.local_addr()).spawn(|t| {
        thread::scope(|scope| {
            let client = scope.spawn(|| Connection::connect(&t.arg));
            t.recv_line();
            let _limit = SoftLimit::no_descriptors();
            t.send_line("the answer's descriptors no longer fit");
            assert_fails(client.join().unwrap(), ErrorKind::ResourceLimit, &[]);
        });
    });
    let request = listener.request_timeout(HANG_TIMEOUT).unwrap();
    peer.send_line("the request is here");
    peer.recv_line();
    let _conn = request.accept().unwrap();
    peer.join();
    assert!(listener.try_request().unwrap().is_none());
}

#[scenario(on(tcp), because = "it names its own address")]
fn with_tls_no_plain_client_gets_in_and_shared_memory_keeps_the_certificates(t: &Target) {
    let certificates = Certificates::generate();
    let config = certificates.apply(Config::default());
    let listener = Listener::bind_with(AUTO, &config).unwrap();
    for (scheme, backend) in [("auto", Backend::Shm), ("tls", Backend::Tcp)] {
        let (client, server) = pair_at(t, &listener, &with_scheme(scheme, &listener), &config);
        assert_eq!(client.info().backend, backend);
        assert_eq!(client.info().peer_certificates, [certificates.server.certificate().to_vec()]);
        assert_eq!(server.info().peer_certificates, [certificates.client.certificate().to_vec()]);
        assert_carries_messages((client, server));
    }
    let (_, seen) =
        connect_and_answer(t, &listener, &config, |request| request.peer_certificates().to_vec());
    assert_eq!(seen, [certificates.client.certificate().to_vec()]);
    for scheme in ["auto", "tcp"] {
        assert!(Connection::connect(with_scheme(scheme, &listener)).is_err());
    }
    let plain = Listener::bind(AUTO).unwrap();
    assert!(Connection::connect_with(plain.local_addr(), &config).is_err());
    assert_fails(
        Connection::connect_with(with_scheme("tcp", &plain), &config),
        ErrorKind::InvalidInput,
        &["not encrypted"],
    );
    assert!(listener.try_request().unwrap().is_none() && plain.try_request().unwrap().is_none());
}

#[scenario(on(tcp), because = "it names its own address")]
fn a_poller_a_reactor_tokio_and_a_rendezvous_take_it(_: &Target) {
    let reactor = Reactor::start(|context, (): &mut (), event| {
        if let Event::Message(message) = event {
            context.send(&message).unwrap();
        }
    });
    let reactor = reactor.unwrap();
    let address = reactor.listen(AUTO, || ()).unwrap();

    let mut poller = Poller::new().unwrap();
    let key = poller.insert(Connecting::start(&address).unwrap(), Interest::READABLE);
    let mut conn = loop {
        poller.wait(&mut Vec::new(), Some(HANG_TIMEOUT)).unwrap();
        if let Some(conn) = poller.get_mut::<Connecting>(key).unwrap().try_wait().unwrap() {
            break conn;
        }
    };
    conn.send(b"polled").unwrap();
    assert_eq!(&conn.recv_timeout(HANG_TIMEOUT).unwrap().unwrap()[..], b"polled");
    assert_eq!(conn.info().backend, Backend::Shm);

    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
        let listener = ringway::tokio::Listener::bind(AUTO).await.unwrap();
        let connect = ringway::tokio::Connection::connect(listener.local_addr());
        let (client, server) = futures_util::future::join(connect, listener.accept()).await;
        assert_eq!(
            [client.unwrap().info().backend, server.unwrap().info().backend],
            [Backend::Shm; 2]
        );
    });

    let [a, b] =
        [(); 2].map(|()| Listener::bind(AUTO).unwrap()).map(|listener| listener.local_addr());
    thread::scope(|scope| {
        let other = scope.spawn(|| Connection::rendezvous(&b, &a).unwrap());
        let ours = Connection::rendezvous(&a, &b).unwrap();
        assert_eq!(ours.info().backend, Backend::Shm);
        assert_carries_messages((ours, other.join().unwrap()));
    });
}

#[scenario(on(tcp), because = "it names its own address")]
fn a_client_that_is_stepped_late_still_gets_shared_memory(_: &Target) {
    let config = Config::default().secret(SECRET).connect_timeout(Duration::from_secs(8));
    let listener =
        Listener::bind_with(AUTO, &config.clone().connect_timeout(HANG_TIMEOUT)).unwrap();
    let mut connecting = Connecting::start_with(listener.local_addr(), &config).unwrap();
    // Three steps on TCP and three on shared memory, which together take longer than a side listener is given.
    let server = loop {
        thread::sleep(Duration::from_millis(600));
        assert!(connecting.try_wait().unwrap().is_none());
        if let Some(server) = listener.try_accept().unwrap() {
            break server;
        }
    };
    assert_eq!(server.info().passed_over, []);
}

#[scenario(on(tcp), because = "it names its own address")]
fn a_crowd_at_a_slow_listener_all_gets_shared_memory_and_leaves_nothing_open(t: &Target) {
    t.peer().nofile(1024).alone(|t| {
        const CLIENTS: usize = 150;
        let log = Log::start();
        let listener = Listener::bind(AUTO).unwrap();
        drop(pair_at(t, &listener, listener.local_addr().as_str(), &t.config()));
        let before = open_descriptors();
        let peer = t.peer().arg(listener.local_addr()).spawn(|t| {
            let config = t.config().connect_timeout(HANG_TIMEOUT);
            thread::scope(|scope| {
                for _ in 0..CLIENTS {
                    scope.spawn(|| Connection::connect_with(&t.arg, &config).unwrap());
                }
            });
        });
        // Longer than a side listener is given.
        thread::sleep(Duration::from_millis(1500));
        for _ in 0..CLIENTS {
            let conn = listener.accept_timeout(HANG_TIMEOUT).unwrap();
            assert_eq!(conn.info().passed_over, []);
        }
        peer.join();
        eventually("every socket is closed", || open_descriptors() <= before);
        assert!(!log.text().contains("refused a client"));
    });
}
