//! `ringway::fabric` on model cards with what Soft-RoCE lacks: InfiniBand, RoCE v1, several ports,
//! hot removal.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use ringway::ErrorKind;
use ringway::fabric::{
    self, Device, EventKind, Events, LinkLayer, Network, PortState, ProblemKind, RoceVersion,
};
use ringway_card_model::{Card, Fabric, Port, Profile};
use ringway_verbs_sys::*;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

/// Only catches hangs.
const HANG_TIMEOUT: Duration = Duration::from_secs(30);

/// One card with these ports. Nothing may be left open on it at the end.
struct ModelHost {
    fabric: Fabric,
    card: Card,
    /// An event stream opens the cards of every test, so only one test runs at a time.
    _turn: MutexGuard<'static, ()>,
}

impl ModelHost {
    fn new(ports: impl IntoIterator<Item = Port>) -> Self {
        static TURN: Mutex<()> = Mutex::new(());
        let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        let mut profile = Profile::connectx_roce();
        // No real device of this machine may share the name, or its sysfs files would be read.
        profile.driver = "model";
        profile.ports = ports.into_iter().collect();
        let fabric = Fabric::with_cards([profile], 6);
        Self { card: fabric.card(0), fabric, _turn }
    }

    fn device(&self) -> Device {
        let [device] = fabric::devices().unwrap().try_into().unwrap();
        device
    }
}

impl Drop for ModelHost {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.fabric.assert_no_leaks(Duration::ZERO);
        }
    }
}

fn roce(change: impl FnOnce(&mut Port)) -> Port {
    let mut port = Port::roce();
    change(&mut port);
    port
}

#[test]
fn a_device_shows_its_limits_and_its_ports_settings() {
    let host = ModelHost::new([Port::roce()]);
    let device = host.device();
    let profile = Profile::connectx_roce();
    assert_eq!(device.name(), host.card.name());
    let limits = device.limits();
    assert_eq!((limits.queue_pairs, limits.queue_depth), (profile.max_qp, profile.max_qp_wr));
    assert_eq!(device.completion_vectors().len(), profile.comp_vectors as usize);
    let port = device.port(1).unwrap();
    assert_eq!((port.state(), port.link_layer()), (PortState::Active, LinkLayer::Ethernet));
    assert_eq!((port.mtu(), port.max_mtu(), port.rate()), (1024, 4096, Some(100_000_000_000)));
    assert_eq!(port.capabilities().names().collect::<Vec<_>>(), ["CM_SUP", "IP_BASED_GIDS"]);
    assert!(device.port(0).is_none() && device.port(2).is_none());
}

#[test]
fn gids_behind_holes_are_found_with_their_own_indices() {
    let dense = ModelHost::new([Port::roce()]).device().ports()[0].gids().to_vec();
    let host = ModelHost::new([roce(|port| port.gid_holes = 40)]);
    let device = host.device();
    let gids = device.ports()[0].gids();
    assert_eq!(gids.len(), dense.len());
    assert_eq!(gids.last().unwrap().index(), dense.last().unwrap().index() + 80);
    let networks = |ip| {
        gids.iter().filter(|gid| gid.address() == ip).map(|gid| gid.network()).collect::<Vec<_>>()
    };
    assert_eq!(networks(host.card.ipv4()), [Network::RoceV1, Network::RoceV2Ipv4]);
    assert_eq!(networks(host.card.ipv6()), [Network::RoceV1, Network::RoceV2Ipv6]);
    assert!(gids.iter().all(|gid| gid.interface() == Some("lo")));
}

#[test]
fn each_port_names_its_roce_versions_and_the_device_has_those_of_all() {
    use RoceVersion::{V1, V2};
    let v1_only = roce(|port| port.roce_v2 = false);
    let v2_only = roce(|port| port.roce_v1 = false);
    let device =
        ModelHost::new([v1_only.clone(), v2_only, Port::roce(), Port::infiniband()]).device();
    let versions = device.ports().iter().map(|port| port.roce_versions().collect::<Vec<_>>());
    assert_eq!(versions.collect::<Vec<_>>(), [&[V1][..], &[V2], &[V1, V2], &[]]);
    let defaults = device.ports().iter().map(|port| port.default_roce_version());
    assert_eq!(defaults.collect::<Vec<_>>(), [Some(V1), Some(V2), Some(V2), None]);

    let device = ModelHost::new([Port::infiniband(), v1_only]).device();
    assert!(device.supports(V1) && !device.supports(V2));
}

#[test]
fn an_infiniband_port_tells_of_its_subnet_manager_and_a_roce_port_has_none() {
    let host = ModelHost::new([roce(|port| port.state = IBV_PORT_DOWN), Port::infiniband()]);
    let manager = || {
        let manager = host.device().port(2).unwrap().subnet_manager().unwrap();
        (manager.is_reachable(), manager.lid(), manager.is_sm())
    };
    let device = host.device();
    assert_eq!(device.ports()[0].subnet_manager(), None);
    assert_eq!(device.ports()[1].gids()[0].network(), Network::InfiniBand);
    assert!(device.is_active() && !device.is_sm());
    assert_eq!((manager(), device.ports()[1].lid()), ((true, Some(1), false), Some(2)));

    host.card.change_port(2, |port| {
        port.sm_lid = 2;
        port.capabilities = IBV_PORT_SM;
    });
    assert_eq!(manager(), (true, Some(2), true));
    assert!(host.device().is_sm());

    // After the link has come up again, the port still has the old LID although no subnet manager
    // has answered.
    host.card.change_port(2, |port| {
        port.state = IBV_PORT_INIT;
        port.capabilities = 0;
    });
    assert_eq!(manager(), (false, Some(2), false));
    let survey = fabric::survey();
    let ours = survey.problems().iter().filter(|problem| problem.device() == Some(device.name()));
    let [down, unmanaged] = ours.collect::<Vec<_>>().try_into().unwrap();
    assert_eq!(
        (down.kind(), unmanaged.kind()),
        (ProblemKind::PortDown, ProblemKind::NoSubnetManager)
    );
    assert!(unmanaged.remedy().contains("opensm"), "{unmanaged}");
}

#[test]
fn a_failing_verb_hides_the_device_with_a_reason_and_leaks_nothing() {
    let host = ModelHost::new([Port::roce()]);
    for verb in ["ibv_open_device", "ibv_query_device", "ibv_query_port", "_ibv_query_gid_ex"] {
        host.fabric.fail(verb, 1, libc::EIO);
        let survey = fabric::survey();
        let name = host.card.name();
        let problem = survey.problems().iter().find(|problem| problem.device() == Some(&name));
        assert_eq!(problem.unwrap().kind(), ProblemKind::DeviceUnusable, "{verb}");
        host.fabric.fail(verb, 1, libc::EIO);
        assert_eq!(fabric::devices().unwrap_err().kind(), ErrorKind::Unavailable, "{verb}");
    }
    host.fabric.fail("ibv_get_device_list", 1, libc::EIO);
    assert!(fabric::devices().is_err());
}

/// The next event of this card.
#[track_caller]
fn next(events: &Events, card: Card) -> (EventKind, Option<u8>) {
    loop {
        let event = events.recv_timeout(HANG_TIMEOUT).unwrap();
        if event.device() == card.name() {
            return (event.kind(), event.port());
        }
    }
}

#[test]
fn every_stream_gets_every_change_in_order() {
    let host = ModelHost::new([Port::roce(), Port::infiniband()]);
    let card = host.card;
    let streams = [Events::new().unwrap(), Events::new().unwrap()];
    card.change_port(2, |port| port.state = IBV_PORT_DOWN);
    card.change_port(2, |port| port.state = IBV_PORT_ACTIVE);
    card.change_port(1, |port| port.gid_holes = 1);
    card.change_port(2, |port| {
        port.lid = 8;
        port.sm_lid = 9;
    });
    for events in &streams {
        use EventKind::*;
        for (kind, port) in [
            (PortDown, 2),
            (PortUp, 2),
            (GidChanged, 1),
            (LidChanged, 2),
            (SubnetManagerChanged, 2),
        ] {
            assert_eq!(next(events, card), (kind, Some(port)));
        }
    }
}

#[test]
fn a_removed_card_is_closed_and_is_watched_again_on_its_return() {
    let host = ModelHost::new([Port::roce()]);
    let card = host.card;
    let events = Events::new().unwrap();
    card.remove();
    assert_eq!(next(&events, card), (EventKind::DeviceFailed, None));
    assert_eq!(next(&events, card), (EventKind::DeviceRemoved, None));
    host.fabric.assert_no_leaks(Duration::ZERO);
    card.add_again();
    assert_eq!(next(&events, card), (EventKind::DeviceAdded, None));
    card.raise(1, IBV_EVENT_PORT_ERR);
    assert_eq!(next(&events, card), (EventKind::PortDown, Some(1)));
}

#[test]
fn the_descriptor_is_readable_exactly_while_an_event_waits() {
    let host = ModelHost::new([Port::roce()]);
    let events = Events::new().unwrap();
    let readable = |tv_sec| {
        poll(&mut [PollFd::new(&events, PollFlags::IN)], Some(&Timespec { tv_sec, tv_nsec: 0 }))
            == Ok(1)
    };
    assert!(!readable(0) && events.try_recv().unwrap().is_none());
    assert_eq!(
        events.recv_timeout(Duration::from_millis(5)).unwrap_err().kind(),
        ErrorKind::TimedOut
    );
    host.card.raise(1, IBV_EVENT_PORT_ERR);
    assert!(readable(30));
    assert_eq!(events.try_recv().unwrap().unwrap().kind(), EventKind::PortDown);
    assert!(!readable(0));
    host.card.raise(1, IBV_EVENT_PORT_ACTIVE);
    assert_eq!(events.recv().unwrap().to_string(), format!("{} port 1 is up", host.card.name()));
}

#[test]
fn an_unread_stream_stays_bounded_and_keeps_the_last_change_of_each_kind() {
    let host = ModelHost::new([Port::roce()]);
    let card = host.card;
    let events = Events::new().unwrap();
    card.raise(1, IBV_EVENT_GID_CHANGE);
    for _ in 0..2000 {
        card.raise(1, IBV_EVENT_PORT_ERR);
        card.raise(1, IBV_EVENT_PORT_ACTIVE);
    }
    // The stream has taken all events by the time that it closes the card.
    card.remove();
    host.fabric.assert_no_leaks(HANG_TIMEOUT);
    let kinds = std::iter::repeat_with(|| next(&events, card).0);
    let kinds: Vec<_> = kinds.take_while(|&kind| kind != EventKind::DeviceFailed).collect();
    assert_eq!(kinds.len(), 1024);
    assert_eq!((kinds[0], kinds[1023]), (EventKind::GidChanged, EventKind::PortUp));
}
