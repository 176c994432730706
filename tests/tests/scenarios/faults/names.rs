//! Host names with several addresses, in namespaces where nothing leaves the test.

use std::net::{IpAddr, ToSocketAddrs};
use std::process::Command;
use std::time::Duration;

use ringway::{Config, Connection, ErrorKind, Listener};
use ringway_tests::{HANG_TIMEOUT, Target, assert_fails, not_run, scenario};

/// Inside the namespace, packets to these addresses are dropped, until a local route is added for
/// one.
const ADDRESSES: [&str; 2] = ["203.0.113.1", "203.0.113.2"];

/// Runs `scenario` with a network and an `/etc` of its own.
fn in_namespaces(t: &Target, scenario: fn(&Target)) {
    let script = "ip link set lo up; ip address add 198.51.100.1/32 dev lo
        ip link add void type veth peer name sink; ip link set void arp off up; ip link set sink up
        ip route add 203.0.113.0/24 dev void src 198.51.100.1
        mount -t tmpfs none /etc; echo 'hosts: files' >/etc/nsswitch.conf; echo 'multi on' >/etc/host.conf
        exec \"$@\"";
    let wrapper = ["unshare", "-rnm", "sh", "-ec", script, "sh"];
    if !Command::new(wrapper[0]).args(&wrapper[1..]).status().is_ok_and(|status| status.success()) {
        return not_run("it needs a network namespace and a mount namespace of its own");
    }
    t.peer().under(&wrapper).alone(scenario);
}

/// Returns the name `server` these addresses, and returns them in the resolver's order.
fn set_server_addresses(addresses: &[IpAddr]) -> Vec<IpAddr> {
    let hosts: String = addresses.iter().map(|ip| format!("{ip} server\n")).collect();
    std::fs::write("/etc/hosts", hosts).unwrap();
    ("server", 1).to_socket_addrs().unwrap().map(|address| address.ip()).collect()
}

/// Connects to the name `server`, and checks that the listener's application sees only one request.
fn assert_found(t: &Target, listener: &Listener, config: &Config) {
    let address = listener.local_addr();
    let name =
        format!("{}://server:{}", t.address.split_once(':').unwrap().0, address.port().unwrap());
    std::thread::scope(|scope| {
        let server = scope.spawn(|| {
            t.enter();
            // Late enough that every address has been tried.
            std::thread::sleep(Duration::from_millis(700));
            listener.accept_timeout(HANG_TIMEOUT).unwrap()
        });
        let mut client = Connection::connect_with(&name, config).unwrap();
        client.send(b"found").unwrap();
        assert_eq!(&server.join().unwrap().recv().unwrap().unwrap()[..], b"found");
    });
    assert_fails(listener.request_timeout(Duration::from_millis(300)), ErrorKind::TimedOut, &[]);
}

#[scenario(on(tcp), because = "RDMA has a test of its own")]
fn a_name_is_reached_although_its_first_address_is_silent(t: &Target) {
    in_namespaces(t, |t| {
        let config = t.config().connect_timeout(HANG_TIMEOUT);
        let listener = Listener::bind("tcp://0.0.0.0:0").unwrap();
        let addresses = ADDRESSES.map(|address| address.parse().unwrap());
        let add_route = |ip: IpAddr| {
            let route = format!("route add local {ip} dev lo src 198.51.100.1");
            assert!(Command::new("ip").args(route.split(' ')).status().unwrap().success());
        };

        let order = set_server_addresses(&addresses);
        let short_timeout = config.clone().connect_timeout(Duration::from_millis(600));
        let silence = Connection::connect_with("tcp://server:7471", &short_timeout);
        assert_fails(silence, ErrorKind::TimedOut, &["no answer"]);

        add_route(order[1]);
        assert_eq!(set_server_addresses(&order), order);
        assert_found(t, &listener, &config);
        // Now both addresses lead to the listener.
        add_route(order[0]);
        assert_found(t, &listener, &config);
        let port = listener.local_addr().port().unwrap();
        drop(listener);
        let refused = Connection::connect_with(format!("tcp://server:{port}"), &config);
        assert_fails(refused, ErrorKind::Refused, &["nobody listens"]);
    });
}

/// A silent model card still resolves, as a real one does when only RoCE packets are filtered.
#[scenario(on(model), fewer_cards, because = "only the model can silence a card")]
fn a_name_is_reached_although_its_first_card_is_silent(t: &Target) {
    use ringway_card_model::{Fabric, Profile};
    in_namespaces(t, |t| {
        let fabric = Fabric::with_cards([(); 3].map(|()| Profile::connectx_roce()), 1);
        let [client, first, second] = [0, 1, 2].map(|index| fabric.card(index));
        let config = t.config().source(client.ipv4()).connect_timeout(HANG_TIMEOUT);
        assert_eq!(set_server_addresses(&[first.ipv4(), second.ipv4()])[0], first.ipv4());
        let listener = Listener::bind_with("rdma://0.0.0.0:0", &t.config()).unwrap();
        assert_found(t, &listener, &config);
        first.silence(true);
        assert_found(t, &listener, &config);
        drop(listener);
        fabric.assert_no_leaks(HANG_TIMEOUT);
    });
}
