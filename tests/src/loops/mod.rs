//! Scenarios for many connections: descriptors, the poller, the reactor, tokio and byte streams.

#![allow(missing_docs, reason = "a scenario's name is its description")]

mod crowds;
mod descriptors;
mod equals;
mod handles;
mod poller;
mod reactor;
mod streams;
mod support;
mod tasks;

pub use crowds::*;
pub use descriptors::*;
pub use equals::*;
pub use handles::*;
pub use poller::*;
pub use reactor::*;
pub use streams::*;
pub use tasks::*;
