//! Choosing the mode and the path of an RDMA connection, and being told what was used.

use std::net::SocketAddr;

use ringway::fabric::{self, RoceVersion};
use ringway::{Config, Connection, ErrorKind, RdmaInfo, RdmaMode};
use ringway_card_model::Port;
use ringway_tests::*;

use super::support::*;

fn path(conn: &Connection) -> &RdmaInfo {
    conn.info().rdma.as_ref().unwrap()
}

#[scenario(on(write_ring), because = "it chooses the modes itself")]
fn send_receive_mode_is_used_if_either_end_asks_for_it(t: &Target) {
    let writes = Config::default();
    let sends = Config::default().rdma_mode(RdmaMode::SendReceive);
    for (client, server) in [(&writes, &sends), (&sends, &writes)] {
        let (mut a, mut b) = t.pair_of(client, server);
        assert_eq!([path(&a).mode, path(&b).mode], [RdmaMode::SendReceive; 2]);
        stream(&mut a, &mut b, t.scale(5000), mixed_len);
        assert_works(&mut a, &mut b);
    }
}

#[scenario(on(rdma), because = "only RDMA has a path to choose")]
fn the_path_is_reported_as_the_device_list_shows_it(t: &Target) {
    let config = t.config().traffic_class(0x68).completion_vector(0);
    let (a, b) = t.pair_with(&config);
    let devices = fabric::devices().unwrap();
    for used in [path(&a), path(&b)] {
        let device = devices.iter().find(|device| device.name() == used.device).unwrap();
        let gid = used.gid.as_ref().unwrap();
        assert!(device.ports()[usize::from(used.port) - 1].gids().contains(gid));
        assert_eq!(used.roce_version, gid.network().roce_version());
        assert!(used.completion_vector == 0 && (256..=4096).contains(&used.mtu));
        assert!(used.roce_version.is_none() || used.traffic_class == 0x68, "{used:?}");
        let is_soft_roce = device.vendor_id() == 0xff_ffff;
        assert!(!is_soft_roce || used.max_inline >= 208, "{used:?}");
    }
    if path(&b).roce_version == Some(RoceVersion::V2) {
        assert_eq!(path(&b).gid.as_ref().unwrap().address(), t.ip());
    }
    if t.is_model() {
        assert_eq!(t.fabric().card(1).queue_pairs()[0].tos, 0x68);
        assert_eq!(t.fabric().card(1).completion_queues()[0].vector, 0);
    }
    let paired = Connection::pair_with(&t.address, &t.config().completion_vector(1 << 20));
    assert_fails(paired, ErrorKind::InvalidInput, &["completion_vector"]);
}

#[scenario(on(rdma), because = "only RDMA has a path to choose")]
fn the_source_address_or_the_device_can_be_fixed(t: &Target) {
    let (_a, b) = t.pair();
    let mut choices = vec![(t.ip(), path(&b).device.clone())];
    if t.is_model() {
        choices.push((t.fabric().card(1).ipv4(), t.fabric().card(1).name()));
    } else if std::env::var_os("RINGWAY_TEST_GUEST").is_some() {
        choices.push(([192, 0, 2, 2].into(), "rxe1".into()));
    }
    for (source, device) in &choices {
        let mut configs = vec![t.config().source(*source)];
        // An InfiniBand GID names no IP address, so there the routes choose the device.
        if path(&b).roce_version.is_some() {
            configs.push(t.config().device(device));
        }
        for config in configs {
            let (mut a, mut b) = t.pair_of(&config, &t.config());
            assert_eq!(path(&a).device, *device);
            assert_eq!(b.info().peer_addr.host(), Some(&source.to_string()[..]));
            assert_works(&mut a, &mut b);
        }
    }
    let listener = t.listen();
    let connect = |config| Connection::connect_with(listener.local_addr(), &config);
    assert_fails(connect(t.config().device("absent0")), ErrorKind::Unavailable, &["absent0"]);
    if let [(source, _), (_, other)] = &choices[..] {
        let config = t.config().source(*source).device(other);
        assert_fails(connect(config), ErrorKind::Unavailable, &[other]);
    }
}

/// Checks that requiring the version `used` works, and that requiring any other fails, whichever
/// end requires it.
fn assert_version(t: &Target, used: Option<RoceVersion>) {
    for version in [RoceVersion::V1, RoceVersion::V2] {
        let strict = t.config().require_roce_version(version);
        if used == Some(version) {
            let (mut a, mut b) = t.pair_with(&strict);
            assert_eq!([path(&a).roce_version, path(&b).roce_version], [used; 2]);
            assert_works(&mut a, &mut b);
            continue;
        }
        let words = [if used.is_some() { "default_roce_mode" } else { "InfiniBand" }];
        for (client, server) in [(&strict, &t.config()), (&t.config(), &strict)] {
            let listener = t.listen_with(server);
            let start = std::time::Instant::now();
            let mut accepted = None;
            let address = listener.local_addr();
            let connected = run_both(
                || accepted = Some(listener.request().unwrap().accept()),
                || Connection::connect_with(address, client),
            );
            assert!(start.elapsed() < HANG_TIMEOUT, "the kernel's own timeout had to end it");
            let accepted = accepted.unwrap();
            if std::ptr::eq(client, &strict) {
                assert_fails(connected, ErrorKind::Unavailable, &words);
                let end = accepted.and_then(|mut conn| conn.recv());
                assert!(end.is_err(), "it looked like an orderly end");
            } else {
                assert_fails(accepted, ErrorKind::Unavailable, &words);
                assert_fails(connected, ErrorKind::Refused, &words);
            }
        }
    }
}

#[scenario(on(rdma), because = "only RDMA has a path to choose")]
fn a_required_roce_version_is_met_or_nothing_moves(t: &Target) {
    assert_version(t, path(&t.pair().0).roce_version);
}

#[scenario(on(roce_write, e810_send), because = "it changes RoCE ports of the model")]
fn ports_with_one_roce_version_work(t: &Target) {
    let changes: [(fn(&mut Port), _); 3] = [
        (
            |port| {
                port.roce_v1 = true;
                port.roce_v2 = false;
            },
            RoceVersion::V1,
        ),
        (
            |port| {
                port.roce_v1 = false;
                port.roce_v2 = true;
                port.gid_holes = 2;
            },
            RoceVersion::V2,
        ),
        (
            |port| {
                port.roce_v1 = true;
                port.prefers_v1 = true;
            },
            RoceVersion::V1,
        ),
    ];
    for (change, version) in changes {
        for card in 0..2 {
            t.fabric().card(card).change_port(1, change);
        }
        assert_version(t, Some(version));
    }
}

#[scenario(on(rdma), because = "only RDMA has a path to choose")]
fn rdma_connects_over_ipv6_and_by_host_name(t: &Target) {
    let address = if t.is_model() {
        format!("rdma://{}", SocketAddr::new(t.fabric().card(0).ipv6(), 0))
    } else if std::env::var_os("RINGWAY_TEST_GUEST").is_some() {
        // This is the guest's own /etc/hosts, which is discarded with the guest.
        let hosts = std::fs::File::options().append(true).open("/etc/hosts");
        std::io::Write::write_all(&mut hosts.unwrap(), b"192.0.2.1 first-card\n").unwrap();
        let listener = ringway::Listener::bind_with("rdma://first-card:0", &t.config()).unwrap();
        let named = format!("rdma://first-card:{}", listener.local_addr().port().unwrap());
        super::setup::assert_serves(t, &listener, &named);
        "rdma://[2001:db8::1]:0".into()
    } else {
        return not_run("only the guest's devices have a known name and IPv6 address");
    };
    let (mut a, mut b) = Connection::pair_with(address, &t.config()).unwrap();
    assert!(b.info().peer_addr.as_str().starts_with("rdma://["));
    assert_works(&mut a, &mut b);
}
