//! One handler for both sides: a server that hands slow work to a thread, and its clients.
//!
//! `cargo run --example reactor [ADDRESS]`

use std::sync::mpsc;
use std::time::Duration;

use ringway::reactor::{Context, Event, Handle, Reactor};
use ringway::{Message, Result};

const CLIENTS: usize = 4;

/// Each connection's own state.
enum Role {
    Server,
    Client { name: String, done: mpsc::Sender<Result<()>> },
}

/// A request for the worker thread, and the handle of the connection to answer on.
struct Job {
    handle: Handle,
    request: Message,
}

type JobQueue = mpsc::SyncSender<Job>;

fn on_event(
    conn: &mut Context<Role>,
    role: &mut Role,
    event: Event,
    queue: &JobQueue,
) -> Result<()> {
    match (role, event) {
        (Role::Server, Event::Message(request)) => {
            // A callback must not block, so if the queue is full the client is told at once.
            let job = Job { handle: conn.handle().clone(), request: request.into_owned() };
            if queue.try_send(job).is_err() {
                conn.send(b"busy")?;
            }
        }
        (Role::Client { name, .. }, Event::Established) => conn.send(name.as_bytes())?,
        (Role::Client { name, .. }, Event::Message(reply)) => {
            println!("{name} got {} on core {}", reply.escape_ascii(), conn.core());
            conn.close();
        }
        (Role::Client { done, .. }, Event::Closed(outcome)) => {
            // This fails only if `main` has stopped waiting.
            let _ = done.send(outcome);
        }
        (Role::Server, Event::Closed(Err(error))) => eprintln!("{error}"),
        _ => {}
    }
    Ok(())
}

fn main() -> Result<()> {
    let (queue, jobs) = mpsc::sync_channel::<Job>(64);
    let worker = std::thread::spawn(move || {
        for Job { handle, request } in jobs {
            if let Err(error) = handle.send(request.to_ascii_uppercase()) {
                eprintln!("the client did not wait: {error}");
            }
        }
    });

    let reactor = Reactor::start(move |conn, role, event| {
        if let Err(error) = on_event(conn, role, event, &queue) {
            eprintln!("{error}");
            conn.abort();
        }
    })?;
    let address = std::env::args().nth(1).unwrap_or("shm://".into());
    let address = reactor.listen(address, || Role::Server)?;

    let (done, outcomes) = mpsc::channel();
    for number in 0..CLIENTS {
        let role = Role::Client { name: format!("client {number}"), done: done.clone() };
        reactor.connect(&address, role)?;
    }
    for outcome in outcomes.iter().take(CLIENTS) {
        outcome?;
    }

    reactor.shutdown(Duration::from_secs(5))?;
    worker.join().expect("the worker does not panic");
    Ok(())
}
