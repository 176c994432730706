//! The ways to start a connection.

use ringway::{Connection, ErrorKind, MAX_REPLY_DATA, MAX_REQUEST_DATA};

use crate::payload::{LARGE, close_both_ends, expect_message, payload};
use crate::side::Side;

/// The longest user data passes both ways, and the ends agree on the smaller of each size.
pub(crate) fn handshake(side: &mut Side) {
    let request_data = payload(1, MAX_REQUEST_DATA);
    let reply_data = payload(2, MAX_REPLY_DATA);
    let conn = if side.is_listener {
        let config = side.config().ring_size(16 << 10).max_message_size(5_000_000);
        let listener = side.listen(&config);
        let request = listener.request().unwrap();
        assert_eq!(request.user_data(), request_data);
        request.accept_with(reply_data).unwrap()
    } else {
        let config = side.config().max_in_flight(1 << 20).user_data(request_data);
        let conn = Connection::connect_with(side.recv_line(), &config).unwrap();
        assert_eq!(conn.info().peer_data, reply_data);
        conn
    };
    assert_eq!(conn.info().ring_size, 16 << 10);
    assert_eq!(conn.info().max_in_flight, 1 << 20);
    assert_eq!(conn.info().max_message_size, 5_000_000);
    side.send_line(conn.info().max_ring_message_size);
    assert_eq!(side.recv_line(), conn.info().max_ring_message_size.to_string());
    close_both_ends(conn);
}

pub(crate) fn reject(side: &mut Side) {
    let reason = payload(3, MAX_REPLY_DATA);
    if side.is_listener {
        let listener = side.listen(&side.config());
        listener.request().unwrap().reject(reason).unwrap();
        side.barrier();
    } else {
        let error = Connection::connect_with(side.recv_line(), &side.config()).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Rejected, "{error}");
        assert_eq!(error.rejection(), Some(reason));
        side.barrier();
    }
}

/// Chance decides which side accepts, so this runs several times.
pub(crate) fn rendezvous(side: &mut Side) {
    let ours = usize::from(side.is_parent());
    let theirs = 1 - ours;
    for _ in 0..side.scale(20) {
        // This listener reserves an address until both sides have one, so that the two differ.
        let placeholder = side.listen(&side.config());
        let local = placeholder.local_addr();
        let remote = side.recv_line();
        drop(placeholder);
        side.barrier();
        let config = side.config().user_data(payload(ours, MAX_REQUEST_DATA));
        let mut conn = Connection::rendezvous_with(local, remote, &config).unwrap();
        assert_eq!(conn.info().peer_data, payload(theirs, MAX_REQUEST_DATA));
        conn.send(payload(ours, LARGE)).unwrap();
        expect_message(&mut conn, theirs, LARGE);
        close_both_ends(conn);
    }
}
