//! The figures of one comparison, grouped by the distance between the cores.

use ringway_benches::quantile;

use crate::comparisons::{Comparison, Entry};

/// Two of the floor's round trips at one distance may differ by this factor.
const MAX_DRIFT: f64 = 1.5;
/// A median of fewer rounds than this means nothing.
const MIN_ROUNDS: usize = 3;

/// Whether these two round trips of the floor ran at the same distance between the cores.
pub(crate) fn is_same_distance(a_ns: f64, b_ns: f64) -> bool {
    a_ns.max(b_ns) <= a_ns.min(b_ns) * MAX_DRIFT
}

pub(crate) struct Round {
    /// The floor's 64 B round trip: the mean of the probes before and after the round.
    pub(crate) floor_ns: Option<f64>,
    /// For each entry; less is better. NaN for an entry that is absent or skipped this round.
    pub(crate) figures: Vec<f64>,
}

pub(crate) struct Measurement {
    pub(crate) comparison: Comparison,
    pub(crate) rounds: Vec<Round>,
    /// The nanoseconds of single round trips or bursts, for each entry.
    pub(crate) samples: Vec<Vec<f64>>,
}

/// The rounds of a comparison that ran at one distance.
pub(crate) struct Group<'a> {
    pub(crate) measurement: &'a Measurement,
    rounds: Vec<&'a Round>,
}

impl Measurement {
    /// The groups, largest first. Rounds are grouped around the median of the floor's round trips, and
    /// the rest likewise, since no fixed limit between near and far suits every processor.
    pub(crate) fn groups(&self) -> Vec<Group<'_>> {
        let mut groups = Vec::new();
        let mut rest = Group { measurement: self, rounds: self.rounds.iter().collect() };
        while !rest.rounds.is_empty() {
            let middle = rest.floor_ns();
            let is_close =
                |round: &&Round| round.floor_ns.is_none_or(|ns| is_same_distance(ns, middle));
            let (rounds, others) = rest.rounds.into_iter().partition(is_close);
            groups.push(Group { measurement: self, rounds });
            rest.rounds = others;
        }
        groups.sort_by_key(|group| std::cmp::Reverse(group.rounds.len()));
        groups
    }
}

impl Group<'_> {
    pub(crate) fn comparison(&self) -> &Comparison {
        &self.measurement.comparison
    }

    /// The median of the floor's round trips, or NaN if the distance was not measured.
    pub(crate) fn floor_ns(&self) -> f64 {
        quantile(&Vec::from_iter(self.rounds.iter().filter_map(|round| round.floor_ns)), 0.5)
    }

    /// The figures that the entry at `index` gave.
    pub(crate) fn figures(&self, index: usize) -> Vec<f64> {
        let figures = self.rounds.iter().map(|round| round.figures[index]);
        figures.filter(|figure| figure.is_finite()).collect()
    }

    pub(crate) fn median(&self, index: usize) -> Option<f64> {
        let figures = self.figures(index);
        (figures.len() >= MIN_ROUNDS).then(|| quantile(&figures, 0.5))
    }

    /// The figure of the entry at `over` divided by that at `under`, in each round that has both.
    pub(crate) fn ratios(&self, over: usize, under: usize) -> Vec<f64> {
        let ratios = self.rounds.iter().map(|round| round.figures[over] / round.figures[under]);
        ratios.filter(|ratio| ratio.is_finite()).collect()
    }

    /// The index and the median of the best entry among those that `is_wanted` picks.
    pub(crate) fn best(&self, is_wanted: impl Fn(&Entry) -> bool) -> Option<(usize, f64)> {
        let entries = self.comparison().entries.iter().enumerate();
        entries
            .filter(|(_, entry)| is_wanted(entry))
            .filter_map(|(index, _)| Some((index, self.median(index)?)))
            .min_by(|(_, a), (_, b)| a.total_cmp(b))
    }

    /// The index and the median of the best entry with this name.
    pub(crate) fn named(&self, name: &str) -> Option<(usize, f64)> {
        self.best(|entry| entry.name == name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn group_sizes(floors: &[f64]) -> Vec<usize> {
        let rounds = floors.iter().map(|&ns| Round { floor_ns: Some(ns), figures: Vec::new() });
        let comparison = crate::comparisons::all(None).remove(0);
        let measurement = Measurement { comparison, rounds: rounds.collect(), samples: Vec::new() };
        measurement.groups().iter().map(|group| group.rounds.len()).collect()
    }

    #[test]
    fn rounds_are_split_only_where_the_distance_differs() {
        assert_eq!(group_sizes(&[240.0, 310.0, 250.0, 260.0]), [4]);
        assert_eq!(group_sizes(&[150.0, 420.0, 160.0, 400.0, 410.0]), [3, 2]);
    }
}
