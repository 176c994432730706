//! Streams, metadata and statuses, which release 0.1.0 lacks. With such a peer, plain calls go on working.

use ringway_rpc::{
    Client, ClientOptions, Error, ErrorKind, Request, Response, Router, Server, ServerOptions,
};

use crate::side::Side;

/// Answers with a body, and with metadata if it can.
const REPLY: u16 = 1;
/// Fails, with a newer status if it can.
const FAIL: u16 = 2;
#[cfg(has_streams)]
const STREAM: u16 = 3;

pub(crate) fn newer_calls(side: &mut Side) {
    side.send_line(cfg!(has_streams));
    let is_peer_newer = side.recv_line() == "true";
    if side.is_listener {
        let options = ServerOptions::default().config(&side.config());
        let server = Server::bind_with(&side.address, router(), &options).unwrap();
        side.send_line(server.local_addr());
        side.barrier();
        return server.shutdown().unwrap();
    }
    let options = ClientOptions::default().config(&side.config());
    let mut client = Client::connect_with(side.recv_line(), &options).unwrap();
    #[cfg(has_streams)]
    if !is_peer_newer {
        let with_metadata = client.call(Request::new(REPLY, []).with_metadata("name", "value"));
        assert_eq!(with_metadata.unwrap_err().kind(), ErrorKind::Incompatible);
        let opened = client.open(Request::new(STREAM, [])).recv(&mut client);
        assert_eq!(opened.unwrap_err().kind(), ErrorKind::Incompatible);
    }
    assert_eq!(&client.call(Request::new(REPLY, [])).unwrap()[..], b"body");
    let error = client.call(Request::new(FAIL, [])).unwrap_err();
    assert_eq!(error.message(), "not here");
    assert_eq!(error.kind() == ErrorKind::Internal, is_peer_newer && !cfg!(has_streams));
    side.barrier();
}

#[cfg(has_streams)]
fn router() -> Router {
    Router::new()
        .raw(REPLY, |_, answer| answer.send(Response::new("body").with_metadata("name", "value")))
        .raw(FAIL, |_, _| Err(Error::not_found("not here")))
}

#[cfg(not(has_streams))]
fn router() -> Router {
    Router::new()
        .raw(REPLY, |_, answer| answer.send(Response::new("body")))
        .raw(FAIL, |_, _| Err(Error::application(404, "not here")))
}
