//! The free space of a ring, as the writer knows it.
//!
//! Invariant: a window never covers bytes that the reader has not freed.
//!
//! A *position* counts bytes since the ring was made, skipped ones included. An *offset* is a
//! position modulo the ring's size.

use core::fmt;

use crate::{FRAME_ALIGN, Writer};

/// The reader reported a position that it cannot have reached.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct InvalidPosition;

// The output keeps the names of release 0.1.0.
impl fmt::Debug for InvalidPosition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Overdraft")
    }
}

/// Hands a [`Writer`] its windows.
#[derive(Debug)]
pub struct Space {
    size: usize,
    /// Bytes kept free after every window.
    guard: usize,
    /// The position of offset 0 in this lap.
    lap: u64,
    /// The position before which all bytes may be written again.
    freed: u64,
}

impl Space {
    /// A ring whose reader polls the next header, as on shared memory. The writer must be able to
    /// zero that header, so room for it is kept free after every window.
    pub fn polled(size: usize) -> Self {
        Self { guard: FRAME_ALIGN, ..Self::carried(size) }
    }

    /// A ring whose bytes are transferred to a reader that is told how many arrived, as on RDMA and
    /// TCP.
    pub fn carried(size: usize) -> Self {
        Self { size, guard: 0, lap: 0, freed: 0 }
    }

    /// The position after the last committed frame.
    #[inline]
    pub fn position(&self, writer: &Writer) -> u64 {
        self.lap + writer.offset() as u64
    }

    /// Records that all bytes before `position` may be written again.
    ///
    /// # Errors
    /// If the position goes back, or past what was written, or is no frame boundary.
    #[inline]
    pub fn free_to(&mut self, writer: &Writer, position: u64) -> Result<(), InvalidPosition> {
        let is_in_range = (self.freed..=self.position(writer)).contains(&position);
        if !is_in_range || !position.is_multiple_of(FRAME_ALIGN as u64) {
            return Err(InvalidPosition);
        }
        self.freed = position;
        Ok(())
    }

    /// Widens the window as far as it can go in this lap. Returns whether `size` bytes then fit.
    #[inline]
    pub fn widen(&self, writer: &mut Writer, size: usize) -> bool {
        let end = (self.freed + self.size as u64 - self.lap).min(self.size as u64) as usize;
        writer.set_end(end.saturating_sub(self.guard).max(writer.offset()));
        writer.fits(size)
    }

    /// Whether a frame of `size` bytes is too long for the rest of this lap, and has room at the
    /// start of the next.
    #[inline]
    pub fn should_wrap(&self, writer: &Writer, size: usize) -> bool {
        writer.offset() + size + self.guard > self.size
            && self.freed >= self.lap + (size + self.guard) as u64
    }

    /// Skips the rest of this lap. The writer must have nothing unpublished.
    pub fn wrap(&mut self, writer: &mut Writer) {
        writer.rewind();
        self.lap += self.size as u64;
        self.widen(writer, 0);
    }
}
