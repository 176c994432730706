//! Compares Ringway with other transports. `scripts/compare` builds it with all of them.
//!
//! `compare [--rdma IP [--delayed-source IP]] [--quick] [--list] [--page FILE] [FILTER...]` prints every
//! detail of the comparisons whose title contains a FILTER. `--quick` leaves out the external programs, and
//! `--list` prints only the titles. `--page` also rewrites the tables and plots that these comparisons fill.
//! `--delayed-source` names a second device, whose link to the first has a long delay.

mod channels;
mod comparisons;
mod external;
mod format;
#[cfg(with_iceoryx2)]
mod iceoryx;
mod measurement;
mod one_sided;
mod page;
mod paths;
mod peer;
mod placement;
mod plot;
mod report;
mod results;
mod runner;
mod tables;
mod tls;
mod turn;
mod workload;
#[cfg(with_zeromq)]
mod zeromq;

use std::net::IpAddr;
use std::path::PathBuf;

use ringway_benches::Result;

#[derive(Default)]
struct Options {
    is_peer: bool,
    is_quick: bool,
    lists_titles: bool,
    rdma: Option<String>,
    delayed_source: Option<IpAddr>,
    page: Option<PathBuf>,
    filters: Vec<String>,
}

impl Options {
    fn parse() -> Result<Self> {
        let mut options = Self::default();
        let mut arguments = std::env::args().skip(1);
        while let Some(argument) = arguments.next() {
            let mut value = || arguments.next().ok_or(format!("{argument} needs a value"));
            match argument.as_str() {
                "--peer" => options.is_peer = true,
                "--quick" => options.is_quick = true,
                "--list" => options.lists_titles = true,
                "--rdma" => options.rdma = Some(value()?),
                "--delayed-source" => options.delayed_source = Some(value()?.parse()?),
                "--page" => options.page = Some(value()?.into()),
                flag if flag.starts_with('-') => {
                    return Err(format!("unknown option {flag}").into());
                }
                _ => options.filters.push(argument),
            }
        }
        Ok(options)
    }

    fn selects(&self, title: &str) -> bool {
        self.filters.is_empty() || self.filters.iter().any(|filter| title.contains(filter))
    }
}

fn main() -> Result {
    let options = Options::parse()?;
    let mut comparisons = comparisons::all(options.rdma.as_deref());
    if let Some(source) = options.delayed_source {
        let host = options.rdma.as_deref().ok_or("--delayed-source needs --rdma")?;
        comparisons.push(comparisons::one_sided::with_delay(host, source));
    }
    comparisons.retain(|comparison| options.selects(&comparison.title));
    if comparisons.is_empty() {
        return Err("no title matches; --list prints them".into());
    }
    if options.is_quick {
        for comparison in &mut comparisons {
            comparison.entries.retain(|entry| !entry.is_external() && !entry.is_python());
        }
    }
    if options.is_peer {
        return peer::serve(&comparisons);
    }
    if options.lists_titles {
        for comparison in &comparisons {
            println!("{}", comparison.title);
        }
        return Ok(());
    }
    let mut runner = runner::Runner::new()?;
    let mut measurements = Vec::new();
    for comparison in comparisons {
        let measurement = runner.measure(comparison)?;
        print!("{}", report::details(&measurement));
        measurements.push(measurement);
    }
    if let Some(page) = &options.page {
        page::rewrite(page, &results::Results::new(&measurements))?;
    }
    Ok(())
}
