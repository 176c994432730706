//! Moves the pages of a KV cache from a prefill process to a decode process, with one-sided reads.
//!
//! `cargo run --release --example kv_cache [ADDRESS]` starts the second process itself. In two
//! terminals, run `kv_cache prefill ADDRESS` and then `kv_cache decode ADDRESS`, with an address such
//! as `shm://kv`, `tcp://127.0.0.1:7471` or `rdma://192.0.2.1:7471`.

use std::collections::HashMap;
use std::error::Error;
use std::process::Command;
use std::time::Duration;

use ringway::rma::{Access, Endpoint, Layout, Region};
use ringway::{Connection, Listener};

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

const PAGE_SIZE: usize = 32 << 10;
/// RDMA locks a whole arena in memory, and these 2 MiB fit the usual limit of 8 MiB.
const ARENA_PAGES: usize = 64;
/// The pages of each request. Together they are more than an arena holds, so pages are reused.
const REQUESTS: [usize; 8] = [12, 30, 7, 21, 16, 40, 3, 25];

/// Stands in for the model: the value of every byte in the page at `position` of a request.
fn kv_value(request: usize, position: usize) -> u8 {
    (1 + request * 41 + position) as u8
}

fn prefill(conn: Connection) -> Result {
    let endpoint = Endpoint::new(conn)?;
    let arena = Region::new(ARENA_PAGES * PAGE_SIZE)?;
    let mut free_pages: Vec<usize> = (0..ARENA_PAGES).collect();
    let mut granted = HashMap::new();
    let mut request = 0;
    while request < REQUESTS.len() || !granted.is_empty() {
        // Grant as many requests as there are free pages for.
        while request < REQUESTS.len() && REQUESTS[request] <= free_pages.len() {
            let pages = free_pages.split_off(free_pages.len() - REQUESTS[request]);
            let layout = Layout::pages(PAGE_SIZE, &pages);
            for (position, page) in layout.iter().enumerate() {
                // `lock` would fail if the page were still granted.
                arena.lock(page)?.fill(kv_value(request, position));
            }
            let name = format!("request {request}");
            let grant = endpoint.grant(&name, &arena, layout, Access::Read)?;
            granted.insert(name, (grant, pages));
            request += 1;
        }

        // The reads need no call here. A notice names a request whose pages have been read.
        let notice = endpoint.recv_notice()?.ok_or("the decode side has closed early")?;
        let name = String::from_utf8(notice)?;
        let (grant, pages) = granted.remove(&name).ok_or("a notice names no request")?;
        grant.revoke()?;
        println!("prefill: revoked {name}, and freed {} pages", pages.len());
        free_pages.extend(pages);
    }
    Ok(endpoint.close()?)
}

fn decode(conn: Connection) -> Result {
    let endpoint = Endpoint::new(conn)?;
    let arena = Region::new(ARENA_PAGES * PAGE_SIZE)?;
    for request in 0..REQUESTS.len() {
        let name = format!("request {request}");
        // This waits for the grant, which says where the pages are in the peer's arena.
        let remote = endpoint.remote(&name)?;
        let count = remote.layout().len() / PAGE_SIZE;
        // Any pages of our own will do, in any order.
        let pages: Vec<usize> = (0..ARENA_PAGES).rev().take(count).collect();
        let here = Layout::pages(PAGE_SIZE, &pages);
        endpoint.read(&remote, remote.layout(), &arena, &here)?.wait()?;

        for (position, page) in here.iter().enumerate() {
            let page = arena.lock_shared(page)?;
            assert!(page.iter().all(|&byte| byte == kv_value(request, position)));
        }
        println!("decode: read and verified {name}, {count} pages");
        endpoint.notify(name.as_bytes())?;
    }
    Ok(endpoint.close()?)
}

/// Runs the prefill side here, and the decode side in a child process.
fn run_both(address: &str) -> Result {
    let listener = Listener::bind(address)?;
    let mut child = Command::new(std::env::current_exe()?)
        .args(["decode", listener.local_addr().as_str()])
        .spawn()?;
    // The timeout ends the wait for a child that could not connect.
    prefill(listener.accept_timeout(Duration::from_secs(30))?)?;
    if !child.wait()?.success() {
        return Err("the decode side has failed".into());
    }
    Ok(())
}

fn main() -> Result {
    let args: Vec<String> = std::env::args().skip(1).collect();
    let args: Vec<&str> = args.iter().map(String::as_str).collect();
    match args[..] {
        [] => run_both("shm://"),
        [address] if address.contains("://") => run_both(address),
        ["prefill", address] => {
            let listener = Listener::bind(address)?;
            println!("listening at {}", listener.local_addr());
            prefill(listener.accept()?)
        }
        ["decode", address] => decode(Connection::connect(address)?),
        _ => Err("usage: kv_cache [ADDRESS | prefill ADDRESS | decode ADDRESS]".into()),
    }
}
