//! Rewrites the tables and plots of docs/performance.md. A table stands between the lines
//! `<!-- begin NAME -->` and `<!-- end NAME -->`, and the plots lie beside the page.

use std::path::Path;

use ringway_benches::Result;

use crate::results::Results;
use crate::{plot, tables};

/// Rewrites each table and plot whose comparisons are all among `results`.
pub(crate) fn rewrite(page: &Path, results: &Results) -> Result {
    let mut text = std::fs::read_to_string(page)?;
    for (name, table) in tables::all(results) {
        if let Some(table) = table {
            text = replace_block(&text, name, &table)?;
        }
    }
    std::fs::write(page, text)?;
    for (file, svg) in plot::all(results) {
        if let Some(svg) = svg {
            std::fs::write(page.with_file_name(file), svg)?;
        }
    }
    Ok(())
}

fn replace_block(page: &str, name: &str, content: &str) -> Result<String> {
    let begin = format!("<!-- begin {name} -->\n");
    let end = format!("<!-- end {name} -->");
    let (before, rest) = page.split_once(&begin).ok_or(format!("the page lacks {begin}"))?;
    let (_, after) = rest.split_once(&end).ok_or(format!("the page lacks {end}"))?;
    Ok([before, &begin, content, &end, after].concat())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::comparisons;
    use crate::measurement::{Measurement, Round};

    /// Every comparison, with `ours` for each of Ringway's figures and 100 for each peer's.
    fn measurements(ours: f64) -> Vec<Measurement> {
        let all = comparisons::all(None).into_iter().chain(comparisons::all(Some("192.0.2.1")));
        let delayed = comparisons::one_sided::with_delay("192.0.2.1", [192, 0, 2, 2].into());
        all.chain([delayed])
            .map(|comparison| {
                let entries = comparison.entries.iter();
                let figures: Vec<_> =
                    entries.map(|entry| if entry.is_ringway() { ours } else { 100.0 }).collect();
                let floor_ns = comparison.has_distance().then_some(250.0);
                let rounds = (0..5).map(|_| Round { floor_ns, figures: figures.clone() }).collect();
                let samples = figures.iter().map(|&figure| vec![figure]).collect();
                Measurement { comparison, rounds, samples }
            })
            .collect()
    }

    fn table(results: &Results, name: &str) -> Option<String> {
        tables::all(results).into_iter().find(|(known, _)| *known == name).unwrap().1
    }

    #[test]
    fn a_whole_run_fills_every_table_of_the_page_and_every_plot() {
        let page = include_str!("../../../../docs/performance.md");
        let measurements = measurements(50.0);
        let results = Results::new(&measurements);
        let tables = tables::all(&results);
        assert_eq!(tables.len(), page.matches("<!-- begin ").count());
        for (name, table) in tables {
            let table = table.expect(name);
            assert!(!table.contains("NaN"), "{table}");
            assert!(replace_block(page, name, &table).unwrap().contains(&table));
        }
        for (file, svg) in plot::all(&results) {
            assert!(svg.is_some() && page.contains(file), "{file}");
        }
    }

    #[test]
    fn a_partial_run_leaves_the_tables_that_it_cannot_fill() {
        let mut measurements = measurements(50.0);
        measurements.retain(|measurement| measurement.comparison.title.starts_with("shm"));
        let results = Results::new(&measurements);
        assert!(table(&results, "floor").is_some());
        assert_eq!([table(&results, "tcp-streams"), table(&results, "behind")], [None, None]);
    }

    #[test]
    fn work_is_listed_as_behind_only_if_a_peer_is_faster() {
        let row = "| TCP, 64 B round trip | 200 ns | – | ZeroMQ, 100 ns |";
        assert!(table(&Results::new(&measurements(200.0)), "behind").unwrap().contains(row));
        assert!(!table(&Results::new(&measurements(50.0)), "behind").unwrap().contains("TCP"));
    }
}
