//! Bounces a counter between a client and an echo server, and prints the mean round trip.
//!
//! `cargo run --release --example ping_pong [ADDRESS]`, such as `tcp://127.0.0.1:0` or
//! `rdma://192.0.2.1:0`. The server is a thread here; in another process its code is the same.

use std::time::Instant;

use ringway::{Connection, Listener, Result};

const ROUNDS: u32 = 10_000;

fn serve(listener: &Listener) -> Result<()> {
    let (mut tx, mut rx) = listener.accept()?.into_split();
    // `None` means that the client has closed in order. A crash would be an error.
    while let Some(message) = rx.recv_ref()? {
        tx.send(&message)?;
    }
    tx.close()
}

fn main() -> Result<()> {
    let address = std::env::args().nth(1).unwrap_or("shm://".into());
    let listener = Listener::bind(address)?;
    let address = listener.local_addr();
    let server = std::thread::spawn(move || serve(&listener));

    let mut conn = Connection::connect(&address)?;
    let start = Instant::now();
    for round in 0..ROUNDS {
        conn.send(&round.to_le_bytes())?;
        let echo = conn.recv_ref()?.expect("the server answers every message");
        assert_eq!(*echo, round.to_le_bytes());
    }
    println!("{ROUNDS} round trips over {address}: {:.2?} each", start.elapsed() / ROUNDS);

    conn.close()?;
    server.join().expect("the server does not panic")
}
