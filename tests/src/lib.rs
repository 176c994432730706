//! Scenarios that test Ringway through its public API, and the harness that runs each of them on
//! every back end.
//!
//! A scenario is a `fn name(t: &Target)`. It lives in this library, so that it is compiled once, and
//! a test binary lists it with [`scenarios!`]. A binary uses either the card model or real devices,
//! never both.
//!
//! ```ignore
//! pub fn a_peer_is_heard(t: &Target) {
//!     let (mut conn, peer) = t.peer().connect(|_, mut conn| conn.send(&pattern(1, 100)).unwrap());
//!     assert_pattern(&conn.recv().unwrap().unwrap(), 1, 100);
//!     peer.join();
//! }
//!
//! scenarios!([sockets, device]: a_peer_is_heard); // a_peer_is_heard::shm, ::tcp, ...
//! ```

pub mod conformance;
pub mod footprint;
pub mod fork;
mod harness;
pub mod loops;
pub mod mixed;
pub mod traffic;

pub use harness::*;
