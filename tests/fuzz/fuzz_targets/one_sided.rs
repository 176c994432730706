//! An endpoint of one-sided access on shared memory is fed any records, while it has grants out and makes
//! transfers. It must neither panic nor hang, write only what it has granted or asked for, and free all in the end.
#![no_main]

use std::ptr::NonNull;
use std::time::Duration;

use ringway::rma::{Access, Endpoint, Layout, Region};
use ringway::{Config, Connection, ErrorKind, Wait};

const HELLO: &[u8] = b"RWAY one-sided 1";
const HANG: Duration = Duration::from_secs(10);

/// Makes records with small numbers out of `bytes`, so that many are valid. A kind of 0 passes bytes as they are.
fn records(mut bytes: &[u8]) -> Vec<Vec<u8>> {
    let range =
        |start: u8, len: u8| [start, len].map(|byte| u64::from(byte).to_le_bytes()).concat();
    let mut records = Vec::new();
    while let Some((&[kind, value, a, b], rest)) = bytes.split_first_chunk() {
        bytes = rest;
        let (kind, value) = (kind % 12, u64::from(value));
        let (body, payload_len) = match kind {
            0 => {
                let raw;
                (raw, bytes) = bytes.split_at(bytes.len().min(a.into()));
                records.push(raw.to_vec());
                continue;
            }
            1 => ([&[0; 12][..], &[a % 3, 3, 1, 0, b'a' + a / 128], &range(0, b)].concat(), 0),
            5 => (vec![0; a.into()], 0),
            7 => (range(a, b), 0),
            8 => (Vec::new(), value as usize),
            9 => (range(a, b), b.into()),
            _ => (Vec::new(), 0),
        };
        let header = [u64::from(kind) | (body.len() as u64) << 32, value].map(u64::to_le_bytes);
        records.push([header.concat(), body, vec![0xee; payload_len]].concat());
    }
    records
}

/// Memory of the application's, which the endpoint serves itself.
fn zeros() -> Region {
    let mut bytes = vec![0; 256];
    let memory = NonNull::from(bytes.as_mut_slice());
    // SAFETY: the vector owns the memory, and is given away with it.
    unsafe { Region::register(memory, bytes) }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    ringway::fuzzing::check_one_sided_record(bytes);

    let config = Config::default().ring_size(4096).wait(Wait::Sleep);
    let (mut peer, conn) = Connection::pair_with("shm://", &config).unwrap();
    let endpoint = Endpoint::new(conn).unwrap();
    let (arena, mine) = (zeros(), zeros());
    let grants = [
        endpoint.grant("read", &arena, 0..64, Access::Read).unwrap(),
        endpoint.grant("write", &arena, 128..192, Access::ReadWrite).unwrap(),
    ];
    let mut transfers = Vec::new();
    peer.send(HELLO).unwrap();
    for (turn, record) in records(bytes).iter().enumerate() {
        // These fail once the endpoint has hung up.
        let _ = peer.send_timeout(record, HANG);
        let _ = peer.try_drain(|_| {});
        let _ = endpoint.try_recv_notice();
        if let Ok(Some(remote)) = endpoint.try_remote("a") {
            let (there, here) = (Layout::from(0..8), Layout::pages(8, &[turn % 8]));
            transfers.extend(match turn % 2 {
                0 => endpoint.try_read(&remote, &there, &mine, &here),
                _ => endpoint.try_write(&remote, &there, &mine, &here),
            });
        }
        if turn == 5 {
            grants[0].try_revoke().unwrap();
        }
    }
    peer.abort();

    for transfer in &transfers {
        let error = transfer.wait_timeout(HANG).err().map(|error| error.kind());
        assert!(
            matches!(error, None | Some(ErrorKind::Protocol | ErrorKind::PeerLost)),
            "{error:?}"
        );
    }
    for grant in &grants {
        grant.revoke_timeout(HANG).unwrap();
    }
    let (arena, mine) = (arena.lock(..).unwrap(), mine.lock(..).unwrap());
    assert!(arena[..128].iter().chain(&arena[192..]).chain(&mine[64..]).all(|&byte| byte == 0));
});
