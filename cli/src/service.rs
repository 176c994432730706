//! How a command finds its counterpart: each end names its service in the handshake, so a client
//! that reaches the wrong kind of listener is told at once.

use std::fmt::Display;
use std::io::{self, Write};

use ringway::{Address, Config, Connection, ErrorKind, Listener, Request};

use crate::exit::{Failure, Result, Status};
use crate::text::escape;

/// Connects to a listener that answers with `name`. `command` is what starts such a listener.
pub(crate) fn connect(
    address: &Address,
    config: &Config,
    name: &[u8],
    command: &str,
) -> Result<Connection> {
    let conn = Connection::connect_with(address, config)?;
    if conn.info().peer_data == name {
        return Ok(conn);
    }
    conn.abort();
    Err(Failure::new(Status::NoConnection, format_args!("{address} is not `{command}`")))
}

/// The next request. What fails one client is noted, and does not end the wait.
pub(crate) fn next_request(listener: &Listener) -> Result<Request> {
    loop {
        match listener.request() {
            Err(error)
                if matches!(error.kind(), ErrorKind::ResourceLimit | ErrorKind::LockedMemory) =>
            {
                note(error);
            }
            request => return Ok(request?),
        }
    }
}

pub(crate) fn turn_away(request: Request, reason: &str) {
    note(format_args!("{}: turned away: {reason}", request.peer_addr()));
    // It fails only for a long reason, and then refuses the client all the same.
    let _ = request.reject(reason.as_bytes());
}

/// A line on standard error. A listener goes on serving if that is closed.
pub(crate) fn note(text: impl Display) {
    let _ = io::stderr().write_all((escape(text.to_string()) + "\n").as_bytes());
}
