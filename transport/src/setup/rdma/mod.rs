//! Listening, accepting and connecting through rdma_cm.

mod accept;
mod connect;
mod listen;
mod route;
mod tickets;

pub(super) use connect::{connect, probe};
pub(super) use listen::listen;
