//! A region's mapping, and the holds that give access to it.
//!
//! Invariant: a [`Hold`] lies inside its mapping, and one that allows writes has a writable mapping.

use std::ptr::NonNull;
use std::sync::{Arc, Mutex};

use super::holds::{Counted, HoldKind, Holds};
use super::layout::Layout;
use crate::error::{Error, ErrorKind, Result};
use crate::sys::linux::mapping::Mapping;
use crate::sys::linux::pages::Pages;
use crate::sys::linux::process::ForkGeneration;
use crate::sys::lock;

pub(crate) struct RegionMemory {
    pages: Pages,
    holds: Mutex<Holds>,
    fork_generation: ForkGeneration,
}

impl RegionMemory {
    pub(crate) fn new(mapping: Mapping) -> Arc<Self> {
        Arc::new(Self {
            holds: Mutex::new(Holds::new(mapping.len())),
            pages: Pages::new(mapping),
            fork_generation: ForkGeneration::current(),
        })
    }

    #[inline]
    pub(crate) fn pages(&self) -> &Pages {
        &self.pages
    }

    /// Fails if a hold of `layout` is never possible, whatever else is held.
    pub(crate) fn check(&self, layout: &Layout, kind: HoldKind) -> Result<()> {
        // In a forked child, a thread that the child lacks may hold the lock.
        self.fork_generation.check()?;
        layout.check()?;
        let len = self.pages.len();
        if layout.end() > len {
            let range = layout.iter().find(|range| range.end > len).unwrap_or_default();
            let text = format!("the range {range:?} is outside the region of {len} bytes");
            return Err(Error::invalid(text));
        }
        if kind.allows_writes() && !self.pages.is_writable() {
            return Err(Error::new(ErrorKind::PermissionDenied, "the region is read-only"));
        }
        Ok(())
    }

    /// Fails with `InUse` if a hold that conflicts has any of the bytes.
    pub(crate) fn hold(self: &Arc<Self>, layout: Layout, kind: HoldKind) -> Result<Hold> {
        self.check(&layout, kind)?;
        let counted = lock(&self.holds).add(&layout, kind)?;
        Ok(Hold { memory: self.clone(), layout, kind, counted })
    }
}

pub(crate) struct Hold {
    memory: Arc<RegionMemory>,
    layout: Layout,
    kind: HoldKind,
    counted: Counted,
}

impl Hold {
    pub(crate) fn layout(&self) -> &Layout {
        &self.layout
    }

    pub(super) fn kind(&self) -> HoldKind {
        self.kind
    }

    #[inline]
    pub(super) fn pages(&self) -> &Pages {
        &self.memory.pages
    }

    /// The bytes of a guard's one range.
    #[inline]
    fn guarded_bytes(&self) -> NonNull<[u8]> {
        assert!(matches!(self.kind, HoldKind::Guard | HoldKind::SharedGuard));
        let range = self.layout.iter().next().unwrap_or_default();
        NonNull::slice_from_raw_parts(self.pages().start_of(&range), range.len())
    }

    /// # Panics
    /// Unless it is a guard's hold.
    #[inline]
    pub(crate) fn bytes(&self) -> &[u8] {
        // SAFETY: no other hold that allows writes has these bytes, and a write through this one needs
        // `&mut self`, since a guard's hold makes no `Span`.
        unsafe { self.guarded_bytes().as_ref() }
    }

    /// # Panics
    /// Unless its kind is `HoldKind::Guard`, and in a forked child, where the bytes may be the parent's.
    #[inline]
    pub(crate) fn bytes_mut(&mut self) -> &mut [u8] {
        assert!(self.kind == HoldKind::Guard);
        assert!(
            self.memory.fork_generation.is_current(),
            "this guard belongs to the parent process"
        );
        // SAFETY: the bytes are writable, no other hold has them, and this one is borrowed exclusively.
        unsafe { self.guarded_bytes().as_mut() }
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        if self.memory.fork_generation.is_current() {
            lock(&self.memory.holds).remove(&self.layout, self.kind, self.counted);
        }
    }
}
