//! `bench --listen`: the peer. Each client has a thread of its own, so a client that stalls, sends
//! nonsense or dies does not affect the others.

use std::collections::HashMap;
use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::mpsc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use ringway::{Address, Config, Connection, Listener};
use ringway_cli::floor::Floor;

use super::conns::ConnSet;
use super::options::Args;
use super::payload::MessageWriter;
use super::protocol::{
    Counters, Hello, PeerTask, RoundChecker, RoundSpec, SERVICE_NAME, offer_plain, peer_closed,
    reply_to,
};
use super::{compare, pages, process};
use crate::access::Role;
use crate::exit::{Failure, Result, Status};
use crate::service::{next_request, print_note, reject};

/// Bounds the threads. Clients that run at once spoil each other's figures long before this.
const MAX_CLIENTS: usize = 64;
/// How long a client may take to open each further connection: the library's default connect timeout.
const NEXT_CONNECTION_TIMEOUT: Duration = Duration::from_secs(10);

/// The thread that serves one client.
struct ClientThread {
    handle: JoinHandle<()>,
    /// Passes it the client's connections after the first.
    conn_tx: mpsc::Sender<Connection>,
}

pub(crate) fn run(address: &Address, args: &Args) -> Result {
    if let Some(parent) = args.parent {
        process::die_with_parent(parent)?;
    }
    process::check_cores(&args.cores, 1)?;
    let config = pages::offer_as_listener(offer_plain(Config::default()));
    let config = args.access.apply(config, address, Role::Listener)?;
    let listener = Listener::bind_with(address, &config)?;
    // A child peer prints only its address, for its parent to read. The parent reports all the rest.
    let is_child = args.parent.is_some();
    if is_child {
        writeln!(io::stdout(), "{}", listener.local_addr())?;
    } else {
        print_note(format_args!("listening at {}", listener.local_addr()));
    }
    let mut clients: HashMap<u64, ClientThread> = HashMap::new();
    loop {
        let request = next_request(&listener)?;
        clients.retain(|_, thread| !thread.handle.is_finished());
        let Some(hello) = Hello::parse(request.user_data()) else {
            reject(request, "this is `ringway bench --listen`, for bench and ping of its version");
            continue;
        };
        if clients.len() >= MAX_CLIENTS && !clients.contains_key(&hello.client_id) {
            reject(request, "too many clients at once");
            continue;
        }
        let peer = request.peer_addr().clone();
        let conn = match request.config(&hello.config()).accept_with(SERVICE_NAME) {
            Ok(conn) => conn,
            Err(error) => {
                print_failure(&peer, error);
                continue;
            }
        };
        if let Some(thread) = clients.get(&hello.client_id) {
            // If the thread has all its connections already, this fails and drops the extra one.
            let _ = thread.conn_tx.send(conn);
            continue;
        }
        let (conn_tx, conn_rx) = mpsc::channel();
        let core = args.cores.first().copied();
        let floor = args.floor.clone();
        let work = move || {
            let served = process::pin(core).and_then(|()| {
                if pages::peer_knows_pages(conn.info()) {
                    drop(conn_rx);
                    Ok(format!("{} written pages", pages::serve_client(conn)?))
                } else {
                    Ok(format!("{} messages", serve_client(conn, conn_rx, hello, floor)?))
                }
            });
            match served {
                _ if is_child => {}
                Ok(what) => print_note(format_args!("{peer}: done, {what} checked")),
                Err(failure) => print_failure(&peer, failure),
            }
        };
        match thread::Builder::new().spawn(work) {
            Ok(handle) => {
                clients.insert(hello.client_id, ClientThread { handle, conn_tx });
            }
            Err(cause) => print_note(format_args!("cannot start a thread for a client: {cause}")),
        }
    }
}

/// Prints `failure` after the peer's address, without repeating that: most of the library's errors
/// start with it already.
fn print_failure(peer: &ringway::Address, failure: impl ToString) {
    let text = failure.to_string();
    let prefix = format!("{peer}: ");
    print_note(format_args!("{prefix}{}", text.strip_prefix(&prefix).unwrap_or(&text)));
}

/// Serves one client's rounds until it closes. Returns how many messages it has checked.
fn serve_client(
    first: Connection,
    conn_rx: mpsc::Receiver<Connection>,
    hello: Hello,
    floor: Option<PathBuf>,
) -> Result<u64> {
    let protocol_error = |text| Failure::new(Status::Lost, text);
    let mut conns = vec![first];
    while conns.len() < hello.connections.into() {
        let conn = conn_rx.recv_timeout(NEXT_CONNECTION_TIMEOUT);
        conns
            .push(conn.map_err(|_| protocol_error("the client did not open all its connections"))?);
    }
    drop(conn_rx);
    let mut floor = floor.map(|path| Floor::open(&path, compare::LEN)).transpose()?;
    let mut conns = ConnSet::new(conns, hello.wait)?;
    let mut total = Counters::default();
    loop {
        let Some(spec) = conns.get(0).recv_ref()?.map(|message| RoundSpec::parse(&message)) else {
            break;
        };
        let spec =
            spec.ok_or_else(|| protocol_error("the client sent something that is no order"))?;
        let before = conns.library_counters();
        let mut counters = match (spec.task, &mut floor, &mut conns) {
            (PeerTask::Floor, Some(floor), _) => compare::serve_round(floor)?,
            (PeerTask::Floor, None, _) => {
                return Err(protocol_error("only an own peer has a bare slot ring"));
            }
            (_, _, ConnSet::Polled(polled)) => polled.serve_round(spec)?,
            (PeerTask::Echo, _, ConnSet::Single(conn)) => echo(conn, spec)?,
            (PeerTask::Sink, _, ConnSet::Single(conn)) => sink(conn, spec)?,
        };
        counters += conns.library_counters().since(before);
        counters.send(conns.get(0))?;
        total += counters;
    }
    Ok(total.received)
}

fn echo(conn: &mut Connection, spec: RoundSpec) -> Result<Counters> {
    let mut writer = MessageWriter::new(spec.len, spec.path);
    let mut checker = RoundChecker::default();
    loop {
        spec.path
            .recv(conn, |message| checker.check(message, spec.len))?
            .ok_or_else(peer_closed)?;
        if checker.has_ended {
            return Ok(checker.counters);
        }
        writer.send(conn, reply_to(checker.counters.received - 1))?;
    }
}

fn sink(conn: &mut Connection, spec: RoundSpec) -> Result<Counters> {
    let mut checker = RoundChecker::default();
    while !checker.has_ended {
        spec.path
            .drain(conn, |message| checker.check(message, spec.len))?
            .ok_or_else(peer_closed)?;
    }
    Ok(checker.counters)
}
