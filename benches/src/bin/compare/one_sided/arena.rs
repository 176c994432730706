//! An arena that is not Ringway's. It is a file in memory, so that a Python driver can map it too.

use std::fs::File;
use std::ops::{Deref, DerefMut};
use std::os::fd::AsRawFd;

use memmap2::MmapMut;
use ringway_benches::Result;
use rustix::fs::{MemfdFlags, memfd_create};

use super::work::{Role, Work};

pub(super) struct Arena {
    file: File,
    mapping: MmapMut,
}

impl Arena {
    /// A filled arena for this role.
    pub(super) fn new(work: Work, role: Role) -> Result<Self> {
        let file = File::from(memfd_create("arena", MemfdFlags::CLOEXEC)?);
        file.set_len(work.arena_len as u64)?;
        // SAFETY: Only a driver shares the file, and it writes only during a turn's transfers, when this
        // process holds no slice of the mapping.
        let mut mapping = unsafe { MmapMut::map_mut(&file)? };
        work.fill(role, &mut mapping);
        Ok(Self { file, mapping })
    }

    /// The path by which another process opens the file.
    pub(super) fn path(&self) -> String {
        format!("/proc/{}/fd/{}", std::process::id(), self.file.as_raw_fd())
    }

    pub(super) fn read_at(&self, offset: usize, page: &mut [u8]) -> Result {
        page.copy_from_slice(self.get(offset..offset + page.len()).ok_or("no such page")?);
        Ok(())
    }
}

impl Deref for Arena {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.mapping
    }
}

impl DerefMut for Arena {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.mapping
    }
}
