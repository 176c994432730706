//! Listening, accepting and connecting through rdma_cm.

mod accept;
mod connect;
mod lingering;
mod listen;
mod route;
mod tickets;

pub(super) use connect::RdmaLink;
pub(super) use listen::listen;
