//! Listing, ports and GID tables, and cards that come and go.

use std::ptr::null_mut;
use std::time::Duration;

use ringway_card_model::Port;

use super::*;

/// Opens the first device in the list. Also returns the length of the list.
fn open_first() -> (*mut ibv_context, i32) {
    let mut count = 0;
    let list = non_null(verb!(ibv_get_device_list(&mut count))).unwrap();
    let context = non_null(verb!(ibv_open_device(c!(*list)))).unwrap();
    verb!(ibv_free_device_list(list));
    (context, count)
}

fn rescan() {
    verb!(rdma_free_devices(non_null(verb!(rdma_get_devices(null_mut()))).unwrap()));
}

fn with_port(change: impl Fn(&mut Port)) -> Profile {
    let mut profile = Profile::connectx_roce();
    change(&mut profile.ports[0]);
    profile
}

#[test]
fn a_thread_lists_its_own_fabric_with_the_limits_of_the_profile() {
    let _other = manual_fabric(0);
    let fabric = Fabric::with_cards([Profile::connectx_infiniband()], 0);
    let (context, count) = open_first();
    let mut device = ibv_device_attr::default();
    let mut port = ibv_port_attr::default();
    assert_eq!(verb!(ibv_query_device(context, &mut device)), 0);
    assert_eq!(verb!(ibv_query_port(context, 1, &mut port)), 0);
    assert_eq!((count, device.max_qp_rd_atom, device.phys_port_cnt), (1, 16, 1));
    assert_eq!(device.node_guid, verb!(ibv_get_device_guid(c!((*context).device))));
    assert_eq!((port.link_layer, port.lid, port.sm_lid), (IBV_LINK_LAYER_INFINIBAND, 2, 1));
    assert_eq!(
        [0, 2].map(|number| verb!(ibv_query_port(context, number, &mut port))),
        [libc::EINVAL; 2]
    );
    assert_eq!(fabric.live().contexts, 1);
    verb!(ibv_close_device(context));
    assert_eq!(fabric.live(), Live::default());
}

#[test]
fn a_gid_table_has_the_holes_and_versions_of_its_port() {
    let v1_only = with_port(|port| {
        port.roce_v2 = false;
        port.gid_holes = 2;
    });
    let fabric = Fabric::new(v1_only, 0);
    let (client, _server) = connected(&fabric);
    let valid = (0..12).filter(|&index| {
        let mut gid = ibv_gid { raw: [1; 16] };
        assert_eq!(verb!(ibv_query_gid(client.id.context(), 1, index, &mut gid)), 0);
        gid != ibv_gid::default()
    });
    assert_eq!(valid.collect::<Vec<_>>(), [0, 3, 6]);
    assert_eq!(client.query().ah_attr.grh.sgid_index, 3);
}

#[test]
fn the_client_picks_the_roce_version_and_a_server_without_it_hears_nothing() {
    let v1_first = with_port(|port| port.prefers_v1 = true);
    let fabric = Fabric::with_cards([v1_first, Profile::connectx_roce(), Profile::e810()], 0);
    let (_client, server) = pair(fabric.card(1).ipv4(), USUAL, USUAL);
    assert_eq!(server.query().ah_attr.grh.sgid_index, 2);
    fabric.set_cm_timeout(Duration::from_millis(5));
    let (_listener, client) = listener_and_client(fabric.card(2).ipv4(), USUAL).unwrap();
    client.connect(&[]).unwrap();
    client.id.expect(RDMA_CM_EVENT_UNREACHABLE);
}

#[test]
fn changing_a_port_raises_its_events() {
    let fabric = manual_fabric(0);
    let (context, _) = open_first();
    let events = |change: fn(&mut Port)| {
        fabric.card(0).change_port(1, change);
        let events = std::iter::from_fn(|| async_event(context).ok());
        events.map(|event| (event.event_type, c!(event.element.port_num))).collect::<Vec<_>>()
    };
    assert_eq!(events(|_| {}), []);
    assert_eq!(events(|port| port.state = IBV_PORT_DOWN), [(IBV_EVENT_PORT_ERR, 1)]);
    assert_eq!(events(|port| port.state = IBV_PORT_ACTIVE), [(IBV_EVENT_PORT_ACTIVE, 1)]);
    assert_eq!(events(|port| port.gid_holes = 1), [(IBV_EVENT_GID_CHANGE, 1)]);
    assert_eq!(
        events(|port| {
            port.lid = 4;
            port.sm_lid = 5;
        }),
        [(IBV_EVENT_LID_CHANGE, 1), (IBV_EVENT_SM_CHANGE, 1)]
    );
    fabric.card(0).raise(1, IBV_EVENT_CLIENT_REREGISTER);
    assert_eq!(events(|_| {}), [(IBV_EVENT_CLIENT_REREGISTER, 1)]);
    verb!(ibv_close_device(context));
}

#[test]
fn infiniband_needs_a_subnet_manager_for_a_route() {
    let fabric = Fabric::new(Profile::connectx_infiniband(), 0);
    fabric.card(1).change_port(1, |port| port.sm_lid = 0);
    let id = Id::new().unwrap();
    id.resolve_addr((fabric.card(0).ipv4(), 1).into()).unwrap();
    id.expect(RDMA_CM_EVENT_ADDR_RESOLVED);
    assert_eq!(verb!(rdma_resolve_route(id.raw, 1000)), 0);
    id.expect(RDMA_CM_EVENT_ROUTE_ERROR);
}

#[test]
fn removal_is_announced_flushes_nothing_and_leaves_eio() {
    let fabric = manual_fabric(0);
    let card = fabric.card(0);
    let (own, _) = open_first();
    let listener = Id::listen((card.ipv4(), 0)).unwrap();
    let wildcard = Id::listen(([0; 4], 0)).unwrap();
    let (client, server) = connected(&fabric);
    server.receive(1, &[]);
    card.remove();

    server.id.expect(RDMA_CM_EVENT_DEVICE_REMOVAL);
    listener.expect(RDMA_CM_EVENT_DEVICE_REMOVAL);
    client.id.expect(RDMA_CM_EVENT_DISCONNECTED);
    assert!(!wildcard.has_event());
    assert_eq!(async_event(own).unwrap().event_type, IBV_EVENT_DEVICE_FATAL);
    assert_eq!(async_event(own).err(), Some(libc::EIO));
    assert_eq!(server.probe(2, IBV_SEND_SIGNALED), 0);
    fabric.settle();
    assert!(server.poll().is_none() && readable(server.fd(), Duration::ZERO));
    assert_eq!(server.fetch_event(), Err(libc::EIO));
    assert_eq!(non_null(verb!(ibv_alloc_pd(server.id.context()))), Err(libc::EIO));
    assert_eq!(Id::listen((card.ipv4(), 0)).err(), Some(libc::ENODEV));

    card.add_again();
    let again = connected(&fabric);
    assert_ne!(again.1.id.context(), server.id.context());
    verb!(ibv_close_device(own));
    drop((listener, wildcard, client, server, again));
    assert_eq!((fabric.live(), card.pinned_bytes()), (Live::default(), 0));
}

#[test]
fn only_an_id_or_a_list_keeps_the_context_of_a_removed_card_open() {
    let fabric = manual_fabric(0);
    let id = Id::listen((fabric.card(0).ipv4(), 0)).unwrap();
    let [first, second] = [0; 2].map(|_| verb!(ibv_alloc_pd(id.context())));
    let list = verb!(rdma_get_devices(null_mut()));
    fabric.card(0).remove();
    rescan();
    drop(id);
    assert_eq!(verb!(ibv_dealloc_pd(first)), libc::EIO);
    assert_eq!(broken_rules(&fabric), []);
    verb!(rdma_free_devices(list));
    verb!(ibv_dealloc_pd(second));
    assert_eq!(broken_rules(&fabric), [Rule::ClosedContext]);
}

#[test]
fn a_context_is_closed_last_and_only_by_its_owner() {
    let fabric = manual_fabric(0);
    let id = Id::listen((fabric.card(0).ipv4(), 0)).unwrap();
    let (own, _) = open_first();
    verb!(ibv_close_device(id.context()));
    let pd = verb!(ibv_alloc_pd(own));
    verb!(ibv_close_device(own));
    verb!(ibv_dealloc_pd(pd));
    assert_eq!(
        broken_rules(&fabric),
        [Rule::DestroyOrder, Rule::DestroyOrder, Rule::ClosedContext]
    );
}
