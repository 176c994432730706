//! Publishes each snapshot of prices once, to several subscribers who read its structs in place.
//! One subscriber is slow: it skips to the latest snapshot each time, and delays nobody.
//!
//! `cargo run --release --example fan_out [ADDRESS]`, such as `tcp://127.0.0.1:0` or
//! `rdma://192.0.2.1:0`. The subscribers are threads here; `camera_feed` has processes.

use std::thread;
use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use ringway_pubsub::{Delivery, Publisher, Result, Subscriber};

const SNAPSHOTS: u64 = 500;
const QUOTES: usize = 4096;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Quote {
    instrument: u64,
    price: u64,
}

fn read(mut subscriber: Subscriber, time_per_snapshot: Duration) -> Result<()> {
    let mut received = 0;
    let mut missed = 0;
    while let Some(snapshot) = subscriber.recv()? {
        missed += snapshot.missed();
        // Samples arrive aligned, so this cast copies nothing.
        let quotes: &[Quote] = bytemuck::cast_slice(&snapshot);
        assert!(quotes.iter().all(|quote| quote.price == quote.instrument + received + missed));
        received += 1;
        thread::sleep(time_per_snapshot);
    }
    assert_eq!(received + missed, SNAPSHOTS, "the last snapshot always arrives");
    println!("a subscriber read {received} snapshots, and missed {missed}");
    Ok(())
}

fn main() -> Result<()> {
    let mut publisher = Publisher::bind(std::env::args().nth(1).unwrap_or("shm://".into()))?;

    let quick = (Delivery::Lossless, Duration::ZERO);
    let slow = (Delivery::Latest, Duration::from_millis(20));
    let mut threads = Vec::new();
    for (delivery, time_per_snapshot) in [quick, quick, quick, slow] {
        let subscriber = Subscriber::connect(publisher.local_addr(), "prices", delivery)?;
        threads.push(thread::spawn(move || read(subscriber, time_per_snapshot)));
    }

    for number in 0..SNAPSHOTS {
        let mut buf = publisher.pool().alloc(QUOTES * size_of::<Quote>())?;
        for (instrument, quote) in (0..).zip(bytemuck::cast_slice_mut(&mut buf)) {
            *quote = Quote { instrument, price: instrument + number };
        }
        publisher.publish_buf("prices", buf)?;
    }
    let memory = publisher.pool().stats().reserved_bytes;
    println!("published {SNAPSHOTS} snapshots from {} KiB of memory", memory >> 10);
    publisher.close()?;
    threads.into_iter().try_for_each(|thread| thread.join().expect("no subscriber panics"))
}
