//! The golden bytes, answers of other releases, and the limits.

use super::*;

/// The bytes of a record, written without the code under test.
fn record(kind: u8, numbers: &[u64], texts: &[u8]) -> Vec<u8> {
    let mut bytes = vec![kind, 0, numbers.len() as u8, 0];
    bytes.extend((texts.len() as u32).to_le_bytes());
    bytes.extend(numbers.iter().flat_map(|number| number.to_le_bytes()));
    bytes.extend(texts);
    bytes
}

fn answer(records: &[Vec<u8>]) -> Vec<u8> {
    let records = records.concat();
    [b"RWST", &(records.len() as u32).to_le_bytes()[..], &records].concat()
}

fn golden() -> Vec<u8> {
    let connection = [1, 3, 2, 7, 4, 5, 6, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21, 22];
    answer(&[
        b"\x02\0\x02\0\x08\0\0\0\x03\0\0\0\0\0\0\0\x01\x02\0\0\0\0\0\0shm://a\0".to_vec(),
        record(3, &[7, 1, 31, 32, 33, 34, 35], b""),
        record(4, &connection, b"tcp\0tcp://a:1\0tcp://b:2\0"),
        record(5, &[], b"not shm: far\0"),
        record(1, &[9, 0], b"app\x000.2.0\0"),
    ])
}

fn sample() -> Snapshot {
    let health = Health { waiting_requests: 3, longest_wait: Duration::from_nanos(0x201) };
    let stats = PoolStats { reserved_bytes: 32, used_bytes: 33, growths: 34, registrations: 35 };
    let connection = ConnectionSnapshot {
        id: 1,
        age: Duration::from_nanos(2),
        backend: "tcp".into(),
        local_addr: "tcp://a:1".into(),
        peer_addr: "tcp://b:2".into(),
        peer_credentials: Some(Credentials { uid: 4, gid: 5, pid: Some(6) }),
        passed_over: vec!["not shm: far".into()],
        has_failed: true,
        stats: Stats {
            messages_sent: 11,
            bytes_sent: 12,
            messages_received: 13,
            bytes_received: 14,
            copies: 15,
            doorbells: 16,
            send_completions: 17,
            stalls: 18,
            sleeps: 19,
            backlog_bytes: 20,
            buffers_in_flight: 21,
            ring_bytes: 22,
        },
        pool_id: 7,
    };
    Snapshot {
        program: "app".into(),
        version: "0.2.0".into(),
        taken_at: Duration::from_nanos(9),
        listeners: vec![ListenerSnapshot { address: "shm://a".into(), health }],
        connections: vec![connection],
        pools: vec![PoolSnapshot { id: 7, is_shared: true, limit_bytes: 31, stats }],
        ..Snapshot::default()
    }
}

fn decode_snapshot(bytes: &[u8]) -> Snapshot {
    match decode(bytes).unwrap() {
        Answer::Snapshot(snapshot) => snapshot,
        Answer::Refusal => panic!("a refusal"),
    }
}

#[test]
fn answers_keep_their_bytes() {
    assert_eq!(encode(&sample()), golden());
    assert_eq!(decode_snapshot(&golden()), sample());
    assert_eq!(encode_refusal(), b"RWST\x08\0\0\0\x06\0\0\0\0\0\0\0");
    assert_eq!(decode(&encode_refusal()).unwrap(), Answer::Refusal);
}

#[test]
fn unknown_records_and_fields_are_skipped_and_missing_ones_are_zero() {
    let snapshot = decode_snapshot(&answer(&[
        record(99, &[1], b"new\0"),
        record(2, &[3, 0x201, 99], b"shm://a\0new\0"),
        record(4, &[1, 0xf0], b"tcp\0"),
    ]));
    assert_eq!(snapshot.listeners, sample().listeners);
    let [conn] = &snapshot.connections[..] else { panic!("{snapshot:?}") };
    assert_eq!((conn.id, &*conn.backend, &*conn.peer_addr), (1, "tcp", ""));
    assert_eq!(
        (conn.has_failed, conn.peer_credentials, conn.stats),
        (false, None, Stats::default())
    );
}

#[test]
fn a_peers_text_is_escaped_and_cut() {
    let texts = [&b"\x1b[2J\0"[..], &[b'\n'; 4 * MAX_TEXT]].concat();
    let snapshot = decode_snapshot(&answer(&[record(1, &[], &texts)]));
    assert_eq!(snapshot.program, r"\u{1b}[2J");
    assert_eq!(snapshot.version, r"\n".repeat(MAX_TEXT / 2));
}

#[test]
fn an_answer_that_is_truncated_or_over_a_limit_is_an_error() {
    let truncated = (0..golden().len()).map(|len| golden()[..len].to_vec());
    let listener = record(2, &[1], b"a\0");
    let cut_records = (1..listener.len()).map(|len| answer(&[listener[..len].to_vec()]));
    let wrong = [
        answer(&[record(5, &[], b"no connection\0")]),
        answer(&[record(4, &[], b""), record(5, &[], b"").repeat(MAX_PASSED_OVER + 1)]),
        answer(&[record(2, &[], b"").repeat(MAX_ITEMS + 1)]),
        answer(&[record(3, &[], b"").repeat(MAX_ITEMS + 1)]),
        answer(&[record(4, &[], b"").repeat(MAX_ITEMS + 1)]),
    ];
    for bytes in truncated.chain(cut_records).chain(wrong) {
        assert_eq!(decode(&bytes).unwrap_err().kind(), ErrorKind::Protocol);
    }
    assert_eq!(expected_len(b"RWST\0\0\0\x04").unwrap(), 8 + MAX_RECORDS_LEN);
    assert_eq!(expected_len(b"RWST\x01\0\0\x04").unwrap_err().kind(), ErrorKind::Protocol);
    assert_eq!(expected_len(b"HTTP/1.1").unwrap_err().kind(), ErrorKind::Incompatible);
}

#[test]
fn what_is_over_a_limit_is_left_out_and_counted() {
    let mut snapshot = sample();
    snapshot.pools = vec![snapshot.pools[0].clone(); MAX_ITEMS + 3];
    snapshot.connections[0].passed_over = vec!["x".repeat(MAX_TEXT); MAX_PASSED_OVER + 1];
    snapshot.connections = vec![snapshot.connections[0].clone(); 30_000];
    let decoded = decode_snapshot(&encode(&snapshot));
    assert_eq!(decoded.pools.len(), MAX_ITEMS);
    assert!(decoded.connections.len() < 30_000);
    assert_eq!(decoded.connections.len() as u64 + decoded.omitted, 30_003);
}
