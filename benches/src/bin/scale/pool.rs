//! What idle connections cost the one that is busy, when all of them share a pool.

use std::cell::RefCell;
use std::hint::black_box;
use std::time::Instant;

use ringway::{Config, Connection, Pool};
use ringway_benches::{Result, check, fill};

use crate::harness::{SMALLEST_RING, TURN, Variant, compare};
use crate::servers::{Server, Setup};

/// Too long for the ring, so it is sent from the pool.
const LARGE: usize = 64 << 10;

/// A server, and connections to it that have each echoed a large message.
struct SharedPoolConns {
    server: Server,
    pool: Pool,
    config: Config,
    connections: RefCell<Vec<Connection>>,
}

impl SharedPoolConns {
    fn new(setup: &Setup, idle: usize) -> Result<Self> {
        let server = Server::start(setup, "reactor")?;
        let pool = Pool::new();
        let config = Config::default().ring_size(SMALLEST_RING).pool(&pool);
        let mut connections = Vec::new();
        for _ in 0..=idle {
            let mut conn = Connection::connect_with(&server.address, &config)?;
            echo(&mut conn, 0)?;
            connections.push(conn);
        }
        Ok(Self { server, pool, config, connections: RefCell::new(connections) })
    }
}

fn echo(conn: &mut Connection, serial: u64) -> Result {
    let mut slot = conn.reserve(LARGE)?;
    fill(&mut slot, serial);
    slot.send()?;
    check(&conn.recv_ref()?.ok_or("closed")?, LARGE, serial);
    Ok(())
}

type Work = fn(&SharedPoolConns, u64) -> Result;

fn variant(conns: &SharedPoolConns, work: Work) -> Variant<'_> {
    Box::new(move |time| {
        let start = Instant::now();
        let mut count = 0;
        while start.elapsed() < time {
            work(conns, count)?;
            count += 1;
        }
        Ok(start.elapsed().as_nanos() as f64 / count as f64)
    })
}

pub(super) fn run(setup: &Setup) -> Result {
    let few = SharedPoolConns::new(setup, 10)?;
    let many = SharedPoolConns::new(setup, 5000)?;
    let works: [(_, Work); 3] = [
        ("Round trip of 64 KiB", |conns, serial| {
            echo(&mut conns.connections.borrow_mut()[0], serial)
        }),
        ("Pool::stats, which takes back all that peers are done with", |conns, _| {
            black_box(conns.pool.stats());
            Ok(())
        }),
        ("Connect, one round trip of 64 KiB, and close", |conns, serial| {
            let mut conn = Connection::connect_with(&conns.server.address, &conns.config)?;
            echo(&mut conn, serial)?;
            Ok(conn.close()?)
        }),
    ];
    for (title, work) in works {
        let mut variants =
            [("among 10 idle", variant(&few, work)), ("among 5,000 idle", variant(&many, work))];
        compare(&format!("{title}, on a shared pool"), TURN, &mut variants)?;
    }
    Ok(())
}
