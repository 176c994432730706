//! `ringway bench`: measures a link against a peer process, and checks every byte on the way.

mod compare;
mod conns;
mod measure;
pub(crate) mod options;
mod pages;
pub(crate) mod payload;
mod plot;
mod process;
mod progress;
pub(crate) mod protocol;
pub(crate) mod report;
mod serve;

use std::fs::{self, File};
use std::io;

use ringway::{Address, Backend, Connection};
use ringway_cli::floor::Floor;

use self::conns::ConnSet;
use self::measure::{BenchClient, Row};
pub(crate) use self::options::Args;
use self::options::Table;
use self::payload::SendPath;
use self::process::ChildPeer;
use self::progress::Progress;
use self::protocol::{Hello, PeerTask, RoundSpec, offer_plain};
use self::report::{BenchReport, Tables};
use crate::access::Role;
use crate::exit::{Failure, Result, Status};
use crate::text::{bytes, print_json};

pub(crate) fn run(args: &Args) -> Result {
    if let Some(address) = &args.listen {
        return serve::run(address, args);
    }
    args.check_combination()?;
    let is_local = args.address.is_none();
    let mut address = match args.address.as_ref().or(args.local.as_ref()) {
        Some(address) => address.clone(),
        None => "shm://".parse()?,
    };
    process::check_cores(&args.cores, if is_local { 2 } else { 1 })?;
    if args.only == Some(Table::Pages) {
        return pages::run(args, address);
    }
    let hello = Hello::new(args.connections, args.wait, args.ring_size);
    let config = args.mode.apply(offer_plain(hello.config()), &address)?;
    let config = args.access.apply(config, &address, Role::Client)?;
    // Opening the plot now finds a bad path before the run. Appending keeps an old plot if the run fails.
    let open = |path: &_| File::options().append(true).create(true).open(path).map(drop);
    with_plot_path(args, open)?;

    let wants_floor = is_local && can_compare(args, &address);
    let mut floor = wants_floor.then(|| Floor::create(compare::LEN)).transpose()?;
    // Dropping this, on return, kills the peer.
    let _peer;
    if is_local {
        (_peer, address) = ChildPeer::start(&address, args, floor.as_ref())?;
    }
    let conns = (0..args.connections).map(|_| hello.connect(&address, config.clone()));
    let conns = conns.collect::<Result<_>>()?;
    process::pin(args.cores.first().copied())?;
    let report = measure_all(args, conns, floor.as_mut())?;

    // The plot is written first, so that it is not lost if standard output is closed.
    let plotted = with_plot_path(args, |path| fs::write(path, plot::svg(&report)));
    let printed =
        if args.json { print_json(&report.json()) } else { report.write(&mut io::stdout()) };
    plotted.and(printed.map_err(Failure::from))
}

/// Calls `write` with the path of `--plot`, if that was given.
fn with_plot_path(args: &Args, write: impl FnOnce(&std::path::Path) -> io::Result<()>) -> Result {
    let Some(path) = &args.plot else { return Ok(()) };
    write(path).map_err(|cause| {
        Failure::new(Status::Failed, format_args!("cannot write {}: {cause}", path.display()))
    })
}

/// Whether the run measures a round trip that is comparable with the bare slot ring's, and has a core
/// for each of that ring's two spinning ends.
fn can_compare(args: &Args, address: &Address) -> bool {
    address.backend() == Backend::Shm
        && args.sizes.contains(&compare::LEN)
        && args.connections == 1
        && args.rate.is_none()
        && args.only != Some(Table::Stream)
        && matches!(args.path, None | Some(SendPath::Reserve))
        && !matches!(args.cores[..], [own, peer] if own == peer)
        && std::thread::available_parallelism().is_ok_and(|cores| cores.get() > 1)
}

fn measure_all<'a>(
    args: &'a Args,
    conns: Vec<Connection>,
    floor: Option<&mut Floor>,
) -> Result<BenchReport<'a>> {
    let adds_plain = args.path.is_none();
    let rows = round_trip_sizes(args).len() + stream_sizes(args).len();
    let steps = if adds_plain { 2 * rows } else { rows } + usize::from(floor.is_some());
    let conns = ConnSet::new(conns, args.wait)?;
    let mut client = BenchClient { conns, progress: Progress::new(steps, args.duration) };

    // A batch of one is the same as a reserve.
    let path = args.path.filter(|path| *path != SendPath::Batch).unwrap_or(SendPath::Reserve);
    let round_trips = measure_round_trips(&mut client, args, path)?;
    let floor = floor.map(|floor| {
        client.progress.start("bare slot ring".into());
        compare::run(&mut client, floor, args.duration)
    });
    let floor = floor.transpose()?;
    let streams = measure_streams(&mut client, args, args.path.unwrap_or(SendPath::Batch))?;
    let tables = Tables { round_trips, streams };
    let mut plain = None;
    if adds_plain {
        plain = Some(Tables {
            round_trips: measure_round_trips(&mut client, args, SendPath::Plain)?,
            streams: measure_streams(&mut client, args, SendPath::Plain)?,
        });
    }

    let conns = client.conns.into_vec();
    let info = conns[0].info().clone();
    let ring_bytes = conns[0].stats().ring_bytes;
    let pool_bytes = conns.iter().map(|conn| conn.pool().stats().reserved_bytes).sum();
    // The first connection is closed last, since the peer drops all the others when that one ends.
    for conn in conns.into_iter().rev() {
        conn.close()?;
    }
    Ok(BenchReport { args, info, tables, plain, floor, ring_bytes, pool_bytes })
}

fn round_trip_sizes(args: &Args) -> &[usize] {
    if args.only == Some(Table::Stream) { &[] } else { &args.sizes }
}

fn stream_sizes(args: &Args) -> &[usize] {
    if args.only == Some(Table::RoundTrip) || args.rate.is_some() { &[] } else { &args.sizes }
}

fn measure_round_trips(client: &mut BenchClient, args: &Args, path: SendPath) -> Result<Vec<Row>> {
    let measure = |&len: &usize| {
        client.progress.start(format!("round trip, {}", bytes(len as u64)));
        let spec = RoundSpec { task: PeerTask::Echo, len, path };
        match args.rate {
            Some(rate) => client.measure_paced(spec, args.duration, rate),
            None => client.measure_round_trips(spec, args.duration),
        }
    };
    round_trip_sizes(args).iter().map(measure).collect()
}

fn measure_streams(client: &mut BenchClient, args: &Args, path: SendPath) -> Result<Vec<Row>> {
    let measure = |&len: &usize| {
        client.progress.start(format!("stream, {}", bytes(len as u64)));
        client.measure_stream(RoundSpec { task: PeerTask::Sink, len, path }, args.duration)
    };
    stream_sizes(args).iter().map(measure).collect()
}
