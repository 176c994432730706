//! An echo server for many clients in one thread, with back-pressure.
//!
//! `cargo run --example poller [ADDRESS]`. The clients are threads here.

use ringway::{
    Address, Config, Connection, ErrorKind, Interest, Listener, Poller, Result, TryRecv,
};

const CLIENTS: usize = 8;
/// A bound on each connection's turn keeps a flooding client from starving the others.
const MESSAGES_PER_TURN: usize = 64;

/// Echoes the messages that have arrived. Returns what to wait for next, or `None` once the client has closed.
fn echo(conn: &mut Connection) -> Result<Option<Interest>> {
    let (mut tx, mut rx) = conn.split();
    for _ in 0..MESSAGES_PER_TURN {
        let len = match rx.try_peek()? {
            TryRecv::Message(next) => next.len,
            TryRecv::Empty => break,
            TryRecv::Closed => return Ok(None),
        };
        // Reserve the reply first, so that a message which cannot be answered yet stays unread.
        let mut reply = match tx.try_reserve(len) {
            Ok(slot) => slot,
            Err(error) if error.kind() == ErrorKind::Full => return Ok(Some(Interest::WRITABLE)),
            Err(error) => return Err(error),
        };
        // The payload of a large message may still be on its way.
        let Some(message) = rx.try_recv_ref()?.message() else { break };
        reply.copy_from_slice(&message);
        reply.send()?;
    }
    Ok(Some(Interest::READABLE))
}

fn client(address: Address) -> Result<()> {
    let mut conn = Connection::connect(address)?;
    for round in 0..100u32 {
        conn.send(&round.to_le_bytes())?;
        assert_eq!(conn.recv()?.as_deref(), Some(&round.to_le_bytes()[..]));
    }
    conn.close()
}

fn main() -> Result<()> {
    let address = std::env::args().nth(1).unwrap_or("shm://".into());
    let mut poller = Poller::new()?;
    // On RDMA one poll then serves all clients, and they take no file descriptor.
    let config = Config::default().share_completion_queue(&poller);
    let listener = Listener::bind_with(address, &config)?;
    let mut clients = Vec::new();
    for _ in 0..CLIENTS {
        let address = listener.local_addr();
        clients.push(std::thread::spawn(move || client(address)));
    }

    poller.insert(listener, Interest::READABLE);
    let mut events = Vec::new();
    let mut served = 0;
    while served < CLIENTS {
        poller.wait(&mut events, None)?;
        for event in &events {
            let key = event.key;
            if let Some(listener) = poller.get::<Listener>(key) {
                if let Some(conn) = listener.try_accept()? {
                    poller.insert(conn, Interest::READABLE);
                }
            } else if let Some(conn) = poller.get_mut::<Connection>(key) {
                // One client's failure ends only its own connection.
                let interest = echo(conn).unwrap_or_else(|error| {
                    eprintln!("{error}");
                    None
                });
                match interest {
                    Some(interest) => poller.set_interest(key, interest)?,
                    None => {
                        poller.remove::<Connection>(key);
                        served += 1;
                    }
                }
            }
        }
    }
    println!("served {served} clients in one thread");
    for client in clients {
        client.join().expect("a client does not panic")?;
    }
    Ok(())
}
