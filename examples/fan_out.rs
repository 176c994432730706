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

/// The user data of a subscriber that would rather miss a snapshot than delay the publisher.
const LOSSY: &[u8] = b"lossy";

#[derive(Clone, Copy, PartialEq)]
enum Speed {
    Quick,
    Slow,
}

fn subscribe(address: Address, speed: Speed) -> Result<()> {
    let user_data = if speed == Speed::Slow { LOSSY } else { b"all" };
    let config = Config::default().user_data(user_data);
    let mut conn = Connection::connect_with(address, &config)?;
    let mut seen = 0;
    while let Some(snapshot) = conn.recv_ref()? {
        // Headers and payloads arrive aligned, so these casts copy nothing.
        let number: &u64 = bytemuck::from_bytes(snapshot.header());
        let quotes: &[Quote] = bytemuck::cast_slice(&snapshot);
        assert!(quotes.iter().all(|quote| quote.price == quote.instrument + number));
        seen += 1;
        if speed == Speed::Slow {
            thread::sleep(Duration::from_millis(20));
        }
    }
    let adjective = if speed == Speed::Slow { "slow" } else { "quick" };
    println!("a {adjective} subscriber read {seen} snapshots");
    Ok(())
}

fn main() -> Result<()> {
    // With one pool, a buffer goes to every peer without a copy. Those peers must trust each other.
    let pool = Pool::new();
    // No subscriber can hold more of the pool than this.
    let config = Config::default().pool(&pool).max_in_flight(256 << 10);
    let address = std::env::args().nth(1).unwrap_or("shm://".into());
    let listener = Listener::bind_with(address, &config)?;

    let mut threads = Vec::new();
    let mut subscribers = Vec::new();
    for index in 0..SUBSCRIBERS {
        let address = listener.local_addr();
        let speed = if index == 0 { Speed::Slow } else { Speed::Quick };
        threads.push(thread::spawn(move || subscribe(address, speed)));
        subscribers.push(listener.accept()?);
    }

    let mut skipped = 0;
    for number in 0..SNAPSHOTS {
        let mut buf = pool.alloc(QUOTES * size_of::<Quote>())?;
        for (instrument, quote) in (0..).zip(bytemuck::cast_slice_mut(&mut buf)) {
            *quote = Quote { instrument, price: instrument + number };
        }
        let header = number.to_ne_bytes();
        let snapshot = buf.freeze();
        for conn in &mut subscribers {
            let sent = if conn.info().peer_data == LOSSY {
                conn.try_send_shared(&header, &snapshot)
            } else {
                conn.send_shared(&header, &snapshot)
            };
            match sent {
                Ok(_ticket) => {}
                Err(error) if error.kind() == ErrorKind::Full => skipped += 1,
                Err(error) => return Err(error),
            }
        }
    }

    let copies: u64 = subscribers.iter().map(|conn| conn.stats().copies).sum();
    for conn in subscribers {
        conn.close()?;
    }
    for thread in threads {
        thread.join().expect("no subscriber panics")?;
    }
    println!(
        "published {SNAPSHOTS} snapshots from {} KiB of memory with {copies} copies; skipped {skipped}",
        pool.stats().reserved_bytes >> 10
    );
    Ok(())
}
