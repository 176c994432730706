//! Sleep and wake over one shared word.
//!
//! The sleeper stores its flag, fences, then looks for work. The waker stores the work, fences, then
//! looks at the flag. The two fences are in one total order, so at least one of them sees the
//! other's store: either the sleeper stays up, or the waker rings.

use core::sync::atomic::Ordering::Relaxed;

use crate::Memory;

const BLOCKED: u64 = 1;
const POLLING: u64 = 2;
const URGENT_ONLY: u64 = 4;

/// How a sleeper must be woken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sleep {
    /// It is inside a blocking call, and waits on the word itself.
    Blocked,
    /// It waits on a descriptor.
    Polling,
}

/// What a sleeper wants to be woken for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WakeOn {
    /// Any news.
    Anything,
    /// Urgent news alone.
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

    /// Where its word is.
    pub const fn offset(self) -> usize {
        self.0
    }

    /// What the word holds while a sleeper is armed in this way.
    pub const fn word(sleep: Sleep, wake_on: WakeOn) -> u32 {
        let how = if matches!(sleep, Sleep::Blocked) { BLOCKED } else { POLLING };
        (if matches!(wake_on, WakeOn::Urgent) { how | URGENT_ONLY } else { how }) as u32
    }

    /// Asks to be woken. The caller must look for work once more before it sleeps.
    pub fn arm(self, memory: &impl Memory, sleep: Sleep, wake_on: WakeOn) {
        memory.store(self.0, Self::word(sleep, wake_on).into(), Relaxed);
        // Pairs with the fence in `ring`.
        memory.fence();
    }

    /// Withdraws the request, which spares the other side a needless wake-up.
    pub fn disarm(self, memory: &impl Memory) {
        memory.store(self.0, 0, Relaxed);
    }

    /// To be called after storing news. Returns how to wake the sleeper, once for each `arm`.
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
