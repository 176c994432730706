//! Owned handles for what the system and the verbs libraries give us. All of the crate's `unsafe`
//! lives here, behind safe types.

pub(crate) mod linux;
pub(crate) mod region;
pub(crate) mod verbs;

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Locks without regard to poison: clean-up must work while a panic unwinds.
#[inline]
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
