//! The contract, clause by clause. Each public function is a scenario, and its name says what holds.
#![expect(missing_docs, reason = "the names are sentences")]

pub mod closing;
pub mod costs;
pub mod descriptor_limits;
pub mod failing_cards;
pub mod idle_memory;
pub mod medley;
pub mod messages;
pub mod paths;
pub mod pools;
pub mod raw_peers;
pub mod setup;
pub mod shared_pools;
pub mod sockets;
pub mod starving;
mod support;
#[path = "../../card-model/tests/common/mod.rs"]
#[allow(unused_macros)]
mod verbs;
