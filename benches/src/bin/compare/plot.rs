//! Draws the headline comparisons as bars, in SVG.

use crate::format::figure;
use crate::measurement::Group;
use crate::paths::Path;
use crate::results::Results;
use crate::workload::Workload;

/// A panel's heading, and its comparison's title.
type Panel = (&'static str, &'static str);

const SHM_PANELS: [Panel; 3] = [
    ("Shared memory, 64 B round trip", "shm, plain 64 B round trip"),
    ("Shared memory, 64 B stream", "shm, plain 64 B stream"),
    ("Shared memory, 1 MiB stream", "shm, in-place 1 MiB stream"),
];
const TCP_PANELS: [Panel; 3] = [
    ("Loopback TCP, 64 B round trip", "TCP, plain 64 B round trip"),
    ("Loopback TCP, 64 B stream", "TCP, plain 64 B stream"),
    ("Loopback TCP, 1 MiB stream", "TCP, plain 1 MiB stream"),
];

// In pixels.
const WIDTH: usize = 700;
const ROW_HEIGHT: usize = 22;
const BAR_LEFT: f64 = 170.0;
const LONGEST_BAR: f64 = 420.0;

/// Each plot, after the name of its file. It is `None` unless all its comparisons have been run.
pub(crate) fn all(results: &Results) -> [(&'static str, Option<String>); 2] {
    [
        ("performance.svg", draw(results, &SHM_PANELS)),
        ("performance-tcp.svg", draw(results, &TCP_PANELS)),
    ]
}

struct Bar {
    name: &'static str,
    colour: &'static str,
    median: f64,
}

/// The plain path first, then Ringway's other paths, and then the peers from best to worst.
fn bars(group: &Group) -> Vec<Bar> {
    let mut plain = Vec::new();
    let mut other_paths = Vec::new();
    let mut peers = Vec::new();
    for (index, entry) in group.comparison().entries.iter().enumerate() {
        let best = group.named(entry.name).filter(|(best, _)| *best == index);
        let Some((_, median)) = best else { continue };
        if entry.name == Path::Plain.name() {
            plain.push(Bar { name: "Ringway, plain", colour: "#1f6feb", median });
        } else if entry.is_ringway() {
            other_paths.push(Bar { name: entry.name, colour: "#8ab8f8", median });
        } else {
            peers.push(Bar { name: entry.name, colour: "#9aa4af", median });
        }
    }
    peers.sort_by(|a, b| a.median.total_cmp(&b.median));
    plain.into_iter().chain(other_paths).chain(peers).collect()
}

fn draw(results: &Results, panels: &[Panel]) -> Option<String> {
    let mut body = String::new();
    let mut y = 0;
    for (heading, title) in panels {
        let group = results.get(title)?;
        let is_stream = group.comparison().workload == Workload::Stream;
        let length = |bar: &Bar| if is_stream { bar.median.recip() } else { bar.median };
        let bars = bars(group);
        let longest = bars.iter().map(length).fold(0.0, f64::max);
        let better = if is_stream { "longer" } else { "shorter" };
        y += ROW_HEIGHT + 8;
        body += &format!(
            "<text x='12' y='{y}'><tspan font-weight='bold'>{heading}</tspan> ({better} is better)</text>\n"
        );
        for bar in &bars {
            y += ROW_HEIGHT;
            let Bar { name, colour, median } = bar;
            let width = (LONGEST_BAR * length(bar) / longest).max(1.0);
            let label = figure(group.comparison(), *median);
            body += &format!(
                "<text x='{}' y='{y}' text-anchor='end'>{name}</text>\
                 <rect x='{BAR_LEFT}' y='{}' width='{width:.0}' height='16' fill='{colour}'/>\
                 <text x='{:.0}' y='{y}'>{label}</text>\n",
                BAR_LEFT - 8.0,
                y - 13,
                BAR_LEFT + width + 6.0
            );
        }
    }
    Some(format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='{WIDTH}' height='{}' font-family='sans-serif' font-size='13'>\n\
         <rect width='100%' height='100%' fill='white'/>\n{body}</svg>\n",
        y + ROW_HEIGHT
    ))
}
