//! Everything that the model knows, behind one lock for the whole process.
//!
//! An object is named by the address of its C struct. Each verb first checks that name against
//! the registry, so code behind that check may index the tables freely.

mod clock;
mod cm;
mod cq;
mod device;
mod handshake;
mod memory;
mod post;
mod qp;
mod registry;
mod wire;

use std::cell::Cell;
use std::collections::{BTreeMap, VecDeque};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

pub(crate) use handshake::Offer;
pub(crate) use post::SendRequest;
pub(crate) use registry::Kind;
use registry::Table;

use crate::raw::Key;
use crate::{Rule, Timing, Violation};

/// A result, or an errno.
pub(crate) type Outcome<T = ()> = Result<T, i32>;

/// The kernel's connection manager tries 16 times, 4.3 s apart.
const CM_TRIES: u32 = 16;
const CM_TIMEOUT: Duration = Duration::from_millis(4300 * CM_TRIES as u64);

/// The first few tell the story; a loop could add them without end.
const MAX_VIOLATIONS: usize = 100;

#[derive(Default)]
pub(crate) struct World {
    pub(crate) fabrics: Vec<FabricState>,
    pub(crate) cards: Vec<device::CardState>,
    pub(crate) mrs: Table<memory::Mr>,
    pub(crate) cqs: Table<cq::Cq>,
    pub(crate) qps: Table<qp::Qp>,
    contexts: Table<device::Context>,
    lists: Table<device::List>,
    pds: Table<memory::Pd>,
    comp_channels: Table<cq::CompChannel>,
    event_channels: Table<cm::EventChannel>,
    ids: Table<cm::Id>,
    cm_events: Table<cm::FetchedEvent>,
    registry: Table<registry::Entry>,
    graves: VecDeque<registry::Grave>,
    /// Live regions, by the number in their keys.
    region_numbers: BTreeMap<u32, Key>,
    clock: clock::Clock,
    /// Counts of what has been handed out.
    objects_made: u64,
    regions_made: u32,
    addresses_made: u32,
    ports_made: u16,
}

pub(crate) struct FabricState {
    pub(crate) timing: Timing,
    pub(crate) established_delay: Duration,
    pub(crate) cm_timeout: Duration,
    pub(crate) calls: BTreeMap<&'static str, u64>,
    pub(crate) failures: Vec<Failure>,
    pub(crate) violations: Vec<Violation>,
    random: fastrand::Rng,
    /// Its test is over.
    retired: bool,
}

/// A planned failure of the call with this number.
pub(crate) struct Failure {
    pub(crate) verb: &'static str,
    pub(crate) call: u64,
    pub(crate) errno: i32,
}

pub(crate) fn world() -> MutexGuard<'static, World> {
    static WORLD: LazyLock<Mutex<World>> = LazyLock::new(Mutex::default);
    // A test that panics on a bad argument has changed nothing, and must not fail the others.
    WORLD.lock().unwrap_or_else(PoisonError::into_inner)
}

thread_local! {
    static ENTERED: Cell<Option<usize>> = const { Cell::new(None) };
}

pub(crate) fn enter(fabric: usize) {
    ENTERED.set(Some(fabric));
}

impl World {
    pub(crate) fn add_fabric(&mut self, seed: u64) -> usize {
        self.fabrics.push(FabricState {
            timing: Timing::default(),
            established_delay: Duration::ZERO,
            cm_timeout: CM_TIMEOUT,
            calls: BTreeMap::new(),
            failures: Vec::new(),
            violations: Vec::new(),
            random: fastrand::Rng::with_seed(seed),
            retired: false,
        });
        self.fabrics.len() - 1
    }

    /// The fabric that the calling thread belongs to.
    fn own_fabric(&self) -> Option<usize> {
        ENTERED.get().filter(|&fabric| !self.fabrics[fabric].retired)
    }

    fn fabric_of(&mut self, card: usize) -> &mut FabricState {
        &mut self.fabrics[self.cards[card].fabric]
    }

    /// Counts a call, and fails it if that was planned.
    fn count(&mut self, fabric: Option<usize>, verb: &'static str) -> Outcome {
        let Some(fabric) = fabric.map(|index| &mut self.fabrics[index]) else { return Ok(()) };
        let calls = fabric.calls.entry(verb).or_default();
        *calls += 1;
        match fabric.failures.iter().position(|f| f.verb == verb && f.call == *calls) {
            Some(index) => Err(fabric.failures.swap_remove(index).errno),
            None => Ok(()),
        }
    }

    /// Counts a call that names no object.
    pub(crate) fn count_on_thread(&mut self, verb: &'static str) -> Outcome {
        self.count(self.own_fabric(), verb)
    }

    /// Records a violation against the fabric of `object`, which may have been destroyed.
    #[cold]
    fn violate(&mut self, object: Key, rule: Rule, detail: impl Into<String>) {
        let violation = Violation { rule, detail: detail.into() };
        let fabric = self.fabric_of_object(object).or(self.own_fabric());
        match fabric.map(|index| &mut self.fabrics[index]).filter(|fabric| !fabric.retired) {
            Some(fabric) if fabric.violations.len() < MAX_VIOLATIONS => {
                fabric.violations.push(violation)
            }
            Some(_) => {}
            None => eprintln!("card model, outside any live fabric: {violation:?}"),
        }
    }

    /// Records a violation, and fails the call.
    #[cold]
    fn refuse<T>(
        &mut self,
        object: Key,
        rule: Rule,
        errno: i32,
        detail: impl Into<String>,
    ) -> Outcome<T> {
        self.violate(object, rule, detail);
        Err(errno)
    }
}
