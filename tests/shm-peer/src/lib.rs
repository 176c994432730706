//! A shared-memory peer made of plain Unix sockets and memfds, so that it can break the protocol.
//!
//! The scenarios in `rogue` and the fuzz target `shm` share it. It only connects to listeners of the
//! test that uses it.

pub mod files;
pub mod script;
