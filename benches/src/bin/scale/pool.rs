//! What idle connections cost the one that is busy, when all of them share a pool.

use std::cell::RefCell;
use std::hint::black_box;
use std::time::Instant;

use ringway::{Config, Connection, Pool};
use ringway_benches::{Result, check, fill};

use super::servers::Server;
use super::{Bench, Rival, SMALLEST_RING, TURN, race};

const BIG: usize = 64 << 10;

/// A server, and connections to it that have each echoed a big message.
struct Crowd {
    server: Server,
    pool: Pool,
    config: Config,
    connections: RefCell<Vec<Connection>>,
}

impl Crowd {
    fn new(bench: &Bench, idle: usize) -> Result<Self> {
        let (server, pool) = (bench.server("reactor")?, Pool::new());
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
    let mut slot = conn.reserve(BIG)?;
    fill(&mut slot, serial);
    slot.send()?;
    check(&conn.recv_ref()?.ok_or("closed")?, BIG, serial);
    Ok(())
}

type Work = fn(&Crowd, u64) -> Result;

fn rival(crowd: &Crowd, work: Work) -> Rival<'_> {
    Box::new(move |time| {
        let (start, mut count) = (Instant::now(), 0);
        while start.elapsed() < time {
            work(crowd, count)?;
            count += 1;
        }
        Ok(start.elapsed().as_nanos() as f64 / count as f64)
    })
}

pub(super) fn shared(bench: &Bench) -> Result {
    let (few, many) = (Crowd::new(bench, 10)?, Crowd::new(bench, 5000)?);
    let works: [(_, Work); 3] = [
        ("Round trip of 64 KiB", |crowd, serial| {
            echo(&mut crowd.connections.borrow_mut()[0], serial)
        }),
        ("Pool::stats, which takes back all that peers are done with", |crowd, _| {
            black_box(crowd.pool.stats());
            Ok(())
        }),
        ("Connect, one round trip of 64 KiB, and close", |crowd, serial| {
            let mut conn = Connection::connect_with(&crowd.server.address, &crowd.config)?;
            echo(&mut conn, serial)?;
            Ok(conn.close()?)
        }),
    ];
    for (title, work) in works {
        let rivals =
            vec![("among 10 idle", rival(&few, work)), ("among 5,000 idle", rival(&many, work))];
        race(&format!("{title}, on a shared pool"), TURN, rivals)?;
    }
    Ok(())
}
