//! The work that `scripts/count-instructions pages` has callgrind count: one-sided reads and writes of
//! random pages, on the card model.

use std::time::Duration;

use ringway::rma::{Access, Endpoint, Region};
use ringway::{Config, Connection, Wait};
use ringway_benches::pages::{
    Direction, PAGE_SIZES, PAGES_PER_REQUEST, Request, distinct_numbers, fill_destination,
    fill_source,
};
use ringway_benches::{Result, phase_boundary, size_name};
use ringway_card_model::{Fabric, Profile, Timing};

/// Enough that hardly any two pages of a request are neighbours on both sides, and so merge.
const ARENA_PAGES: usize = 8192;
/// The requests that are counted. One more goes before them, and registers the initiator's arena.
const REQUESTS: usize = 7;

fn draw(direction: Direction, page_size: usize) -> Vec<Request> {
    let mut rng = fastrand::Rng::with_seed(1);
    let count = (REQUESTS + 1) * PAGES_PER_REQUEST;
    let local = distinct_numbers(&mut rng, ARENA_PAGES, count);
    let remote = distinct_numbers(&mut rng, ARENA_PAGES, count);
    Request::split(direction, page_size, PAGES_PER_REQUEST, &local, &remote)
}

/// The doorbells of both ends together.
fn doorbells(fabric: &Fabric) -> u64 {
    fabric.card(0).counters().post_send_calls + fabric.card(1).counters().post_send_calls
}

fn measure(fabric: &Fabric, direction: Direction, page_size: usize) -> Result {
    let len = ARENA_PAGES * page_size;
    let (local, remote) = (Region::new(len)?, Region::new(len)?);
    let (source, destination) = match direction {
        Direction::Read => (&remote, &local),
        Direction::Write => (&local, &remote),
    };
    fill_source(&mut source.lock(0..len)?, page_size);
    fill_destination(&mut destination.lock(0..len)?);

    // Spinning and liveness probes go by time, and would make the counts depend on it.
    let config = Config::default().wait(Wait::Sleep).liveness(Duration::from_secs(3600));
    let card = fabric.card(0);
    let (a, b) = Connection::pair_with(format!("rdma://{}:0", card.ipv4()), &config)?;
    let initiator = Endpoint::new(a)?;
    let owner = Endpoint::new(b)?;
    let _grant = owner.grant("arena", &remote, 0..len, Access::ReadWrite)?;
    let granted = initiator.remote("arena")?;

    let requests = draw(direction, page_size);
    requests[0].transfer(&initiator, &granted, &local)?;
    let doorbells_before = doorbells(fabric);
    phase_boundary();
    for request in &requests[1..] {
        request.transfer(&initiator, &granted, &local)?;
    }
    phase_boundary();
    let doorbells = doorbells(fabric) - doorbells_before;
    for request in &requests {
        request.check(|offset, page| Ok(destination.read_at(offset, page)?))?;
    }

    let pages = REQUESTS * PAGES_PER_REQUEST;
    let per_doorbell = pages as f64 / doorbells as f64;
    let size = size_name(page_size);
    println!("Page of {size}, {direction}: {pages} times, {per_doorbell:.1} for each doorbell");
    Ok(())
}

fn main() -> Result {
    let fabric = Fabric::new(Profile::connectx_roce(), 1);
    fabric.set_timing(Timing::Immediate);
    for page_size in PAGE_SIZES {
        for direction in [Direction::Read, Direction::Write] {
            measure(&fabric, direction, page_size)?;
        }
    }
    Ok(())
}
