//! What each verb does to the `World`, and which rules it checks. Each file adds the methods for one
//! subject. A send passes through `post`, `execute` and `cq`.

mod cards;
mod cm;
mod cm_address;
mod cm_packets;
mod cq;
mod device;
mod execute;
mod handshake;
mod memory;
mod post;
mod qp;
mod registry;
mod timer_thread;

pub(crate) use post::SendRequest;
