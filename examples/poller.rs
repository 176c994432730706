//! An echo server for many clients in one thread, with back-pressure.
//!
//! `cargo run --example poller [ADDRESS]`. The clients are threads here.

use ringway::{Connection, ErrorKind, Interest, Listener, Poller, Result, TryRecv};

const CLIENTS: usize = 8;
/// A bound on each connection's turn keeps a flooding client from starving the others.
const TURN: usize = 64;

/// Echoes what has come. Returns what to wait for next, or `None` once the client has closed.
fn echo(conn: &mut Connection) -> Result<Option<Interest>> {
    let (mut tx, mut rx) = conn.split();
    for _ in 0..TURN {
        let len = match rx.try_peek()? {
            TryRecv::Message(next) => next.len,
            TryRecv::Empty => break,
            TryRecv::Closed => return Ok(None),
        };
        // Room comes first, so a message that cannot be answered yet stays where it is.
        let mut reply = match tx.try_reserve(len) {
            Err(error) if error.kind() == ErrorKind::Full => return Ok(Some(Interest::WRITABLE)),
            reply => reply?,
        };
        // A big payload may still be on its way.
        let Some(message) = rx.try_recv_ref()?.message() else { break };
        reply.copy_from_slice(&message);
        reply.send()?;
    }
    Ok(Some(Interest::READABLE))
}

fn client(address: &str) -> Result<()> {
    let mut conn = Connection::connect(address)?;
    for round in 0..100u32 {
        conn.send(&round.to_le_bytes())?;
        assert_eq!(conn.recv()?.as_deref(), Some(&round.to_le_bytes()[..]));
    }
    conn.close()
}

fn main() -> Result<()> {
    let listener = Listener::bind(std::env::args().nth(1).unwrap_or("shm://".into()))?;
    let addresses = vec![listener.local_addr(); CLIENTS];
    let spawn = |address: ringway::Address| std::thread::spawn(move || client(address.as_str()));
    let clients: Vec<_> = addresses.into_iter().map(spawn).collect();

    let mut poller = Poller::new()?;
    poller.insert(listener, Interest::READABLE);
    let (mut found, mut served) = (Vec::new(), 0);
    while served < CLIENTS {
        poller.wait(&mut found, None)?;
        for key in found.iter().map(|found| found.key) {
            if let Some(listener) = poller.get::<Listener>(key) {
                if let Some(conn) = listener.try_accept()? {
                    poller.insert(conn, Interest::READABLE);
                }
            } else if let Some(conn) = poller.get_mut::<Connection>(key) {
                // One client's failure ends only its own connection.
                match echo(conn).inspect_err(|error| eprintln!("{error}")) {
                    Ok(Some(interest)) => poller.set_interest(key, interest)?,
                    Ok(None) | Err(_) => {
                        poller.remove::<Connection>(key);
                        served += 1;
                    }
                }
            }
        }
    }
    println!("served {served} clients in one thread");
    clients.into_iter().try_for_each(|client| client.join().expect("a client does not panic"))
}
