//! Every way to end a connection. The parent ends it and the child sees that, except for the kill.

use ringway::{Connection, ErrorKind, Result};

use crate::payload::{BIG, check, expect, expect_end, payload};
use crate::side::Side;

/// Few enough to go out unread.
const LENS: [usize; 6] = [50, BIG, 0, BIG, 2000, BIG];

fn send_few(conn: &mut Connection) {
    for (number, len) in LENS.into_iter().enumerate() {
        conn.send(payload(number, len)).unwrap();
    }
}

fn expect_few(conn: &mut Connection) {
    for (number, len) in LENS.into_iter().enumerate() {
        expect(conn, number, len);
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

/// Expects some of the few messages, and then the loss in both directions.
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
        send_few(&mut conn);
        conn.finish().unwrap();
        expect_few(&mut conn);
        expect_end(&mut conn);
    } else {
        expect_few(&mut conn);
        expect_end(&mut conn);
        send_few(&mut conn);
    }
    conn.close().unwrap();
}

/// All is delivered, although the end that leaves has input that it never read.
pub(crate) fn close_and_drop(side: &mut Side) {
    let endings: [fn(Connection); 2] = [|conn| conn.close().unwrap(), drop];
    for ending in endings {
        let mut conn = side.connect();
        send_few(&mut conn);
        side.barrier();
        if side.is_parent() {
            ending(conn);
        } else {
            expect_few(&mut conn);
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
        send_few(&mut conn);
        conn.abort();
    } else {
        expect_loss(conn);
    }
    side.barrier();
}

/// The peer's sends are refused, and it can still receive.
pub(crate) fn dropped_receiver(side: &mut Side) {
    let mut conn = side.connect();
    if side.is_parent() {
        let (mut tx, rx) = conn.into_split();
        side.barrier();
        drop(rx);
        side.barrier();
        tx.send(payload(1, BIG)).unwrap();
        tx.close().unwrap();
    } else {
        send_few(&mut conn);
        side.barrier();
        assert_fails(send_until_refused(&mut conn), ErrorKind::Closed);
        side.barrier();
        expect(&mut conn, 1, BIG);
        expect_end(&mut conn);
        conn.close().unwrap();
    }
}

/// The child is killed with messages unread in both directions.
pub(crate) fn kill(side: &mut Side) {
    let mut conn = side.connect();
    send_few(&mut conn);
    if side.is_parent() {
        assert_eq!(side.hear(), "sent");
        side.kill_child();
        expect_loss(conn);
    } else {
        side.tell("sent");
        side.hear();
    }
}
