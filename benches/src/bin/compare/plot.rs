//! The headline matches as bars, in SVG.

use crate::arena::Outcome;
use crate::report::{digits, duration};
use crate::work::Work;

const SHOWN: [&str; 3] =
    ["shm, 64 B round trip", "shm, 64 B stream, one send each", "shm, 1 MiB stream"];
/// Sockets are so much slower that their bars would hide the rest.
const PEERS: [&str; 4] = ["Ringway", "floor", "UCX", "iceoryx2"];
const ROW: usize = 22;
const LONGEST_BAR: f64 = 440.0;

pub(crate) fn draw(outcomes: &[Outcome]) -> String {
    let (mut body, mut y) = (String::new(), 0);
    for outcome in outcomes.iter().filter(|outcome| SHOWN.contains(&outcome.contest.title.as_str()))
    {
        let (distance, rounds) = outcome.groups().swap_remove(0);
        let len = outcome.contest.entries[0].len;
        let bar = |name| {
            let time = outcome.median(&rounds, name);
            let (value, label) = match outcome.contest.work {
                Work::RoundTrip => (time, duration(time)),
                Work::Stream if len == 64 => (1.0 / time, digits(1e3 / time) + " million/s"),
                Work::Stream => (1.0 / time, digits(len as f64 / time) + " GB/s"),
            };
            time.is_finite().then_some((name, value, label))
        };
        let bars: Vec<_> = PEERS.into_iter().filter_map(bar).collect();
        let most = bars.iter().map(|(_, value, _)| *value).fold(0.0, f64::max);
        let better = if outcome.contest.work == Work::RoundTrip { "shorter" } else { "longer" };
        y += ROW + 8;
        let title = &outcome.contest.title;
        body += &format!(
            "<text x='12' y='{y}'><tspan font-weight='bold'>{title}</tspan> ({distance} cores; {better} is better)</text>\n"
        );
        for (name, value, label) in bars {
            y += ROW;
            let (width, colour) =
                (LONGEST_BAR * value / most, if name == "Ringway" { "#1f6feb" } else { "#9aa4af" });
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
        y + ROW
    )
}
