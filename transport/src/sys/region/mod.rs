//! The memory of one-sided access, and the record of who may touch which bytes of it.
//!
//! | Type | Its job |
//! |---|---|
//! | [`Layout`], [`Cursor`] | A list of byte ranges; a position in it |
//! | [`RegionMemory`] | A mapping, which gives access only through holds |
//! | [`Hold`] | Keeps conflicting holds away from the bytes of a layout, until it is dropped |
//! | [`Span`] | The bytes of a hold that a copy, the kernel or a device has yet to move |
//! | [`PeerRegion`] | A shared-memory peer's region, which is only ever copied from or to |
//!
//! # What is guaranteed
//!
//! No other hold covers the bytes of a `&mut [u8]`, and no hold that allows writes covers those of a
//! `&[u8]`. Only guards make references. All other access is by raw pointer.
//!
//! # What is trusted
//!
//! A peer that can reach a region directly touches only what it has been granted, and not after it has
//! acknowledged the revocation. The owner of a grant's [`Hold`] keeps it until then.
//!
//! Copies of granted bytes may race, also between threads of this process, since a grant stops no transfer.
//! Rust has no bytewise atomic copy, so `memcpy` is trusted to give some mix of the old and the new bytes.
//! ThreadSanitizer reports such a race.

mod cursor;
mod file;
mod holds;
mod layout;
mod lookup;
mod memory;
mod page_counts;
mod peer;
mod range_counts;
mod span;

pub(crate) use cursor::Cursor;
pub(in crate::sys) use cursor::{PairLimits, for_each_pair};
pub(crate) use file::{map_new_region, reopen_read_only};
pub(crate) use holds::HoldKind;
pub use layout::Layout;
pub(crate) use memory::{Hold, RegionMemory};
pub(crate) use peer::PeerRegion;
pub(crate) use span::Span;
