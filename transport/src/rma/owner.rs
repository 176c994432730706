//! Dropping the owner of an application's memory. Its drop is the application's code, so it must not run under
//! an endpoint's lock.

use std::any::Any;
use std::cell::Cell;

use crate::pool::DEFERRED_DROPS;

thread_local! {
    static IS_ENDPOINT_LOCKED: Cell<bool> = const { Cell::new(false) };
}

/// Says whether this thread holds an endpoint's lock. It never holds two.
pub(super) fn set_endpoint_locked(is_locked: bool) {
    IS_ENDPOINT_LOCKED.set(is_locked);
}

pub(super) struct Owner(Option<Box<dyn Any + Send + Sync>>);

impl Owner {
    pub(super) fn boxed(owner: impl Send + Sync + 'static) -> Box<Self> {
        Box::new(Self(Some(Box::new(owner))))
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        if IS_ENDPOINT_LOCKED.get() {
            let owner = self.0.take();
            DEFERRED_DROPS.push(|| drop(owner));
        }
    }
}
