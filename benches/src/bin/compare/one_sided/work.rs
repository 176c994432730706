//! Which pages an entry moves. Both processes draw the same ones, from generators with the same seed.

use fastrand::Rng;
use ringway_benches::pages::{Direction, Request, distinct_numbers, fill_destination, fill_source};

/// The size of [`Pattern::OneBuffer`]'s buffer, which fits a core's second-level cache.
const BUFFER_LEN: usize = 256 << 10;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Work {
    pub(crate) direction: Direction,
    pub(crate) page_size: usize,
    /// The pages in a request.
    pub(crate) pages: usize,
    pub(crate) arena_len: usize,
    pub(crate) pattern: Pattern,
}

/// Where the pages of a request lie in each arena.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Pattern {
    /// Each at a random place.
    Scattered,
    /// In one range at a random place.
    Contiguous,
    /// In the first `BUFFER_LEN` bytes, over and over.
    OneBuffer,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Role {
    Initiator,
    Owner,
}

impl Work {
    /// Whether the pages move into the arena of this role.
    pub(super) fn is_destination(&self, role: Role) -> bool {
        (role == Role::Initiator) == (self.direction == Direction::Read)
    }

    /// Writes every byte of an arena, so that no transfer has to allocate a page of it.
    pub(super) fn fill(&self, role: Role, arena: &mut [u8]) {
        if self.is_destination(role) {
            fill_destination(arena);
        } else {
            fill_source(arena, self.page_size);
        }
    }

    /// The requests of one turn. None overwrites another's pages with different bytes, so all can be
    /// checked afterwards.
    pub(super) fn draw(&self, rng: &mut Rng, requests: u64) -> Vec<Request> {
        let local = self.draw_pages(rng, requests as usize);
        let remote = self.draw_pages(rng, requests as usize);
        Request::split(self.direction, self.page_size, self.pages, &local, &remote)
    }

    fn draw_pages(&self, rng: &mut Rng, requests: usize) -> Vec<usize> {
        let arena_pages = self.arena_len / self.page_size;
        let count = requests * self.pages;
        match self.pattern {
            Pattern::Scattered => distinct_numbers(rng, arena_pages, count),
            Pattern::Contiguous => distinct_numbers(rng, arena_pages / self.pages, requests)
                .into_iter()
                .flat_map(|range| range * self.pages..(range + 1) * self.pages)
                .collect(),
            Pattern::OneBuffer => (0..BUFFER_LEN / self.page_size).cycle().take(count).collect(),
        }
    }
}
