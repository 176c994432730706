//! The floor: a bare ring of fixed slots in shared memory, each with a sequence word. It checks
//! nothing and never sleeps, so it shows what the cache lines alone cost.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};

use rustix::fs::{MemfdFlags, memfd_create};
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};

/// Each ring starts with its reader's count, alone on a pair of cache lines.
const COUNT_BYTES: usize = 128;
/// The sequence word, and padding that aligns the payload as Ringway's is.
const SEQUENCE_BYTES: usize = 16;
/// Some seconds of spinning, after which the peer is taken for dead.
const PATIENCE: u32 = 1 << 28;

/// One end of two rings, one for each direction. Both ends need a core of their own.
pub(crate) struct Floor {
    file: File,
    memory: *mut u8,
    len: usize,
    slots: u64,
    /// The offsets of the ring that this end writes, and of the one that it reads.
    rings: [usize; 2],
    sent: u64,
    room_until: u64,
    received: u64,
}

impl Floor {
    /// The first end, for messages of `len` bytes.
    pub(crate) fn create(len: usize) -> io::Result<Self> {
        Self::map(memfd_create("floor", MemfdFlags::CLOEXEC)?.into(), len, true)
    }

    /// What another process of this user passes to [`open`](Self::open).
    pub(crate) fn path(&self) -> PathBuf {
        format!("/proc/{}/fd/{}", std::process::id(), self.file.as_raw_fd()).into()
    }

    /// The second end.
    pub(crate) fn open(path: &Path, len: usize) -> io::Result<Self> {
        Self::map(File::options().read(true).write(true).open(path)?, len, false)
    }

    fn map(file: File, len: usize, first: bool) -> io::Result<Self> {
        // As much memory as Ringway's default ring, and enough slots to overlap the two ends.
        let slots = ((128 << 10) / stride(len)).next_power_of_two().max(4);
        let ring = COUNT_BYTES + slots * stride(len);
        file.set_len(2 * ring as u64)?;
        let (access, null) = (ProtFlags::READ | ProtFlags::WRITE, std::ptr::null_mut());
        // SAFETY: a new mapping at an address of the kernel's choice overlaps nothing.
        let memory = unsafe { mmap(null, 2 * ring, access, MapFlags::SHARED, &file, 0) }?.cast();
        let (rings, slots) = (if first { [0, ring] } else { [ring, 0] }, slots as u64);
        Ok(Self { file, memory, len, slots, rings, sent: 0, room_until: slots, received: 0 })
    }

    #[inline]
    fn word(&self, offset: usize) -> &AtomicU64 {
        // SAFETY: callers pass the start of a ring or of a slot, which is aligned and in the mapping.
        unsafe { AtomicU64::from_ptr(self.memory.add(offset).cast()) }
    }

    #[inline]
    fn slot(&self, ring: usize, number: u64) -> usize {
        ring + COUNT_BYTES + (number & (self.slots - 1)) as usize * stride(self.len)
    }

    #[inline]
    fn await_word(&self, offset: usize, least: u64) -> io::Result<u64> {
        for _ in 0..PATIENCE {
            // Pairs with the release stores below.
            match self.word(offset).load(Ordering::Acquire) {
                value if value >= least => return Ok(value),
                _ => std::hint::spin_loop(),
            }
        }
        Err(io::ErrorKind::TimedOut.into())
    }

    /// Has `fill` write the next message in place.
    #[inline]
    pub(crate) fn send(&mut self, fill: impl FnOnce(&mut [u8])) -> io::Result<()> {
        if self.sent == self.room_until {
            self.room_until =
                self.slots + self.await_word(self.rings[0], self.sent + 1 - self.slots)?;
        }
        let slot = self.slot(self.rings[0], self.sent);
        // SAFETY: the payload is in the mapping, and the reader's count says that it has left it.
        fill(unsafe {
            std::slice::from_raw_parts_mut(self.memory.add(slot + SEQUENCE_BYTES), self.len)
        });
        self.sent += 1;
        self.word(slot).store(self.sent, Ordering::Release);
        Ok(())
    }

    /// Has `read` see the next message in place.
    #[inline]
    pub(crate) fn recv<T>(&mut self, read: impl FnOnce(&[u8]) -> T) -> io::Result<T> {
        let slot = self.slot(self.rings[1], self.received);
        self.received += 1;
        self.await_word(slot, self.received)?;
        // SAFETY: the payload is in the mapping, and the writer leaves it alone until we count it.
        let result = read(unsafe {
            std::slice::from_raw_parts(self.memory.add(slot + SEQUENCE_BYTES), self.len)
        });
        if self.received & (self.slots / 4 - 1) == 0 {
            self.word(self.rings[1]).store(self.received, Ordering::Release);
        }
        Ok(result)
    }
}

#[inline]
fn stride(len: usize) -> usize {
    (SEQUENCE_BYTES + len).next_multiple_of(64)
}

impl Drop for Floor {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and no borrow of it outlives a call.
        let _ = unsafe { munmap(self.memory.cast(), 2 * (self.rings[0] + self.rings[1])) };
    }
}
