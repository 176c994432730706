//! Connecting and listening through rdma_cm.

mod connect;
mod listen;
mod tickets;

pub(super) use connect::{connect, probe};
pub(super) use listen::listen;
