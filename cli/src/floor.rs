//! The floor: a bare ring of fixed slots in shared memory, each with a sequence word. It checks
//! nothing and never sleeps, so it shows the least that moving the cache lines can cost.
//!
//! Invariant: a slot belongs to the writer until its sequence word counts the message in it, and then
//! to the reader until the ring's read count includes that message.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicU64, Ordering};

use rustix::fs::{MemfdFlags, memfd_create};
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};

/// Each ring starts with the count of messages read, alone on a pair of cache lines.
const READ_COUNT_BYTES: usize = 128;
/// Each slot starts with its sequence word, and padding that aligns the payload as Ringway's is.
const SEQUENCE_BYTES: usize = 16;
/// The default of `Config::ring_size`.
const RING_BYTES: usize = 128 << 10;
/// The fewest slots with which both ends can work at once, however long a message is.
const MIN_SLOTS: usize = 4;
/// A few seconds of spinning, after which the peer is taken for dead.
const SPIN_LIMIT: u32 = 1 << 28;

/// One end of two rings, one for each direction. Both ends need a core of their own.
#[derive(Debug)]
pub struct Floor {
    file: File,
    memory: *mut u8,
    /// The length of every message.
    len: usize,
    /// The slots in each ring: a power of two.
    slots: u64,
    /// The offset of the ring that this end writes.
    send_ring: usize,
    /// The offset of the ring that this end reads.
    recv_ring: usize,
    sent: u64,
    /// The value of `sent` at which the ring is full, going by the last read count that was loaded.
    send_limit: u64,
    received: u64,
}

/// Which end this is. The creator writes the first ring of the file.
enum Side {
    Creator,
    Opener,
}

impl Floor {
    /// The first end, for messages of `len` bytes.
    pub fn create(len: usize) -> io::Result<Self> {
        Self::map(memfd_create("floor", MemfdFlags::CLOEXEC)?.into(), len, Side::Creator)
    }

    /// The path that another process of this user passes to [`open`](Self::open).
    pub fn path(&self) -> PathBuf {
        format!("/proc/{}/fd/{}", std::process::id(), self.file.as_raw_fd()).into()
    }

    /// The second end.
    pub fn open(path: &Path, len: usize) -> io::Result<Self> {
        Self::map(File::options().read(true).write(true).open(path)?, len, Side::Opener)
    }

    fn map(file: File, len: usize, side: Side) -> io::Result<Self> {
        let slots = (RING_BYTES / stride(len)).next_power_of_two().max(MIN_SLOTS);
        let ring_len = READ_COUNT_BYTES + slots * stride(len);
        file.set_len(2 * ring_len as u64)?;
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new mapping at an address of the kernel's choice overlaps nothing.
        let memory = unsafe { mmap(null_mut(), 2 * ring_len, access, MapFlags::SHARED, &file, 0) }?;
        let (send_ring, recv_ring) = match side {
            Side::Creator => (0, ring_len),
            Side::Opener => (ring_len, 0),
        };
        let slots = slots as u64;
        Ok(Self {
            file,
            memory: memory.cast(),
            len,
            slots,
            send_ring,
            recv_ring,
            sent: 0,
            send_limit: slots,
            received: 0,
        })
    }

    #[inline]
    fn word(&self, offset: usize) -> &AtomicU64 {
        // SAFETY: callers pass the start of a ring or of a slot, which is aligned and in the mapping.
        unsafe { AtomicU64::from_ptr(self.memory.add(offset).cast()) }
    }

    /// The offset of the slot for message `number` in the ring at offset `ring`.
    #[inline]
    fn slot_offset(&self, ring: usize, number: u64) -> usize {
        ring + READ_COUNT_BYTES + (number & (self.slots - 1)) as usize * stride(self.len)
    }

    /// Spins until the word at `offset` is at least `least`, and returns its value.
    #[inline]
    fn spin_until(&self, offset: usize, least: u64) -> io::Result<u64> {
        for _ in 0..SPIN_LIMIT {
            // Pairs with the peer's release store: in `send` for a sequence word, and in `recv` for
            // a read count.
            let value = self.word(offset).load(Ordering::Acquire);
            if value >= least {
                return Ok(value);
            }
            std::hint::spin_loop();
        }
        Err(io::ErrorKind::TimedOut.into())
    }

    /// Sends a message, which `fill` writes in place.
    #[inline]
    pub fn send(&mut self, fill: impl FnOnce(&mut [u8])) -> io::Result<()> {
        if self.sent == self.send_limit {
            let read_count = self.spin_until(self.send_ring, self.sent + 1 - self.slots)?;
            self.send_limit = read_count + self.slots;
        }
        let slot = self.slot_offset(self.send_ring, self.sent);
        // SAFETY: the payload is in the mapping, and the read count shows that the reader has left it.
        fill(unsafe {
            std::slice::from_raw_parts_mut(self.memory.add(slot + SEQUENCE_BYTES), self.len)
        });
        self.sent += 1;
        // Pairs with the acquire load in the reader's `spin_until`.
        self.word(slot).store(self.sent, Ordering::Release);
        Ok(())
    }

    /// Receives a message, which `read` borrows in place.
    #[inline]
    pub fn recv<T>(&mut self, read: impl FnOnce(&[u8]) -> T) -> io::Result<T> {
        let slot = self.slot_offset(self.recv_ring, self.received);
        self.received += 1;
        self.spin_until(slot, self.received)?;
        // SAFETY: the payload is in the mapping, and the writer leaves it alone until the read count
        // includes it.
        let result = read(unsafe {
            std::slice::from_raw_parts(self.memory.add(slot + SEQUENCE_BYTES), self.len)
        });
        // The count is published once in a quarter of the ring.
        if self.received & (self.slots / 4 - 1) == 0 {
            // Pairs with the acquire load in the writer's `spin_until`.
            self.word(self.recv_ring).store(self.received, Ordering::Release);
        }
        Ok(result)
    }
}

/// The distance between slots: whole cache lines.
#[inline]
fn stride(len: usize) -> usize {
    (SEQUENCE_BYTES + len).next_multiple_of(64)
}

impl Drop for Floor {
    fn drop(&mut self) {
        // One ring is at offset 0, and the other follows it.
        let ring_len = self.send_ring.max(self.recv_ring);
        // SAFETY: the mapping is ours, and no borrow of it outlives a call.
        let _ = unsafe { munmap(self.memory.cast(), 2 * ring_len) };
    }
}
