//! The memory file behind a region of the library's.
//!
//! It cannot be sealed against writes, since a later grant may allow them. So a peer that may only read gets
//! the file opened read-only, and its mode keeps another user from opening it again for writing.
#![forbid(unsafe_code)]

use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

use rustix::fs::{self, Mode, OFlags};

use crate::error::{Error, ErrorContext, ErrorKind, Result};
use crate::sys::linux::mapping::{Mapping, Writers};

/// Zeroed memory, allocated now, and its file.
pub(crate) fn map_new_region(len: usize) -> Result<(Mapping, OwnedFd)> {
    // The kernel would allocate page after page, until it had to kill a process.
    let system = rustix::system::sysinfo();
    let memory = (system.totalram as usize).saturating_mul(system.mem_unit as usize);
    if len > memory {
        let text = format!("cannot allocate a region of {len} bytes: this machine has {memory}");
        return Err(Error::new(ErrorKind::ResourceLimit, text));
    }
    let (mapping, file) = Mapping::shared(len, Writers::Both)?;
    fs::fchmod(&file, Mode::RUSR | Mode::RGRP | Mode::ROTH).cannot("set a region's mode")?;
    Ok((mapping, file))
}

pub(crate) fn reopen_read_only(file: BorrowedFd<'_>) -> Result<OwnedFd> {
    let path = format!("/proc/self/fd/{}", file.as_raw_fd());
    fs::open(path, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())
        .cannot("open the region's file read-only through /proc")
}
