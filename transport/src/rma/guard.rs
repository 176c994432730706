//! The guards through which safe code borrows a region's bytes.

use std::fmt;
use std::ops::{Deref, DerefMut};

use crate::sys::region::Hold;

/// Some bytes of a region to read and write in place, from [`Region::lock`](super::Region::lock). Nothing
/// else can use them until it is dropped.
#[must_use = "the bytes are unlocked when this is dropped"]
pub struct Guard(pub(super) Hold);

/// Some bytes of a region to read in place, from [`Region::lock_shared`](super::Region::lock_shared).
/// Nothing can write them until it is dropped.
#[must_use = "the bytes are unlocked when this is dropped"]
pub struct SharedGuard(pub(super) Hold);

macro_rules! readable {
    ($($guard:ident),*) => {$(
        impl Deref for $guard {
            type Target = [u8];

            #[inline]
            fn deref(&self) -> &[u8] {
                self.0.bytes()
            }
        }

        impl AsRef<[u8]> for $guard {
            fn as_ref(&self) -> &[u8] {
                self
            }
        }

        impl fmt::Debug for $guard {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_struct(stringify!($guard)).field("len", &self.len()).finish()
            }
        }
    )*};
}

readable!(Guard, SharedGuard);

impl DerefMut for Guard {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        self.0.bytes_mut()
    }
}

impl AsMut<[u8]> for Guard {
    fn as_mut(&mut self) -> &mut [u8] {
        self
    }
}
