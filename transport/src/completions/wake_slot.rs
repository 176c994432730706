//! Waking a connection's half with no file descriptor of its own.
//!
//! The wakers are the library's own. They never block or run the application's code, so they may be called
//! under any lock.

use std::ops::Index;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::task::{Wake, Waker};

use ringway_ring::Half;

use crate::sys::lock;

/// Holds the waker of whatever one half sleeps in.
///
/// `arm` and `wake` both swap `is_armed`, so one of them reads the other's value. Either the waker is
/// called, or the half sees in its last check all that was done before `wake`.
#[derive(Default)]
pub(crate) struct WakeSlot {
    is_armed: AtomicBool,
    waker: Mutex<Option<Waker>>,
}

impl WakeSlot {
    /// Has the next `wake` call `waker`. The caller must check for work once more before it sleeps.
    pub(crate) fn arm(&self, waker: &Waker) {
        let mut known = lock(&self.waker);
        if !known.as_ref().is_some_and(|known| known.will_wake(waker)) {
            *known = Some(waker.clone());
        }
        drop(known);
        self.is_armed.swap(true, Ordering::AcqRel);
    }

    pub(crate) fn disarm(&self) {
        // A swap, so that a later `arm` still follows an earlier `wake`.
        if self.is_armed() {
            self.is_armed.swap(false, Ordering::AcqRel);
        }
    }

    /// False from the moment before the waker is called.
    pub(crate) fn is_armed(&self) -> bool {
        self.is_armed.load(Ordering::Relaxed)
    }

    #[inline]
    pub(crate) fn wake(&self) {
        if self.is_armed.swap(false, Ordering::AcqRel)
            && let Some(waker) = &*lock(&self.waker)
        {
            waker.wake_by_ref();
        }
    }
}

/// The slots of a connection's two halves.
#[derive(Default)]
pub(crate) struct WakeSlots([WakeSlot; 2]);

impl WakeSlots {
    /// A waker that wakes the slot of `half`.
    pub(crate) fn waker(self: &Arc<Self>, half: Half) -> Waker {
        struct SlotWaker(Arc<WakeSlots>, Half);

        impl Wake for SlotWaker {
            fn wake(self: Arc<Self>) {
                self.0[self.1].wake();
            }
        }

        Arc::new(SlotWaker(self.clone(), half)).into()
    }

    #[inline]
    pub(super) fn wake_both(&self) {
        self.0.iter().for_each(WakeSlot::wake);
    }
}

impl Index<Half> for WakeSlots {
    type Output = WakeSlot;

    #[inline]
    fn index(&self, half: Half) -> &WakeSlot {
        &self.0[half as usize]
    }
}
