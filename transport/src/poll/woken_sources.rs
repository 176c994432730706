//! The sources of an event loop that have been woken by a call, and not by a file descriptor.

use std::sync::{Arc, Mutex, Weak};
use std::task::{Wake, Waker};

use crate::sys::lock;

pub(crate) struct WokenSources {
    /// A source is listed at most once for each time that it was parked.
    indices: Mutex<Vec<u32>>,
    /// Wakes the loop when `indices` stops being empty.
    loop_waker: Waker,
}

impl WokenSources {
    pub(crate) fn new(loop_waker: Waker) -> Arc<Self> {
        Arc::new(Self { indices: Mutex::default(), loop_waker })
    }

    /// The waker for the source at `index`. It does not keep the loop's file descriptors open.
    pub(crate) fn waker(self: &Arc<Self>, index: u32) -> Waker {
        Arc::new(SourceWaker { sources: Arc::downgrade(self), index }).into()
    }

    /// Exchanges the sources that have been woken since the last call with `empty`.
    pub(crate) fn take(&self, empty: &mut Vec<u32>) {
        std::mem::swap(&mut *lock(&self.indices), empty);
    }
}

struct SourceWaker {
    sources: Weak<WokenSources>,
    index: u32,
}

impl Wake for SourceWaker {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        let Some(sources) = self.sources.upgrade() else { return };
        let mut indices = lock(&sources.indices);
        indices.push(self.index);
        if indices.len() == 1 {
            drop(indices);
            sources.loop_waker.wake_by_ref();
        }
    }
}
