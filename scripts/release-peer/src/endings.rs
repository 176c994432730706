//! Every way to end a connection. The parent ends it and the child sees that, except for the kill.

use ringway::{Connection, ErrorKind, Result};

use crate::payload::{LARGE, check, expect_end, expect_message, payload};
use crate::side::Side;

/// The lengths of a scenario's messages. They are few enough to be sent while the peer is not reading.
const LENS: [usize; 6] = [50, LARGE, 0, LARGE, 2000, LARGE];

fn send_all(conn: &mut Connection) {
    for (number, len) in LENS.into_iter().enumerate() {
        conn.send(payload(number, len)).unwrap();
    }
}

fn expect_all(conn: &mut Connection) {
    for (number, len) in LENS.into_iter().enumerate() {
        expect_message(conn, number, len);
    }
}

#[track_caller]
fn assert_fails<T>(result: Result<T>, kind: ErrorKind) {
    let error = result.err().unwrap_or_else(|| panic!("expected {kind:?}"));
    assert_eq!(error.kind(), kind, "{error}");
}

fn send_until_refused(conn: &mut Connection) -> Result<()> {
    loop {
        conn.send(payload(0, 2000))?;
    }
}

/// Expects any number of the messages in `LENS`, and then `PeerLost` in both directions.
fn expect_loss(mut conn: Connection) {
    for (number, len) in LENS.into_iter().enumerate() {
        let Ok(message) = conn.recv() else { break };
        check(&message.expect("a loss passed for an orderly end"), number, len);
    }
    assert_fails(conn.recv(), ErrorKind::PeerLost);
    assert_fails(conn.send(b"late"), ErrorKind::PeerLost);
    assert_fails(conn.close(), ErrorKind::PeerLost);
}

/// One direction ends, and the other goes on.
pub(crate) fn finish(side: &mut Side) {
    let mut conn = side.connect();
    if side.is_parent() {
        send_all(&mut conn);
        conn.finish().unwrap();
        expect_all(&mut conn);
        expect_end(&mut conn);
    } else {
        expect_all(&mut conn);
        expect_end(&mut conn);
        send_all(&mut conn);
    }
    conn.close().unwrap();
}

/// Everything is delivered, although the end that leaves has messages that it never read.
pub(crate) fn close_and_drop(side: &mut Side) {
    let endings: [fn(Connection); 2] = [|conn| conn.close().unwrap(), drop];
    for ending in endings {
        let mut conn = side.connect();
        send_all(&mut conn);
        side.barrier();
        if side.is_parent() {
            ending(conn);
        } else {
            expect_all(&mut conn);
            expect_end(&mut conn);
            assert_fails(send_until_refused(&mut conn), ErrorKind::Closed);
            conn.close().unwrap();
        }
        side.barrier();
    }
}

pub(crate) fn abort(side: &mut Side) {
    let mut conn = side.connect();
    side.barrier();
    if side.is_parent() {
        send_all(&mut conn);
        conn.abort();
    } else {
        expect_loss(conn);
    }
    side.barrier();
}

/// The parent drops its receiving half. The child's sends then fail, and it can still receive.
pub(crate) fn dropped_receiver(side: &mut Side) {
    let mut conn = side.connect();
    if side.is_parent() {
        let (mut tx, rx) = conn.into_split();
        side.barrier();
        drop(rx);
        side.barrier();
        tx.send(payload(1, LARGE)).unwrap();
        tx.close().unwrap();
    } else {
        send_all(&mut conn);
        side.barrier();
        assert_fails(send_until_refused(&mut conn), ErrorKind::Closed);
        side.barrier();
        expect_message(&mut conn, 1, LARGE);
        expect_end(&mut conn);
        conn.close().unwrap();
    }
}

/// The child is killed with messages unread in both directions.
pub(crate) fn kill(side: &mut Side) {
    let mut conn = side.connect();
    send_all(&mut conn);
    if side.is_parent() {
        assert_eq!(side.recv_line(), "sent");
        side.kill_child();
        expect_loss(conn);
    } else {
        side.send_line("sent");
        side.recv_line();
    }
}
