//! The size of the two arenas: `--arena-size`, or a default that both ends can lock on RDMA.

use ringway::{Backend, Info};

use super::REQUEST_PAGES;
use super::protocol::peer_lockable_bytes;
use crate::bench::options::{Args, MAX_SIZE};
use crate::exit::{Failure, Result, Status};
use crate::memlock;
use crate::text::bytes;

/// Larger than most processors' caches, so that random pages come from memory.
const DEFAULT_ARENA: usize = 256 << 20;

#[derive(Debug, PartialEq)]
pub(super) struct ArenaSize {
    pub(super) bytes: usize,
    /// It is less than the default, to fit one end's limit on locked memory.
    pub(super) is_reduced: bool,
}

impl ArenaSize {
    pub(super) fn choose(args: &Args, info: &Info) -> Result<Self> {
        let page_size = args.sizes.iter().copied().max().unwrap_or(1);
        let lockable = match info.backend {
            Backend::Rdma => lockable_bytes().min(peer_lockable_bytes(info)),
            _ => MAX_SIZE,
        };
        let size = match args.arena_size {
            Some(bytes) => Self { bytes, is_reduced: false },
            None => Self::default_for(page_size, lockable),
        };
        if page_size <= size.bytes {
            return Ok(size);
        }
        let (page, arena) = (bytes(page_size as u64), bytes(size.bytes as u64));
        let text = format!("a page of {page} is larger than the arena of {arena}");
        Err(if size.is_reduced {
            let advice = "raise `ulimit -l` at both ends, or change --sizes or --arena-size";
            Failure::new(Status::Unavailable, format_args!("{text} that can be locked; {advice}"))
        } else {
            Failure::new(Status::Usage, format_args!("{text}; change --sizes or --arena-size"))
        })
    }

    fn default_for(page_size: usize, lockable: usize) -> Self {
        let wanted = page_size.saturating_mul(REQUEST_PAGES).clamp(DEFAULT_ARENA, MAX_SIZE);
        Self { bytes: wanted.min(lockable), is_reduced: lockable < wanted }
    }
}

/// The largest default arena for this process on RDMA: half of what it may lock, which leaves the rest to its
/// connections.
pub(super) fn lockable_bytes() -> usize {
    memlock::limit().map_or(MAX_SIZE, |limit| (limit / 2).min(MAX_SIZE as u64) as usize)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_default_grows_with_the_page_size_and_shrinks_to_what_can_be_locked() {
        for (page_size, lockable, bytes, is_reduced) in [
            (32 << 10, MAX_SIZE, 256 << 20, false),
            (1 << 20, MAX_SIZE, 1000 << 20, false),
            (2 << 20, MAX_SIZE, 1 << 30, false),
            (32 << 10, 4 << 20, 4 << 20, true),
        ] {
            let size = ArenaSize::default_for(page_size, lockable);
            assert_eq!(size, ArenaSize { bytes, is_reduced });
        }
    }
}
