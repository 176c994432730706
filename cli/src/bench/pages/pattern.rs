//! What the arenas hold. Every byte depends on its offset and on the end that wrote it, so a page can be
//! checked wherever it has been copied to, at any page size.

use ringway::rma::Region;

use super::protocol::PageRequest;
use crate::bench::payload;

/// An arena is a row of blocks, each with the pattern of one numbered message. A block fits the L1 cache.
const BLOCK: usize = 4096;

/// The end that has filled an arena.
#[derive(Clone, Copy)]
pub(super) enum Pattern {
    Client,
    Listener,
}

impl Pattern {
    pub(super) fn fill(self, arena: &Region) -> ringway::Result<()> {
        for (index, block) in arena.lock(..)?.chunks_mut(BLOCK).enumerate() {
            self.fill_block(block, index);
        }
        Ok(())
    }

    fn fill_block(self, block: &mut [u8], index: usize) {
        payload::fill(block, 2 * index as u64 + self as u64);
    }

    /// Counts the destination pages of `request` in `arena` that differ from their source pages, which had
    /// this pattern.
    pub(super) fn count_wrong(
        self,
        arena: &Region,
        request: &PageRequest,
    ) -> ringway::Result<usize> {
        let size = request.page_size;
        let mut wrong = 0;
        for (source, destination) in request.sources.iter().zip(&request.destinations) {
            wrong += usize::from(!self.is_copy(arena, source * size, destination * size, size)?);
        }
        Ok(wrong)
    }

    /// Whether the `len` bytes at `destination` are those that this pattern has at `source`.
    fn is_copy(
        self,
        arena: &Region,
        source: usize,
        destination: usize,
        len: usize,
    ) -> ringway::Result<bool> {
        let mut expected = [0; BLOCK];
        let mut found = [0; BLOCK];
        let mut done = 0;
        while done < len {
            let start = (source + done) % BLOCK;
            let count = (BLOCK - start).min(len - done);
            self.fill_block(&mut expected[..start + count], (source + done) / BLOCK);
            // The listener's writable grant rules out `lock_shared`.
            arena.read_at(destination + done, &mut found[..count])?;
            if found[..count] != expected[start..start + count] {
                return Ok(false);
            }
            done += count;
        }
        Ok(true)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wrong_byte_page_or_writer_is_found() {
        for page_size in [61, BLOCK, 10_001] {
            let arena = Region::new(4 * page_size).unwrap();
            Pattern::Client.fill(&arena).unwrap();
            arena.lock(..).unwrap().copy_within(3 * page_size.., page_size);
            let wrong = |pattern: Pattern, source| {
                let request =
                    PageRequest { page_size, sources: vec![source], destinations: vec![1] };
                pattern.count_wrong(&arena, &request).unwrap()
            };
            assert_eq!(wrong(Pattern::Client, 3), 0);
            assert_eq!(wrong(Pattern::Client, 2), 1);
            assert_eq!(wrong(Pattern::Listener, 3), 1);
            for offset in [page_size, 2 * page_size - 1] {
                arena.lock(..).unwrap()[offset] ^= 1;
                assert_eq!(wrong(Pattern::Client, 3), 1, "byte {offset}");
                arena.lock(..).unwrap()[offset] ^= 1;
            }
        }
    }
}
