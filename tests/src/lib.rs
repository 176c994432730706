//! The harness that runs each scenario on every back end, and helpers for writing scenarios.
//!
//! A scenario is a function with the [`scenario`] attribute, which tests Ringway through its public
//! API. Those of `ringway` are in `tests/tests/scenarios/`, and those of the crates above it in
//! `rpc/tests/rpc/` and `pubsub/tests/pubsub/`. "Adding a scenario" in CONTRIBUTING.md has an example.

pub mod abandon;
pub mod certificates;
pub mod footprint;
pub mod fork;
mod harness;
pub mod limits;
pub mod seccomp;
pub mod traffic;

pub use harness::*;
pub use ringway_test_macros::scenario;
