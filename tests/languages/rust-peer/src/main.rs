//! The peer in Rust. `tests/languages/pairs` describes its roles, and `benches/c-round-trip` the
//! role `timer`.

use std::process::ExitCode;
use std::time::Instant;

use ringway::rma::{Access, Endpoint, Layout, Region};
use ringway::{Connection, Listener, Result};

const SIZES: [usize; 9] = [0, 1, 64, 4096, 32_768, 32_769, 100_000, 1_048_576, 3_145_733];
const PAGE: usize = 4096;
const PAGES: usize = 64;
const READ_PAGES: [usize; 5] = [9, 2, 30, 63, 0];
const WRITTEN_PAGES: [usize; 3] = [5, 40, 17];
const WRITTEN_SEED: usize = 100;

fn pattern(seed: usize, len: usize) -> Vec<u8> {
    (0..len).map(|i| ((seed + i) % 251) as u8).collect()
}

fn accept_one(address: &str) -> Result<Connection> {
    let listener = Listener::bind(address)?;
    println!("{}", listener.local_addr());
    listener.accept()
}

fn echo_server(address: &str) -> Result<()> {
    let mut connection = accept_one(address)?;
    let (mut tx, mut rx) = connection.split();
    while let Some(message) = rx.recv_ref()? {
        tx.send(&message)?;
    }
    connection.close()
}

fn echo_client(address: &str) -> Result<()> {
    let mut connection = Connection::connect(address)?;
    for (k, size) in SIZES.into_iter().enumerate() {
        let copied = pattern(2 * k, size);
        connection.send(&copied)?;
        assert!(connection.recv_ref()?.as_deref() == Some(&copied[..]), "{size} bytes by copy");

        let pooled = pattern(2 * k + 1, size);
        let mut buf = connection.pool().alloc(size)?;
        buf.copy_from_slice(&pooled);
        connection.send_buf(buf)?;
        assert!(connection.recv()?.as_deref() == Some(&pooled[..]), "{size} bytes from the pool");
    }
    connection.finish()?;
    assert!(connection.recv()?.is_none());
    connection.close()
}

fn owner(address: &str) -> Result<()> {
    let endpoint = Endpoint::new(accept_one(address)?)?;
    let region = Region::new(PAGES * PAGE)?;
    for page in 0..PAGES {
        region.write_at(page * PAGE, &pattern(page, PAGE))?;
    }
    let grant = endpoint.grant("pages", &region, 0..region.len(), Access::ReadWrite)?;
    assert_eq!(endpoint.recv_notice()?.as_deref(), Some(&b"written"[..]));
    grant.revoke()?;
    for (page, bytes) in region.lock(..)?.chunks(PAGE).enumerate() {
        let seed = if WRITTEN_PAGES.contains(&page) { WRITTEN_SEED + page } else { page };
        assert!(bytes == pattern(seed, PAGE), "page {page}");
    }
    endpoint.notify(b"checked")?;
    assert_eq!(endpoint.recv_notice()?, None);
    endpoint.close()
}

fn initiator(address: &str) -> Result<()> {
    let endpoint = Endpoint::new(Connection::connect(address)?)?;
    let remote = endpoint.remote("pages")?;
    let region = Region::new(READ_PAGES.len() * PAGE)?;

    let there = Layout::pages(PAGE, &READ_PAGES);
    endpoint.read(&remote, &there, &region, &Layout::from(0..there.len()))?.wait()?;
    for (page, bytes) in READ_PAGES.into_iter().zip(region.lock(..)?.chunks(PAGE)) {
        assert!(bytes == pattern(page, PAGE), "page {page}");
    }

    for (index, page) in WRITTEN_PAGES.into_iter().enumerate() {
        region.write_at(index * PAGE, &pattern(WRITTEN_SEED + page, PAGE))?;
    }
    let there = Layout::pages(PAGE, &WRITTEN_PAGES);
    endpoint.write(&remote, &there, &region, &Layout::from(0..there.len()))?.wait()?;
    endpoint.notify(b"written")?;
    assert_eq!(endpoint.recv_notice()?.as_deref(), Some(&b"checked"[..]));
    endpoint.close()
}

fn round_trips(connection: &mut Connection, count: u64) -> Result<()> {
    let mut message = [0; 64];
    for number in 0..count {
        message[..8].copy_from_slice(&number.to_ne_bytes());
        connection.send(&message)?;
        assert!(connection.recv_ref()?.as_deref() == Some(&message[..]));
    }
    Ok(())
}

fn timer(address: &str, count: u64) -> Result<()> {
    let mut connection = Connection::connect(address)?;
    round_trips(&mut connection, count / 10)?;
    let start = Instant::now();
    round_trips(&mut connection, count)?;
    println!("{:.1}", start.elapsed().as_nanos() as f64 / count as f64);
    connection.close()
}

fn main() -> Result<ExitCode> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match Vec::from_iter(arguments.iter().map(String::as_str))[..] {
        ["echo-server", address] => echo_server(address)?,
        ["echo-client", address] => echo_client(address)?,
        ["owner", address] => owner(address)?,
        ["initiator", address] => initiator(address)?,
        ["timer", address, count] => timer(address, count.parse().expect("a count"))?,
        _ => {
            eprintln!("usage: ringway-rust-peer ROLE ADDRESS; see tests/languages/pairs");
            return Ok(ExitCode::from(2));
        }
    }
    Ok(ExitCode::SUCCESS)
}
