//! One-sided access, which release 0.1.0 lacks. `build.rs` finds out whether this build has it.

use ringway::Connection;
#[cfg(has_rma)]
use ringway::{ErrorKind, rma::Endpoint};

use crate::payload::{LARGE, close_both_ends, expect_message, payload};
use crate::side::Side;

/// An endpoint is refused if the peer lacks one-sided access, and the connection goes on working.
pub(crate) fn refused(side: &mut Side) {
    side.send_line(cfg!(has_rma));
    let peer_has_rma: bool = side.recv_line().parse().unwrap();
    assert!(cfg!(has_rma) || peer_has_rma, "build.rs has not found the working tree's `rma`");
    if cfg!(has_rma) && peer_has_rma {
        return;
    }
    let mut conn = side.connect();
    // This message is unread during the refusal, and must survive it.
    conn.send(payload(0, 100)).unwrap();
    side.barrier();
    #[cfg(has_rma)]
    let mut conn = expect_refusal(conn);
    expect_message(&mut conn, 0, 100);
    exchange_messages(&mut conn);
    close_both_ends(conn);
}

#[cfg(has_rma)]
fn expect_refusal(conn: Connection) -> Connection {
    let (error, conn) = Endpoint::new(conn).unwrap_err().into_parts();
    assert_eq!(error.kind(), ErrorKind::Incompatible, "{error}");
    conn
}

fn exchange_messages(conn: &mut Connection) {
    for (number, len) in [0, 2000, LARGE].into_iter().enumerate() {
        conn.send(payload(number, len)).unwrap();
        expect_message(conn, number, len);
    }
}
