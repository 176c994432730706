//! Which cores a completion vector interrupts, and which vector a core should use.
//!
//! Verbs does not report that. The answer comes from the names that drivers give their interrupts,
//! so it is only a hint for speed: any vector is correct.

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

    /// The interrupt's number under `/proc/irq`. `None` where the system does not show it: software devices
    /// have no interrupts, and some drivers make each one on first use.
    pub fn interrupt(&self) -> Option<u32> {
        self.interrupt
    }

    /// The cores that the interrupt goes to. Empty if that is unknown.
    pub fn cores(&self) -> &[usize] {
        &self.cores
    }
}

/// The `count` completion vectors of `device`, with their interrupts where the system shows them.
pub(super) fn read(system: &System, device: &str, count: u32) -> Vec<CompletionVector> {
    let unknown = |index| CompletionVector { index, interrupt: None, cores: Vec::new() };
    let mut vectors: Vec<_> = (0..count).map(unknown).collect();
    for irq in system.numbers::<u32>(format!("{DEVICES}/{device}/device/msi_irqs")) {
        // Each handler has a directory of its name here.
        let index =
            system.list(format!("proc/irq/{irq}")).iter().find_map(|name| vector_of_handler(name));
        let Some(vector) = index.and_then(|index| vectors.get_mut(index)) else { continue };
        vector.interrupt = Some(irq);
        // The effective affinity is where the interrupt goes now. The other list is where it is
        // allowed to go.
        vector.cores = ["effective_affinity_list", "smp_affinity_list"]
            .iter()
            .find_map(|file| parse_cores(&system.read(format!("proc/irq/{irq}/{file}"))?))
            .unwrap_or_default();
    }
    vectors
}

/// The vector in a handler's name, such as `mlx5_comp3@pci:0000:01:00.0`. Drivers call these
/// queues "comp", "ceq" or "nq".
fn vector_of_handler(handler: &str) -> Option<usize> {
    let name = handler.split('@').next()?.to_ascii_lowercase();
    let (stem, number) = name.split_at(name.trim_end_matches(|c: char| c.is_ascii_digit()).len());
    let stem = stem.trim_end_matches(['-', '_']);
    let is_completion = ["comp", "ceq", "nq"].iter().any(|word| stem.ends_with(word));
    if is_completion { number.parse().ok() } else { None }
}

/// Parses a list such as "0-3,8".
fn parse_cores(list: &str) -> Option<Vec<usize>> {
    let mut cores = Vec::new();
    for range in list.split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        cores.extend((first.parse::<u16>().ok()?..=last.parse().ok()?).map(usize::from));
    }
    Some(cores)
}

/// The completion vector for `cores[index]`. A vector whose interrupt is routed to that core is
/// preferred, where the system shows the routing. Distinct cores get distinct vectors while there
/// are enough, and after that the vectors are shared evenly.
pub(crate) fn vector_for_core(device: &str, vectors: u32, cores: &[usize], index: usize) -> u32 {
    let assigned = assign_vectors(&read(&System::real(), device, vectors.max(1)), cores);
    assigned.get(index).copied().unwrap_or(0)
}

/// A vector for each entry of `cores`.
fn assign_vectors(vectors: &[CompletionVector], cores: &[usize]) -> Vec<u32> {
    let mut distinct = cores.to_vec();
    distinct.sort_unstable();
    distinct.dedup();
    // First, as many cores as possible get a vector that is routed to them.
    let mut owners = vec![None; vectors.len()];
    for &core in &distinct {
        match_core(vectors, core, &mut owners, &mut vec![false; vectors.len()]);
    }
    let mut load: Vec<_> = owners.iter().map(|owner| usize::from(owner.is_some())).collect();
    let mut chosen = Vec::new();
    for &core in &distinct {
        if let Some(vector) = owners.iter().position(|&owner| owner == Some(core)) {
            chosen.push(vector as u32);
            continue;
        }
        // Any other core gets the least loaded vector. The search starts at the core's own number, so
        // that independent processes tend to pick different vectors.
        let rotated = (0..vectors.len()).map(|step| (core % vectors.len() + step) % vectors.len());
        let best = rotated.min_by_key(|&v| (load[v], !vectors[v].cores.contains(&core)));
        if let Some(vector) = best {
            load[vector] += 1;
        }
        chosen.push(best.unwrap_or(0) as u32);
    }
    cores.iter().map(|core| chosen[distinct.partition_point(|other| other < core)]).collect()
}

/// One step of bipartite matching, by an augmenting path. Makes `core` the owner of a vector that
/// is routed to it, if need be by moving earlier cores to other vectors that are routed to them.
/// `tried` marks the vectors that this search has visited. Returns whether `core` got a vector.
fn match_core(
    vectors: &[CompletionVector],
    core: usize,
    owners: &mut [Option<usize>],
    tried: &mut [bool],
) -> bool {
    let mut routed: Vec<_> =
        (0..vectors.len()).filter(|&v| vectors[v].cores.contains(&core)).collect();
    routed.sort_by_key(|&v| (owners[v].is_some(), vectors[v].cores.len()));
    for vector in routed {
        if tried[vector] {
            continue;
        }
        tried[vector] = true;
        let is_available = match owners[vector] {
            None => true,
            Some(other) => match_core(vectors, other, owners, tried),
        };
        if is_available {
            owners[vector] = Some(core);
            return true;
        }
    }
    false
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fabric::system::fake::FakeSystem;

    /// The vectors of a card whose interrupts go to these lists of cores.
    fn fake_vectors(routes: &[&str]) -> Vec<CompletionVector> {
        let system = FakeSystem::new();
        let add = |irq: usize, handler: &str, cores: &str| {
            system.write(format!("{DEVICES}/card/device/msi_irqs/{irq}"), "msix");
            system.write(format!("proc/irq/{irq}/{handler}@pci:0000:01:00.0/.keep"), "");
            system.write(format!("proc/irq/{irq}/effective_affinity_list"), "");
            system.write(format!("proc/irq/{irq}/smp_affinity_list"), cores);
        };
        add(40, "mlx5_async0", "63");
        for (vector, cores) in routes.iter().enumerate() {
            add(120 - vector, &format!("mlx5_comp{vector}"), cores);
        }
        system.write("proc/irq/7/mlx5_comp0@pci:0000:02:00.0/.keep", "");
        read(&system, "card", routes.len() as u32)
    }

    #[test]
    fn each_vector_shows_its_own_interrupt_and_cores() {
        let vectors = fake_vectors(&["0-2,8", "5"]);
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
            assert_eq!(vector_of_handler(handler), vector, "{handler}");
        }
    }

    #[test]
    fn a_core_gets_the_vector_that_interrupts_it() {
        assert_eq!(
            assign_vectors(&fake_vectors(&["6", "4", "2", "0"]), &[0, 2, 6, 2]),
            [3, 2, 0, 2]
        );
    }

    #[test]
    fn a_core_gives_way_to_one_that_has_no_other_vector() {
        assert_eq!(assign_vectors(&fake_vectors(&["0-1", "0,4-5", "9"]), &[0, 1]), [1, 0]);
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
            let assigned = assign_vectors(&vectors, &cores);
            let load = [0, 1, 2, 3, 4].map(|v| assigned.iter().filter(|&&d| d == v).count());
            assert!(load.iter().max().unwrap() - load.iter().min().unwrap() <= 1, "{assigned:?}");
        }
    }
}
