//! Medians of per-round ratios, as Markdown tables.

use ringway_benches::quantile;

use crate::arena::{Outcome, Round};
use crate::matches::Entry;
use crate::work::Work;

/// A floor round trip under this many nanoseconds means that the two cores share a cache.
const NEAR: f64 = 250.0;
/// Fewer rounds than this say nothing.
const FEWEST: usize = 3;

impl Outcome {
    /// The rounds at the commoner distance first, then those at the other, each with its name.
    pub(crate) fn groups(&self) -> Vec<(&'static str, Vec<&Round>)> {
        let (near, far) = self.rounds.iter().partition(|round| round.floor < NEAR);
        let apart = !self.contest.one_core && !self.contest.emulated;
        let mut groups: Vec<(_, Vec<_>)> =
            vec![(if apart { "near" } else { "" }, near), ("far", far)];
        groups.sort_by_key(|(_, rounds)| std::cmp::Reverse(rounds.len()));
        groups
    }

    /// The entries with distinct names.
    pub(crate) fn names(&self) -> Vec<&Entry> {
        let mut entries: Vec<_> = self.contest.entries.iter().collect();
        entries.dedup_by_key(|entry| entry.name);
        entries
    }

    /// The best time in `round` among the entries with this name.
    fn time(&self, round: &Round, name: &str) -> f64 {
        let named =
            self.contest.entries.iter().zip(&round.times).filter(|(entry, _)| entry.name == name);
        named.map(|(_, &time)| time).fold(f64::NAN, f64::min)
    }

    pub(crate) fn median(&self, rounds: &[&Round], name: &str) -> f64 {
        let times = rounds.iter().map(|round| self.time(round, name));
        quantile(&Vec::from_iter(times.filter(|time| time.is_finite())), 0.5)
    }

    fn figure(&self, nanoseconds: f64) -> String {
        match (self.contest.work, self.contest.entries[0].len) {
            (Work::RoundTrip, _) => duration(nanoseconds),
            (Work::Stream, ..=256) => format!("{} M/s", digits(1e3 / nanoseconds)),
            (Work::Stream, len) => format!("{} GB/s", digits(len as f64 / nanoseconds)),
        }
    }

    fn row(&self, distance: &str, rounds: &[&Round], peer: &Entry) -> Option<String> {
        let streams = self.contest.work == Work::Stream;
        let rounds: Vec<_> = rounds
            .iter()
            .copied()
            .filter(|round| self.time(round, peer.name).is_finite())
            .collect();
        let ratio = |round: &&Round| {
            (round.times[0] / self.time(round, peer.name)).powi(if streams { -1 } else { 1 })
        };
        let ratios: Vec<_> = rounds.iter().map(ratio).collect();
        let [low, median, high] = [0.25, 0.5, 0.75].map(|share| quantile(&ratios, share));
        let target = peer.target.map_or(String::new(), |target| {
            let (sign, met) =
                if streams { ("≥", median >= target) } else { ("≤", median <= target) };
            format!("{sign} {target}{}", if met { "" } else { " **missed**" })
        });
        let [ours, theirs] =
            ["Ringway", peer.name].map(|name| self.figure(self.median(&rounds, name)));
        let [low, median, high] = [low, median, high].map(digits);
        let (title, name, count) = (&self.contest.title, peer.name, rounds.len());
        let row = format!(
            "| {title} | {name} | {count} {distance} | {ours} | {theirs} | {median} ({low}–{high}) | {target} |\n"
        );
        (count >= FEWEST).then_some(row)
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

pub(crate) fn tables(outcomes: &[Outcome]) -> String {
    let mut ratios = String::from(
        "| Work | Peer | Rounds | Ringway | Peer's | Ratio (quartiles) | Target |\n|---|---|---|---|---|---|---|\n",
    );
    let mut tails = String::from(
        "\n| Round trips, all rounds | Of | p50 | p99 | p99.9 |\n|---|---|---|---|---|\n",
    );
    for outcome in outcomes {
        let title = &outcome.contest.title;
        for peer in outcome.names().into_iter().skip(1) {
            let rows: String = outcome
                .groups()
                .iter()
                .filter_map(|(distance, rounds)| outcome.row(distance, rounds, peer))
                .collect();
            ratios += &if rows.is_empty() {
                format!("| {title} | {} | absent, or gave no figure | | | | |\n", peer.name)
            } else {
                rows
            };
        }
        for (entry, samples) in outcome
            .contest
            .entries
            .iter()
            .zip(&outcome.samples)
            .filter(|(_, samples)| !samples.is_empty())
        {
            let [p50, p99, p999] =
                [0.5, 0.99, 0.999].map(|share| duration(quantile(samples, share)));
            tails += &format!("| {title} | {} | {p50} | {p99} | {p999} |\n", entry.name);
        }
    }
    ratios + &tails
}
