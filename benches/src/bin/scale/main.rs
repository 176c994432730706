//! What event loops and many connections cost.
//!
//! `cargo run --release -p ringway-benches --bin scale -- [loops|idle|rate|pool|growth|capacity|model] [ADDRESS]`
//!
//! This process is the client on one core, and each server is a process on another. The distance
//! between two cores can change within seconds, so the variants that are compared take short turns,
//! and each ratio is the median of the ratios within a round.

mod capacity;
mod growth;
mod harness;
mod loops;
mod many;
mod model;
mod pool;
mod servers;

use ringway_benches::{Result, pin, two_cores};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::servers::Setup;

type Part = fn(&Setup) -> Result;

const PARTS: [(&str, Part); 7] = [
    ("loops", loops::run),
    ("idle", many::run_idle),
    ("rate", many::run_busy),
    ("pool", pool::run),
    ("growth", growth::run),
    ("capacity", capacity::run),
    // Last, since the model replaces the real libraries for the rest of the process.
    ("model", model::run),
];

fn main() -> Result {
    let limit = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: limit, maximum: limit })?;
    let args: Vec<_> = std::env::args().skip(1).collect();
    if let [flag, kind, address, core] = &args[..]
        && flag == "--serve"
    {
        return servers::serve(kind, address, core.parse()?);
    }
    let (addresses, chosen): (Vec<_>, Vec<_>) = args.iter().partition(|arg| arg.contains("://"));
    if let Some(unknown) = chosen.iter().find(|arg| PARTS.iter().all(|(name, _)| name != *arg)) {
        let names = PARTS.map(|(name, _)| name).join(", ");
        return Err(format!("no part is called {unknown}; there are {names}").into());
    }
    let [client_core, server_core] = two_cores()?;
    let address = addresses.first().map_or("shm://", |address| address).into();
    let setup = Setup { address, client_core, server_core };
    pin(client_core)?;
    for (name, part) in PARTS {
        let is_default = name != "model" || !setup.is_rdma();
        if (chosen.is_empty() && is_default) || chosen.iter().any(|arg| *arg == name) {
            part(&setup)?;
        }
    }
    Ok(())
}
