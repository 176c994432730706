//! What the card model and a real device must agree on, in raw verbs. Ringway takes no part.

// `verb!` and `c!` nest.
#![allow(unused_unsafe)]

use std::net::IpAddr;
use std::time::Duration;

use ringway_card_model::raw_verbs::*;
use ringway_card_model::{Fabric, Live, Rule, Timing};
use ringway_tests::{Target, TargetKind, scenario};

/// Runs `body` with the address of a device. On the model it does so with many seeds, both timings
/// and both IP versions, and each time exactly the `expected` rules must be broken.
fn with_device(t: &Target, expected: &[Rule], body: fn(IpAddr)) {
    let TargetKind::Model(profile, ..) = t.kind else { return body(t.ip()) };
    for seed in 0..60 {
        let fabric = Fabric::new(profile(), seed as u64);
        fabric.set_timing(if seed < 6 { Timing::Immediate } else { Timing::Seeded });
        body(fabric.card(0).addresses(1)[seed % 2]);
        let broken =
            Vec::from_iter(fabric.take_violations().iter().map(|violation| violation.rule));
        assert_eq!(broken, expected);
        assert_eq!(fabric.live(), Live::default());
        assert_eq!(fabric.card(0).pinned_bytes() + fabric.card(1).pinned_bytes(), 0);
    }
}

fn padded(text: &[u8], length: usize) -> Vec<u8> {
    let mut data = text.to_vec();
    data.resize(length, 0);
    data
}

#[scenario(on(write_ring), because = "raw verbs have no mode")]
fn private_data_arrives_padded_and_one_byte_more_is_refused(t: &Target) {
    with_device(t, &[], |ip| {
        let (_listener, client) = listener_and_client(ip, USUAL).unwrap();
        assert_eq!(client.connect(&[1; 57]), Err(libc::EINVAL));

        let (listener, client) =
            listener_and_client(ip, Settings { initiator_depth: 3, ..USUAL }).unwrap();
        client.connect(b"hello").unwrap();
        let (id, request) = listener.incoming().unwrap();
        assert_eq!(request.data, padded(b"hello", 56));
        assert_eq!((request.param.responder_resources, request.param.initiator_depth), (3, 2));
        let server = End::new(id, USUAL).unwrap();
        server.accept(b"welcome").unwrap();
        assert_eq!(client.id.expect(RDMA_CM_EVENT_ESTABLISHED).data, padded(b"welcome", 196));
        assert_eq!(server.id.expect(RDMA_CM_EVENT_ESTABLISHED).data, []);
    });
}

#[scenario(on(write_ring), because = "raw verbs have no mode")]
fn a_rejection_says_whether_anybody_listened(t: &Target) {
    with_device(t, &[], |ip| {
        let (listener, client) = listener_and_client(ip, USUAL).unwrap();
        client.receive(1, &[]);
        client.connect(&[]).unwrap();
        let (id, _) = listener.incoming().unwrap();
        assert_eq!(verb!(rdma_reject(id.raw, b"no".as_ptr().cast(), 2)), 0);
        let rejection = client.id.expect(RDMA_CM_EVENT_REJECTED);
        assert_eq!((rejection.status, rejection.data), (28, padded(b"no", 148)));
        client.expect(1, IBV_WC_WR_FLUSH_ERR);

        let (listener, client) = listener_and_client(ip, USUAL).unwrap();
        client.connect(&[]).unwrap();
        drop(listener.incoming().unwrap());
        assert_eq!(client.id.expect(RDMA_CM_EVENT_REJECTED).status, 28);

        let (listener, client) = listener_and_client(ip, USUAL).unwrap();
        drop(listener);
        client.connect(&[]).unwrap();
        assert_eq!(client.id.expect(RDMA_CM_EVENT_REJECTED).status, 8);
    });
}

#[scenario(on(write_ring), because = "raw verbs have no mode")]
fn writes_sends_and_reads_carry_their_bytes_in_order(t: &Target) {
    with_device(t, &[], |ip| {
        let (client, server) = pair(ip, USUAL, USUAL);
        let data = pattern(3000);
        client.fill(0, &data);
        client.fill(3000, b"inline");
        server.receive(11, &[]);
        server.receive(12, &[server.local(4000, 2), server.local(5000, 100)]);
        server.receive(13, &[]);

        let halves = [client.local(0, 1001), client.local(1001, 1999)];
        assert_eq!(
            client.try_post(1, (IBV_WR_RDMA_WRITE_WITH_IMM, 0), &halves, server.remote(8)),
            0
        );
        let keyless = ibv_sge { lkey: 0, ..client.local(3000, 6) };
        assert_eq!(
            client.try_post(2, (IBV_WR_SEND_WITH_IMM, IBV_SEND_INLINE), &[keyless], NOWHERE),
            0
        );
        client.fill(3000, b"reused");
        assert_eq!(client.try_post(3, (IBV_WR_SEND_WITH_IMM, 0), &[], NOWHERE), 0);
        assert_eq!(client.probe(4, IBV_SEND_SIGNALED), 0);
        client.post(5, IBV_WR_RDMA_READ, &[client.local(4096, 3000)], server.remote(8));

        for (id, opcode, length) in
            [(1, IBV_WC_RECV_RDMA_WITH_IMM, 3000), (2, IBV_WC_RECV, 6), (3, IBV_WC_RECV, 0)]
        {
            let wc = server.expect(10 + u64::from(id), IBV_WC_SUCCESS);
            assert_eq!((wc.opcode, wc.byte_len, u32::from_be(wc.imm_data)), (opcode, length, id));
            assert_ne!(wc.wc_flags & IBV_WC_WITH_IMM, 0);
        }
        assert_eq!(server.bytes(8, 3000), data);
        assert_eq!([server.bytes(4000, 2), server.bytes(5000, 5)].concat(), b"inline\0");
        assert_eq!(client.expect(4, IBV_WC_SUCCESS).opcode, IBV_WC_RDMA_WRITE);
        let read = client.expect(5, IBV_WC_SUCCESS);
        assert_eq!((read.opcode, read.byte_len), (IBV_WC_RDMA_READ, 3000));
        assert_eq!(client.bytes(4096, 3000), data);
    });
}

#[scenario(on(write_ring), because = "raw verbs have no mode")]
fn arming_is_one_shot_and_can_wait_for_a_solicited_message(t: &Target) {
    with_device(t, &[], |ip| {
        let (client, server) = pair(ip, USUAL, USUAL);
        let send = |id, flags| {
            server.receive(id, &[]);
            assert_eq!(client.try_post(0, (IBV_WR_SEND, flags), &[], NOWHERE), 0);
        };
        let quiet = || {
            assert!(!readable(server.fd(), Duration::ZERO));
            assert_eq!(server.fetch_event(), Err(libc::EAGAIN));
        };
        server.arm(false);
        send(1, 0);
        server.sleep();
        server.expect(1, IBV_WC_SUCCESS);
        send(2, IBV_SEND_SOLICITED);
        server.expect(2, IBV_WC_SUCCESS);
        quiet();

        server.arm(true);
        send(3, 0);
        server.expect(3, IBV_WC_SUCCESS);
        quiet();
        send(4, IBV_SEND_SOLICITED);
        server.sleep();
        server.expect(4, IBV_WC_SUCCESS);
    });
}

#[scenario(on(write_ring), because = "raw verbs have no mode")]
fn a_write_beyond_its_region_fails_both_ends(t: &Target) {
    with_device(t, &[Rule::OutOfBounds], |ip| {
        let (client, server) = pair(ip, USUAL, USUAL);
        client.receive(2, &[]);
        server.receive(3, &[]);
        client.fill(0, &[7; 8]);
        client.post(1, IBV_WR_RDMA_WRITE, &[client.local(0, 8)], server.remote(BYTES as u64 - 7));
        let mut seen = [client.completion(), client.completion()].map(|wc| (wc.wr_id, wc.status));
        seen.sort();
        assert_eq!(seen, [(1, IBV_WC_REM_ACCESS_ERR), (2, IBV_WC_WR_FLUSH_ERR)]);
        server.expect(3, IBV_WC_WR_FLUSH_ERR);
        assert_eq!(server.bytes(BYTES - 7, 7), [0; 7]);
        assert_eq!([client.query().qp_state, server.query().qp_state], [IBV_QPS_ERR; 2]);
    });
}

#[scenario(on(write_ring), because = "raw verbs have no mode")]
fn a_message_with_no_receive_fails_its_sender(t: &Target) {
    with_device(t, &[Rule::ReceiverNotReady], |ip| {
        let (client, server) = pair(ip, USUAL, USUAL);
        client.post(1, IBV_WR_RDMA_WRITE_WITH_IMM, &[client.local(0, 8)], server.remote(0));
        client.expect(1, IBV_WC_RNR_RETRY_EXC_ERR);
        assert_eq!(server.query().qp_state, IBV_QPS_RTS);
    });
}

#[scenario(on(write_ring), because = "raw verbs have no mode")]
fn a_disconnect_flushes_only_the_side_that_calls_it(t: &Target) {
    with_device(t, &[], |ip| {
        let (client, server) = pair(ip, USUAL, USUAL);
        client.receive(1, &[]);
        server.receive(2, &[]);
        client.disconnect();
        client.expect(1, IBV_WC_WR_FLUSH_ERR);
        assert_eq!(client.probe(3, 0), 0);
        client.expect(3, IBV_WC_WR_FLUSH_ERR);

        server.id.expect(RDMA_CM_EVENT_DISCONNECTED);
        assert_eq!(server.query().qp_state, IBV_QPS_RTS);
        assert!(server.poll().is_none() && !client.id.has_event());
        server.disconnect();
        server.expect(2, IBV_WC_WR_FLUSH_ERR);
        assert_eq!(client.id.expect(RDMA_CM_EVENT_DISCONNECTED).status, 0);
    });
}

#[scenario(on(write_ring), because = "raw verbs have no mode")]
fn the_qp_names_the_gid_of_its_address(t: &Target) {
    with_device(t, &[], |ip| {
        let options = &[(RDMA_OPTION_ID_TOS, 104), (RDMA_OPTION_ID_ACK_TIMEOUT, 16)];
        let (client, server) = pair(ip, Settings { options, ..USUAL }, USUAL);
        assert_eq!(client.query().timeout, 16);
        let context = server.id.context();
        let ah = server.path();
        let mut port = ibv_port_attr::default();
        let mut entry = ibv_gid_entry::default();
        assert_eq!(verb!(ibv_query_port(context, ah.port_num, &mut port)), 0);
        assert_eq!(port.state, IBV_PORT_ACTIVE);
        let query = api().unwrap()._ibv_query_gid_ex.unwrap();
        let number = ah.port_num.into();
        let size = size_of::<ibv_gid_entry>();
        assert_eq!(c!(query(context, number, ah.grh.sgid_index.into(), &mut entry, 0, size)), 0);
        assert_eq!(entry.gid, c!((*server.id.raw).route.addr.addr.ibaddr.sgid));
        if port.link_layer == IBV_LINK_LAYER_ETHERNET {
            assert_eq!(
                (IpAddr::from(entry.gid.raw).to_canonical(), entry.gid_type),
                (ip, IBV_GID_TYPE_ROCE_V2)
            );
            assert_eq!([ah.grh.traffic_class, client.path().grh.traffic_class], [104; 2]);
        }
        let last = port.gid_tbl_len as u32 - 1;
        assert_eq!(c!(query(context, number, last, &mut entry, 0, size)), libc::ENODATA);
    });
}

#[scenario(on(write_ring), because = "raw verbs have no mode")]
fn objects_in_use_cannot_be_destroyed(t: &Target) {
    with_device(t, &[Rule::DestroyOrder; 3], |ip| {
        let (_listener, end) = listener_and_client(ip, USUAL).unwrap();
        assert_eq!(verb!(ibv_destroy_cq(end.cq)), libc::EBUSY);
        assert_eq!(verb!(ibv_destroy_comp_channel(end.channel)), libc::EBUSY);
        assert_eq!(verb!(ibv_dealloc_pd(end.pd)), libc::EBUSY);
    });
}
