//! RDMA peers written in raw verbs: programs that are not Ringway, and clients that try remote keys
//! where those must not work.

use ringway::{Connection, ErrorKind, Listener, RdmaMode};
use ringway_card_model::Rule;
use ringway_card_model::raw_verbs::{self as verbs, End, Id, USUAL, ibv_send_wr_rdma as Remote};
use ringway_tests::*;

use super::setup::assert_serves;
use super::sockets::VERSION_9;
use super::support::*;

fn raw_client(t: &Target, listener: &Listener) -> End {
    let id = Id::towards((t.ip(), listener.local_addr().port().unwrap()).into(), &[]).unwrap();
    End::new(id, USUAL).unwrap()
}

/// A request for a ring of 4 KiB and 8 receives of 512 bytes, all at the start of `end`'s buffer.
fn request(t: &Target, end: &End) -> Vec<u8> {
    let ring = end.remote(0);
    let sends = t.mode() == Some(RdmaMode::SendReceive);
    let sizes = [12, 9, 20, 0, 8, 0, 0, 0, 0, 0, 1, 0];
    let head = [b'R', b'W', b'A', b'Y', 1, 0, sends.into(), 0];
    [&head[..], &ring.remote_addr.to_le_bytes(), &ring.rkey.to_le_bytes(), &sizes].concat()
}

fn remote_at(bytes: &[u8], address: usize, key: usize) -> Remote {
    Remote {
        remote_addr: u64::from_le_bytes(*bytes[address..].first_chunk().unwrap()),
        rkey: u32::from_le_bytes(*bytes[key..].first_chunk().unwrap()),
    }
}

/// A raw client, with all the keys that its server has shown it.
struct RawClient {
    end: End,
    ring: Remote,
    payload: Remote,
    _server: Connection,
}

impl RawClient {
    fn new(t: &Target, listener: &Listener) -> Self {
        let end = raw_client(t, listener);
        for id in 0..8 {
            end.receive(id, &[end.local(0, 512)]);
        }
        end.connect(&request(t, &end)).unwrap();
        let mut server = listener.accept().unwrap();
        let ring = remote_at(&end.id.expect(verbs::RDMA_CM_EVENT_ESTABLISHED).data, 8, 16);
        server.send_buf(filled_buf(server.pool(), 1, 1000)).unwrap();
        end.expect(0, verbs::IBV_WC_SUCCESS);
        // The frame's header, then the descriptor: length, address and key.
        let payload = remote_at(&end.bytes(0, 64), 16, 24);
        Self { end, ring, payload, _server: server }
    }

    /// Whether the server's device allows a work request with `opcode` on `remote`. If it does not,
    /// the connection is dead afterwards.
    fn is_allowed(&self, opcode: u32, remote: Remote) -> bool {
        self.end.post(9, opcode, &[self.end.local(4096, 1000)], remote);
        let status = self.end.completion().status;
        assert!(
            [verbs::IBV_WC_SUCCESS, verbs::IBV_WC_REM_ACCESS_ERR].contains(&status),
            "{status}"
        );
        status == verbs::IBV_WC_SUCCESS
    }
}

#[scenario(on(rdma), because = "the peer is written in verbs")]
fn a_key_works_only_on_its_own_connection_and_for_its_own_purpose(t: &Target) {
    use verbs::{IBV_WR_RDMA_READ as READ, IBV_WR_RDMA_WRITE as WRITE};
    let listener = t.listen();
    let client = || RawClient::new(t, &listener);
    let owner = client();
    assert!(!client().is_allowed(READ, owner.payload), "another connection read the payload");
    assert!(owner.is_allowed(READ, owner.payload));
    assert_pattern(&owner.end.bytes(4096, 1000), 1, 1000);
    if t.mode() == Some(RdmaMode::WriteRing) {
        assert!(!client().is_allowed(WRITE, owner.ring), "another connection wrote the ring");
        assert!(owner.is_allowed(WRITE, owner.ring));
    } else {
        assert_eq!((owner.ring.remote_addr, owner.ring.rkey), (0, 0));
    }
    assert!(!owner.is_allowed(WRITE, owner.payload), "the peer wrote a buffer that is being sent");
    if t.is_model() {
        let broken = t.fabric().take_violations();
        assert!(broken.iter().all(|one| [Rule::BadKey, Rule::AccessDenied].contains(&one.rule)));
    }
}

#[scenario(on(model), because = "only the model lists its memory regions")]
fn only_a_write_ring_is_open_to_remote_writes(t: &Target) {
    let (mut a, mut b) = t.pair();
    assert_works(&mut a, &mut b);
    for regions in [0, 1].map(|card| t.fabric().card(card).regions()) {
        let open = regions.iter().filter(|one| one.access & verbs::IBV_ACCESS_REMOTE_WRITE != 0);
        assert!(regions.len() > 2);
        assert_eq!(open.count(), usize::from(t.mode() == Some(RdmaMode::WriteRing)));
    }
}

#[scenario(on(rdma), because = "the peer is written in verbs")]
fn stalled_and_non_ringway_rdma_clients_delay_nobody(t: &Target) {
    let listener = t.listen();
    for (opening, words) in [(&b"hello"[..], "not Ringway"), (VERSION_9, "version 9")] {
        let outsider = raw_client(t, &listener);
        outsider.connect(opening).unwrap();
        let answer = outsider.id.expect(verbs::RDMA_CM_EVENT_REJECTED).data;
        assert!(String::from_utf8_lossy(&answer).contains(words), "{answer:?}");
    }
    assert!(listener.try_request().unwrap().is_none());
    // This client never fetches `ESTABLISHED`, so the last step of the handshake is missing.
    let stalled = raw_client(t, &listener);
    stalled.connect(&request(t, &stalled)).unwrap();
    let mut half_made = listener.accept().unwrap();
    assert_serves(t, &listener, listener.local_addr().as_str());
    drop(stalled);
    assert_fails(half_made.recv(), ErrorKind::PeerLost, &[]);
}

#[scenario(on(rdma), because = "the peer is written in verbs")]
fn an_rdma_listener_that_is_not_ringway_is_named(t: &Target) {
    let listener = Id::listen((t.ip(), 0)).unwrap();
    let address = format!("rdma://{}", std::net::SocketAddr::new(t.ip(), listener.port()));
    for (answer, words) in [(&b"hello"[..], "not Ringway"), (VERSION_9, "version 9")] {
        let connect = || {
            let connected = Connection::connect_with(&address, &t.config());
            assert_fails(connected, ErrorKind::Incompatible, &[words]);
        };
        let _server = run_both(connect, || {
            let server = End::new(listener.incoming().unwrap().0, USUAL).unwrap();
            server.accept(answer).unwrap();
            server
        });
    }
}
