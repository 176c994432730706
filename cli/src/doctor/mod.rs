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

use self::report::DoctorReport;
use crate::access::is_auto;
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
    let printed = if args.json {
        text::print_json(&report.to_json())
    } else {
        report.print(&mut io::stdout().lock())
    };
    // This is checked before `printed`, since a closed pipe counts as success and must not hide a failure.
    if report.has_failed() {
        return Err(Failure::silent(Status::Unavailable));
    }
    Ok(printed?)
}

fn check_address(address: &Address) -> DoctorReport {
    let mut report = DoctorReport::default();
    match address.backend() {
        Backend::Rdma => rdma::check(&mut report, Some(address)),
        Backend::Tcp => sockets::check_tcp(&mut report, address),
        _ => sockets::check_shm(&mut report, Some(address)),
    }
    if is_auto(address) {
        // Without these the address still works, over TCP.
        let mut better = DoctorReport::default();
        sockets::check_shm(&mut better, None);
        rdma::check(&mut better, None);
        better.downgrade_failures();
        report.append(better);
    }
    limits::check_file_descriptors(&mut report);
    let summary = match (report.has_failed(), address.backend()) {
        (true, _) => format!("{address} cannot work until the failures above are fixed."),
        (false, Backend::Shm) => format!("This machine is ready for {address}."),
        (false, _) => {
            format!("This machine is ready for {address}. `ringway ping` checks the far end.")
        }
    };
    report.with_summary(summary)
}

/// Checks every back end. No address was asked about, so no finding is a failure.
fn check_machine() -> DoctorReport {
    let mut rdma = DoctorReport::default();
    rdma::check(&mut rdma, None);
    let mut shm = DoctorReport::default();
    sockets::check_shm(&mut shm, None);
    let mut common = DoctorReport::default();
    limits::check_file_descriptors(&mut common);

    let mut ready = Vec::new();
    let mut missing = Vec::new();
    for (scheme, has_failed) in
        [("shm://", shm.has_failed()), ("tcp://", false), ("rdma://", rdma.has_failed())]
    {
        if has_failed || common.has_failed() {
            missing.push(scheme);
        } else {
            ready.push(scheme);
        }
    }
    let ready = ready.join(", ");
    let missing = missing.join(", ");
    let summary = if missing.is_empty() {
        format!("Ready here: {ready}.")
    } else if ready.is_empty() {
        "Nothing is ready until the fixes above.".into()
    } else {
        format!("Ready here: {ready}. Not until the fixes above: {missing}.")
    };

    let mut report = rdma;
    report.append(shm);
    report.append(common);
    report.downgrade_failures();
    report.with_summary(summary)
}
