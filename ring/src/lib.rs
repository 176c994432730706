//! Frames, cursors and credits for [Ringway](https://docs.rs/ringway)'s message rings.
//!
//! This crate is the protocol alone: it does no I/O, reads no clock and holds no `unsafe`. It works
//! on offsets into a [`Memory`] that the caller provides, so the same code runs over shared pages,
//! over memory registered for RDMA, and under a model checker. Applications use `ringway`: this
//! crate is internal to it, and this API may change in any release.
//!
//! | Item | Its job |
//! |---|---|
//! | [`Header`] | The word in front of every payload |
//! | [`Writer`], [`Reader`] | Cursors over one contiguous window of frames |
//! | [`Space`] | Which part of a ring the writer may use next |
//! | [`CreditLimits`], [`Immediate`], [`PendingCredits`] | Credits, as an RDMA immediate carries them |
//! | [`Bell`] | Sleep and wake between two processes |
//! | [`Sleepers`] | Sleep and wake between two halves that share one completion queue |
#![no_std]
#![forbid(unsafe_code)]

// The check is in this crate because the crates that need Linux depend on it. On another platform
// they are never compiled, and this is the only error that the user sees.
#[cfg(not(all(target_os = "linux", target_pointer_width = "64", target_endian = "little")))]
compile_error!("Ringway runs on 64-bit little-endian Linux only, such as x86-64 and aarch64");

mod bell;
mod credit;
mod frame;
mod reader;
mod sleepers;
mod space;
mod writer;

use core::sync::atomic::Ordering;

pub use bell::{Bell, Sleep, WakeOn};
pub use credit::{Credit, CreditLimits, Flags, Immediate, PendingCredits};
pub use frame::{FRAME_ALIGN, HEADER_LEN, Header, Kind, frame_size};
pub use reader::{Look, Reader};
pub use sleepers::{Completions, Half, Sleepers, Wakeups};
pub use space::{InvalidPosition, Space};
pub use writer::Writer;

/// Atomic 8-byte words at byte offsets. The peer may write them at any time.
pub trait Memory {
    /// Loads the word at `offset`.
    fn load(&self, offset: usize, order: Ordering) -> u64;
    /// Stores the word at `offset`.
    fn store(&self, offset: usize, value: u64, order: Ordering);
    /// Replaces the word at `offset`, and returns what it held.
    fn swap(&self, offset: usize, value: u64, order: Ordering) -> u64;
    /// A sequentially consistent fence.
    #[inline]
    fn fence(&self) {
        core::sync::atomic::fence(Ordering::SeqCst);
    }
}

// The names under which 0.1.0 exported these types.
#[doc(hidden)]
pub use {
    CreditLimits as Budget, Immediate as Notice, InvalidPosition as Overdraft,
    PendingCredits as Debts, WakeOn as Wish, Wakeups as News,
};
