//! What both processes must know to give an entry its turn.

use crate::channels::Kind;
use crate::comparisons::Comparison;
use crate::placement::Placement;
use crate::workload::Workload;

/// The index of the floor's round trip that probes the distance between the cores. No entry has it.
pub(crate) const PROBE: usize = usize::MAX;

pub(crate) struct Turn<'a> {
    pub(crate) kind: &'a Kind,
    pub(crate) workload: Workload,
    pub(crate) len: usize,
    pub(crate) placement: Placement,
}

impl<'a> Turn<'a> {
    /// The turn of the entry at `index`, or of the probe.
    pub(crate) fn of(comparison: &'a Comparison, index: usize) -> Self {
        if index == PROBE {
            return Self {
                kind: &Kind::Floor,
                workload: Workload::RoundTrip,
                len: 64,
                placement: Placement::MainPinned,
            };
        }
        let entry = &comparison.entries[index];
        Self {
            kind: &entry.kind,
            workload: comparison.workload,
            len: comparison.len,
            placement: entry.placement,
        }
    }
}
