//! Compares Ringway with other transports. Run it through `scripts/compare`.
//!
//! `compare [--rdma IP] [--quick] [--plot FILE] [FILTER]` prints Markdown tables of the comparisons whose
//! title contains FILTER. `--quick` leaves out the external programs.

mod channels;
mod comparisons;
mod external;
#[cfg(with_iceoryx2)]
mod iceoryx;
mod plot;
mod report;
mod runner;
mod workload;

use ringway_benches::Result;

fn main() -> Result {
    let mut rdma = None;
    let mut plot = None;
    let mut is_quick = false;
    let mut filter = String::new();
    let mut arguments = std::env::args().skip(1);
    while let Some(argument) = arguments.next() {
        match argument.as_str() {
            "--peer" => return runner::run_peer_process(),
            "--rdma" => rdma = arguments.next(),
            "--plot" => plot = arguments.next(),
            "--quick" => is_quick = true,
            flag if flag.starts_with('-') => return Err(format!("unknown option {flag}").into()),
            _ => filter = argument,
        }
    }
    let mut runner = runner::Runner::new()?;
    let mut results = Vec::new();
    for mut comparison in comparisons::all(rdma.as_deref()) {
        if !comparison.title.contains(&filter) {
            continue;
        }
        if is_quick {
            comparison.entries.retain(|entry| !entry.is_external());
        }
        eprintln!("{}", comparison.title);
        results.push(runner.measure(comparison)?);
    }
    print!("{}", report::tables(&results));
    if let Some(file) = plot {
        std::fs::write(file, plot::draw(&results))?;
    }
    Ok(())
}
