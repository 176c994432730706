//! The seals of shared memory files.
//!
//! Every file is sealed against resizing. The seal against a peer's writes came with Linux 5.1. Without
//! it a peer is trusted not to write our memory, as it is trusted not to change a message that it has sent.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::OnceLock;

use memmap2::MmapOptions;
use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::io::Errno;

use crate::error::{ErrorContext, Result};

const SIZE_SEALS: SealFlags = SealFlags::SHRINK.union(SealFlags::GROW).union(SealFlags::SEAL);
/// It spares the mappings that exist, so the owner goes on writing.
const WRITE_SEAL: SealFlags = SealFlags::FUTURE_WRITE;

/// Who may write a shared file.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Writers {
    /// Only the end that made the file, through the mapping that it made before sealing.
    Owner,
    Both,
}

/// Seals our own file as far as the kernel can.
pub(super) fn seal(file: BorrowedFd<'_>, writers: Writers) -> Result<(), Errno> {
    if writers == Writers::Owner {
        match fs::fcntl_add_seals(file, SIZE_SEALS | WRITE_SEAL) {
            Err(Errno::INVAL) => {}
            result => return result,
        }
    }
    fs::fcntl_add_seals(file, SIZE_SEALS)
}

/// Whether a peer's file has all the seals that [`seal`] would have given it.
pub(super) fn is_sealed(file: BorrowedFd<'_>, writers: Writers) -> bool {
    let seals = fs::fcntl_get_seals(file).unwrap_or(SealFlags::empty());
    // The file takes no further seal. So this fails with `EPERM`, unless the kernel does not know the seal.
    let kernel_lacks_write_seal = || fs::fcntl_add_seals(file, WRITE_SEAL) == Err(Errno::INVAL);
    seals.contains(SIZE_SEALS)
        && (writers == Writers::Both || seals.contains(WRITE_SEAL) || kernel_lacks_write_seal())
}

/// Whether the kernel keeps a peer from writing a file of [`Writers::Owner`]. This tries it, since gVisor
/// takes the seal and does not enforce it.
pub(crate) fn is_write_seal_enforced() -> Result<bool> {
    static IS_ENFORCED: OnceLock<bool> = OnceLock::new();
    if let Some(&is_enforced) = IS_ENFORCED.get() {
        return Ok(is_enforced);
    }
    let file = fs::memfd_create("ringway", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)
        .and_then(|file| seal(file.as_fd(), Writers::Owner).map(|()| file))
        .cannot("make a sealed memory file")?;
    let is_enforced = match MmapOptions::new().len(1).map_raw(&file) {
        Err(cause) if cause.raw_os_error() == Some(libc::EPERM) => true,
        mapped => mapped.map(|_| false).cannot("map a memory file")?,
    };
    Ok(*IS_ENFORCED.get_or_init(|| is_enforced))
}
