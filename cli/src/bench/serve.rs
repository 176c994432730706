//! `bench --listen`: the peer. Each client has a thread, so one that stalls, lies or dies delays
//! and harms nobody else.

use std::collections::HashMap;
use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::mpsc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use ringway::{Address, Connection, Listener};

use super::floor::Floor;
use super::links::Links;
use super::options::Args;
use super::payload::Writer;
use super::protocol::{Checker, Hello, NAME, Order, Tally, Task, left, reply_to};
use super::{compare, process};
use crate::exit::{Failure, Result, Status};
use crate::service::{next_request, note, turn_away};

/// Bounds the threads. Clients that run at once spoil each other's figures long before this.
const MAX_CLIENTS: usize = 64;
/// How long a client may take over each further connection: the library's connect timeout.
const GATHER_TIME: Duration = Duration::from_secs(10);

pub(crate) fn run(address: &Address, args: &Args) -> Result {
    args.parent.map_or(Ok(()), process::die_with)?;
    process::check_cores(&args.cores, 1)?;
    let listener = Listener::bind(address)?;
    // The parent of an own peer reports what happens to it.
    let quiet = args.parent.is_some();
    if quiet {
        writeln!(io::stdout(), "{}", listener.local_addr())?;
    } else {
        note(format_args!("listening at {}", listener.local_addr()));
    }
    let mut clients: HashMap<u64, (mpsc::Sender<Connection>, JoinHandle<()>)> = HashMap::new();
    loop {
        let request = next_request(&listener)?;
        clients.retain(|_, (_, thread)| !thread.is_finished());
        let Some(hello) = Hello::parse(request.user_data()) else {
            turn_away(
                request,
                "this is `ringway bench --listen`, for bench and ping of its version",
            );
            continue;
        };
        if clients.len() >= MAX_CLIENTS && !clients.contains_key(&hello.client) {
            turn_away(request, "too many clients at once");
            continue;
        }
        let peer = request.peer_addr().clone();
        let conn = match request.config(&hello.config()).accept_with(NAME) {
            Ok(conn) => conn,
            Err(error) => {
                note_failure(&peer, error);
                continue;
            }
        };
        if let Some((more, _)) = clients.get(&hello.client) {
            // One connection too many is dropped.
            let _ = more.send(conn);
            continue;
        }
        let (more, rest) = mpsc::channel();
        let (core, floor) = (args.cores.first().copied(), args.floor.clone());
        let work = move || match process::pin(core).and_then(|()| serve(conn, rest, hello, floor)) {
            _ if quiet => {}
            Ok(count) => note(format_args!("{peer}: done, {count} messages checked")),
            Err(failure) => note_failure(&peer, failure),
        };
        match thread::Builder::new().spawn(work) {
            Ok(thread) => drop(clients.insert(hello.client, (more, thread))),
            Err(cause) => note(format_args!("cannot start a thread for a client: {cause}")),
        }
    }
}

/// Most of the library's errors name the peer already.
fn note_failure(peer: &ringway::Address, failure: impl ToString) {
    let (text, prefix) = (failure.to_string(), format!("{peer}: "));
    note(format_args!("{prefix}{}", text.strip_prefix(&prefix).unwrap_or(&text)));
}

/// Follows one client's orders until it closes. It returns how many messages it has checked.
fn serve(
    first: Connection,
    rest: mpsc::Receiver<Connection>,
    hello: Hello,
    floor: Option<PathBuf>,
) -> Result<u64> {
    let broke = |text| Failure::new(Status::Lost, text);
    let mut conns = vec![first];
    while conns.len() < hello.connections.into() {
        let conn = rest.recv_timeout(GATHER_TIME);
        conns.push(conn.map_err(|_| broke("the client did not open all its connections"))?);
    }
    drop(rest);
    let mut floor = floor.map(|path| Floor::open(&path, compare::LEN)).transpose()?;
    let mut links = Links::new(conns, hello.wait)?;
    let mut total = Tally::default();
    loop {
        let Some(order) = links.get(0).recv_ref()?.map(|message| Order::parse(&message)) else {
            break;
        };
        let order = order.ok_or_else(|| broke("the client sent something that is no order"))?;
        let before = links.counters();
        let mut tally = match (order.task, &mut floor, &mut links) {
            (Task::Floor, Some(floor), _) => compare::answer(floor)?,
            (Task::Floor, None, _) => return Err(broke("only an own peer has a bare slot ring")),
            (_, _, Links::Many(many)) => many.answer(order)?,
            (Task::Echo, _, Links::One(conn)) => echo(conn, order)?,
            (Task::Sink, _, Links::One(conn)) => sink(conn, order)?,
        };
        tally += links.counters().since(before);
        tally.send(links.get(0))?;
        total += tally;
    }
    Ok(total.received)
}

fn echo(conn: &mut Connection, order: Order) -> Result<Tally> {
    let (mut writer, mut checker) = (Writer::new(order.len, order.path), Checker::default());
    loop {
        checker.see(&conn.recv_ref()?.ok_or_else(left)?, order.len);
        if checker.done {
            return Ok(checker.tally);
        }
        writer.send(conn, reply_to(checker.tally.received - 1))?;
    }
}

fn sink(conn: &mut Connection, order: Order) -> Result<Tally> {
    let mut checker = Checker::default();
    while !checker.done {
        conn.drain(|message| checker.see(message, order.len))?.ok_or_else(left)?;
    }
    Ok(checker.tally)
}
