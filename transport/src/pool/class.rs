//! Size classes: the lengths that blocks come in.

/// The smallest class, and the alignment of every block: a cache line.
pub(crate) const BLOCK_ALIGN: usize = 64;

/// The index of a block size. The sizes are 64, 128, 192 and 256 bytes, and then rise in four steps
/// to each doubling, so at most a fifth of a larger block is wasted.
#[derive(Clone, Copy)]
pub(crate) struct SizeClass(u8);

impl SizeClass {
    /// The smallest class that holds `len` bytes.
    #[inline]
    pub(crate) fn of(len: usize) -> Self {
        // The index is like a floating-point number: `shift` is the exponent, and the top three bits
        // of `last_line` are the mantissa.
        let last_line = len.saturating_sub(1) / BLOCK_ALIGN;
        let shift = (last_line | 4).ilog2() as usize - 2;
        Self((4 * shift + (last_line >> shift)) as u8)
    }

    #[inline]
    pub(super) fn from_index(index: u8) -> Self {
        Self(index)
    }

    #[inline]
    pub(crate) fn index(self) -> usize {
        self.0.into()
    }

    /// The bytes in a block of this class.
    pub(crate) fn size(self) -> usize {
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
            let class = SizeClass::of(len);
            assert!(class.size() >= len && class.size().is_multiple_of(BLOCK_ALIGN), "{len}");
            assert!(class.0 == 0 || SizeClass(class.0 - 1).size() < len, "{len}");
            assert!(class.size() <= 256.max(len + len / 4), "{len}");
        }
        assert_eq!(SizeClass::of(1 << 20).size(), 1 << 20);
        assert!(SizeClass::of(usize::MAX).size() > 1 << 62);
    }
}
