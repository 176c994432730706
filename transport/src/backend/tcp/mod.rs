//! TCP: frames as a byte stream, with each big payload straight after its descriptor.
//!
//! A sender must learn that its peer has stopped reading even if nobody on its own side reads up to
//! the stop frame. So the background thread searches the unread input for it; see `input`.

mod assemble;
mod driver;
mod frames;
mod input;
mod recv;
mod send;
mod socket;
mod write_queue;

pub(crate) use assemble::{assemble, local_addr};
pub(crate) use send::TcpSend;
