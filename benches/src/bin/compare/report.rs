//! Every detail of one comparison, as a Markdown table.

use ringway_benches::quantile;

use crate::format::{digits, duration, figure, table};
use crate::measurement::{Group, Measurement};

pub(crate) fn details(measurement: &Measurement) -> String {
    let comparison = &measurement.comparison;
    let groups = measurement.groups();
    let mut rows = Vec::new();
    for (index, entry) in comparison.entries.iter().enumerate() {
        let name = match entry.variant {
            "" => entry.name.to_owned(),
            variant => format!("{}, {variant}", entry.name),
        };
        let mut of_entry: Vec<_> = groups.iter().filter_map(|group| cells(group, index)).collect();
        if of_entry.is_empty() {
            of_entry.push(vec!["absent, or too few rounds".into()]);
        }
        for cells in of_entry {
            rows.push([vec![name.clone()], cells].concat());
        }
    }
    let ratio = if comparison.workload.is_rate() {
        "First row's rate over this (quartiles)"
    } else {
        "First row's time over this (quartiles)"
    };
    let mut header = vec!["Entry", "Rounds", "Distance", "Median", ratio];
    if !measurement.samples[0].is_empty() {
        header.push("p50, p99, p99.9 of all rounds");
    }
    format!("### {}\n\n{}\n", comparison.title, table(&header, &rows))
}

/// The cells after the name of the entry at `index`, if it has enough rounds in the group.
fn cells(group: &Group, index: usize) -> Option<Vec<String>> {
    let Measurement { comparison, samples, .. } = group.measurement;
    let mut cells = vec![
        group.figures(index).len().to_string(),
        if comparison.has_distance() { duration(group.floor_ns()) } else { String::new() },
        figure(comparison, group.median(index)?),
        if index == 0 { String::new() } else { ratio(group, index) },
    ];
    if !samples[index].is_empty() {
        let tail = [0.5, 0.99, 0.999].map(|share| duration(quantile(&samples[index], share)));
        cells.push(tail.join(", "));
    }
    Some(cells)
}

fn ratio(group: &Group, index: usize) -> String {
    let mut ratios = group.ratios(0, index);
    if group.comparison().workload.is_rate() {
        ratios = ratios.into_iter().map(f64::recip).collect();
    }
    let [low, median, high] = [0.25, 0.5, 0.75].map(|share| digits(quantile(&ratios, share)));
    format!("{median} ({low}–{high})")
}
