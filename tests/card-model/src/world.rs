//! All of the model's state, behind one lock for the whole process. `ops` holds what the verbs do
//! to it.
//!
//! Invariant: an object is named by its `Handle`, the address of its C struct. Each verb first
//! checks its handles against `World::registry`, so code after that check may index the tables
//! freely.

use std::cell::Cell;
use std::collections::{BTreeMap, VecDeque};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use crate::objects::cm::{EventChannel, FetchedEvent, Id};
use crate::objects::cq::{CompChannel, Cq};
use crate::objects::device::{CardState, Context, DeviceList};
use crate::objects::memory::{Mr, Pd};
use crate::objects::qp::Qp;
use crate::objects::table::{Quarantined, RegistryEntry, Table};
use crate::objects::timers::Timers;
use crate::raw::{Handle, VerbResult};
use crate::{Rule, Timing, Violation};

/// The kernel's connection manager tries 16 times, 4.3 s apart.
pub(crate) const CM_TRIES: u32 = 16;
const CM_TIMEOUT: Duration = Duration::from_millis(4300 * CM_TRIES as u64);

/// The first few violations explain a failure, and a loop could add more without end.
const MAX_VIOLATIONS: usize = 100;

#[derive(Default)]
pub(crate) struct World {
    pub(crate) fabrics: Vec<FabricState>,
    pub(crate) cards: Vec<CardState>,
    pub(crate) mrs: Table<Mr>,
    pub(crate) cqs: Table<Cq>,
    pub(crate) qps: Table<Qp>,
    pub(crate) contexts: Table<Context>,
    pub(crate) lists: Table<DeviceList>,
    pub(crate) pds: Table<Pd>,
    pub(crate) comp_channels: Table<CompChannel>,
    pub(crate) event_channels: Table<EventChannel>,
    pub(crate) ids: Table<Id>,
    pub(crate) cm_events: Table<FetchedEvent>,
    /// Every live object of any kind.
    pub(crate) registry: Table<RegistryEntry>,
    /// The most recently destroyed objects, oldest first.
    pub(crate) quarantined: VecDeque<Quarantined>,
    /// Live regions, by the number in their keys.
    pub(crate) region_numbers: BTreeMap<u32, Handle>,
    /// The ids that have been bound to each port number. Some may be gone: use `ids_bound_to`.
    pub(crate) bound_ids: BTreeMap<u16, Vec<Handle>>,
    pub(crate) timers: Timers,
    /// Counters from which new objects get their numbers, addresses and ports.
    pub(crate) objects_created: u64,
    pub(crate) regions_created: u32,
    pub(crate) addresses_assigned: u32,
    pub(crate) last_port_offset: u16,
}

pub(crate) struct FabricState {
    pub(crate) timing: Timing,
    pub(crate) established_delay: Duration,
    pub(crate) cm_timeout: Duration,
    pub(crate) blocks_route_calls: bool,
    /// How often each verb that can fail has been called.
    pub(crate) calls: BTreeMap<&'static str, u64>,
    pub(crate) failures: Vec<PlannedFailure>,
    pub(crate) violations: Vec<Violation>,
    pub(crate) random: fastrand::Rng,
    /// The `Fabric` has been dropped.
    pub(crate) is_retired: bool,
}

/// Makes call number `call` of `verb` fail with `errno`.
pub(crate) struct PlannedFailure {
    pub(crate) verb: &'static str,
    pub(crate) call: u64,
    pub(crate) errno: i32,
}

/// Locks the model.
pub(crate) fn world() -> MutexGuard<'static, World> {
    static WORLD: LazyLock<Mutex<World>> = LazyLock::new(Mutex::default);
    // A test that panics on a bad argument has changed nothing, and must not fail the others.
    WORLD.lock().unwrap_or_else(PoisonError::into_inner)
}

thread_local! {
    static ENTERED: Cell<Option<usize>> = const { Cell::new(None) };
}

pub(crate) fn enter_fabric(fabric: usize) {
    ENTERED.set(Some(fabric));
}

impl World {
    pub(crate) fn add_fabric(&mut self, seed: u64) -> usize {
        self.fabrics.push(FabricState {
            timing: Timing::default(),
            established_delay: Duration::ZERO,
            cm_timeout: CM_TIMEOUT,
            blocks_route_calls: false,
            calls: BTreeMap::new(),
            failures: Vec::new(),
            violations: Vec::new(),
            random: fastrand::Rng::with_seed(seed),
            is_retired: false,
        });
        self.fabrics.len() - 1
    }

    /// The fabric that the calling thread belongs to.
    pub(crate) fn thread_fabric(&self) -> Option<usize> {
        ENTERED.get().filter(|&fabric| !self.fabrics[fabric].is_retired)
    }

    pub(crate) fn fabric_of(&mut self, card: usize) -> &mut FabricState {
        &mut self.fabrics[self.cards[card].fabric]
    }

    /// The fabric of an object that is live or in quarantine.
    fn fabric_of_object(&self, handle: Handle) -> Option<usize> {
        match self.registry.0.get(&handle) {
            Some(entry) => entry.fabric,
            None => self.quarantined.iter().find(|object| object.handle == handle)?.fabric,
        }
    }

    /// Counts a call, and fails it if that was planned.
    pub(crate) fn count_call(&mut self, fabric: Option<usize>, verb: &'static str) -> VerbResult {
        let Some(fabric) = fabric.map(|index| &mut self.fabrics[index]) else { return Ok(()) };
        let calls = fabric.calls.entry(verb).or_default();
        *calls += 1;
        match fabric
            .failures
            .iter()
            .position(|failure| failure.verb == verb && failure.call == *calls)
        {
            Some(index) => Err(fabric.failures.swap_remove(index).errno),
            None => Ok(()),
        }
    }

    /// Counts a call that names no object.
    pub(crate) fn count_call_on_thread(&mut self, verb: &'static str) -> VerbResult {
        self.count_call(self.thread_fabric(), verb)
    }

    /// Records a violation against the fabric of `object`, which may have been destroyed.
    #[cold]
    pub(crate) fn record_violation(
        &mut self,
        object: Handle,
        rule: Rule,
        detail: impl Into<String>,
    ) {
        let violation = Violation { rule, detail: detail.into() };
        let fabric = self.fabric_of_object(object).or(self.thread_fabric());
        match fabric.map(|index| &mut self.fabrics[index]).filter(|fabric| !fabric.is_retired) {
            Some(fabric) if fabric.violations.len() < MAX_VIOLATIONS => {
                fabric.violations.push(violation)
            }
            Some(_) => {}
            None => eprintln!("card model, outside any live fabric: {violation:?}"),
        }
    }

    /// Records a violation, and fails the call.
    #[cold]
    pub(crate) fn fail_with_violation<T>(
        &mut self,
        object: Handle,
        rule: Rule,
        errno: i32,
        detail: impl Into<String>,
    ) -> VerbResult<T> {
        self.record_violation(object, rule, detail);
        Err(errno)
    }
}
