//! `ringway bench`: measures a link against a peer process, and checks every byte on the way.

mod compare;
mod floor;
mod links;
mod measure;
pub(crate) mod options;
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

use self::floor::Floor;
use self::links::Links;
use self::measure::Client;
pub(crate) use self::options::Args;
use self::options::Table;
use self::payload::Path;
use self::process::OwnPeer;
use self::progress::Progress;
use self::protocol::{Hello, Order, Task};
use self::report::Report;
use crate::exit::{Failure, Result, Status};
use crate::text::{bytes, print_json};

pub(crate) fn run(args: &Args) -> Result {
    if let Some(address) = &args.listen {
        return serve::run(address, args);
    }
    let is_local = args.address.is_none();
    let address = args.address.clone().or(args.local.clone());
    let mut address = address.map_or_else(|| "shm://".parse(), Ok)?;
    process::check_cores(&args.cores, if is_local { 2 } else { 1 })?;
    let hello = Hello::new(args.connections, args.wait, args.ring_size);
    let config = args.mode.apply(hello.config(), &address)?;
    // A bad path is found before the run, and an old plot outlasts a run that fails.
    let open = |path: &_| File::options().append(true).create(true).open(path).map(drop);
    with_plot(args, open)?;

    let wants_floor = is_local && can_compare(args, &address);
    let mut floor = wants_floor.then(|| Floor::create(compare::LEN)).transpose()?;
    let _peer;
    if is_local {
        (_peer, address) = OwnPeer::start(&address, args.cores.get(1).copied(), floor.as_ref())?;
    }
    let conns = (0..args.connections).map(|_| hello.connect(&address, config.clone()));
    let conns = conns.collect::<Result<_>>()?;
    process::pin(args.cores.first().copied())?;
    let report = measure_all(args, conns, floor.as_mut())?;

    // First, so that a closed standard output does not cost the plot.
    let plotted = with_plot(args, |path| fs::write(path, plot::svg(&report)));
    let printed =
        if args.json { print_json(&report.json()) } else { report.write(&mut io::stdout()) };
    plotted.and(printed.map_err(Failure::from))
}

fn with_plot(args: &Args, write: impl FnOnce(&std::path::Path) -> io::Result<()>) -> Result {
    let Some(path) = &args.plot else { return Ok(()) };
    write(path).map_err(|cause| {
        Failure::new(Status::Failed, format_args!("cannot write {}: {cause}", path.display()))
    })
}

/// Whether the run has a row like the bare slot ring's, and a core for each of its spinning ends.
fn can_compare(args: &Args, address: &Address) -> bool {
    address.backend() == Backend::Shm
        && args.sizes.contains(&compare::LEN)
        && (args.connections, args.rate) == (1, None)
        && args.only != Some(Table::Stream)
        && matches!(args.path, None | Some(Path::Reserve))
        && !matches!(args.cores[..], [own, peer] if own == peer)
        && std::thread::available_parallelism().is_ok_and(|cores| cores.get() > 1)
}

fn measure_all<'a>(
    args: &'a Args,
    conns: Vec<Connection>,
    floor: Option<&mut Floor>,
) -> Result<Report<'a>> {
    let sizes = |wanted| if wanted { &args.sizes[..] } else { &[] };
    let trip_sizes = sizes(args.only != Some(Table::Stream));
    let stream_sizes = sizes(args.only != Some(Table::RoundTrip) && args.rate.is_none());
    let steps = trip_sizes.len() + stream_sizes.len() + usize::from(floor.is_some());
    let links = Links::new(conns, args.wait)?;
    let mut client = Client { links, progress: Progress::new(steps, args.duration) };

    let mut round_trips = Vec::new();
    for &len in trip_sizes {
        client.progress.start(format!("round trip, {}", bytes(len as u64)));
        // A batch of one is a plain reserve.
        let path = args.path.filter(|path| *path != Path::Batch).unwrap_or(Path::Reserve);
        let order = Order { task: Task::Echo, len, path };
        round_trips.push(match args.rate {
            Some(rate) => client.paced(order, args.duration, rate)?,
            None => client.round_trips(order, args.duration)?,
        });
    }
    let floor = floor.map(|floor| {
        client.progress.start("bare slot ring".into());
        compare::run(&mut client, floor, args.duration)
    });
    let (floor, mut streams) = (floor.transpose()?, Vec::new());
    for &len in stream_sizes {
        client.progress.start(format!("stream, {}", bytes(len as u64)));
        let order = Order { task: Task::Sink, len, path: args.path.unwrap_or(Path::Batch) };
        streams.push(client.stream(order, args.duration)?);
    }

    let conns = client.links.into_vec();
    let (info, ring_bytes) = (conns[0].info().clone(), conns[0].stats().ring_bytes);
    let pool_bytes = conns.iter().map(|conn| conn.pool().stats().reserved_bytes).sum();
    // The first goes last, since the peer lets go of all when it ends.
    conns.into_iter().rev().try_for_each(Connection::close)?;
    Ok(Report { args, info, round_trips, streams, floor, ring_bytes, pool_bytes })
}
