//! Layouts.

use std::mem::MaybeUninit;
use std::ops::Range;

use ringway::rma::Layout;

use crate::arguments::{self, new_handle, output, required};
use crate::boundary::{self, Failure, Result, call, get};
use crate::result::ringway_result;

/// Some bytes of a region, in the order in which a transfer moves them. It is checked when it is used,
/// and may be used many times or freed at once.
#[derive(Debug)]
pub struct ringway_layout(pub(crate) Layout);

/// A run of bytes in a region. This struct never grows.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct ringway_range {
    /// The first byte, counted from the start of the region.
    pub offset: usize,
    /// The number of bytes.
    pub len: usize,
}

impl ringway_range {
    pub(crate) fn checked(self) -> Result<Range<usize>> {
        let Self { offset, len } = self;
        match offset.checked_add(len) {
            Some(end) => Ok(offset..end),
            None => Err(Failure::invalid(format_args!("{len} bytes at {offset} are in no region"))),
        }
    }
}

/// Makes a layout of `count` pages. Page `i` is the `page_size` bytes at `i * page_size`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringway_layout_pages(
    page_size: usize,
    indices: *const usize,
    count: usize,
    layout: Option<&mut MaybeUninit<*mut ringway_layout>>,
) -> ringway_result {
    call(|| {
        let layout = output(layout, "layout")?;
        // SAFETY: the header's rule for pointers.
        let indices = unsafe { arguments::array(indices, count, "indices") }?;
        *layout = new_handle(ringway_layout(Layout::pages(page_size, indices)));
        Ok(())
    })
}

/// Makes a layout of `count` ranges. Empty ones are left out.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringway_layout_ranges(
    ranges: *const ringway_range,
    count: usize,
    layout: Option<&mut MaybeUninit<*mut ringway_layout>>,
) -> ringway_result {
    call(|| {
        let layout = output(layout, "layout")?;
        // SAFETY: the header's rule for pointers.
        let ranges = unsafe { arguments::array(ranges, count, "ranges") }?;
        let ranges: Vec<_> = ranges.iter().map(|range| range.checked()).collect::<Result<_>>()?;
        *layout = new_handle(ringway_layout(Layout::ranges(ranges)));
        Ok(())
    })
}

/// The number of bytes in all of it.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_layout_len(layout: Option<&ringway_layout>) -> usize {
    get(|| Ok(required(layout, "layout")?.0.len()))
}

/// Copies its first `capacity` pages or ranges to `ranges`. `count` is how many it has, which may
/// be more.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringway_layout_copy_ranges(
    layout: Option<&ringway_layout>,
    ranges: *mut ringway_range,
    capacity: usize,
    count: Option<&mut MaybeUninit<usize>>,
) -> ringway_result {
    call(|| {
        let count = output(count, "count")?;
        // SAFETY: the header's rule for pointers.
        let ranges =
            unsafe { arguments::array_mut(ranges.cast::<MaybeUninit<_>>(), capacity, "ranges") }?;
        let parts = required(layout, "layout")?.0.iter();
        *count = parts.len();
        for (range, part) in ranges.iter_mut().zip(parts) {
            range.write(ringway_range { offset: part.start, len: part.len() });
        }
        Ok(())
    })
}

/// Frees the layout.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_layout_free(layout: Option<Box<ringway_layout>>) {
    boundary::free(layout);
}
