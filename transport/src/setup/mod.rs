//! Making connections: the connector on the client, and the acceptors and the accept queue on the
//! listener. Each back end's handshake ends in a `ConnParts`.

mod accept_queue;
mod connector;
mod happy_eyeballs;
pub(crate) mod inherited;
mod rdma;
mod shm;
mod socket_acceptor;
mod stream_handshake;
mod tcp;

use std::sync::Arc;

pub(crate) use accept_queue::{AcceptQueue, Incoming};
pub(crate) use connector::Connector;

use crate::address::{Address, Backend};
use crate::background::TaskHandle;
use crate::config::Config;
use crate::error::Result;

/// Starts a background task that brings requests to `accept_queue`. Returns the address that it has.
pub(crate) fn listen(
    address: &Address,
    config: &Config,
    accept_queue: &Arc<AcceptQueue>,
    task_handle: &TaskHandle,
) -> Result<Address> {
    address.check_zone()?;
    match address.backend() {
        Backend::Shm => shm::listen(address, config, accept_queue, task_handle),
        Backend::Tcp => connector::first_that_binds(address, |at| {
            tcp::listen(at, config, accept_queue, task_handle)
        }),
        Backend::Rdma => connector::first_that_binds(address, |at| {
            rdma::listen(at, config, accept_queue, task_handle)
        }),
    }
}
