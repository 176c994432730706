//! Requests for pages of two arenas, and the contents by which a moved page is checked.

use std::fmt;

use ringway::rma::{Endpoint, Layout, Region, Remote};

use crate::{Result, check, fill};

/// The sizes of a page that are measured.
pub const PAGE_SIZES: [usize; 2] = [4 << 10, 32 << 10];
/// The pages in a request.
pub const PAGES_PER_REQUEST: usize = 1000;

/// What the initiator does to the owner's arena.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// Pages move from the owner to the initiator.
    Read,
    /// Pages move from the initiator to the owner.
    Write,
}

impl fmt::Display for Direction {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(match self {
            Self::Read => "read",
            Self::Write => "write",
        })
    }
}

/// One transfer, which pairs each local page with the remote page at the same position.
#[derive(Debug)]
pub struct Request {
    /// Which way the pages move.
    pub direction: Direction,
    /// The bytes in a page.
    pub page_size: usize,
    /// The numbers of the pages in the initiator's arena.
    pub local: Vec<usize>,
    /// The numbers of the pages in the owner's arena.
    pub remote: Vec<usize>,
}

impl Request {
    /// Splits two lists of pages into requests of `pages` each.
    pub fn split(
        direction: Direction,
        page_size: usize,
        pages: usize,
        local: &[usize],
        remote: &[usize],
    ) -> Vec<Self> {
        let lists = local.chunks(pages).zip(remote.chunks(pages));
        lists
            .map(|(local, remote)| Self {
                direction,
                page_size,
                local: local.into(),
                remote: remote.into(),
            })
            .collect()
    }

    /// The pages that are copied from, and those that are copied to.
    pub fn sources_and_destinations(&self) -> (&[usize], &[usize]) {
        match self.direction {
            Direction::Read => (&self.remote, &self.local),
            Direction::Write => (&self.local, &self.remote),
        }
    }

    /// Makes the layouts, starts the transfer, and waits until it has completed.
    pub fn transfer(&self, endpoint: &Endpoint, remote: &Remote, local: &Region) -> Result {
        let there = Layout::pages(self.page_size, &self.remote);
        let here = Layout::pages(self.page_size, &self.local);
        let transfer = match self.direction {
            Direction::Read => endpoint.read(remote, &there, local, &here)?,
            Direction::Write => endpoint.write(remote, &there, local, &here)?,
        };
        Ok(transfer.wait()?)
    }

    /// Panics unless each destination holds what [`fill_source`] wrote to its source. `read_at` copies
    /// from an offset in the destination arena.
    pub fn check(&self, read_at: impl Fn(usize, &mut [u8]) -> Result) -> Result {
        let mut page = vec![0; self.page_size];
        let (sources, destinations) = self.sources_and_destinations();
        for (&source, &destination) in sources.iter().zip(destinations) {
            read_at(destination * self.page_size, &mut page)?;
            check(&page, self.page_size, source as u64);
        }
        Ok(())
    }
}

/// Fills each page with its own number.
pub fn fill_source(arena: &mut [u8], page_size: usize) {
    for (number, page) in (0..).zip(arena.chunks_mut(page_size)) {
        fill(page, number);
    }
}

/// Fills an arena with what no page of a source holds.
pub fn fill_destination(arena: &mut [u8]) {
    fill(arena, u64::MAX);
}

/// `count` distinct random numbers below `limit`, in random order.
pub fn distinct_numbers(rng: &mut fastrand::Rng, limit: usize, count: usize) -> Vec<usize> {
    assert!(count <= limit, "the arena has too few pages");
    let mut numbers = Vec::from_iter(0..limit);
    for index in 0..count {
        numbers.swap(index, rng.usize(index..limit));
    }
    numbers.truncate(count);
    numbers
}
