//! What a sender leaves in its ring must not reach a peer as padding.

use std::io::Write;

use ringway::Connection;

const STALE: u8 = 0xee;
const PAYLOAD: u8 = 0x11;
/// Every length of padding, twice.
const LENS: std::ops::Range<usize> = 0..32;

/// Leaves stale bytes where the next frame goes and sends a message there, in each way that there is.
/// `carry` gives the bytes that then reach the peer, of which it is told how many to expect.
pub(super) fn assert_padding_is_zero(
    conn: &mut Connection,
    mut carry: impl FnMut(usize) -> Vec<u8>,
) {
    let ways: [fn(&mut Connection, &[u8]); 4] = [
        |conn, message| {
            conn.reserve(64).unwrap().fill(STALE);
            conn.send(message).unwrap();
        },
        |conn, message| {
            let mut slot = conn.reserve(64).unwrap();
            slot.fill(STALE);
            slot.truncate(message.len());
            slot.copy_from_slice(message);
            slot.send().unwrap();
        },
        |conn, message| {
            conn.writer().write_all(&[STALE; 64]).unwrap();
            let mut writer = conn.writer();
            writer.write_all(message).unwrap();
            writer.send().unwrap();
        },
        |conn, message| {
            let mut batch = conn.batch();
            batch.reserve(64).unwrap().fill(STALE);
            batch.send(message).unwrap();
        },
    ];
    let mut check = |record: usize, len: usize| {
        let frame = carry((8 + record + len).next_multiple_of(16));
        let (payload, padding) = frame[8 + record..].split_at(len);
        assert_eq!(payload, vec![PAYLOAD; len]);
        assert_eq!(padding, vec![0; padding.len()], "after {record} and {len} bytes");
    };
    // They go round the smallest ring, so earlier laps leave their bytes too.
    for len in LENS {
        for send in ways {
            send(conn, &vec![PAYLOAD; len]);
            check(0, len);
        }
    }
    for len in LENS {
        conn.reserve(128).unwrap().fill(STALE);
        let empty = conn.pool().alloc(0).unwrap().freeze();
        conn.send_shared(&vec![PAYLOAD; len], &empty).unwrap();
        check(24, len);
    }
}
