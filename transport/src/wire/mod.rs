//! The records that two ends exchange. All are little-endian, and specified in `docs/protocol.md`.
//!
//! Invariant: parsers take only bytes that have been copied out of memory that the peer can write, so
//! a field cannot change after it has been checked.
#![forbid(unsafe_code)]

pub(crate) mod block;
pub(crate) mod descriptor;
pub(crate) mod features;
pub(crate) mod fragment;
pub(crate) mod handshake;
pub(crate) mod health;
pub(crate) mod layout;
pub(crate) mod named_features;
pub(crate) mod offer;
pub(crate) mod one_sided;
pub(crate) mod records;
pub(crate) mod secret;
pub(crate) mod user_data;
