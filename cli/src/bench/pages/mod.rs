//! `ringway bench --only pages`: measures one-sided reads and writes of scattered pages.

mod arena_size;
mod measure;
mod pattern;
mod protocol;
mod report;
mod serve;

use std::io;

use ringway::rma::Endpoint;
use ringway::{Address, Connection};

use self::arena_size::ArenaSize;
use self::measure::PageClient;
pub(crate) use self::protocol::{offer_as_listener, peer_knows_pages};
use self::report::PageReport;
pub(crate) use self::serve::serve_client;
use super::options::Args;
use super::process::{self, ChildPeer};
use super::protocol::Hello;
use crate::access::Role;
use crate::exit::{Failure, Result, Status};
use crate::text::print_json;

/// The pages in one request, if the arena has that many: a long prompt's share of a KV cache.
const REQUEST_PAGES: usize = 1000;

/// Measures against the listener at `address`, or against an own peer that it starts there.
pub(crate) fn run(args: &Args, mut address: Address) -> Result {
    let hello = Hello::new(1, args.wait, None);
    let config = args.mode.apply(protocol::offer_as_client(hello.config()), &address)?;
    let config = args.access.apply(config, &address, Role::Client)?;
    // Dropping this, on return, kills the peer.
    let _peer;
    if args.address.is_none() {
        (_peer, address) = ChildPeer::start(&address, args, None)?;
    }
    let conn = hello.connect(&address, config)?;
    if !peer_knows_pages(conn.info()) {
        conn.close()?;
        let text = format!("{address} is an older release, which cannot serve --only pages");
        return Err(Failure::new(Status::NoConnection, text));
    }
    process::pin(args.cores.first().copied())?;
    let report = measure_all(args, conn)?;
    if args.json {
        print_json(&report.json())?;
    } else {
        report.write(&mut io::stdout())?;
    }
    Ok(())
}

fn measure_all(args: &Args, conn: Connection) -> Result<PageReport<'_>> {
    let info = conn.info().clone();
    let arena = ArenaSize::choose(args, &info)?;
    let endpoint = Endpoint::new(conn).map_err(ringway::Error::from)?;
    let mut client = PageClient::new(endpoint, arena.bytes, args)?;
    let reads = client.measure_reads()?;
    let writes = client.measure_writes()?;
    client.close()?;
    Ok(PageReport { args, info, arena, reads, writes })
}
