//! A peer made of raw verbs, against the test's own listener.

use std::net::SocketAddr;

use ringway::{Connection, ErrorKind, Listener, RdmaMode};
use ringway_card_model::Rule;
use ringway_card_model::raw_verbs::*;
use ringway_tests::{HANG_TIMEOUT, Target, assert_fails, eventually, scenario};

use super::padding::assert_padding_is_zero;
use super::wire::{
    DATA, ListenerUnderTest, RING, assert_valid_frame_then_protocol_error, descriptor, frame,
    garbled_frames, garbled_handshakes, handshake, valid_frame, with_byte,
};

pub(super) const ROOMY: Settings = Settings { queue: 64, cq: 128, ..USUAL };
const WITHOUT_READS: Settings = Settings { responder_resources: 0, ..ROOMY };

// The bits of an immediate.
const RECEIVES: u32 = 7;
const DESCRIPTORS: u32 = 17;
const CONTROL: u32 = 1 << 23;
const WRAP: u32 = 1 << 24;

fn writes(t: &Target) -> bool {
    t.mode() == Some(RdmaMode::WriteRing)
}

pub(super) fn in_mode(t: &Target, handshake: Vec<u8>) -> Vec<u8> {
    let mode = handshake[6] | u8::from(!writes(t));
    with_byte(handshake, 6, mode)
}

/// Makes a raw client, and sends `request` as its private data.
pub(super) fn send_request(t: &Target, listener: &Listener, request: &[u8]) -> End {
    let to = SocketAddr::new(t.ip(), listener.local_addr().port().unwrap());
    let end = End::new(Id::towards(to, &[]).unwrap(), ROOMY).unwrap();
    for id in 0..32 {
        end.receive(id, &[]);
    }
    end.connect(request).unwrap();
    end
}

struct RawRdmaClient {
    end: End,
    /// Where the next write goes.
    ring: ibv_send_wr_rdma,
    opcode: u32,
    empty_opcode: u32,
}

impl RawRdmaClient {
    /// Connects, and sends the prelude.
    fn connect(t: &Target, tested: &ListenerUnderTest) -> (Self, Connection) {
        let end = send_request(t, &tested.listener, &in_mode(t, handshake(0)));
        let conn = tested.listener.accept_timeout(HANG_TIMEOUT).unwrap();
        let answer = end.id.expect(RDMA_CM_EVENT_ESTABLISHED).data;
        let ring = ibv_send_wr_rdma {
            remote_addr: u64::from_le_bytes(answer[8..16].try_into().unwrap()),
            rkey: u32::from_le_bytes(answer[16..20].try_into().unwrap()),
        };
        let opcode = if writes(t) { IBV_WR_RDMA_WRITE_WITH_IMM } else { IBV_WR_SEND_WITH_IMM };
        let mut rogue = Self { end, ring, opcode, empty_opcode: IBV_WR_SEND_WITH_IMM };
        rogue.post(0, &valid_frame());
        (rogue, conn)
    }

    fn post(&mut self, immediate: u32, bytes: &[u8]) {
        self.end.fill(0, bytes);
        let local = [self.end.local(0, bytes.len() as u32)];
        match bytes {
            [] => self.end.post(immediate, self.empty_opcode, &[], NOWHERE),
            _ => self.end.post(immediate, self.opcode, &local, self.ring),
        }
        self.ring.remote_addr += bytes.len() as u64;
        // The status is not checked: the work request fails if the listener's end disconnects
        // before it has acknowledged.
        while self.end.completion().wr_id != u64::from(immediate) {}
    }
}

#[scenario(on(model), fewer_cards, because = "the peer is written for the model")]
fn a_garbled_request_never_reaches_the_application(t: &Target) {
    let mut tested = ListenerUnderTest::new(t, &t.config());
    for request in garbled_handshakes(0).chain([vec![], with_byte(handshake(0), 7, 200)]) {
        let end = send_request(t, &tested.listener, &request);
        assert_eq!(&end.id.expect(RDMA_CM_EVENT_REJECTED).data[..6], b"RWAY\x01\x03");
    }
    tested.assert_unharmed();
}

#[scenario(on(model), fewer_cards, because = "the peer is written for the model")]
fn a_client_that_allows_no_reads_is_refused(t: &Target) {
    let mut tested = ListenerUnderTest::new(t, &t.config());
    let to = SocketAddr::new(t.ip(), tested.listener.local_addr().port().unwrap());
    let end = End::new(Id::towards(to, &[]).unwrap(), WITHOUT_READS).unwrap();
    end.connect(&in_mode(t, handshake(0))).unwrap();
    let refusal = end.id.expect(RDMA_CM_EVENT_REJECTED).data;
    assert!(String::from_utf8_lossy(&refusal).contains("read depth"), "{refusal:?}");
    tested.assert_unharmed();
}

#[scenario(on(model), fewer_cards, because = "the peer is written for the model")]
fn a_garbled_answer_fails_the_connect(t: &Target) {
    let garbled = garbled_handshakes(1).chain([with_byte(handshake(1), 20, 30)]);
    for (answer, settings) in
        garbled.map(|answer| (answer, ROOMY)).chain([(handshake(1), WITHOUT_READS)])
    {
        let raw_listener = Id::listen((t.ip(), 0)).unwrap();
        let address = format!("rdma://{}", SocketAddr::new(t.ip(), raw_listener.port()));
        std::thread::scope(|scope| {
            let client = scope.spawn(|| {
                t.enter();
                Connection::connect_with(&address, &t.config()).unwrap_err()
            });
            let end = End::new(raw_listener.incoming().unwrap().0, settings).unwrap();
            end.accept(&in_mode(t, answer)).unwrap();
            let error = client.join().unwrap();
            assert!(
                matches!(error.kind(), ErrorKind::Protocol | ErrorKind::Incompatible),
                "{error:?}"
            );
        });
    }
}

#[scenario(on(model), fewer_cards, because = "the peer is written for the model")]
fn requests_that_wait_are_bounded_in_number(t: &Target) {
    let listener = t.listen_with(&t.config().backlog(4));
    let ends =
        Vec::from_iter((0..12).map(|_| send_request(t, &listener, &in_mode(t, handshake(0)))));
    let answered = || ends.iter().filter(|end| end.id.has_event());
    eventually("only 4 are kept", || answered().count() == 8);
    let answer = answered().next().unwrap().id.expect(RDMA_CM_EVENT_REJECTED).data;
    assert!(String::from_utf8_lossy(&answer).contains("Config::backlog"));
    // Nothing is set up for a request until it is accepted.
    assert_eq!(t.fabric().card(0).pinned_bytes(), 0);
}

#[scenario(on(model), fewer_cards, because = "the peer is written for the model")]
fn garbled_frames_end_that_connection_alone(t: &Target) {
    let mut tested = ListenerUnderTest::new(t, &t.config());
    let own = [("zeros", vec![0; 16]), ("part of a frame", vec![1; 5])];
    for (case, garbage) in garbled_frames().into_iter().chain(own) {
        let (mut rogue, conn) = RawRdmaClient::connect(t, &tested);
        rogue.post(0, &garbage);
        assert_valid_frame_then_protocol_error(conn, case);
        eventually("the raw client is disconnected", || rogue.end.id.has_event());
    }
    tested.assert_unharmed();
}

#[scenario(on(model), fewer_cards, because = "the peer is written for the model")]
fn a_ring_message_over_the_maximum_is_not_delivered(t: &Target) {
    let tested = ListenerUnderTest::new(t, &t.config().max_message_size(5));
    let (mut rogue, conn) = RawRdmaClient::connect(t, &tested);
    rogue.post(0, &frame(DATA, &[1; 6]));
    assert_valid_frame_then_protocol_error(conn, "a message over the maximum");
}

#[scenario(on(model), fewer_cards, because = "the peer is written for the model")]
fn padding_is_zero_whatever_the_ring_held(t: &Target) {
    let listener = t.listen();
    let to = SocketAddr::new(t.ip(), listener.local_addr().port().unwrap());
    let end = End::new(Id::towards(to, &[]).unwrap(), ROOMY).unwrap();
    // One message is on its way at a time, so all sends can land in one place.
    let buffer = [end.local(0, 512)];
    for id in 0..32 {
        end.receive(id, &buffer);
    }
    let mut request = in_mode(t, handshake(0));
    request[8..16].copy_from_slice(&end.remote(0).remote_addr.to_le_bytes());
    request[16..20].copy_from_slice(&end.remote(0).rkey.to_le_bytes());
    end.connect(&request).unwrap();
    let mut conn = listener.accept_timeout(HANG_TIMEOUT).unwrap();
    end.id.expect(RDMA_CM_EVENT_ESTABLISHED);

    let mut offset = 0;
    let mut unreturned = 0;
    assert_padding_is_zero(&mut conn, |len| {
        let arrival = std::iter::repeat_with(|| end.completion())
            .find(|completion| completion.opcode & IBV_WC_RECV != 0)
            .unwrap();
        assert_eq!(arrival.byte_len as usize, len);
        if u32::from_be(arrival.imm_data) & WRAP != 0 {
            unreturned += RING - offset;
            offset = 0;
        }
        let frame = end.bytes(if writes(t) { offset } else { 0 }, len);
        offset += len;
        unreturned += len;
        let ring = if writes(t) { unreturned / (RING / 64) } else { 0 };
        unreturned %= RING / 64;
        let descriptors = u32::from(u64::from(frame[4]) != DATA);
        end.receive(arrival.wr_id, &buffer);
        let credit = CONTROL | ring as u32 | 1 << RECEIVES | descriptors << DESCRIPTORS;
        end.post(credit, IBV_WR_SEND_WITH_IMM, &[], NOWHERE);
        frame
    });
    conn.abort();
}

#[scenario(on(model), fewer_cards, because = "the peer is written for the model")]
fn false_credits_and_immediates_end_that_connection_alone(t: &Target) {
    let mut tested = ListenerUnderTest::new(t, &t.config());
    for (case, immediate, bytes) in [
        ("receives that were never used", CONTROL | 1000 << RECEIVES, vec![]),
        ("a descriptor that was never sent", CONTROL | 1 << DESCRIPTORS, vec![]),
        ("a reserved bit", 1 << 31, vec![]),
        ("data in a control post", CONTROL, valid_frame()),
    ] {
        let (mut rogue, conn) = RawRdmaClient::connect(t, &tested);
        rogue.post(immediate, &bytes);
        assert_valid_frame_then_protocol_error(conn, case);
    }
    let (mut rogue, conn) = RawRdmaClient::connect(t, &tested);
    rogue.empty_opcode = IBV_WR_SEND;
    rogue.post(0, &[]);
    assert_valid_frame_then_protocol_error(conn, "no immediate");
    if writes(t) {
        let (mut rogue, conn) = RawRdmaClient::connect(t, &tested);
        rogue.post(CONTROL | 127, &[]);
        assert_valid_frame_then_protocol_error(conn, "ring space that was never used");
        let (mut rogue, conn) = RawRdmaClient::connect(t, &tested);
        rogue.post(WRAP, &vec![0; RING / 2]);
        assert_valid_frame_then_protocol_error(conn, "a wrap over what is unread");
    }
    tested.assert_unharmed();
}

#[scenario(on(model), fewer_cards, because = "the peer is written for the model")]
fn a_descriptor_for_memory_that_is_not_there_delivers_nothing(t: &Target) {
    let mut tested = ListenerUnderTest::new(t, &t.config());
    for (len, wrong_key) in [(64, 0x5555), (BYTES as u64 + 1, 0)] {
        let (mut rogue, mut conn) = RawRdmaClient::connect(t, &tested);
        let place = rogue.end.remote(0);
        rogue.post(0, &descriptor(len, place.remote_addr, place.rkey ^ wrong_key, 0));
        assert_eq!(&conn.recv().unwrap().unwrap()[..], b"valid");
        assert_fails(conn.recv_timeout(HANG_TIMEOUT), ErrorKind::Protocol, &["key or an address"]);
        // The only broken rules come from the RDMA read that the false descriptor asked for.
        let violations = t.fabric().take_violations();
        assert!(
            violations.iter().all(|it| matches!(it.rule, Rule::BadKey | Rule::OutOfBounds)),
            "{violations:?}"
        );
    }
    tested.assert_unharmed();
}
