//! Medians of per-round ratios, as Markdown tables.

use ringway_benches::quantile;

use crate::comparisons::Entry;
use crate::runner::{Measurement, Round};
use crate::workload::Workload;

/// A floor round trip under this many nanoseconds means that the two cores share a cache.
const NEAR_LIMIT_NS: f64 = 250.0;
/// A median of fewer rounds than this means nothing, and gets no row.
const MIN_ROUNDS: usize = 3;

impl Measurement {
    /// The rounds, grouped by the distance between the cores, with its name. The larger group is first.
    pub(crate) fn rounds_by_distance(&self) -> Vec<(&'static str, Vec<&Round>)> {
        let (near, far) = self.rounds.iter().partition(|round| round.floor_ns < NEAR_LIMIT_NS);
        let has_distance = !self.comparison.is_on_one_core && !self.comparison.is_emulated;
        let mut groups: Vec<(_, Vec<_>)> =
            vec![(if has_distance { "near" } else { "" }, near), ("far", far)];
        groups.sort_by_key(|(_, rounds)| std::cmp::Reverse(rounds.len()));
        groups
    }

    /// The entries with distinct names.
    pub(crate) fn distinct_entries(&self) -> Vec<&Entry> {
        let mut entries: Vec<_> = self.comparison.entries.iter().collect();
        entries.dedup_by_key(|entry| entry.name);
        entries
    }

    /// The best time in `round` among the entries with this name.
    fn time(&self, round: &Round, name: &str) -> f64 {
        let named = self
            .comparison
            .entries
            .iter()
            .zip(&round.times)
            .filter(|(entry, _)| entry.name == name);
        named.map(|(_, &time)| time).fold(f64::NAN, f64::min)
    }

    pub(crate) fn median(&self, rounds: &[&Round], name: &str) -> f64 {
        let times = rounds.iter().map(|round| self.time(round, name));
        quantile(&Vec::from_iter(times.filter(|time| time.is_finite())), 0.5)
    }

    fn figure(&self, nanoseconds: f64) -> String {
        match (self.comparison.workload, self.comparison.entries[0].len) {
            (Workload::RoundTrip, _) => duration(nanoseconds),
            (Workload::Stream, ..=256) => format!("{} M/s", digits(1e3 / nanoseconds)),
            (Workload::Stream, len) => format!("{} GB/s", digits(len as f64 / nanoseconds)),
        }
    }

    fn row(&self, distance: &str, rounds: &[&Round], peer: &Entry) -> Option<String> {
        let is_stream = self.comparison.workload == Workload::Stream;
        let rounds: Vec<_> = rounds
            .iter()
            .copied()
            .filter(|round| self.time(round, peer.name).is_finite())
            .collect();
        let ratio = |round: &&Round| {
            (round.times[0] / self.time(round, peer.name)).powi(if is_stream { -1 } else { 1 })
        };
        let ratios: Vec<_> = rounds.iter().map(ratio).collect();
        let [low, median, high] = [0.25, 0.5, 0.75].map(|share| quantile(&ratios, share));
        let target = peer.target.map_or(String::new(), |target| {
            let (sign, met) =
                if is_stream { ("≥", median >= target) } else { ("≤", median <= target) };
            format!("{sign} {target}{}", if met { "" } else { " **missed**" })
        });
        let [ours, theirs] =
            ["Ringway", peer.name].map(|name| self.figure(self.median(&rounds, name)));
        let [low, median, high] = [low, median, high].map(digits);
        let title = &self.comparison.title;
        let name = peer.name;
        let count = rounds.len();
        let row = format!(
            "| {title} | {name} | {count} {distance} | {ours} | {theirs} | {median} ({low}–{high}) | {target} |\n"
        );
        (count >= MIN_ROUNDS).then_some(row)
    }
}

/// Three significant digits, or two below 1.
pub(crate) fn digits(value: f64) -> String {
    let decimals = if value < 1.0 { 1.0 } else { 2.0 } - value.log10().floor();
    format!("{value:.*}", decimals.clamp(0.0, 6.0) as usize)
}

pub(crate) fn duration(nanoseconds: f64) -> String {
    match nanoseconds {
        ..1e3 => format!("{} ns", digits(nanoseconds)),
        ..1e6 => format!("{} µs", digits(nanoseconds / 1e3)),
        _ => format!("{} ms", digits(nanoseconds / 1e6)),
    }
}

pub(crate) fn tables(measurements: &[Measurement]) -> String {
    let mut ratios = String::from(
        "| Work | Peer | Rounds | Ringway | Peer's | Ratio (quartiles) | Target |\n|---|---|---|---|---|---|---|\n",
    );
    let mut tails = String::from(
        "\n| Round trips, all rounds | Of | p50 | p99 | p99.9 |\n|---|---|---|---|---|\n",
    );
    for measurement in measurements {
        let title = &measurement.comparison.title;
        for peer in measurement.distinct_entries().into_iter().skip(1) {
            let rows: String = measurement
                .rounds_by_distance()
                .iter()
                .filter_map(|(distance, rounds)| measurement.row(distance, rounds, peer))
                .collect();
            if rows.is_empty() {
                ratios +=
                    &format!("| {title} | {} | absent, or gave no figure | | | | |\n", peer.name);
            } else {
                ratios += &rows;
            }
        }
        for (entry, samples) in measurement.comparison.entries.iter().zip(&measurement.samples) {
            if samples.is_empty() {
                continue;
            }
            let [p50, p99, p999] =
                [0.5, 0.99, 0.999].map(|share| duration(quantile(samples, share)));
            tails += &format!("| {title} | {} | {p50} | {p99} | {p999} |\n", entry.name);
        }
    }
    ratios + &tails
}
