//! Publishes each snapshot of prices once, to several subscribers who read its structs in place.
//! One subscriber is slow: it misses snapshots, and delays nobody.
//!
//! `cargo run --release --example fan_out [ADDRESS]`, such as `tcp://127.0.0.1:0` or
//! `rdma://192.0.2.1:0`. The subscribers are threads here; in other processes their code is the same.

use std::thread;
use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use ringway::{Address, Config, Connection, ErrorKind, Listener, Pool, Result};

const SUBSCRIBERS: usize = 4;
const SNAPSHOTS: u64 = 500;
const QUOTES: usize = 4096;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Quote {
    instrument: u64,
    price: u64,
}

fn subscribe(address: Address, slow: bool) -> Result<()> {
    let config = Config::default().user_data(if slow { "lossy" } else { "all" });
    let (mut conn, mut seen) = (Connection::connect_with(address, &config)?, 0);
    while let Some(snapshot) = conn.recv_ref()? {
        // Headers and payloads arrive aligned, so these casts copy nothing.
        let number: &u64 = bytemuck::from_bytes(snapshot.header());
        let quotes: &[Quote] = bytemuck::cast_slice(&snapshot);
        assert!(quotes.iter().all(|quote| quote.price == quote.instrument + number));
        seen += 1;
        if slow {
            thread::sleep(Duration::from_millis(20));
        }
    }
    println!("a {} subscriber read {seen} snapshots", if slow { "slow" } else { "quick" });
    Ok(())
}

fn main() -> Result<()> {
    // With one pool, a buffer goes to every peer without a copy. Those peers must trust each other.
    let pool = Pool::new();
    // No subscriber can hold more of the pool than this.
    let config = Config::default().pool(&pool).max_in_flight(256 << 10);
    let listener =
        Listener::bind_with(std::env::args().nth(1).unwrap_or("shm://".into()), &config)?;
    let threads = Vec::from_iter((0..SUBSCRIBERS).map(|index| {
        let address = listener.local_addr();
        thread::spawn(move || subscribe(address, index == 0))
    }));
    let mut subscribers: Vec<_> =
        threads.iter().map(|_| listener.accept()).collect::<Result<_>>()?;

    let mut skipped = 0;
    for number in 0..SNAPSHOTS {
        let mut buf = pool.alloc(QUOTES * size_of::<Quote>())?;
        for (instrument, quote) in (0..).zip(bytemuck::cast_slice_mut(&mut buf)) {
            *quote = Quote { instrument, price: instrument + number };
        }
        let (header, snapshot) = (number.to_ne_bytes(), buf.freeze());
        for conn in &mut subscribers {
            let sent = match &conn.info().peer_data[..] {
                b"lossy" => conn.try_send_shared(&header, &snapshot),
                _ => conn.send_shared(&header, &snapshot),
            };
            match sent {
                Err(error) if error.kind() == ErrorKind::Full => skipped += 1,
                sent => _ = sent?,
            }
        }
    }

    let copies: u64 = subscribers.iter().map(|conn| conn.stats().copies).sum();
    subscribers.into_iter().try_for_each(Connection::close)?;
    threads.into_iter().try_for_each(|thread| thread.join().expect("no subscriber panics"))?;
    println!(
        "published {SNAPSHOTS} snapshots from {} KiB of memory with {copies} copies; skipped {skipped}",
        pool.stats().reserved_bytes >> 10
    );
    Ok(())
}
