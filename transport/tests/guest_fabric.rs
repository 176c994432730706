//! The fabric's snapshots and events while a real Soft-RoCE device comes, changes and goes.

use std::process::Command;
use std::time::{Duration, Instant};

use ringway::ErrorKind;
use ringway::fabric::{self, EventKind, Events, IsSmGuard, Network, PortState, RoceVersion};

/// Only catches hangs.
const HANG_TIMEOUT: Duration = Duration::from_secs(60);

const ADD: &str = "rdma link add spare type rxe netdev odd";
/// This blocks for as long as anybody has the device open.
const DELETE: &str = "timeout -s KILL 60 rdma link del spare";

fn shell(script: &str) {
    assert!(Command::new("sh").args(["-ec", script]).status().unwrap().success(), "{script}");
}

/// The interface `odd`, for a device named `spare`. Both are removed on drop.
struct SpareInterface;

impl SpareInterface {
    fn new() -> Self {
        assert!(
            std::env::var_os("RINGWAY_TEST_GUEST").is_some(),
            "this breaks devices: run scripts/test"
        );
        shell("ip link add odd type veth peer name even; ip link set odd up; ip link set even up");
        Self
    }
}

impl Drop for SpareInterface {
    fn drop(&mut self) {
        let _ = Command::new("sh")
            .args(["-c", "rdma link del spare 2>/dev/null; ip link del odd"])
            .status();
    }
}

#[track_caller]
fn expect(events: &Events, kind: EventKind, port: Option<u8>) {
    loop {
        let event = events.recv_timeout(HANG_TIMEOUT).unwrap();
        if (event.device(), event.kind(), event.port()) == ("spare", kind, port) {
            return;
        }
    }
}

fn spare_port() -> fabric::Port {
    fabric::survey().device("spare").unwrap().ports()[0].clone()
}

#[test]
#[ignore = "needs an RDMA device: run scripts/test"]
fn a_stream_follows_a_device_from_its_arrival_to_its_return() {
    let _spare = SpareInterface::new();
    let events = Events::new().unwrap();
    shell(ADD);
    expect(&events, EventKind::DeviceAdded, None);
    shell("ip address add 198.51.100.1/24 dev odd");
    expect(&events, EventKind::GidChanged, Some(1));
    shell("ip link set odd down");
    expect(&events, EventKind::PortDown, Some(1));
    assert_eq!(spare_port().state(), PortState::Down);
    shell("ip link set odd up");
    expect(&events, EventKind::PortUp, Some(1));

    // Nobody reads the stream meanwhile, and still the delete must end.
    shell(&format!("{DELETE}; {ADD}"));
    expect(&events, EventKind::DeviceRemoved, None);
    expect(&events, EventKind::DeviceAdded, None);
    shell("ip link set odd down");
    expect(&events, EventKind::PortDown, Some(1));
}

#[test]
#[ignore = "needs an RDMA device: run scripts/test"]
fn holes_in_the_gid_table_are_skipped_and_a_snapshot_keeps_nothing_open() {
    let _spare = SpareInterface::new();
    shell(ADD);
    // The kernel changes the table a little after the address.
    let ipv4_gids = |count| {
        let start = Instant::now();
        loop {
            let mut gids = spare_port().gids().to_vec();
            gids.retain(|gid| gid.network() == Network::RoceV2Ipv4);
            if gids.len() == count {
                return gids;
            }
            assert!(start.elapsed() < HANG_TIMEOUT, "{gids:?}");
        }
    };
    shell("for n in 1 2 3; do ip address add 198.51.100.$n/32 dev odd; done");
    let last = ipv4_gids(3).pop().unwrap();
    shell("for n in 1 2; do ip address del 198.51.100.$n/32 dev odd; done");
    assert_eq!(ipv4_gids(1)[0], last);
    assert_eq!((last.to_string().as_str(), last.interface()), ("198.51.100.3", Some("odd")));

    let survey = fabric::survey();
    assert_eq!(*survey.route((last.address(), 0).into()).unwrap().gid, last);
    shell(DELETE);
}

#[test]
#[ignore = "needs an RDMA device: run scripts/test"]
fn soft_roce_is_version_2_only_and_has_no_subnet_manager() {
    let _spare = SpareInterface::new();
    shell(ADD);
    let port = spare_port();
    assert_eq!(port.roce_versions().collect::<Vec<_>>(), [RoceVersion::V2]);
    assert_eq!((port.subnet_manager(), port.lid()), (None, None));
    let refusal = IsSmGuard::claim("spare", None).unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::Unavailable);
    assert!(refusal.to_string().contains("RoCE has no subnet manager"), "{refusal}");
}
