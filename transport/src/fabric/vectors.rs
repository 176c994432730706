//! Which cores a completion vector interrupts, and which vector a core should use.
//!
//! Verbs does not tell. The answer comes from the names that drivers give their interrupts, so it
//! is a hint for speed: any vector is correct.

use super::system::{DEVICES, System};

/// A completion vector: the interrupt that wakes a sleeper on a completion queue.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CompletionVector {
    index: u32,
    interrupt: Option<u32>,
    cores: Vec<usize>,
}

impl CompletionVector {
    /// The vector's number on its device, from 0.
    pub fn index(&self) -> u32 {
        self.index
    }

    /// Its number under `/proc/irq`. `None` where the system does not show it: software devices
    /// have no interrupts, and some drivers make each one on first use.
    pub fn interrupt(&self) -> Option<u32> {
        self.interrupt
    }

    /// The cores that the interrupt goes to. Empty if that is unknown.
    pub fn cores(&self) -> &[usize] {
        &self.cores
    }
}

pub(super) fn read(system: &System, device: &str, count: u32) -> Vec<CompletionVector> {
    let unknown = |index| CompletionVector { index, interrupt: None, cores: Vec::new() };
    let mut vectors: Vec<_> = (0..count).map(unknown).collect();
    for irq in system.numbers::<u32>(format!("{DEVICES}/{device}/device/msi_irqs")) {
        // Each handler has a folder of its name here.
        let index = system.list(format!("proc/irq/{irq}")).iter().find_map(|name| vector_in(name));
        let Some(vector) = index.and_then(|index| vectors.get_mut(index)) else { continue };
        vector.interrupt = Some(irq);
        // The first is where it really goes; the second, where it may.
        vector.cores = ["effective_affinity_list", "smp_affinity_list"]
            .iter()
            .find_map(|file| parse_cores(&system.read(format!("proc/irq/{irq}/{file}"))?))
            .unwrap_or_default();
    }
    vectors
}

/// The vector in a handler's name, such as `mlx5_comp3@pci:0000:01:00.0`. Drivers call these
/// queues "comp", "ceq" or "nq".
fn vector_in(handler: &str) -> Option<usize> {
    let name = handler.split('@').next()?.to_ascii_lowercase();
    let (stem, number) = name.split_at(name.trim_end_matches(|c: char| c.is_ascii_digit()).len());
    let stem = stem.trim_end_matches(['-', '_']);
    ["comp", "ceq", "nq"].iter().any(|word| stem.ends_with(word)).then(|| number.parse().ok())?
}

/// Reads a list such as "0-3,8".
fn parse_cores(list: &str) -> Option<Vec<usize>> {
    let mut cores = Vec::new();
    for range in list.split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        cores.extend((first.parse::<u16>().ok()?..=last.parse().ok()?).map(usize::from));
    }
    Some(cores)
}

/// The completion vector for `cores[index]`: one whose interrupt is routed to that core where
/// the system shows it, distinct for distinct cores while vectors last, and else shared evenly.
pub(crate) fn vector_for_core(device: &str, vectors: u32, cores: &[usize], index: usize) -> u32 {
    let dealt = deal(&read(&System::real(), device, vectors.max(1)), cores);
    dealt.get(index).copied().unwrap_or(0)
}

/// A vector for each entry of `cores`.
fn deal(vectors: &[CompletionVector], cores: &[usize]) -> Vec<u32> {
    let mut distinct = cores.to_vec();
    distinct.sort_unstable();
    distinct.dedup();
    let mut owners = vec![None; vectors.len()];
    for &core in &distinct {
        seat(vectors, core, &mut owners, &mut vec![false; vectors.len()]);
    }
    let mut load: Vec<_> = owners.iter().map(|owner| usize::from(owner.is_some())).collect();
    let mut choose = |core: usize| {
        owners.iter().position(|&owner| owner == Some(core)).unwrap_or_else(|| {
            // Counting from the core's own number spreads processes that know nothing of each other.
            let in_turn =
                (0..vectors.len()).map(|step| (core % vectors.len() + step) % vectors.len());
            let best = in_turn.min_by_key(|&v| (load[v], !vectors[v].cores.contains(&core)));
            best.inspect(|&vector| load[vector] += 1).unwrap_or(0)
        })
    };
    let chosen: Vec<_> = distinct.iter().map(|&core| choose(core) as u32).collect();
    cores.iter().map(|core| chosen[distinct.partition_point(|other| other < core)]).collect()
}

/// Gives `core` a vector of its own that is routed to it, moving earlier cores to others of
/// theirs if need be (an augmenting path), so that as many cores as possible get one.
fn seat(
    vectors: &[CompletionVector],
    core: usize,
    owners: &mut [Option<usize>],
    tried: &mut [bool],
) -> bool {
    let mut routed: Vec<_> =
        (0..vectors.len()).filter(|&v| vectors[v].cores.contains(&core)).collect();
    routed.sort_by_key(|&v| (owners[v].is_some(), vectors[v].cores.len()));
    for vector in routed {
        if !std::mem::replace(&mut tried[vector], true)
            && owners[vector].is_none_or(|other| seat(vectors, other, owners, tried))
        {
            owners[vector] = Some(core);
            return true;
        }
    }
    false
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fabric::system::stand_in::Tree;

    /// The vectors of a card whose interrupts go to these lists of cores.
    fn card(routes: &[&str]) -> Vec<CompletionVector> {
        let tree = Tree::new();
        let add = |irq: usize, handler: &str, cores: &str| {
            tree.write(format!("{DEVICES}/card/device/msi_irqs/{irq}"), "msix");
            tree.write(format!("proc/irq/{irq}/{handler}@pci:0000:01:00.0/.keep"), "");
            tree.write(format!("proc/irq/{irq}/effective_affinity_list"), "");
            tree.write(format!("proc/irq/{irq}/smp_affinity_list"), cores);
        };
        add(40, "mlx5_async0", "63");
        for (vector, cores) in routes.iter().enumerate() {
            add(120 - vector, &format!("mlx5_comp{vector}"), cores);
        }
        tree.write("proc/irq/7/mlx5_comp0@pci:0000:02:00.0/.keep", "");
        read(&tree, "card", routes.len() as u32)
    }

    #[test]
    fn each_vector_shows_its_own_interrupt_and_cores() {
        let vectors = card(&["0-2,8", "5"]);
        assert_eq!((vectors[0].interrupt(), vectors[0].cores()), (Some(120), &[0, 1, 2, 8][..]));
        assert_eq!((vectors[1].interrupt(), vectors[1].cores()), (Some(119), &[5][..]));
    }

    #[test]
    fn only_completion_interrupts_are_taken_for_vectors() {
        for (handler, vector) in [
            ("mlx5_comp12@pci:0000:01:00.0", Some(12)),
            ("irdma-0000:17:00.0-CEQ-3", Some(3)),
            ("bnxt_re-nq-1@pci:0000:01:00.0", Some(1)),
            ("mlx5_async0@pci:0000:01:00.0", None),
            ("ice-eth0-TxRx-2", None),
            ("smp_affinity", None),
        ] {
            assert_eq!(vector_in(handler), vector, "{handler}");
        }
    }

    #[test]
    fn a_core_gets_the_vector_that_interrupts_it() {
        assert_eq!(deal(&card(&["6", "4", "2", "0"]), &[0, 2, 6, 2]), [3, 2, 0, 2]);
    }

    #[test]
    fn a_core_gives_way_to_one_that_has_no_other_vector() {
        assert_eq!(deal(&card(&["0-1", "0,4-5", "9"]), &[0, 1]), [1, 0]);
    }

    #[test]
    fn vectors_are_distinct_while_they_last_and_then_shared_evenly() {
        let mut random = fastrand::Rng::with_seed(6);
        for _ in 0..500 {
            let vector = |index| {
                let cores = (0..12).filter(|_| random.u8(..6) == 0).collect();
                CompletionVector { index, interrupt: None, cores }
            };
            let vectors: Vec<_> = (0..5).map(vector).collect();
            let cores: Vec<_> = (0..12).filter(|_| random.bool()).collect();
            let dealt = deal(&vectors, &cores);
            let load = [0, 1, 2, 3, 4].map(|v| dealt.iter().filter(|&&d| d == v).count());
            assert!(load.iter().max().unwrap() - load.iter().min().unwrap() <= 1, "{dealt:?}");
        }
    }
}
