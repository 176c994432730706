//! Ten thousand connections on one reactor core, on the card model.
//!
//! The model's own time means nothing, so this prints counts. `scripts/count-instructions` runs it under
//! callgrind, which counts Ringway's instructions from each call of `phase_boundary` to the next.

use std::time::Duration;

use ringway::reactor::{Placement, Reactor};
use ringway::{Config, Connection, Poller, Wait};
use ringway_benches::{Result, phase_boundary};
use ringway_card_model::{Fabric, Profile, Timing};

use crate::harness::{SMALLEST_RING, echo};
use crate::servers::{Setup, echo_handler};

const COUNTS: [usize; 2] = [10, 10_000];
const ROUND_TRIPS: usize = 10_000;
const CONNECTS: usize = 200;

/// Repeats `work`, and prints the verbs that each repeat has called at both ends.
fn phase(
    fabric: &Fabric,
    title: &str,
    repeats: usize,
    work: impl FnMut(usize) -> Result,
) -> Result {
    let calls = || ["ibv_poll_cq", "ibv_req_notify_cq"].map(|verb| fabric.calls()[verb]);
    let before = calls();
    phase_boundary();
    (0..repeats).try_for_each(work)?;
    phase_boundary();
    let after = calls();
    let [polls, armings] = [0, 1].map(|i| (after[i] - before[i]) as f64 / repeats as f64);
    println!("  {title}: {repeats} times, each with {polls:.1} polls and {armings:.1} armings");
    Ok(())
}

pub(crate) fn run(setup: &Setup) -> Result {
    let fabric = Fabric::new(Profile::connectx_roce(), 1);
    fabric.set_timing(Timing::Immediate);
    let card = fabric.card(0);
    // Spinning and liveness probes go by time, and would make the counts depend on it.
    let config = Config::default()
        .ring_size(SMALLEST_RING)
        .wait(Wait::Sleep)
        .liveness(Duration::from_secs(3600));
    let reactor = Reactor::builder().cores([setup.client_core]).wait(Wait::Sleep);
    let reactor = reactor.start(echo_handler)?;
    let at = format!("rdma://{}:0", card.ipv4());
    let address = reactor.listen_with(at, &config, Placement::Spread, || ())?;
    let config = config.share_completion_queue(&Poller::new()?);
    let connect = || {
        let mut conn = Connection::connect_with(&address, &config)?;
        echo(&mut conn, 0)?;
        Result::Ok(conn)
    };

    let mut clients = Vec::new();
    for count in COUNTS {
        while clients.len() < count {
            clients.push(connect()?);
        }
        let regions: usize = card.regions().iter().map(|region| region.length).sum();
        println!(
            "{count} connections on the card model: {} completion queue at the server, {} descriptors at \
             both ends together, and {:.1} KiB registered and {:.1} KiB locked for each",
            card.completion_queues().len(),
            std::fs::read_dir("/proc/self/fd")?.count() - 1,
            regions as f64 / count as f64 / 1024.0,
            card.pinned_bytes() as f64 / count as f64 / 1024.0,
        );
        let one_busy = |serial| echo(&mut clients[0], serial as u64);
        phase(&fabric, "Round trip of one busy connection", ROUND_TRIPS, one_busy)?;
        let in_turn = |serial| echo(&mut clients[serial % count], serial as u64);
        phase(&fabric, "Round trip, all busy in turn", ROUND_TRIPS, in_turn)?;
        phase(&fabric, "Connect, round trip and close", CONNECTS, |_| Ok(connect()?.close()?))?;
    }
    // The model checks each destroy against all its objects, which would take long for so many.
    std::mem::forget((clients, reactor, fabric));
    Ok(())
}
