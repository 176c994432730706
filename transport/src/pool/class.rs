//! Size classes: the lengths that blocks come in.

/// The smallest class, and the alignment of every block: a cache line.
pub(crate) const BLOCK_ALIGN: usize = 64;

/// 64, 128, 192 and 256 bytes, then four steps to each doubling, so at most a fifth is wasted.
#[derive(Clone, Copy)]
pub(super) struct Class(u8);

impl Class {
    #[inline]
    pub(super) fn of(len: usize) -> Self {
        let last = len.saturating_sub(1) / BLOCK_ALIGN;
        let shift = (last | 4).ilog2() as usize - 2;
        Self((4 * shift + (last >> shift)) as u8)
    }

    #[inline]
    pub(super) fn from_index(index: u8) -> Self {
        Self(index)
    }

    #[inline]
    pub(super) fn index(self) -> usize {
        self.0.into()
    }

    pub(super) fn size(self) -> usize {
        let shift = (self.index() / 4).saturating_sub(1);
        ((self.index() - 4 * shift + 1) << shift).saturating_mul(BLOCK_ALIGN)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_length_gets_the_smallest_class_that_holds_it() {
        let mut rng = fastrand::Rng::with_seed(1);
        let large = (0..10_000).map(|_| rng.usize(..1 << 40) >> rng.u32(..28));
        for len in (0..5000).chain(large) {
            let class = Class::of(len);
            assert!(class.size() >= len && class.size().is_multiple_of(BLOCK_ALIGN), "{len}");
            assert!(class.0 == 0 || Class(class.0 - 1).size() < len, "{len}");
            assert!(class.size() <= 256.max(len + len / 4), "{len}");
        }
        assert_eq!(Class::of(1 << 20).size(), 1 << 20);
        assert!(Class::of(usize::MAX).size() > 1 << 62);
    }
}
