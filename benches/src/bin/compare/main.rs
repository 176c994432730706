//! Ringway beside its peers. Run it through `scripts/compare`.
//!
//! `compare [--rdma IP] [--quick] [--plot FILE] [FILTER]` prints Markdown tables of the matches whose
//! title holds FILTER. `--quick` leaves out the peers that are programs of their own.

mod arena;
mod channels;
#[path = "../../../../cli/src/bench/floor.rs"]
mod floor;
#[cfg(with_iceoryx2)]
mod iceoryx;
mod matches;
mod outside;
mod plot;
mod report;
mod work;

use ringway_benches::Result;

fn main() -> Result {
    let (mut rdma, mut plot, mut quick, mut filter) = (None, None, false, String::new());
    let mut arguments = std::env::args().skip(1);
    while let Some(argument) = arguments.next() {
        match argument.as_str() {
            "--peer" => return arena::follow(),
            "--rdma" => rdma = arguments.next(),
            "--plot" => plot = arguments.next(),
            "--quick" => quick = true,
            flag if flag.starts_with('-') => return Err(format!("unknown option {flag}").into()),
            _ => filter = argument,
        }
    }
    let mut arena = arena::Arena::new()?;
    let mut results = Vec::new();
    for mut contest in rdma.as_deref().map_or_else(matches::on_one_host, matches::over_rdma) {
        if contest.title.contains(&filter) {
            contest
                .entries
                .retain(|entry| !(quick && matches!(entry.kind, channels::Kind::Outside(_))));
            eprintln!("{}", contest.title);
            results.push(arena.hold(contest)?);
        }
    }
    print!("{}", report::tables(&results));
    plot.map_or(Ok(()), |file| Ok(std::fs::write(file, plot::draw(&results))?))
}
