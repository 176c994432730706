//! `auto://` between two network namespaces, as between two containers. The client is a thread in a namespace
//! of its own, so it can still reach the model's cards.

use std::process::Command;
use std::time::Duration;

use ringway::{Backend, Config, Connection, ErrorKind, Listener};
use ringway_tests::certificates::Certificates;
use ringway_tests::{HANG_TIMEOUT, Target, assert_fails, eventually, not_run, scenario};

use super::support::{SECRET, assert_carries_messages};

const LISTENER_IP: &str = "192.0.2.1";
const ELSEWHERE: &str = "not shm: the listener is on another host, or in another network namespace";

fn ip(words: &str) {
    assert!(Command::new("ip").args(words.split(' ')).status().unwrap().success(), "ip {words}");
}

fn isolated(t: &Target, body: fn(&Target)) {
    let trial = Command::new("unshare").args(["-rn", "ip", "link", "add", "type", "veth"]).output();
    if !trial.is_ok_and(|output| output.status.success()) {
        return not_run("it needs `unshare -rn`, `ip` and veth devices");
    }
    t.peer().under(&["unshare", "-rn"]).alone(body);
}

/// Moves this thread to a new namespace, which a veth pair joins to that of the process's other threads.
fn move_away() {
    // SAFETY: the call takes no pointers.
    assert_eq!(unsafe { libc::unshare(libc::CLONE_NEWNET) }, 0);
    let home = std::process::id();
    ip(&format!("link add far type veth peer name near netns {home}"));
    ip("address add 192.0.2.2/24 dev far");
    ip("link set far up");
    let script = format!("ip address add {LISTENER_IP}/24 dev near; ip link set near up");
    let at_home = Command::new("nsenter")
        .args(["-t", &home.to_string(), "-n", "sh", "-ec", &script])
        .status();
    assert!(at_home.unwrap().success());
}

fn connect(listener: &Listener, config: &Config) -> ringway::Result<Connection> {
    Connection::connect_with(
        format!("auto://{LISTENER_IP}:{}", listener.local_addr().port().unwrap()),
        config,
    )
}

/// Connects, checks the back end and that both ends have the same reasons, and returns those.
fn assert_gets(t: &Target, listener: &Listener, config: &Config, backend: Backend) -> Vec<String> {
    let (client, server) = std::thread::scope(|scope| {
        let server = scope.spawn(|| {
            t.enter();
            listener.accept_timeout(HANG_TIMEOUT).unwrap()
        });
        (connect(listener, config).unwrap(), server.join().unwrap())
    });
    let reasons = client.info().passed_over.clone();
    assert_eq!((client.info().backend, &server.info().passed_over), (backend, &reasons));
    assert_eq!(reasons[0].to_string(), ELSEWHERE);
    assert_carries_messages((client, server));
    reasons.into_iter().map(|passed_over| passed_over.reason).collect()
}

fn bind(config: &Config) -> Listener {
    Listener::bind_with("auto://0.0.0.0:0", config).unwrap()
}

#[scenario(on(tcp), because = "it names its own address")]
fn two_containers_do_not_take_each_other_for_one_host(t: &Target) {
    isolated(t, |t| {
        let listener = bind(&t.config());
        move_away();
        let reasons = assert_gets(t, &listener, &t.config(), Backend::Tcp);
        assert_eq!(reasons.len(), 2);
        let floor = t.config().min_backend(Backend::Rdma);
        assert_fails(
            connect(&listener, &floor),
            ErrorKind::Unavailable,
            &[ELSEWHERE, "not rdma: "],
        );
    });
}

#[scenario(
    on(roce_write, roce_send),
    because = "the model's RoCE cards have addresses in any namespace"
)]
fn rdma_is_taken_while_it_works_and_its_failure_is_named(t: &Target) {
    isolated(t, |t| {
        let config = t.config().secret(SECRET).connect_timeout(Duration::from_secs(8));
        let listener = bind(&config.clone().device(t.fabric().card(0).name()));
        let strict_listener = bind(&config.clone().min_backend(Backend::Rdma));
        move_away();
        assert_eq!(assert_gets(t, &listener, &config, Backend::Rdma).len(), 1);
        let falls_back = |words| {
            let reasons = assert_gets(t, &listener, &config, Backend::Tcp);
            assert!(reasons[1].contains(words), "{reasons:?}");
        };

        // Too little locked memory for the rings, at either end.
        for card in [0, 1].map(|index| t.fabric().card(index)) {
            eventually("the last connection has gone", || card.pinned_bytes() == 0);
            card.limit_locked_memory(64 << 10);
            falls_back("locked-memory");
            card.limit_locked_memory(usize::MAX);
        }

        // A filter that drops all RDMA packets.
        let cards = [0, 1].map(|index| t.fabric().card(index));
        cards.iter().for_each(|card| card.silence(true));
        falls_back("ran out");
        let floor = config.clone().min_backend(Backend::Rdma);
        assert_fails(
            connect(&listener, &floor),
            ErrorKind::Unavailable,
            &["not rdma: ", "ran out"],
        );
        assert_fails(
            connect(&strict_listener, &config),
            ErrorKind::Incompatible,
            &["min_backend", "ran out"],
        );
        cards.iter().for_each(|card| card.silence(false));
        assert_gets(t, &listener, &floor, Backend::Rdma);

        drop(strict_listener);
        cards[0].remove();
        falls_back("no RDMA device has");
    });
}

#[scenario(on(roce_write), because = "the model's RoCE cards have addresses in any namespace")]
fn tls_never_gives_way_to_rdma(t: &Target) {
    isolated(t, |t| {
        let config = Certificates::for_names(&[LISTENER_IP]).apply(t.config());
        let listener = bind(&config);
        move_away();
        let reasons = assert_gets(t, &listener, &config, Backend::Tcp);
        assert_eq!(reasons[1], "TLS is required, and RDMA is not encrypted");
    });
}
