//! The contract while Soft-RoCE devices and their links are removed, cut, lossy or set up oddly. Each
//! test makes a pair of devices of its own, so nothing needs restoring.

mod huge_pages;
mod network;
mod one_sided;

use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use ringway::fabric::RoceVersion;
use ringway::{Config, Connection, ErrorKind, Listener, Pool};
use ringway_tests::traffic::{Sizes, Traffic, flood_both_ways};
use ringway_tests::{
    HANG_TIMEOUT, Target, assert_fails, assert_pattern, eventually, is_full_run, pattern, scenario,
    seed,
};

use crate::network::{DevicePair, FAR, NEAR, RoceFilter, ip, shell};

/// Short, yet the device's retries outlast the pauses of an emulator on a crowded machine.
const LIVENESS: Duration = Duration::from_secs(4);

fn exchange((a, b): &mut (Connection, Connection), lens: &[usize]) {
    for &len in lens {
        a.send(&pattern(1, len)).unwrap();
        b.send(&pattern(2, len)).unwrap();
        assert_pattern(&b.recv_timeout(HANG_TIMEOUT).unwrap().unwrap(), 1, len);
        assert_pattern(&a.recv_timeout(HANG_TIMEOUT).unwrap().unwrap(), 2, len);
    }
}

/// Sends and receives until both halves have failed with `kind`, and then returns the halves.
fn run_until_it_fails(end: Connection, kind: ErrorKind) -> thread::JoinHandle<impl Send> {
    thread::spawn(move || {
        let (mut tx, mut rx) = end.into_split();
        let stream = Traffic::new(seed(), Sizes::Mixed);
        thread::scope(|scope| {
            scope.spawn(|| assert_fails(stream.clone().send_until(&mut tx, u64::MAX), kind, &[]));
            assert_fails(stream.clone().receive_all(&mut rx), kind, &[]);
        });
        (tx, rx)
    })
}

#[scenario(on(device), because = "it breaks Soft-RoCE links")]
fn a_deleted_device_wakes_its_waiters_spares_the_rest_and_works_on_its_return(t: &Target) {
    let devices = DevicePair::new();
    let config = t.config().max_in_flight(256 << 10);
    let mut bystanders = t.pair();
    let listener = devices.listen(&config);
    let [
        (_idle_peer, mut idle),
        (_not_reading, mut blocked),
        (busy_peer, busy),
        (mut sender, mut holder),
    ] = [(); 4].map(|()| devices.pair(&config));
    // The application holds this message and this buffer throughout, and makes no call on their
    // connection.
    sender.send(&pattern(1, 100_000)).unwrap();
    let message = holder.recv().unwrap().unwrap();
    let buf = holder.pool().alloc(100_000).unwrap();
    let address = listener.local_addr();
    let source = config.clone().source(ip(FAR));
    let waiting = thread::spawn(move || Connection::connect_with(address, &source));
    let request = listener.request_timeout(HANG_TIMEOUT).unwrap();

    let removed = ErrorKind::DeviceRemoved;
    let busy =
        [run_until_it_fails(busy, removed), run_until_it_fails(busy_peer, ErrorKind::PeerLost)];
    let _halves = thread::scope(|scope| {
        scope.spawn(|| assert_fails(listener.accept(), removed, &["removed"]));
        scope.spawn(|| assert_fails(idle.recv(), removed, &["removed"]));
        scope
            .spawn(|| assert_fails((0..).try_for_each(|_| blocked.send(&[1; 9000])), removed, &[]));
        thread::sleep(Duration::from_millis(500));
        let mut delete = Command::new("rdma").args(["link", "del", "left"]).spawn().unwrap();
        eventually("the delete returns", || {
            exchange(&mut bystanders, &[100]);
            thread::sleep(Duration::from_millis(50));
            delete.try_wait().unwrap().is_some()
        });
        assert!(delete.wait().unwrap().success());
        busy.map(|end| end.join().unwrap())
    });
    assert_pattern(&message, 1, 100_000);
    assert_fails(holder.send_buf(buf), removed, &[]);
    assert_fails(request.accept(), removed, &[]);
    waiting.join().unwrap().unwrap_err();

    shell("rdma link add left type rxe netdev near");
    exchange(&mut devices.pair(&config), &[100, 100_000]);
    exchange(&mut bystanders, &[100, 100_000]);
}

#[scenario(on(device), because = "it breaks Soft-RoCE links")]
fn packet_loss_loses_no_message(t: &Target) {
    let devices = DevicePair::new();
    // A lost packet can cost an ack timeout, which follows from the liveness time.
    let config = t.config().liveness(LIVENESS).linger(HANG_TIMEOUT);
    let usual = devices.pair(&config);
    let narrow = devices.pair(&config.ring_size(4 << 10));
    let scale = if is_full_run() { 50 } else { 1 };
    devices.lose(1);
    flood_both_ways(narrow, &Traffic::new(seed(), Sizes::MostlySmall), 1000 * scale);
    devices.lose(5);
    flood_both_ways(usual, &Traffic::new(seed(), Sizes::Mixed), 25 * scale);
}

/// An acknowledgement that comes late, amid the answer to a read, makes Soft-RoCE fail the queue pair
/// and report the unfinished read as a success. So the connection may end here, with an error.
#[scenario(on(device), because = "it breaks Soft-RoCE links")]
fn packets_out_of_order_tear_no_message(t: &Target) {
    const LEN: usize = 64 << 10;
    let devices = DevicePair::new();
    let config = t.config().liveness(LIVENESS);
    let pairs = [(); 8].map(|()| devices.pair(&config));
    // For scripts/rdma-vm, which otherwise fails on the driver's warning.
    shell("echo reordering on purpose >/dev/kmsg");
    devices.impair("delay 2ms reorder 95%");
    let exchange_until_it_fails = |(mut sender, mut receiver): (Connection, Connection)| {
        (0..20).try_for_each(|number| {
            sender.send(&pattern(number, LEN))?;
            receiver.peek()?;
            // The acknowledgement of this send comes just ahead of the response to the RDMA read.
            receiver.send(b"")?;
            assert_pattern(&receiver.recv()?.unwrap(), number, LEN);
            sender.recv().map(drop)
        })
    };
    for pair in pairs {
        if let ended @ Err(_) = exchange_until_it_fails(pair) {
            assert_fails(ended, ErrorKind::PeerLost, &[]);
        }
    }
    devices.lose(0);
    exchange(&mut devices.pair(&config), &[100, LEN]);
}

/// Cuts the link, and checks that every waiter ends. The bound on the time only catches a liveness
/// setting that has no effect; the time itself is printed.
fn assert_cut_is_noticed(
    cut: impl FnOnce(),
    mut idle: Connection,
    busy: impl FnOnce() + Send + 'static,
) {
    assert_fails(idle.recv_timeout(Duration::from_millis(300)), ErrorKind::TimedOut, &[]);
    cut();
    let start = Instant::now();
    let busy = thread::spawn(move || {
        busy();
        start.elapsed()
    });
    assert_fails(idle.recv(), ErrorKind::PeerLost, &[FAR]);
    let times = [start.elapsed(), busy.join().unwrap()];
    println!("with a liveness time of {LIVENESS:?}, noticed idle and busy after {times:.1?}");
    assert!(times.iter().all(|&time| time < 2 * LIVENESS), "{times:?}");
}

#[scenario(on(device), because = "it breaks Soft-RoCE links")]
fn a_silent_link_is_noticed_idle_and_busy_and_a_short_outage_is_not(t: &Target) {
    let devices = DevicePair::new();
    let config = t.config().liveness(LIVENESS).max_in_flight(256 << 10);
    let mut long_timeout = devices.pair(&t.config().liveness(HANG_TIMEOUT));
    devices.lose(100);
    thread::scope(|scope| {
        scope.spawn(|| exchange(&mut long_timeout, &[100, 100_000]));
        thread::sleep(Duration::from_millis(200));
        devices.lose(0);
    });

    let [(_idle_peer, idle), (busy_peer, busy)] = [(); 2].map(|()| devices.pair(&config));
    let busy_peer = run_until_it_fails(busy_peer, ErrorKind::PeerLost);
    let busy = run_until_it_fails(busy, ErrorKind::PeerLost);
    assert_cut_is_noticed(|| devices.lose(100), idle, move || drop(busy.join().unwrap()));
    busy_peer.join().unwrap();
    devices.lose(0);
    exchange(&mut devices.pair(&config), &[100, 100_000]);
}

#[scenario(on(device), one_device_mode, because = "it breaks Soft-RoCE links")]
fn a_silent_tcp_link_is_noticed_idle_and_with_data_in_flight(t: &Target) {
    t.peer().under(&["unshare", "-n"]).alone(|t| {
        let peer = t.peer().under(&["unshare", "-n"]).spawn(|t| {
            t.recv_line();
            shell(&format!("ip address add {FAR}/24 dev far; ip link set far up"));
            t.send_line("up");
            let address = t.recv_line();
            let config = Config::default().liveness(LIVENESS);
            let _ends = [(); 2].map(|()| Connection::connect_with(&address, &config).unwrap());
            t.recv_line();
        });
        let pid = peer.pid();
        shell(&format!(
            "ip link add near type veth peer name far netns {pid}
             ip address add {NEAR}/24 dev near; ip link set near up"
        ));
        peer.send_line("plugged in");
        peer.recv_line();
        let config = Config::default().liveness(LIVENESS);
        let listener = Listener::bind_with(format!("tcp://{NEAR}:0"), &config).unwrap();
        peer.send_line(listener.local_addr());
        let [idle, mut busy] = [(); 2].map(|()| listener.accept_timeout(HANG_TIMEOUT).unwrap());
        let cut = format!(
            "nsenter -n -t {pid} tc qdisc add dev far root netem loss 100%
             tc qdisc add dev near root netem loss 100%"
        );
        // Not a flood: behind a full window, the kernel's own and much longer time applies.
        assert_cut_is_noticed(
            || shell(&cut),
            idle,
            move || {
                busy.send(b"never acknowledged").unwrap();
                assert_fails(busy.recv(), ErrorKind::PeerLost, &[FAR]);
            },
        );
        peer.send_line("done");
        peer.join();
    });
}

#[scenario(on(device), one_device_mode, because = "it breaks Soft-RoCE links")]
fn a_neighbour_that_answers_at_once_or_late_is_connected_to(t: &Target) {
    let devices = DevicePair::new();
    for delay in ["", "tc qdisc add dev far root netem delay 300ms"] {
        shell(&format!("ip neighbour flush dev far; {delay}"));
        exchange(&mut devices.pair(&t.config()), &[100]);
    }
}

#[scenario(on(device), one_device_mode, because = "it breaks Soft-RoCE links")]
fn ends_with_different_mtus_deliver_or_refuse(t: &Target) {
    let _devices = DevicePair::after("ip link set near mtu 1500; ip link set far mtu 9000");
    let mut delivered = 0;
    for (server, client) in [(NEAR, FAR), (FAR, NEAR)] {
        match Connection::pair_with(format!("rdma://{server}:0"), &t.config().source(ip(client))) {
            Ok(mut pair) => {
                exchange(&mut pair, &[1, 1024, 1025, 4000, 65_536]);
                delivered += 1;
            }
            refused => _ = assert_fails(refused, ErrorKind::Refused, &["MTU", "4096", "1024"]),
        }
    }
    assert!(delivered > 0);
}

#[scenario(on(device), one_device_mode, because = "it breaks Soft-RoCE links")]
fn a_filtered_roce_port_fails_the_connect_with_an_explanation(t: &Target) {
    let devices = DevicePair::new();
    let _filter = RoceFilter::new();
    let config = t.config().source(ip(FAR)).connect_timeout(Duration::from_secs(2));
    exchange(
        &mut Connection::pair_with(format!("tcp://{NEAR}:0"), &Config::default()).unwrap(),
        &[100],
    );
    let listener = devices.listen(&config);
    let connected = Connection::connect_with(listener.local_addr(), &config);
    assert_fails(connected, ErrorKind::TimedOut, &[NEAR, FAR, "UDP port 4791", "ringway doctor"]);
    assert!(listener.try_request().unwrap().is_none());
}

#[scenario(on(device), one_device_mode, because = "it breaks Soft-RoCE links")]
fn a_name_is_reached_although_roce_is_filtered_at_its_first_address(t: &Target) {
    const SECOND: &str = "198.51.100.3";
    let _devices = DevicePair::after(&format!(
        "ip address add {SECOND}/24 dev near
         echo 'multi on' >/etc/host.conf; printf '%s server\\n' {NEAR} {SECOND} >>/etc/hosts"
    ));
    // The resolver reads its settings once in a process.
    t.alone(|t| {
        let listener = Listener::bind_with("rdma://0.0.0.0:0", &t.config()).unwrap();
        let name = format!("rdma://server:{}", listener.local_addr().port().unwrap());
        let config = t.config().source(ip(FAR)).connect_timeout(HANG_TIMEOUT);
        let address_reached = || {
            let mut pair = thread::scope(|scope| {
                let server = scope.spawn(|| listener.accept_timeout(HANG_TIMEOUT).unwrap());
                (Connection::connect_with(&name, &config).unwrap(), server.join().unwrap())
            });
            exchange(&mut pair, &[100]);
            assert!(listener.try_request().unwrap().is_none());
            pair.0.info().peer_addr.host().unwrap().to_owned()
        };
        assert!([NEAR, SECOND].contains(&address_reached().as_str()));
        let _filter = RoceFilter::new();
        let first = std::net::ToSocketAddrs::to_socket_addrs("server:1").unwrap().next().unwrap();
        assert_eq!(first.ip(), ip(NEAR));
        assert_eq!(address_reached(), SECOND);
    });
}

#[scenario(on(device), one_device_mode, because = "it breaks Soft-RoCE links")]
fn the_gid_follows_the_address_past_holes_and_ports_that_are_down(t: &Target) {
    // `aaa` sorts first, and its port is down.
    let _devices = DevicePair::after(
        "ip link add dark type veth peer name darker; rdma link add aaa type rxe netdev dark",
    );
    shell(
        "for n in 11 12 13; do ip address add 198.51.100.$n/32 dev near; done
         for n in 11 12; do ip address del 198.51.100.$n/32 dev near; done
         ip address add 203.0.113.1/24 dev darker",
    );
    let third = "198.51.100.13";
    let mut pair =
        Connection::pair_with(format!("rdma://{third}:0"), &t.config().source(ip(FAR))).unwrap();
    exchange(&mut pair, &[100, 100_000]);
    let indices =
        [(&pair.0, "right", FAR), (&pair.1, "left", third)].map(|(end, device, address)| {
            let info = end.info().rdma.as_ref().unwrap();
            let gid = info.gid.as_ref().unwrap();
            assert_eq!((&*info.device, gid.address()), (device, ip(address)));
            assert_eq!(info.roce_version, Some(RoceVersion::V2));
            gid.index()
        });
    assert_ne!(indices[0], indices[1]);
    assert_fails(
        Listener::bind("rdma://203.0.113.1:0"),
        ErrorKind::Unavailable,
        &["203.0.113.1", "RDMA"],
    );
    let wrong = t.config().device("left");
    assert_fails(
        Listener::bind_with(format!("rdma://{FAR}:0"), &wrong),
        ErrorKind::Unavailable,
        &["left", "right"],
    );
    shell("timeout -s KILL 60 rdma link del aaa; ip link del dark");
}

#[scenario(on(device), one_device_mode, because = "it breaks Soft-RoCE links")]
fn private_and_link_local_ipv6_addresses_work_as_printed(t: &Target) {
    let _devices = DevicePair::after(
        "ip address add fd00::1/64 dev near nodad; ip address add fe80::1/64 dev near nodad",
    );
    for place in ["rdma://[fd00::1]:0", "rdma://[fe80::1%near]:0", "tcp://[fe80::1%near]:0"] {
        exchange(&mut Connection::pair_with(place, &t.config()).expect(place), &[100, 100_000]);
    }
    for malformed in ["rdma://fd00::1:7471", "rdma://[fd00::1]", "rdma://[fe80::1%]:7471"] {
        assert_fails(Connection::connect(malformed), ErrorKind::InvalidInput, &[malformed]);
    }
}

#[scenario(on(device), one_device_mode, because = "it breaks Soft-RoCE links")]
fn one_listener_serves_two_devices_and_forwards_between_them(t: &Target) {
    let _devices = DevicePair::new();
    for pool in [None, Some(Pool::new())] {
        let config = match &pool {
            Some(pool) => t.config().pool(pool),
            None => t.config(),
        };
        let listener = Listener::bind_with("rdma://0.0.0.0:0", &config).unwrap();
        let port = listener.local_addr().port().unwrap();
        let [(mut source, mut inward), (mut sink, mut outward)] = [NEAR, FAR].map(|host| {
            let address = format!("rdma://{host}:{port}");
            let config = t.config().source(ip(host));
            let client = thread::spawn(move || Connection::connect_with(address, &config).unwrap());
            let server = listener.accept_timeout(HANG_TIMEOUT).unwrap();
            (client.join().unwrap(), server)
        });
        let device_names = [&inward, &outward].map(|end| end.info().rdma.clone().unwrap().device);
        assert_eq!(device_names, ["left", "right"]);
        source.send(&pattern(1, 100_000)).unwrap();
        let forwarded = outward.send_buf(inward.recv().unwrap().unwrap().into_buf().unwrap());
        if pool.is_some() {
            forwarded.unwrap();
            assert_pattern(&sink.recv().unwrap().unwrap(), 1, 100_000);
        } else {
            assert_fails(forwarded, ErrorKind::ForeignBuffer, &["pool"]);
        }
    }
}
