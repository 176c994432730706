//! Completion queues, their entries and their channels.

use std::time::Duration;

use super::*;

#[test]
fn fields_that_are_not_promised_hold_junk() {
    let fabric = manual_fabric(0);
    let (client, server) = connected(&fabric);
    client.post(1, IBV_WR_RDMA_WRITE, &[client.local(0, 8)], server.remote(0));
    fabric.settle();
    assert_ne!(client.expect(1, IBV_WC_SUCCESS).byte_len, 8);

    for id in 0..8 {
        client.receive(id, &[]);
    }
    client.disconnect();
    let flushed: Vec<_> = (0..8).map(|id| client.expect(id, IBV_WC_WR_FLUSH_ERR)).collect();
    assert!(flushed.iter().any(|wc| wc.opcode & IBV_WC_RECV == 0));
    assert!(flushed.iter().all(|wc| wc.byte_len != 0 && wc.qp_num == c!((*client.qp).qp_num)));
}

#[test]
fn a_cq_dies_on_overrun_and_flushed_unsignalled_sends_count() {
    let fabric = manual_fabric(0);
    let (client, _server) = pair(fabric.card(0).ipv4(), Settings { cq: 4, ..USUAL }, USUAL);
    for id in 0..5 {
        assert_eq!(client.probe(id, 0), 0);
    }
    client.disconnect();
    assert_eq!(broken_rules(&fabric), [Rule::CqOverrun]);
    assert!(c!(ibv_poll_cq(client.cq, 1, &mut ibv_wc::default())) < 0);
    let event = async_event(client.id.context()).unwrap();
    assert_eq!((event.event_type, c!(event.element.cq)), (IBV_EVENT_CQ_ERR, client.cq));
}

#[test]
fn destroying_a_qp_purges_its_completions() {
    let fabric = manual_fabric(0);
    let (mut client, _server) = connected(&fabric);
    client.probe(1, IBV_SEND_SIGNALED);
    fabric.settle();
    assert_eq!(fabric.card(1).counters().send_completions, 1);
    client.destroy_qp();
    assert!(client.poll().is_none());
}

#[test]
fn a_completion_often_lands_between_the_last_poll_and_the_arm() {
    let missed = (0..200).filter(|&seed| {
        let fabric = Fabric::new(Profile::connectx_roce(), seed);
        let (client, _server) = connected(&fabric);
        client.probe(1, IBV_SEND_SIGNALED);
        if client.poll().is_some() {
            return false;
        }
        client.arm(false);
        client.expect(1, IBV_WC_SUCCESS);
        !readable(client.fd(), Duration::ZERO)
    });
    assert!(missed.count() > 10);
}

#[test]
fn reading_the_channel_directly_stops_wake_ups() {
    let fabric = manual_fabric(0);
    let (client, _server) = connected(&fabric);
    let complete_one = || {
        client.arm(false);
        client.probe(1, IBV_SEND_SIGNALED);
        fabric.settle();
        c!(libc::read(client.fd(), [0u8; 8].as_mut_ptr().cast(), 8))
    };
    assert_eq!([complete_one(), complete_one()], [8, -1]);
    assert_eq!(broken_rules(&fabric), [Rule::RawChannelRead]);
}

#[test]
fn acknowledgements_must_equal_fetched_events() {
    for (acks, expected) in [(0, &[Rule::UnackedEvent][..]), (1, &[]), (2, &[Rule::TooManyAcks])] {
        let fabric = manual_fabric(0);
        let (client, _server) = connected(&fabric);
        client.receive(1, &[]);
        client.arm(true);
        client.disconnect();
        client.fetch_event().unwrap();
        verb!(ibv_ack_cq_events(client.cq, acks));
        drop(client);
        assert_eq!(broken_rules(&fabric), expected);
    }
}

#[test]
fn a_blocking_channel_wakes_its_reader_though_nobody_polls() {
    for seed in 0..20 {
        let fabric = Fabric::new(Profile::connectx_infiniband(), seed);
        let (client, _server) = connected(&fabric);
        assert_eq!(c!(libc::fcntl(client.fd(), libc::F_SETFL, 0)), 0);
        client.arm(false);
        client.probe(1, IBV_SEND_SIGNALED);
        client.fetch_event().unwrap();
        verb!(ibv_ack_cq_events(client.cq, 1));
        assert_eq!(client.poll().unwrap().wr_id, 1);
    }
}

#[test]
fn immediate_timing_completes_inside_the_post() {
    let fabric = manual_fabric(0);
    fabric.set_timing(Timing::Immediate);
    let (client, _server) = connected(&fabric);
    for id in 1..=50 {
        client.probe(id, IBV_SEND_SIGNALED);
        assert_eq!(fabric.card(1).counters().send_completions, u64::from(id));
        client.expect(id.into(), IBV_WC_SUCCESS);
    }
}

#[test]
fn the_settings_of_each_object_can_be_inspected() {
    let fabric = manual_fabric(0);
    let asked = Settings {
        vector: 5,
        access: IBV_ACCESS_REMOTE_READ,
        options: &[(RDMA_OPTION_ID_TOS, 96)],
        ..USUAL
    };
    let _ends = pair(fabric.card(0).ipv6(), asked, USUAL);
    let server = fabric.card(0);
    let client = fabric.card(1);
    assert_eq!([client, server].map(|card| card.completion_queues()[0].vector), [5, 0]);
    assert_eq!(
        [client, server].map(|card| card.regions()[0].access),
        [IBV_ACCESS_REMOTE_READ, ALL_ACCESS]
    );
    assert_eq!([client, server].map(|card| card.queue_pairs()[0].tos), [96; 2]);
    let live = fabric.live();
    assert_eq!([live.ids, live.event_channels, live.queue_pairs, live.regions], [2; 4]);
}
