//! [`Region`]: memory that transfers move, and that peers can be granted.

use std::fmt;
use std::ops::{Bound, Range, RangeBounds};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::{Arc, Weak};

use super::guard::{Guard, SharedGuard};
use super::owner::Owner;
use crate::error::{Error, Result};
use crate::pool::{
    Exporter, Exporters, RegistrableRegion, retry_on_fd_shortage, retry_on_memory_shortage,
};
use crate::sys::linux::mapping::Mapping;
use crate::sys::region::{Hold, HoldKind, Layout, RegionMemory, Span, map_new_region};

/// What a grant lets the peer do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Access {
    /// It may read.
    Read,
    /// It may read and write.
    ReadWrite,
}

/// Memory for one-sided access. Clones share it, and any number of endpoints and threads may use it.
///
/// Whatever uses some bytes *holds* them, and a call that meets a hold in its way fails at once with
/// [`InUse`](crate::ErrorKind::InUse). So safe code never reuses bytes that a transfer or a peer may touch.
///
/// | To | The bytes must not be held by |
/// |---|---|
/// | [`lock`](Self::lock) | Anything |
/// | [`lock_shared`](Self::lock_shared) | A `lock`, a transfer into them, or a writable grant |
/// | Read into them, or [`write_at`](Self::write_at) | A guard or a transfer |
/// | Write from them, or [`read_at`](Self::read_at) | A `lock`, or a transfer into them |
/// | Grant them | A `lock`; for a writable grant, any guard |
///
/// Grants stop neither transfers nor the copying calls, so a peer may see a page that is half written.
///
/// The memory is freed when the last clone, guard, transfer and grant of it have gone. A forked child gets
/// [`Forked`](crate::ErrorKind::Forked) from it, and panics if it writes through a guard that it has inherited.
#[derive(Clone)]
pub struct Region(Arc<Inner>);

struct Inner {
    exporters: Exporters,
    registrable: RegistrableRegion,
    /// What a shared-memory peer maps. The application's own memory has none.
    file: Option<OwnedFd>,
}

impl Region {
    /// Allocates `len` bytes of zeros, aligned to a page. That takes a few tenths of a second for each
    /// gigabyte, and one file descriptor.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if `len` is 0, or
    /// [`ResourceLimit`](crate::ErrorKind::ResourceLimit).
    pub fn new(len: usize) -> Result<Self> {
        if len == 0 {
            return Err(Error::invalid("a region must have at least one byte"));
        }
        let (mapping, file) =
            retry_on_fd_shortage(|| retry_on_memory_shortage(|| map_new_region(len)))?;
        let region = Self::from_mapping(mapping, Some(file));
        region.memory().pages().populate(0..len);
        Ok(region)
    }

    /// Makes a region of memory that the application owns. RDMA and TCP use it as any other. When it is
    /// granted on shared memory, a thread of the owner serves the peer, with two copies in place of one.
    ///
    /// `owner` is dropped, on any thread, once nothing can touch the memory any more.
    ///
    /// # Safety
    /// Until `owner` is dropped, `memory` must stay valid, initialised and writable, and be accessed only
    /// through the region.
    ///
    /// ```
    /// let mut weights = vec![1u8; 1 << 16];
    /// let memory = std::ptr::NonNull::from(weights.as_mut_slice());
    /// // SAFETY: the vector owns the memory, and is given away with it.
    /// let region = unsafe { ringway::rma::Region::register(memory, weights) };
    /// assert_eq!(region.lock(..)?[0], 1);
    /// # Ok::<(), ringway::Error>(())
    /// ```
    #[allow(unsafe_code)]
    pub unsafe fn register(memory: NonNull<[u8]>, owner: impl Send + Sync + 'static) -> Self {
        // SAFETY: the caller promises what `adopt` asks for.
        Self::from_mapping(unsafe { Mapping::adopt(memory, Owner::boxed(owner)) }, None)
    }

    /// Like [`register`](Self::register), for memory that cannot be written, such as a read-only mapping of a
    /// file. All that would write it fails with [`PermissionDenied`](crate::ErrorKind::PermissionDenied).
    ///
    /// # Safety
    /// Until `owner` is dropped, `memory` must stay valid and initialised, and nobody may write it. So a
    /// mapped file must be neither changed nor truncated.
    #[allow(unsafe_code)]
    pub unsafe fn register_read_only(
        memory: NonNull<[u8]>,
        owner: impl Send + Sync + 'static,
    ) -> Self {
        // SAFETY: the caller promises what `adopt_read_only` asks for.
        Self::from_mapping(unsafe { Mapping::adopt_read_only(memory, Owner::boxed(owner)) }, None)
    }

    fn from_mapping(mapping: Mapping, file: Option<OwnedFd>) -> Self {
        let registrable = RegistrableRegion::new(RegionMemory::new(mapping));
        Self(Arc::new(Inner { exporters: Exporters::new(registrable.id()), registrable, file }))
    }

    /// The number of bytes.
    pub fn len(&self) -> usize {
        self.memory().pages().len()
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Borrows `range` to read and write, with no copy. It never blocks.
    ///
    /// # Errors
    /// [`InUse`](crate::ErrorKind::InUse) if a transfer, another guard or a grant holds any of it,
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if it leaves the region, or
    /// [`PermissionDenied`](crate::ErrorKind::PermissionDenied) if the region is read-only.
    pub fn lock(&self, range: impl RangeBounds<usize>) -> Result<Guard> {
        self.hold(self.resolve(range), HoldKind::Guard).map(Guard)
    }

    /// Borrows `range` to read, beside any others that only read it. It never blocks.
    ///
    /// # Errors
    /// [`InUse`](crate::ErrorKind::InUse) if something that may write holds any of it, or
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if it leaves the region.
    pub fn lock_shared(&self, range: impl RangeBounds<usize>) -> Result<SharedGuard> {
        self.hold(self.resolve(range), HoldKind::SharedGuard).map(SharedGuard)
    }

    /// Fills `to` with a copy of the bytes at `offset`, even if they are granted.
    ///
    /// # Errors
    /// As for [`lock_shared`](Self::lock_shared), except that no grant is in the way.
    pub fn read_at(&self, offset: usize, to: &mut [u8]) -> Result<()> {
        let hold = self.hold(range_at(offset, to.len())?, HoldKind::Source)?;
        Span::new(hold).copy_to(to);
        Ok(())
    }

    /// Copies `from` to the bytes at `offset`, even if they are granted.
    ///
    /// # Errors
    /// As for [`lock`](Self::lock), except that no grant is in the way.
    pub fn write_at(&self, offset: usize, from: &[u8]) -> Result<()> {
        let hold = self.hold(range_at(offset, from.len())?, HoldKind::Destination)?;
        Span::new(hold).copy_from(from);
        Ok(())
    }

    /// The first byte. Access through it takes no hold, so the caller must keep clear of guards and transfers.
    pub fn as_ptr(&self) -> *mut u8 {
        self.memory().pages().as_ptr()
    }

    fn resolve(&self, range: impl RangeBounds<usize>) -> Range<usize> {
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&start) => start.saturating_add(1),
            Bound::Unbounded => 0,
        };
        match range.end_bound() {
            Bound::Included(&end) => start..end.saturating_add(1),
            Bound::Excluded(&end) => start..end,
            Bound::Unbounded => start..self.len(),
        }
    }

    fn hold(&self, range: Range<usize>, kind: HoldKind) -> Result<Hold> {
        self.memory().hold(Layout::from(range), kind)
    }

    pub(super) fn memory(&self) -> &Arc<RegionMemory> {
        &self.0.registrable.memory
    }

    pub(super) fn registrable(&self) -> &RegistrableRegion {
        &self.0.registrable
    }

    pub(super) fn file(&self) -> Option<BorrowedFd<'_>> {
        self.0.file.as_ref().map(AsFd::as_fd)
    }

    /// Has `exporter` told the region's id when the region is freed.
    pub(super) fn add_exporter(&self, exporter: Weak<dyn Exporter>) {
        self.0.exporters.add(exporter);
    }
}

fn range_at(offset: usize, len: usize) -> Result<Range<usize>> {
    match offset.checked_add(len) {
        Some(end) => Ok(offset..end),
        None => Err(Error::invalid(format_args!("the offset {offset} is outside the region"))),
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Region").field("len", &self.len()).finish_non_exhaustive()
    }
}
