//! A peer that breaks the protocol, played by the test against its own listeners and connections.
//! That one connection must end with an error, and all others must go on.

mod handshake;
mod lingering;
mod offers;
mod one_sided;
mod padding;
mod rdma;
mod rdma_records;
mod records;
mod secret;
mod shm;
mod shm_memory;
mod tcp;
mod wire;
