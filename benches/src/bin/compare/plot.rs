//! Draws the headline comparisons as bars, in SVG.

use crate::report::{digits, duration};
use crate::runner::Measurement;
use crate::workload::Workload;

const SHOWN: [&str; 3] =
    ["shm, 64 B round trip", "shm, 64 B stream, one send each", "shm, 1 MiB stream"];
/// Sockets are so much slower that their bars would hide the rest.
const PEERS: [&str; 4] = ["Ringway", "floor", "UCX", "iceoryx2"];
const ROW_HEIGHT: usize = 22;
const LONGEST_BAR: f64 = 440.0;

pub(crate) fn draw(measurements: &[Measurement]) -> String {
    let mut body = String::new();
    let mut y = 0;
    for measurement in measurements
        .iter()
        .filter(|measurement| SHOWN.contains(&measurement.comparison.title.as_str()))
    {
        let (distance, rounds) = measurement.rounds_by_distance().swap_remove(0);
        let len = measurement.comparison.entries[0].len;
        let bar = |name| {
            let time = measurement.median(&rounds, name);
            let (value, label) = match measurement.comparison.workload {
                Workload::RoundTrip => (time, duration(time)),
                Workload::Stream if len == 64 => (1.0 / time, digits(1e3 / time) + " million/s"),
                Workload::Stream => (1.0 / time, digits(len as f64 / time) + " GB/s"),
            };
            time.is_finite().then_some((name, value, label))
        };
        let bars: Vec<_> = PEERS.into_iter().filter_map(bar).collect();
        let most = bars.iter().map(|(_, value, _)| *value).fold(0.0, f64::max);
        let better = if measurement.comparison.workload == Workload::RoundTrip {
            "shorter"
        } else {
            "longer"
        };
        y += ROW_HEIGHT + 8;
        let title = &measurement.comparison.title;
        body += &format!(
            "<text x='12' y='{y}'><tspan font-weight='bold'>{title}</tspan> ({distance} cores; {better} is better)</text>\n"
        );
        for (name, value, label) in bars {
            y += ROW_HEIGHT;
            let width = LONGEST_BAR * value / most;
            let colour = if name == "Ringway" { "#1f6feb" } else { "#9aa4af" };
            body += &format!(
                "<text x='84' y='{y}' text-anchor='end'>{name}</text>\
                 <rect x='92' y='{}' width='{width:.0}' height='16' fill='{colour}'/>\
                 <text x='{:.0}' y='{y}'>{label}</text>\n",
                y - 13,
                width + 98.0
            );
        }
    }
    format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='660' height='{}' font-family='sans-serif' font-size='13'>\n\
         <rect width='100%' height='100%' fill='white'/>\n{body}</svg>\n",
        y + ROW_HEIGHT
    )
}
