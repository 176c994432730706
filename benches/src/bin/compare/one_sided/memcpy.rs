//! The baseline on one host: one thread copies the pages between two arenas of its own process.

use fastrand::Rng;
use ringway_benches::Result;
use ringway_benches::pages::Direction;

use super::arena::Arena;
use super::time_each;
use super::work::{Role, Work};
use crate::workload::{Endpoint, Readings, Workload};

pub(super) struct Memcpy {
    source: Arena,
    destination: Arena,
    work: Work,
    rng: Rng,
}

impl Memcpy {
    pub(super) fn new(work: Work, rng: Rng) -> Result<Self> {
        let local = Arena::new(work, Role::Initiator)?;
        let remote = Arena::new(work, Role::Owner)?;
        let (source, destination) = match work.direction {
            Direction::Read => (remote, local),
            Direction::Write => (local, remote),
        };
        Ok(Self { source, destination, work, rng })
    }
}

impl Endpoint for Memcpy {
    fn run_client(&mut self, _: Workload, page_size: usize, count: u64) -> Result<Readings> {
        let requests = self.work.draw(&mut self.rng, count);
        let times = time_each(&requests, |request| {
            let (sources, destinations) = request.sources_and_destinations();
            for (from, to) in sources.iter().zip(destinations) {
                let page = &self.source[from * page_size..][..page_size];
                self.destination[to * page_size..][..page_size].copy_from_slice(page);
            }
            Ok(())
        })?;
        for request in &requests {
            request.check(|offset, page| self.destination.read_at(offset, page))?;
        }
        Ok(times)
    }
}
