//! Sleep and wake over one shared word.
//!
//! The sleeper stores its flag, fences, then checks for work. The waker stores the work, fences,
//! then loads the flag. The two fences are in one total order, so at least one side sees the
//! other's store: either the sleeper stays awake, or the waker wakes it.

use core::sync::atomic::Ordering::Relaxed;

use crate::Memory;

// The bits of a bell's word, which is zero while nobody sleeps. Both processes read them, so they
// are part of the shared-memory format.
const BLOCKED: u64 = 1;
const POLLING: u64 = 2;
const URGENT_ONLY: u64 = 4;

/// How a sleeper must be woken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sleep {
    /// The sleeper is inside a blocking call, and waits on the word itself, as a futex.
    Blocked,
    /// The sleeper waits on a file descriptor.
    Polling,
}

/// What a sleeper wants to be woken for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WakeOn {
    /// Any event.
    Anything,
    /// Urgent events only.
    Urgent,
}

/// The flag of one sleeper, at an offset in memory that both sides can write.
#[derive(Clone, Copy, Debug)]
pub struct Bell(usize);

impl Bell {
    /// The bell whose word is at `offset`.
    pub const fn at(offset: usize) -> Self {
        Self(offset)
    }

    /// The offset of the bell's word.
    pub const fn offset(self) -> usize {
        self.0
    }

    /// What the word holds while a sleeper is armed in this way.
    pub const fn word(sleep: Sleep, wake_on: WakeOn) -> u32 {
        let sleep_bit = match sleep {
            Sleep::Blocked => BLOCKED,
            Sleep::Polling => POLLING,
        };
        let urgent_bit = match wake_on {
            WakeOn::Anything => 0,
            WakeOn::Urgent => URGENT_ONLY,
        };
        (sleep_bit | urgent_bit) as u32
    }

    /// Asks to be woken. The caller must check for work once more before it sleeps.
    pub fn arm(self, memory: &impl Memory, sleep: Sleep, wake_on: WakeOn) {
        memory.store(self.0, Self::word(sleep, wake_on).into(), Relaxed);
        // Pairs with the fence in `ring`.
        memory.fence();
    }

    /// Withdraws the request, which spares the other side a needless wake-up.
    pub fn disarm(self, memory: &impl Memory) {
        memory.store(self.0, 0, Relaxed);
    }

    /// Call this after storing work for the sleeper. Returns how to wake the sleeper, at most once
    /// for each `arm`.
    #[inline]
    pub fn ring(self, memory: &impl Memory, urgent: bool) -> Option<Sleep> {
        // Pairs with the fence in `arm`.
        memory.fence();
        let word = memory.load(self.0, Relaxed);
        if word == 0 || (word & URGENT_ONLY != 0 && !urgent) {
            return None;
        }
        match memory.swap(self.0, 0, Relaxed) {
            0 => None,
            word if word & BLOCKED != 0 => Some(Sleep::Blocked),
            _ => Some(Sleep::Polling),
        }
    }
}
