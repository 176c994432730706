//! Making a pool's memory ready ahead of need, on another thread than the one that will take it.

use super::arena::Purpose;
use super::class::Class;
use super::{Buf, Location, Pool};
use crate::sys::lock;

impl Pool {
    /// Where a buffer of `len` bytes would lie, or else the bytes that the pool would grow by.
    pub(crate) fn peek(&self, len: usize) -> Result<Location, usize> {
        let class = Class::of(len);
        let block = lock(&self.0.arena).pop(class, Purpose::Send, &self.0.usage);
        match block.map_or_else(|| self.find_idle(class, Purpose::Send), Ok) {
            Ok(block) => Ok(Buf::new(self.clone(), block, len).location()),
            Err(_) => Err(self.growth_for(class)),
        }
    }

    /// Grows, unless a buffer of `len` bytes is free. Gives where it lies, if there is room.
    pub(crate) fn stock(&self, len: usize) -> Option<Location> {
        let _alone = lock(&self.0.stocking);
        // The request that follows reports any failure.
        Some(self.try_alloc(len).ok()?.location())
    }
}
