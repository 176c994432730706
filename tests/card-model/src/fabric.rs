//! A test's handle on its own cards.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use crate::world::{PlannedFailure, enter_fabric, world};
use crate::{Card, Live, Profile, Timing, Violation, entry};

/// Cards that can reach each other, and the record of what was done to them.
///
/// # Panics
///
/// Dropping it panics if there are violations that nobody [took](Self::take_violations). Its cards
/// then vanish from all lists, but objects that are still alive go on working.
#[derive(Debug)]
pub struct Fabric {
    index: usize,
    seed: u64,
    cards: Vec<Card>,
}

impl Fabric {
    /// Makes two cards of one profile. See [`with_cards`](Self::with_cards).
    pub fn new(profile: Profile, seed: u64) -> Self {
        Self::with_cards([profile.clone(), profile], seed)
    }

    /// Makes one card for each profile, and [enters](Self::enter) the fabric.
    ///
    /// # Panics
    ///
    /// If this process has already tried to load the real libraries.
    pub fn with_cards(profiles: impl IntoIterator<Item = Profile>, seed: u64) -> Self {
        entry::install();
        let profiles: Vec<_> = profiles.into_iter().collect();
        let mut world = world();
        let index = world.add_fabric(seed);
        let mut cards = Vec::new();
        for profile in profiles {
            cards.push(Card(world.add_card(index, profile, entry::context_ops)));
        }
        enter_fabric(index);
        Self { index, seed, cards }
    }

    /// One of the cards, counting from 0.
    pub fn card(&self, index: usize) -> Card {
        self.cards[index]
    }

    /// Makes the calling thread belong to this fabric.
    pub fn enter(&self) {
        enter_fabric(self.index);
    }

    /// Changes when work is executed, from now on.
    pub fn set_timing(&self, timing: Timing) {
        let mut world = world();
        world.fabrics[self.index].timing = timing;
        world.make_fabric_progress(self.index);
    }

    /// Executes a seeded part of each QP's work, which may leave a message partly written.
    pub fn step(&self) {
        let mut world = world();
        for qp in world.qps_of_fabric(self.index) {
            world.step(qp);
        }
    }

    /// Executes all posted work that can be executed now.
    pub fn settle(&self) {
        let mut world = world();
        for qp in world.qps_of_fabric(self.index) {
            world.run(qp);
        }
    }

    /// Delays the ready-to-use packet of each later handshake, so that the accepting side gets data
    /// long before `ESTABLISHED`. `rdma_notify` ends the delay.
    pub fn delay_established(&self, delay: Duration) {
        world().fabrics[self.index].established_delay = delay;
    }

    /// Sets how long an unanswered connect, accept or disconnect takes to fail. The default is the
    /// kernel's 69 s.
    pub fn set_cm_timeout(&self, timeout: Duration) {
        world().fabrics[self.index].cm_timeout = timeout;
    }

    /// Makes `rdma_resolve_route` block, as it does on an ibacm daemon that does not answer, or lets
    /// those calls go on.
    pub fn block_route_calls(&self, blocked: bool) {
        world().fabrics[self.index].blocks_route_calls = blocked;
    }

    /// Makes the `nth` call from now of `verb` fail with `errno`, once and with no other effect.
    /// The next call is number 1.
    ///
    /// # Panics
    ///
    /// If `nth` is 0, or `verb` is not the C name of a function that can fail.
    pub fn fail(&self, verb: &str, nth: u64, errno: i32) {
        let known = entry::FALLIBLE.iter().find(|known| **known == verb);
        let verb = *known.unwrap_or_else(|| panic!("{verb} is not a verb that can fail"));
        assert!(nth > 0, "calls count from 1");
        let fabric = &mut world().fabrics[self.index];
        let call = fabric.calls.get(verb).unwrap_or(&0) + nth;
        fabric.failures.push(PlannedFailure { verb, call, errno });
    }

    /// Cancels the planned failures that have not happened yet, and returns how many there were.
    pub fn cancel_failures(&self) -> usize {
        std::mem::take(&mut world().fabrics[self.index].failures).len()
    }

    /// How often each verb that can fail has been called. To fail each call in turn, run once, and
    /// then loop over this.
    pub fn calls(&self) -> BTreeMap<&'static str, u64> {
        world().fabrics[self.index].calls.clone()
    }

    /// Returns the violations so far, oldest first and 100 at most, and forgets them.
    pub fn take_violations(&self) -> Vec<Violation> {
        std::mem::take(&mut world().fabrics[self.index].violations)
    }

    /// Counts the objects that exist now.
    pub fn live(&self) -> Live {
        world().live(self.index)
    }

    /// Waits until no object is left, since background threads may still be tidying up.
    ///
    /// # Panics
    ///
    /// If some are left after `timeout`.
    #[track_caller]
    pub fn assert_no_leaks(&self, timeout: Duration) {
        let start = Instant::now();
        while self.live() != Live::default() && start.elapsed() < timeout {
            std::thread::sleep(Duration::from_millis(1));
        }
        assert_eq!(self.live(), Live::default(), "objects leaked, with seed {}", self.seed);
    }
}

impl Drop for Fabric {
    fn drop(&mut self) {
        world().retire(self.index);
        let seed = self.seed;
        let violations = self.take_violations();
        if std::thread::panicking() {
            eprintln!("card model, seed {seed}: violations: {violations:#?}");
        } else {
            assert!(violations.is_empty(), "card model, seed {seed}: {violations:#?}");
        }
    }
}
