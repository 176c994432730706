//! The figures of a whole run that go on the page: for each comparison, those of one distance.

use ringway_benches::quantile;

use crate::measurement::{Group, Measurement, is_same_distance};

/// A group with fewer rounds than this is shown only if the comparison has no larger one.
const ENOUGH_ROUNDS: usize = 10;

pub(crate) struct Results<'a> {
    /// The median of the floor's round trips in all rounds of the run.
    pub(crate) usual_floor_ns: f64,
    groups: Vec<Group<'a>>,
}

impl<'a> Results<'a> {
    /// Takes each comparison's rounds at the run's usual distance, or else its largest group.
    pub(crate) fn new(measurements: &'a [Measurement]) -> Self {
        let rounds = measurements.iter().flat_map(|measurement| &measurement.rounds);
        let floors: Vec<_> = rounds.filter_map(|round| round.floor_ns).collect();
        let mut results = Self { usual_floor_ns: quantile(&floors, 0.5), groups: Vec::new() };
        for measurement in measurements {
            let groups = measurement.groups();
            let usual = groups.iter().position(|group| {
                results.is_usual(group) && group.figures(0).len() >= ENOUGH_ROUNDS
            });
            results.groups.extend(groups.into_iter().nth(usual.unwrap_or(0)));
        }
        results
    }

    pub(crate) fn is_usual(&self, group: &Group) -> bool {
        !group.comparison().has_distance()
            || is_same_distance(group.floor_ns(), self.usual_floor_ns)
    }

    pub(crate) fn get(&self, title: &str) -> Option<&Group<'a>> {
        self.groups.iter().find(|group| group.comparison().title == title)
    }
}
