//! Addresses, the handshake, silent links and failed calls.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::{Duration, Instant};

use super::*;

#[test]
fn data_can_arrive_before_established_and_notify_ends_the_wait() {
    let fabric = manual_fabric(0);
    fabric.delay_established(HANG_TIMEOUT * 2);
    let (client, server) = accepted(fabric.card(0).ipv4(), USUAL, USUAL).unwrap();
    server.receive(1, &[]);
    client.id.expect(RDMA_CM_EVENT_ESTABLISHED);
    client.post(1, IBV_WR_SEND, &[], NOWHERE);
    fabric.settle();
    server.expect(1, IBV_WC_SUCCESS);
    assert!(!server.id.has_event());
    let notify = || outcome(verb!(rdma_notify(server.id.raw, IBV_EVENT_COMM_EST)));
    assert_eq!([notify(), notify()], [Ok(()), Err(libc::EISCONN)]);
    server.id.expect(RDMA_CM_EVENT_ESTABLISHED);
}

#[test]
fn the_server_must_not_send_before_the_client_has_fetched_the_reply() {
    let fabric = Fabric::new(Profile::connectx_roce(), 0);
    let (client, server) = accepted(fabric.card(0).ipv4(), USUAL, USUAL).unwrap();
    server.probe(1, IBV_SEND_SIGNALED);
    assert_eq!(broken_rules(&fabric), [Rule::PeerNotReady]);
    fabric.settle();
    assert!(server.poll().is_none());
    client.id.expect(RDMA_CM_EVENT_ESTABLISHED);
    server.expect(1, IBV_WC_SUCCESS);
}

#[test]
fn a_request_counts_against_its_listener_and_its_data_dies_with_the_ack() {
    let fabric = manual_fabric(0);
    let (listener, client) = listener_and_client(fabric.card(0).ipv4(), USUAL).unwrap();
    client.connect(b"x").unwrap();
    let event = listener.fetch();
    let data = c!((*event).param.conn.private_data).cast::<u8>();
    verb!(rdma_destroy_id(c!((*event).id)));
    assert_eq!(broken_rules(&fabric), []);
    drop(listener);
    assert_eq!(broken_rules(&fabric), [Rule::UnackedEvent]);
    assert_eq!(c!(*data), b'x');
    verb!(rdma_ack_cm_event(event));
    assert_ne!(c!(*data), b'x');
}

#[test]
fn a_destroy_waits_for_the_ack_of_another_thread() {
    let fabric = manual_fabric(0);
    let id = Id::new().unwrap();
    id.resolve_addr((fabric.card(0).ipv4(), 1).into()).unwrap();
    let event = id.fetch() as usize;
    let raw_id = id.raw as usize;
    let destroyer = std::thread::spawn(move || verb!(rdma_destroy_id(raw_id as _)));
    std::thread::sleep(Duration::from_millis(20));
    assert_eq!(fabric.live().ids, 1);
    verb!(rdma_ack_cm_event(event as _));
    assert_eq!(destroyer.join().unwrap(), 0);
    let mut id = id;
    id.raw = std::ptr::null_mut();
}

#[test]
fn an_id_goes_after_its_qp_and_before_its_channel() {
    let fabric = manual_fabric(0);
    let (client, _server) = connected(&fabric);
    verb!(rdma_destroy_event_channel(client.id.channel));
    verb!(rdma_destroy_id(client.id.raw));
    assert_eq!(broken_rules(&fabric), [Rule::DestroyOrder; 2]);
    drop(client);
    assert!(broken_rules(&fabric).contains(&Rule::UseAfterDestroy));
}

#[test]
fn a_peer_that_goes_away_is_noticed_at_each_stage() {
    let fabric = manual_fabric(0);
    let ip = fabric.card(0).ipv4();
    let (listener, client) = listener_and_client(ip, USUAL).unwrap();
    client.connect(&[]).unwrap();
    drop(listener);
    assert_eq!(client.id.expect(RDMA_CM_EVENT_REJECTED).status, 28);

    let (listener, client) = listener_and_client(ip, USUAL).unwrap();
    client.connect(&[]).unwrap();
    let server = End::new(listener.incoming().unwrap().0, USUAL).unwrap();
    drop(client);
    assert!(!server.id.has_event());
    assert_eq!(server.accept(&[]), Err(libc::EINVAL));

    let server = accepted(ip, USUAL, USUAL).unwrap().1;
    server.id.expect(RDMA_CM_EVENT_REJECTED);

    let server = connected(&fabric).1;
    server.id.expect(RDMA_CM_EVENT_DISCONNECTED);
    server.disconnect();
    server.id.expect(RDMA_CM_EVENT_TIMEWAIT_EXIT);
}

#[test]
fn wildcard_and_loopback_listeners_accept_on_every_card() {
    let fabric = manual_fabric(0);
    for wildcard in [
        IpAddr::from(Ipv6Addr::UNSPECIFIED),
        Ipv4Addr::UNSPECIFIED.into(),
        Ipv4Addr::LOCALHOST.into(),
    ] {
        let listener = Id::listen((wildcard, 0)).unwrap();
        assert!(listener.context().is_null());
        assert_eq!(
            Id::listen((fabric.card(0).ipv4(), listener.port())).err(),
            Some(libc::EADDRINUSE)
        );
        for card in [fabric.card(0), fabric.card(1)] {
            let id = Id::towards((card.ipv4(), listener.port()).into(), &[]).unwrap();
            let client = End::new(id, USUAL).unwrap();
            client.connect(&[]).unwrap();
            let (server, _) = listener.incoming().unwrap();
            let name = verb!(ibv_get_device_name(c!((*server.context()).device)));
            assert_eq!(c!(std::ffi::CStr::from_ptr(name)).to_str().unwrap(), card.name());
            assert_ne!(server.context(), client.id.context());
        }
    }
}

#[test]
fn a_request_beyond_the_backlog_is_dropped_and_sent_again() {
    let fabric = manual_fabric(0);
    fabric.set_cm_timeout(Duration::from_secs(8));
    let ip = fabric.card(0).ipv4();
    let listener = Id::new().unwrap();
    let address = socket2::SockAddr::from(SocketAddr::new(ip, 7471));
    assert_eq!(verb!(rdma_bind_addr(listener.raw, address.as_ptr() as _)), 0);
    assert_eq!(verb!(rdma_listen(listener.raw, 1)), 0);
    let clients = [b"a", b"b"].map(|name| {
        let client = End::new(Id::towards((ip, 7471).into(), &[]).unwrap(), USUAL).unwrap();
        client.connect(name).unwrap();
        (fabric.live().ids, client)
    });
    assert_eq!([clients[0].0, clients[1].0], [3, 4]);
    assert_eq!([0; 2].map(|_| listener.incoming().unwrap().1.data[0]), *b"ab");
}

#[test]
fn a_lone_card_connects_to_itself_and_a_foreign_address_is_an_error() {
    let fabric = Fabric::with_cards([Profile::e810()], 0);
    let (client, server) = connected(&fabric);
    assert_eq!(client.id.context(), server.id.context());
    let foreign = Ipv4Addr::new(203, 0, 113, 1);
    assert_eq!(Id::listen((foreign, 0)).err(), Some(libc::EADDRNOTAVAIL));
    let id = Id::new().unwrap();
    id.resolve_addr((foreign, 1).into()).unwrap();
    assert_eq!(id.expect(RDMA_CM_EVENT_ADDR_ERROR).status, -libc::ENODEV);
}

#[test]
fn a_silent_link_fails_a_send_once_its_retries_are_used_up() {
    let fabric = Fabric::new(Profile::connectx_roce(), 0);
    let short_timeout = Settings { options: &[(RDMA_OPTION_ID_ACK_TIMEOUT, 10)], ..USUAL };
    let (client, server) = pair(fabric.card(0).ipv4(), short_timeout, USUAL);
    fabric.card(0).silence(true);
    client.arm(true);
    let start = Instant::now();
    for id in [1, 2] {
        assert_eq!(client.probe(id, 0), 0);
    }
    client.sleep();
    assert!(start.elapsed() >= Duration::from_nanos(4096 << 10) * 7);
    client.expect(1, IBV_WC_RETRY_EXC_ERR);
    client.expect(2, IBV_WC_WR_FLUSH_ERR);
    assert!(!client.id.has_event() && !server.id.has_event());
}

#[test]
fn a_short_silence_only_delays() {
    let fabric = Fabric::new(Profile::connectx_roce(), 0);
    let long_timeout = Settings { options: &[(RDMA_OPTION_ID_ACK_TIMEOUT, 0)], ..USUAL };
    let (client, _server) = pair(fabric.card(0).ipv4(), long_timeout, USUAL);
    fabric.card(1).silence(true);
    client.probe(1, IBV_SEND_SIGNALED);
    client.arm(false);
    fabric.settle();
    assert!(client.poll().is_none());
    fabric.card(1).silence(false);
    client.sleep();
    client.expect(1, IBV_WC_SUCCESS);
}

#[test]
fn an_unanswered_connect_or_disconnect_times_out() {
    let fabric = manual_fabric(0);
    let (leaving, _server) = connected(&fabric);
    let (listener, client) = listener_and_client(fabric.card(0).ipv4(), USUAL).unwrap();
    fabric.set_cm_timeout(Duration::from_millis(5));
    fabric.card(0).silence(true);
    client.connect(&[]).unwrap();
    leaving.disconnect();
    assert_eq!(client.id.expect(RDMA_CM_EVENT_UNREACHABLE).status, -libc::ETIMEDOUT);
    assert_eq!(leaving.id.expect(RDMA_CM_EVENT_DISCONNECTED).status, -libc::ETIMEDOUT);
    assert!(!listener.has_event());
}

#[test]
fn each_set_up_call_can_be_failed_in_turn() {
    let set_up = |fabric: &Fabric| accepted(fabric.card(0).ipv4(), USUAL, USUAL);
    let fabric = manual_fabric(0);
    let _ends = set_up(&fabric).unwrap();
    let mut calls = fabric.calls();
    // `raw_verbs` panics if one of these fails.
    calls.retain(|verb, _| !["rdma_get_cm_event", "rdma_destroy_id"].contains(verb));
    assert_eq!((calls.len(), calls["rdma_create_event_channel"], calls["ibv_reg_mr"]), (14, 3, 2));
    for (verb, count) in calls {
        for nth in 1..=count {
            let fabric = manual_fabric(0);
            fabric.fail(verb, nth, libc::EXDEV);
            assert_eq!(set_up(&fabric).err(), Some(libc::EXDEV), "{verb} {nth}");
            assert_eq!((fabric.cancel_failures(), fabric.live()), (0, Live::default()));
        }
    }
}

#[test]
fn a_planned_failure_happens_once_and_only_on_its_own_fabric() {
    let fabric = manual_fabric(0);
    let (client, _server) = connected(&fabric);
    fabric.fail("rdma_create_event_channel", 1, libc::EMFILE);
    assert!(std::thread::spawn(|| Id::new().is_ok()).join().unwrap());
    assert_eq!(Id::new().err(), Some(libc::EMFILE));
    fabric.fail("ibv_post_send", 2, libc::EIO);
    assert_eq!([1, 2, 3].map(|id| client.probe(id, 0)), [0, libc::EIO, 0]);
}
