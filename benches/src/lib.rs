//! What the benchmarks share: the work done on each message, pinning, and statistics.

pub mod pages;

use ringway::Connection;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// Any error ends a benchmark.
pub type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// Writes every byte once. The length is a multiple of 8.
#[inline]
pub fn fill(message: &mut [u8], serial: u64) {
    for word in message.as_chunks_mut().0 {
        *word = serial.to_le_bytes();
    }
}

/// Reads every byte once, and panics unless it is what [`fill`] wrote.
#[inline]
pub fn check(message: &[u8], len: usize, serial: u64) {
    let words = message.as_chunks().0.iter();
    let wrong = words.fold(0, |wrong, word| wrong | (u64::from_le_bytes(*word) ^ serial));
    assert!(wrong == 0 && message.len() == len, "a message is wrong");
}

/// Fills the caller's own buffer, and has `send` copy it.
#[inline]
pub fn send_copy(conn: &mut Connection, buffer: &mut [u8], serial: u64) -> Result {
    fill(buffer, serial);
    Ok(conn.send(buffer)?)
}

/// Fills a slot from `reserve`, and sends it.
#[inline]
pub fn send_in_place(conn: &mut Connection, len: usize, serial: u64) -> Result {
    let mut slot = conn.reserve(len)?;
    fill(&mut slot, serial);
    Ok(slot.send()?)
}

/// Checks an owned message from `recv`.
#[inline]
pub fn recv_owned(conn: &mut Connection, len: usize, serial: u64) -> Result {
    check(&conn.recv()?.ok_or("the peer has closed")?, len, serial);
    Ok(())
}

/// Checks a borrowed message from `recv_ref`.
#[inline]
pub fn recv_in_place(conn: &mut Connection, len: usize, serial: u64) -> Result {
    check(&conn.recv_ref()?.ok_or("the peer has closed")?, len, serial);
    Ok(())
}

/// The first two cores that this thread may use. If there is only one, it is returned twice.
pub fn two_cores() -> Result<[usize; 2]> {
    let allowed = sched_getaffinity(None)?;
    let mut cores = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core));
    let first = cores.next().ok_or("no core")?;
    Ok([first, cores.next().unwrap_or(first)])
}

/// Pins the calling thread to one core.
pub fn pin(core: usize) -> Result {
    let mut set = CpuSet::new();
    set.set(core);
    Ok(sched_setaffinity(None, &set)?)
}

/// `scripts/count-instructions` has callgrind count from each call of this function to the next.
#[inline(never)]
pub fn phase_boundary() {
    std::hint::black_box(());
}

/// The value below which this share of `samples` lies. It is NaN if there are none.
pub fn quantile(samples: &[f64], share: f64) -> f64 {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    let rank = (sorted.len().saturating_sub(1) as f64 * share).round() as usize;
    sorted.get(rank).copied().unwrap_or(f64::NAN)
}

/// A size in the largest unit that divides it, such as `64 B` or `16 MiB`.
pub fn size_name(bytes: usize) -> String {
    let units = [(20, "MiB"), (10, "KiB"), (0, "B")];
    let (shift, unit) =
        units.into_iter().find(|(shift, _)| bytes.trailing_zeros() >= *shift).unwrap_or((0, "B"));
    format!("{} {unit}", bytes >> shift)
}

/// ZeroMQ allocates each message, and frees it on another thread. By default glibc then keeps
/// returning memory to the kernel, which halves ZeroMQ's rate for long messages.
#[cfg(with_zeromq)]
pub fn keep_freed_memory() {
    // 32 MiB is the largest threshold that glibc accepts, and 64 MiB is the size of a thread's heap.
    let settings = [
        (libc::M_MMAP_THRESHOLD, 32 << 20),
        (libc::M_TOP_PAD, 64 << 20),
        (libc::M_TRIM_THRESHOLD, i32::MAX),
    ];
    for (parameter, value) in settings {
        // SAFETY: `mallopt` takes no pointers, and these parameters only choose where memory comes from.
        unsafe { libc::mallopt(parameter, value) };
    }
}
