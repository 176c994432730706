//! Copying an array with any strides into consecutive bytes, in C order.

/// The length of one dimension, and the bytes from one of its indices to the next.
pub(super) type Dimension = (usize, isize);

/// Where the bytes of an array lie, relative to its first item.
pub(super) struct Strides {
    /// The outermost first. It is empty if all the bytes are consecutive.
    outer: Vec<Dimension>,
    /// How many consecutive bytes each index of those dimensions has.
    run: usize,
}

impl Strides {
    pub(super) fn new(item_size: usize, dimensions: impl Iterator<Item = Dimension>) -> Self {
        let mut outer = Vec::from_iter(dimensions.filter(|&(len, _)| len != 1));
        let mut run = item_size;
        while let Some((len, _)) = outer.pop_if(|(_, stride)| usize::try_from(*stride) == Ok(run)) {
            run *= len;
        }
        Self { outer, run }
    }

    pub(super) fn is_contiguous(&self) -> bool {
        self.outer.is_empty()
    }

    /// # Safety
    /// `first` must be the first item of a live array with these strides, and `to` must have its length, which
    /// is not zero.
    pub(super) unsafe fn copy(&self, first: *const u8, to: &mut [u8]) {
        // SAFETY: the caller's promise is the same.
        unsafe { copy(first, &self.outer, self.run, to) }
    }
}

/// # Safety
/// As for `Strides::copy`, with the strides that `outer` and `run` describe.
unsafe fn copy(first: *const u8, outer: &[Dimension], run: usize, to: &mut [u8]) {
    // SAFETY: each index that is used is within its dimension, so each address is that of an item. `to` is
    // divided evenly among them.
    unsafe {
        match (outer, run) {
            ([], _) => copy_runs(first, 0, run, to),
            // With a constant length, the copy of one item is one instruction.
            ([(_, stride)], 1) => copy_runs(first, *stride, 1, to),
            ([(_, stride)], 2) => copy_runs(first, *stride, 2, to),
            ([(_, stride)], 4) => copy_runs(first, *stride, 4, to),
            ([(_, stride)], 8) => copy_runs(first, *stride, 8, to),
            ([(_, stride)], _) => copy_runs(first, *stride, run, to),
            ([(len, stride), inner @ ..], _) => {
                for (index, part) in to.chunks_exact_mut(to.len() / len).enumerate() {
                    copy(first.offset(index as isize * stride), inner, run, part);
                }
            }
        }
    }
}

/// # Safety
/// There must be enough runs of `run` bytes, `stride` apart from `first` on, to fill `to`.
#[inline(always)]
unsafe fn copy_runs(first: *const u8, stride: isize, run: usize, to: &mut [u8]) {
    for (index, part) in to.chunks_exact_mut(run).enumerate() {
        // SAFETY: the caller promises this run. `to` is borrowed exclusively, so the two do not overlap.
        unsafe {
            first.offset(index as isize * stride).copy_to_nonoverlapping(part.as_mut_ptr(), run)
        };
    }
}
