//! `ringway doctor`: checks the set-up, and gives each finding the command that fixes it.
//!
//! It sends nothing to the address and changes nothing. A finding fails only if it rules out what
//! was asked about, and the command fails exactly if a finding does.

mod limits;
mod rdma;
mod report;
mod sockets;

use std::io;

use ringway::{Address, Backend};

use self::report::Report;
use crate::exit::{Failure, Result, Status};
use crate::text;

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// An address to connect to or listen on, such as rdma://192.0.2.1:7471. The command fails if
    /// this machine cannot use it
    address: Option<Address>,

    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(args: &Args) -> Result {
    let report = match &args.address {
        Some(address) => check_address(address),
        None => check_machine(),
    };
    let printed = match args.json {
        true => text::print_json(&report.to_json()),
        false => report.print(&mut io::stdout().lock()),
    };
    // The verdict comes first, since a closed pipe must not turn it into a success.
    if report.has_failed() {
        return Err(Failure::silent(Status::Unavailable));
    }
    Ok(printed?)
}

fn check_address(address: &Address) -> Report {
    let mut report = Report::default();
    match address.backend() {
        Backend::Rdma => rdma::check(&mut report, Some(address)),
        Backend::Tcp => sockets::tcp(&mut report, address),
        _ => sockets::shm(&mut report, Some(address)),
    }
    limits::descriptors(&mut report);
    let verdict = match (report.has_failed(), address.backend()) {
        (true, _) => format!("{address} cannot work until the failures above are fixed."),
        (false, Backend::Shm) => format!("This machine is ready for {address}."),
        (false, _) => {
            format!("This machine is ready for {address}. `ringway ping` checks the far end.")
        }
    };
    report.conclude(verdict)
}

/// With no address nothing was asked for, so nothing fails.
fn check_machine() -> Report {
    let [mut report, mut shm, mut all]: [Report; 3] = Default::default();
    rdma::check(&mut report, None);
    sockets::shm(&mut shm, None);
    limits::descriptors(&mut all);
    let backends =
        [("shm://", shm.has_failed()), ("tcp://", false), ("rdma://", report.has_failed())]
            .map(|(name, failed)| (name, !failed && !all.has_failed()));
    report.append(shm);
    report.append(all);
    report.soften();
    let names = |ready| {
        backends.iter().filter(|b| b.1 == ready).map(|b| b.0).collect::<Vec<_>>().join(", ")
    };
    report.conclude(match names(false) {
        missing if missing.is_empty() => format!("Ready here: {}.", names(true)),
        _ if names(true).is_empty() => "Nothing is ready until the fixes above.".into(),
        missing => format!("Ready here: {}. Not until the fixes above: {missing}.", names(true)),
    })
}
