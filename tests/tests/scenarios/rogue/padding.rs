//! What a sender leaves in its ring must not reach a peer as padding.

use std::io::Write;

use ringway::Connection;

const STALE: u8 = 0xee;
const PAYLOAD: u8 = 0x11;
/// Every length of padding, twice.
const LENS: std::ops::Range<usize> = 0..32;

/// In each way of sending, leaves stale bytes where the next frame goes and then sends a message
/// there. `carry` is given a length, and returns that many bytes as they reached the peer.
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
    // The messages take several laps of the smallest ring, so earlier laps leave stale bytes too.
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
