//! Connecting a command to its counterpart. Each end names its service in the user data of the
//! handshake, so a client that reaches the wrong kind of listener is told at once.

use std::fmt::Display;
use std::io::{self, Write};
use std::sync::Once;

use ringway::{Address, Config, Connection, ErrorKind, Listener, Request};

use crate::exit::{Failure, Result, Status};
use crate::text::escape;

/// Connects to a listener that answers with `name`. `command` is what starts such a listener. The first connection
/// prints why `auto://` has passed over any back end.
pub(crate) fn connect(
    address: &Address,
    config: &Config,
    name: &[u8],
    command: &str,
) -> Result<Connection> {
    let conn = Connection::connect_with(address, config)?;
    if conn.info().peer_data == name {
        static NOTED: Once = Once::new();
        NOTED.call_once(|| conn.info().passed_over.iter().for_each(print_note));
        return Ok(conn);
    }
    conn.abort();
    Err(Failure::new(Status::NoConnection, format_args!("{address} is not `{command}`")))
}

/// Waits for the next incoming request. A shortage that fails one client is printed, and the wait
/// goes on.
pub(crate) fn next_request(listener: &Listener) -> Result<Request> {
    loop {
        match listener.request() {
            Err(error)
                if matches!(error.kind(), ErrorKind::ResourceLimit | ErrorKind::LockedMemory) =>
            {
                print_note(error);
            }
            request => return Ok(request?),
        }
    }
}

pub(crate) fn reject(request: Request, reason: &str) {
    print_note(format_args!("{}: turned away: {reason}", request.peer_addr()));
    // `reject` fails only if the reason is too long, and then still refuses the client.
    let _ = request.reject(reason.as_bytes());
}

/// Prints an escaped line on standard error. A failure is ignored, so that a listener goes on serving.
pub(crate) fn print_note(text: impl Display) {
    let _ = io::stderr().write_all((escape(text.to_string()) + "\n").as_bytes());
}
